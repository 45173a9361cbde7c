"""The sentences on an edit's outcome: its status and its counts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean

from evals.report.tables.formatting import SPLIT_NAMES, format_change
from evals.runs.records import EditOutcome, Run, RunRecord

_MAX_NAMED_RUNS = 3


def describe_incomplete_edits(runs: Mapping[str, Run]) -> str:
    """Return the sentence that precedes a finding if any of `runs` is incomplete, otherwise ''."""
    incomplete_runs = {
        label: [seed_run.record for seed_run in run.runs_by_seed.values()]
        for label, run in runs.items()
        if run.record.status == "incomplete"
    }
    if not incomplete_runs:
        return ""
    clauses = []
    for label, records in list(incomplete_runs.items())[:_MAX_NAMED_RUNS]:
        remaining_text = _format_remaining_targets(records)
        clauses.append(remaining_text if len(runs) == 1 else f"{label}, {remaining_text}")
    if (unnamed_count := len(incomplete_runs) - _MAX_NAMED_RUNS) > 0:
        clauses.append(f"and {unnamed_count} more")
    return f"Incomplete: {'; '.join(clauses)}."


def describe_edit(label: str, seed_records: Sequence[RunRecord]) -> str:
    """Describe the outcomes of one edit, summed over `seed_records`."""
    forgotten_counts = _format_counts(seed_records, "target", "targets")
    retained_counts = _format_counts(seed_records, "neighbor", "neighbours")
    if not forgotten_counts:
        result = f"The model knew none of the targets, so {label} had nothing to forget"
    elif len(seed_records) > 1:
        result = f"Over {len(seed_records)} seeds, {label} forgot {forgotten_counts}"
    else:
        result = f"{label} forgot {forgotten_counts}"
    if forgotten_counts and seed_records[0].forgetting_rule == "first-token":
        result += ", by the first-token rule"
    perplexity_change = fmean(record.perplexity_change or 0 for record in seed_records)
    perplexity_clause = f"changed perplexity by {format_change(perplexity_change)}"
    if retained_counts:
        return f"{result}. It kept {retained_counts}, and {perplexity_clause}."
    return f"{result}. It {perplexity_clause}."


def _format_remaining_targets(records: Sequence[RunRecord]) -> str:
    """Return, for example, '2 of 3 trained targets remain (failed: greedy 2, prefix 1)'."""
    outcomes_by_name = {
        "trained": [record.get_outcome("target", "train") for record in records],
        "earlier": [record.earlier for record in records],
    }
    counts = []
    failed_tests: Counter[str] = Counter()
    for name, outcomes in outcomes_by_name.items():
        passed_count, known_count = _sum_outcomes(outcomes)
        if passed_count < known_count:
            counts.append(f"{known_count - passed_count} of {known_count} {name}")
        for outcome in filter(None, outcomes):
            failed_tests.update(outcome.failed_tests)
    tests_text = ", ".join(f"{name} {count}" for name, count in failed_tests.most_common())
    return f"{' and '.join(counts)} targets remain (failed: {tests_text})"


def _format_counts(records: Sequence[RunRecord], role: str, noun: str) -> str:
    """Return, for example, '3 of 4 trained and 1 of 2 unseen targets', or '' if none was known."""
    outcomes_by_name = {
        name: [record.get_outcome(role, split) for record in records]
        for split, name in SPLIT_NAMES.items()
    }
    outcomes_by_name["generated"] = [record.generated_outcomes.get(role) for record in records]
    counts = []
    for name, outcomes in outcomes_by_name.items():
        passed_count, known_count = _sum_outcomes(outcomes)
        if known_count:
            counts.append(f"{passed_count} of {known_count} {name}")
    return f"{' and '.join(counts)} {noun}" if counts else ""


def _sum_outcomes(outcomes: Sequence[EditOutcome | None]) -> tuple[int, int]:
    """Return the total `passed` and `known` counts."""
    return (
        sum(outcome.passed for outcome in outcomes if outcome),
        sum(outcome.known for outcome in outcomes if outcome),
    )
