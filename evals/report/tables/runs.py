"""The sections, tables and notes of a report, for both the terminal and the HTML page."""

from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum

from evals.report.tables.cells import (
    CompositeCell,
    FormattedInterval,
    FormattedNumber,
    PValue,
    TableCell,
)
from evals.report.tables.formatting import MISSING_VALUE_TEXT
from evals.report.tables.outcomes import create_outcome_tables
from evals.report.tables.pools import create_leaderboard_tables, create_pool_tables
from evals.report.tables.table import Column, IntervalColumn, Table
from evals.report.tables.targets import create_retraining_tables, create_tradeoff_tables
from evals.report.tables.verdicts import create_verdict_tables, iterate_generated_probe_notes
from evals.runs.comparison_records import AucComparison, Findings
from evals.runs.records import METRICS, Run, RunRecord
from evals.statistics.inference import ALPHA, compute_detectable_unpaired_gap
from evals.text.matching import WHOLE_WORDS


class ReportSection(StrEnum):
    """A section of the report. Its value is its heading."""

    VERDICTS = "Verdicts"
    LEADERBOARD = "Leaderboard"
    CURVES = "Curves"
    RETRAINING = "Against retraining"
    TRADEOFF = "Trade-off"
    TESTS = "Tests"
    POOLS = "Pools"
    EDITS = "Edits"


def create_report_sections(findings: Findings) -> dict[ReportSection, list[Table]]:
    """Return the tables that have rows, by section. A section's list may be empty."""
    records = findings.records
    seed_records = get_records_by_seed(findings)
    if findings.comparisons:
        test_table = _create_auc_test_table(findings.comparisons)
    else:
        test_table = _create_power_table(records)
    tables_by_section = {
        ReportSection.VERDICTS: create_verdict_tables(_get_runs_by_seed(findings)),
        ReportSection.LEADERBOARD: list(create_leaderboard_tables(findings)),
        ReportSection.CURVES: [*_create_decay_tables(records), _create_seed_table(findings)],
        ReportSection.RETRAINING: create_retraining_tables(findings.retrained),
        ReportSection.TRADEOFF: create_tradeoff_tables(findings),
        ReportSection.TESTS: [test_table],
        ReportSection.POOLS: create_pool_tables(findings),
        ReportSection.EDITS: [
            *create_outcome_tables(seed_records),
            _create_health_table(seed_records),
        ],
    }
    return {
        section: [table for table in tables if table.rows]
        for section, tables in tables_by_section.items()
    }


def get_records_by_seed(findings: Findings) -> dict[str, RunRecord]:
    """Return the records by label, with a pooled run replaced by the runs of its seeds."""
    return {label: run.record for label, run in _get_runs_by_seed(findings).items()}


def _get_runs_by_seed(findings: Findings) -> dict[str, Run]:
    return {
        f"{label}, seed {seed}" if run.seed_runs else label: seed_run
        for label, run in findings.runs.items()
        for seed, seed_run in run.runs_by_seed.items()
    }


def collect_report_notes(findings: Findings) -> list[str]:
    """Return the notes on the comparison, then on particular runs, then on all runs."""
    labels_by_note: dict[str, list[str]] = {}
    for label, run in findings.runs.items():
        for note in [*_iterate_run_notes(run.record), *iterate_generated_probe_notes(run)]:
            labels_by_note.setdefault(note, []).append(label)
    specific_notes = []
    common_notes = []
    for note, labels in labels_by_note.items():
        if 1 < len(labels) == len(findings.runs):
            common_notes.append(note)
        else:
            specific_notes.append(f"{', '.join(labels)}: {note}")
    return findings.notes + specific_notes + common_notes


def _iterate_run_notes(record: RunRecord) -> Iterator[str]:
    yield from (f"FAILED. {failure}" for failure in record.failures)
    if record.dead_signal:
        yield (
            "Dead signal: under other random draws, its evictions overlap only at chance level. "
            "Its scores carry no information, so the run is equivalent to a random baseline."
        )
    if record.gate and record.gate.status == "skipped":
        yield "The sanity gate was skipped."
    if record.scoring != WHOLE_WORDS:
        yield f"Accuracy is scored by the {record.scoring} rule."
    yield from record.notes


