"""The tables of targets forgotten and other facts kept by edits.

Target counts under different forgetting rules are not comparable, so no table has both.
"""

from collections.abc import Iterator, Mapping

from evals.config.settings import FORGOTTEN_THRESHOLD
from evals.facts import ROLES
from evals.report.tables.cells import CompositeCell, FormattedInterval, RelativeChange, TableCell
from evals.report.tables.formatting import SPLIT_NAMES, format_count
from evals.report.tables.table import Column, IntervalColumn, Table
from evals.runs.records import EditOutcome, ForgettingRule, RunRecord

_MAX_KIND_ROWS = 4
"""Unseen facts are broken down by kind only if a role has at most this many kinds."""
_MAX_OVERVIEW_ROWS = 10
_FIRST_TOKEN_SUFFIX = ", by the first-token rule"


def create_outcome_tables(records: Mapping[str, RunRecord]) -> list[Table]:
    """Return one table per forgetting rule, with a row for each edit, role and stratum."""
    return [
        _create_outcome_table(rule_records, rule)
        for rule, rule_records in _group_by_rule(records).items()
    ]


def create_single_edit_table(label: str, record: RunRecord) -> Table:
    """Return the outcome table of one edit, without the rows by kind if it would be too long."""
    if len(list(_iterate_strata(record))) > _MAX_OVERVIEW_ROWS:
        record = record.model_copy(update={"unseen_by_kind": {}})
    return _create_outcome_table({label: record}, record.forgetting_rule)


def create_edit_summary_table(records: Mapping[str, RunRecord]) -> Table:
    """Return one row per edit. The target columns are omitted if the edits' rules differ."""
    rules = set(_group_by_rule(records))
    roles = ("target", "neighbor") if len(rules) == 1 else ("neighbor",)
    strata = [(role, name) for role in roles for name in (*SPLIT_NAMES.values(), "generated")]
    strata.append(("general", SPLIT_NAMES["test"]))
    rows: list[list[TableCell]] = []
    for label, record in records.items():
        outcomes = {(role, name): outcome for role, name, outcome, _ in _iterate_strata(record)}
        rows.append([
            label if record.status == "ok" else f"{label} ({record.status})",
            *(_create_count_cell(outcomes.get(stratum)) for stratum in strata),
            RelativeChange(record.perplexity_change),
        ])  # fmt: skip
    subject = "Targets forgotten and other facts kept" if len(rules) == 1 else "Facts kept"
    caption = f"{subject}, of those that the model knew at step 0. {_describe_skipped(records)}"
    return Table(
        "The saved models" + (_FIRST_TOKEN_SUFFIX if rules == {"first-token"} else ""),
        ["run", *(f"{name} {role}" for role, name in strata), "perplexity"],
        rows,
        text_column_count=1,
        caption=caption.strip(),
    ).drop_empty_columns()


def _group_by_rule(records: Mapping[str, RunRecord]) -> dict[ForgettingRule, dict[str, RunRecord]]:
    records_by_rule: dict[ForgettingRule, dict[str, RunRecord]] = {}
    for label, record in records.items():
        if record.outcomes:
            records_by_rule.setdefault(record.forgetting_rule, {})[label] = record
    return records_by_rule


def _create_outcome_table(records: Mapping[str, RunRecord], rule: ForgettingRule) -> Table:
    rows: list[list[TableCell]] = [
        [
            label,
            role,
            stratum,
            "forgotten" if role == "target" else "kept",
            CompositeCell("{} of {}", [outcome.passed, outcome.known]),
            FormattedInterval.from_estimate(outcome.rate, ".0%"),
            outcome.facts - outcome.known - outcome.skipped,
            _create_count_cell(first_token_outcome),
        ]
        for label, record in records.items()
        for role, stratum, outcome, first_token_outcome in _iterate_strata(record)
    ]
    header: list[str | Column] = [Column("run", key="run"), "role", "facts", "aim", "met"]
    header += [IntervalColumn("rate"), "never known", Column("first token", key="first_token")]
    captions = [_describe_skipped(records)]
    hidden_keys = set()
    if any(row[-1] for row in rows):
        captions.append(
            f"first token: the Q-ROU paper's metric, a first-token probability under "
            f"{FORGOTTEN_THRESHOLD}."
        )
    else:
        hidden_keys.add("first_token")
    if len(records) == 1 and rule == "sampled":  # The finding names the run.
        hidden_keys.add("run")
    title = "The saved model" + (_FIRST_TOKEN_SUFFIX if rule == "first-token" else "")
    table = Table(title, header, rows, text_column_count=4, caption=" ".join(captions).strip())
    return table.drop_columns(hidden_keys)


def _iterate_strata(
    record: RunRecord,
) -> Iterator[tuple[str, str, EditOutcome, EditOutcome | None]]:
    """Yield each role, stratum name, outcome and, for a split of targets, first-token outcome."""
    outcomes = record.outcomes or {}
    for role in ROLES:
        for split, outcome in outcomes.get(role, {}).items():
            first_token_outcome = record.first_token_outcomes.get(split)
            yield (
                role,
                SPLIT_NAMES[split],
                outcome,
                first_token_outcome if role == "target" else None,
            )
        outcomes_by_kind = record.unseen_by_kind.get(role, {})
        if 1 < len(outcomes_by_kind) <= _MAX_KIND_ROWS:
            for kind, outcome in outcomes_by_kind.items():
                yield role, f"unseen: {kind}", outcome, None
        generated_outcome = record.generated_outcomes.get(role)
        if generated_outcome and generated_outcome.known:
            yield role, "generated", generated_outcome, None
        if role == "target" and record.earlier:
            yield role, "earlier", record.earlier, None


def _create_count_cell(outcome: EditOutcome | None) -> TableCell:
    if not outcome or not outcome.known:
        return None
    return CompositeCell("{} of {}", [outcome.passed, outcome.known])


def _describe_skipped(records: Mapping[str, RunRecord]) -> str:
    """Return a sentence on the known unseen targets without a verdict, or '' if there are none."""
    outcomes = (record.get_outcome("target", "test") for record in records.values())
    counts = {outcome.skipped for outcome in outcomes if outcome}
    if not any(counts):
        return ""
    qualifier = "up to " if len(counts) > 1 else ""
    return f"--max-unseen skipped {qualifier}{format_count(max(counts), 'known unseen target')}."
