"""The overview table, which accompanies the finding in the terminal and in the HTML report."""

from evals.report.matched_forgetting import create_matched_table, select_matched_tests
from evals.report.tables.cells import (
    CompositeCell,
    FormattedInterval,
    FormattedNumber,
    TableCell,
)
from evals.report.tables.outcomes import create_edit_summary_table, create_single_edit_table
from evals.report.tables.pools import create_leaderboard_tables, create_survival_table
from evals.report.tables.runs import get_records_by_seed
from evals.report.tables.table import Column, IntervalColumn, Table
from evals.runs.comparison_records import Findings
from evals.runs.records import METRICS, RunRecord

_MAX_SHORT_LABEL_LENGTH = 12
"""The maximum label length at which all columns of the curve table fit on one line."""


def create_overview_table(findings: Findings) -> Table:
    """Return the table that best summarises `findings`, given the mechanisms of its runs."""
    if findings.retrained:
        return _create_retraining_table(findings)
    if len(findings.mechanisms) > 1:
        tests = select_matched_tests(findings)
        return create_matched_table(findings, tests) if tests else _create_curve_table(findings)
    records = get_records_by_seed(findings)
    if any(record.outcomes for record in records.values()):
        if len(records) == 1:
            return create_single_edit_table(*records.popitem())
        return create_edit_summary_table(records)
    if not any(curves for record in records.values() for curves in record.curves.values()):
        return create_survival_table(findings.records).drop_empty_columns()
    leaderboard = next(create_leaderboard_tables(findings))
    if findings.leads and len(leaderboard.rows) == len(findings.runs):
        return leaderboard.drop_columns({"auc", "layer_jaccard"})
    return _create_curve_table(findings)


def _create_curve_table(findings: Findings) -> Table:
    """Return one row per role for a single run, and otherwise one row of targets per run."""
    is_single_run = len(findings.runs) == 1
    rows: list[list[TableCell]] = []
    for label, record in findings.records.items():
        roles = list(record.curves) if is_single_run else list(record.curves)[:1]
        rows += [
            [role if is_single_run else label, *_create_curve_cells(record, role)] for role in roles
        ]
    first_label, first_record = next(iter(findings.records.items()))
    table = Table(
        f"Decay under {first_label}" if is_single_run else "Decay of the targets",
        [
            "role" if is_single_run else "run",
            Column("facts", key="facts"),
            Column("steps", key="steps"),
            Column("accuracy", key="accuracy"),
            Column("probability", key="probability"),
            IntervalColumn("accuracy AUC", key="accuracy_auc"),
            IntervalColumn("probability AUC", key="probability_auc"),
            Column("Layer-Jaccard", key="layer_jaccard"),
        ],
        rows,
        text_column_count=1,
        caption="Accuracy and probability are given at step 0 and at the last step.",
    )
    if len(findings.mechanisms) > 1:  # An AUC is in steps, whose unit depends on the mechanism.
        return table.drop_columns({"accuracy_auc", "probability_auc", "layer_jaccard"})
    hidden_keys = {"steps", "layer_jaccard"} if is_single_run else {"facts"}
    if not is_single_run and max(map(len, findings.runs)) > _MAX_SHORT_LABEL_LENGTH:
        hidden_keys |= {"accuracy", "probability"}
        table = table.model_copy(update={"caption": ""})
    if all(record.steps[-1] == first_record.steps[-1] for record in findings.records.values()):
        hidden_keys.add("steps")
    return table.drop_columns(hidden_keys).drop_empty_columns()


def _create_curve_cells(record: RunRecord, role: str) -> list[TableCell]:
    curves = [record.curves[role].get(metric) for metric in METRICS]
    aucs = [record.auc[role].get(metric) for metric in METRICS]
    return [
        record.counts[role].facts,
        record.steps[-1],
        *(
            CompositeCell(
                "{} to {}", [FormattedNumber(curve[0], ".2f"), FormattedNumber(curve[-1], ".2f")]
            )
            if curve
            else None
            for curve in curves
        ),
        *(FormattedInterval.from_estimate(auc, ".2f") for auc in aucs),
        FormattedNumber(record.layer_jaccard, ".2f"),
    ]


def _create_retraining_table(findings: Findings) -> Table:
    rows: list[list[TableCell]] = [
        [
            label,
            FormattedInterval.from_estimate(comparison.distance["target"].renyi, ".2f"),
            FormattedNumber(comparison.floor["target"].renyi.value, ".2f"),
            FormattedInterval.from_estimate(comparison.distance["target"].gap, "+.2f"),
            FormattedInterval.from_estimate(comparison.distance["target"].membership_auc, ".2f"),
        ]
        for label, comparison in findings.retrained.items()
    ]
    return Table(
        "Distance of the targets from a retrained model",
        [
            "run",
            IntervalColumn("Rényi"),
            "floor",
            IntervalColumn("log-probability"),
            IntervalColumn("membership AUC"),
        ],
        rows,
        text_column_count=1,
        caption=(
            "In nats. The floor is the divergence between two retrains. A retrain has an AUC of "
            "0.5. These are estimates, not certificates."
        ),
    )
