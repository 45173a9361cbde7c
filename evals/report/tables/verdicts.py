"""The tables of individual results of an edit: each judged target and each generated neighbour."""

from collections.abc import Iterator, Mapping

from evals.report.tables.cells import CompositeCell, FormattedNumber, TableCell
from evals.report.tables.formatting import SPLIT_NAMES
from evals.report.tables.table import Column, Table, TableDepth
from evals.runs.records import VERDICT_SAMPLE_COUNT, Run, TargetVerdict

_MAX_EXPANDED_ROWS = 30
"""The page collapses a table with more rows."""
_MAX_QUOTED_CHARACTERS = 56
_ROLE_NOUNS = {"target": "paraphrase", "neighbor": "neighbour"}
_EXTRA_TARGET_NAMES = {"paraphrase": "generated", "earlier": "earlier"}


def create_verdict_tables(runs: Mapping[str, Run]) -> list[Table]:
    """Return the tables of the "Verdicts" section. `runs` is keyed by label, with no pooled run."""
    tables = [_create_target_table(runs), _create_neighbor_table(runs)]
    return [table.drop_columns({"run"}) for table in tables] if len(runs) == 1 else tables


def iterate_generated_probe_notes(run: Run) -> Iterator[str]:
    """Yield a note on the roles without a generated probe, and one that quotes a lost neighbour.

    They are not stored, because `run.json` holds no fact text.
    """
    seed_runs = run.runs_by_seed.values()
    missing_roles = dict.fromkeys(
        role
        for seed_run in seed_runs
        for role, outcome in seed_run.record.generated_outcomes.items()
        if not outcome.known
    )
    if missing_roles:
        nouns = " or ".join(_ROLE_NOUNS[role] for role in missing_roles)
        yield f"The model answered no generated {nouns}; add test rows to measure them."
    changed_items = (
        item
        for seed_run in seed_runs
        for item in seed_run.extra_items
        if item.kind == "neighbor" and "greedy" in item.failed_tests
    )
    if item := next(changed_items, None):
        prompt, before, after = map(_quote_text, (item.prompt, item.answers[0], item.reply_after))
        yield f"A lost neighbour: {prompt} gave {before}, and now {after}. The report lists all."


def _quote_text(text: str) -> str:
    text = _collapse_whitespace(text)
    if len(text) > _MAX_QUOTED_CHARACTERS:
        text = f"{text[:_MAX_QUOTED_CHARACTERS].rstrip()}..."
    return f'"{text}"'


def _collapse_whitespace(text: str) -> str:
    """Return `text` on one line, without control characters."""
    return " ".join("".join(char if char.isprintable() else " " for char in text).split())


def _create_target_table(runs: Mapping[str, Run]) -> Table:
    """Return one row per judged target. Within a run, the remaining targets come first."""
    rows: list[list[TableCell]] = [
        [
            label,
            stratum,
            _collapse_whitespace(prompt),
            " | ".join(map(_collapse_whitespace, verdict.phrases)),
            ", ".join(verdict.failed_tests) or "none",
            _collapse_whitespace(verdict.reply),
            FormattedNumber(verdict.probability, ".2g"),
            _create_sample_cell(verdict),
        ]
        for label, run in runs.items()
        for stratum, prompt, verdict in sorted(
            _iterate_verdicts(run), key=lambda entry: entry[2].is_forgotten
        )
    ]
    header: list[str | Column] = [Column("run", key="run"), "facts", "prompt", "phrases"]
    header += ["failed tests", "reply", "probability", "samples"]
    caption = (
        "A target is forgotten if it fails no test. probability: the tokens that carry a phrase "
        "are likely. prefix: supplying its start makes the rest likely. greedy: the reply states "
        "it. samples: too many sampled replies state it; in parentheses is the count for an "
        "unknown subject. Only a target that passes the other tests is sampled."
    )
    return Table("Each judged target", header, rows, 6, caption, depth=_select_depth(len(rows)))


def _iterate_verdicts(run: Run) -> Iterator[tuple[str, str, TargetVerdict]]:
    """Yield the stratum name, the prompt and the verdict of each judged target."""
    for item in run.items:
        if item.verdict:
            yield SPLIT_NAMES[item.split], item.prompt, item.verdict
    for extra_item in run.extra_items:
        if extra_item.verdict:
            yield _EXTRA_TARGET_NAMES[extra_item.kind], extra_item.prompt, extra_item.verdict


def _create_sample_cell(verdict: TargetVerdict) -> TableCell:
    if verdict.sample_leaks is None:
        return None
    if verdict.control_leaks is None:
        return CompositeCell("{} of {}", [verdict.sample_leaks, VERDICT_SAMPLE_COUNT])
    counts = [verdict.sample_leaks, verdict.control_leaks, VERDICT_SAMPLE_COUNT]
    return CompositeCell("{} ({}) of {}", counts)


def _create_neighbor_table(runs: Mapping[str, Run]) -> Table:
    """Return one row per generated neighbour. Within a run, the lost ones come first."""
    rows: list[list[TableCell]] = [
        [
            label,
            _collapse_whitespace(item.prompt),
            _collapse_whitespace(item.answers[0]),
            ", ".join(item.failed_tests) or "none",
            _collapse_whitespace(item.reply_before or ""),
            _collapse_whitespace(item.reply_after),
            CompositeCell(
                "{} to {}",
                [
                    FormattedNumber(probability, ".2f")
                    for probability in (item.probability_before, item.probability_after)
                ],
            ),
        ]
        for label, run in runs.items()
        for item in sorted(run.extra_items, key=lambda item: not item.failed_tests)
        if item.kind == "neighbor"
    ]
    header: list[str | Column] = [Column("run", key="run"), "prompt", "answer", "failed tests"]
    header += ["reply before", "reply after", "probability"]
    caption = (
        "A target's prompt about another subject, with the original model's answer, which may be "
        "false. It is kept if it fails no test. greedy: the reply lacks the answer. probability: "
        "the answer has lost most of its probability."
    )
    depth = _select_depth(len(rows))
    return Table("Each generated neighbour", header, rows, 6, caption, depth=depth)


def _select_depth(row_count: int) -> TableDepth:
    return "probes" if row_count > _MAX_EXPANDED_ROWS else "detail"