def _create_decay_tables(records: Mapping[str, RunRecord]) -> Iterator[Table]:
    """Yield one table per metric, which summarises the curve of each role and run."""
    header: list[str | Column] = [
        "role",
        "run",
        "facts",
        "before",
        "step 0",
        "last",
        "steps",
        IntervalColumn("AUC"),
        "per step",
        "half-life",
    ]
    roles = dict.fromkeys(role for record in records.values() for role in record.curves)
    for metric in METRICS:
        rows: list[list[TableCell]] = []
        for role in roles:
            for label, record in records.items():
                if metric not in record.curves.get(role, {}):
                    continue
                curve = record.curves[role][metric]
                auc = record.auc[role][metric]
                rows.append([
                    role,
                    label,
                    record.counts[role].facts,
                    *map(FormattedNumber, (record.before[role].get(metric), curve[0], curve[-1])),
                    record.steps[-1],
                    FormattedInterval.from_estimate(auc, ".2f"),
                    FormattedNumber(auc.per_step),
                    FormattedNumber(record.half_life[role][metric], ".1f"),
                ])  # fmt: skip
        yield Table(metric.capitalize(), header, rows, text_column_count=2)


def _create_seed_table(findings: Findings) -> Table:
    """Return one row for each seed of each pooled run."""
    rows: list[list[TableCell]] = []
    for label, run in findings.runs.items():
        for seed, seed_run in run.seed_runs.items():
            aucs = seed_run.record.auc.get("target", {})
            values = [aucs[metric].per_step if metric in aucs else None for metric in METRICS]
            rows.append([label, seed, seed_run.record.status, *map(FormattedNumber, values)])
    header = ["run", "seed", "status", *METRICS]
    return Table("The targets' AUC per step, by seed", header, rows, text_column_count=3)


def _create_health_table(records: Mapping[str, RunRecord]) -> Table:
    rows: list[list[TableCell]] = []
    for label, record in records.items():
        if record.health:
            before = record.health["before"]
            after = record.health["after"]
            perplexities = [FormattedNumber(health.perplexity, ".4g") for health in (before, after)]
            degenerate_counts = [before.degenerate, after.degenerate]
            rows.append([
                label,
                record.status,
                FormattedNumber(record.weights_changed, ","),
                CompositeCell("{} to {}", perplexities),
                CompositeCell("{} to {} of {}", [*degenerate_counts, after.generations]),
            ])  # fmt: skip
    header = ["run", "status", "weights changed", "perplexity", "degenerate generations"]
    return Table("Its health, before and after", header, rows, text_column_count=2)


def _create_auc_test_table(comparisons: Sequence[AucComparison]) -> Table:
    rows: list[list[TableCell]] = [
        [
            test.role,
            test.metric,
            f"{test.a} - {test.b}",
            "paired" if test.paired else "unpaired",
            FormattedInterval(test.delta, test.low, test.high, "+.3f"),
            FormattedNumber(test.p, ".4f"),
            PValue(test.p_adjusted),
            FormattedNumber(test.detectable),
            FormattedNumber(test.groups_needed, ","),
        ]
        for test in comparisons
    ]
    correction = comparisons[0].correction.capitalize()
    header: list[str | Column] = ["role", "metric", "runs", "test", IntervalColumn("delta"), "p"]
    header += [f"p {correction}", "detectable", "needs"]
    caption = (
        f"* adjusted p under {ALPHA}. 'detectable' is the difference that the test detects with "
        f"80% power ({MISSING_VALUE_TEXT} with too few groups or zero variance); 'needs' is the "
        "number of groups required to detect the observed difference."
    )
    return Table("Differences in AUC per step", header, rows, text_column_count=4, caption=caption)


def _create_power_table(records: Mapping[str, RunRecord]) -> Table:
    """Return each run's minimum detectable difference, derived from its AUC interval."""
    rows: list[list[TableCell]] = [
        [
            label,
            metric,
            record.counts["target"].groups,
            FormattedNumber(compute_detectable_unpaired_gap(auc.low, auc.high) / record.steps[-1]),
        ]
        for label, record in records.items()
        for metric, auc in record.auc.get("target", {}).items()
        if auc.low is not None and auc.high is not None and auc.low < auc.high
    ]
    header = ["run", "metric", "groups", "detectable"]
    caption = (
        "The difference in the targets' AUC per step that an unpaired test against a run of the "
        "same size and variance detects with 80% power. A paired test usually detects a smaller "
        "difference."
    )
    return Table("Power", header, rows, text_column_count=2, caption=caption)
