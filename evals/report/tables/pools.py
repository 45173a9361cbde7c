"""Report tables that apply only to runs on a memory pool."""

from collections.abc import Iterator, Mapping, Sequence

from evals.report.tables.cells import (
    CompositeCell,
    FormattedInterval,
    FormattedNumber,
    PValue,
    TableCell,
)
from evals.report.tables.table import Column, IntervalColumn, Table
from evals.runs.comparison_records import Findings, LeaderboardComparison, RetentionOverlap
from evals.runs.records import METRICS, RunRecord


def create_pool_tables(findings: Findings) -> list[Table]:
    """Return the tables of the "Pools" section, including those without rows."""
    records = {
        label: record for label, record in findings.records.items() if record.mechanism.has_pool
    }
    return [
        _create_gate_table(records),
        _create_layer_jaccard_table(records),
        create_survival_table(records),
        _create_transition_table(records),
        _create_tertile_table(records),
        _create_overlap_table(findings.overlaps),
        _create_drop_mode_table(records),
        *_create_interference_tables(records),
    ]


def create_leaderboard_tables(findings: Findings) -> Iterator[Table]:
    """Yield one leaderboard per metric, which ranks the runs of the stream protocol."""
    records = {
        label: record
        for label, record in findings.records.items()
        if record.settings.get("protocol") == "stream"
    }
    for metric in reversed(METRICS):
        tests = {(test.a, test.b): test for test in findings.leads if test.metric == metric}
        baselines = dict.fromkeys(baseline for _, baseline in tests)
        aucs = {label: record.auc["target"][metric] for label, record in records.items()}
        gains = {label: auc.above_floor or 0 for label, auc in aucs.items()}
        rows = []
        for label in sorted(gains, key=gains.__getitem__, reverse=True):
            auc = aucs[label]
            gain = FormattedInterval(gains[label], auc.above_floor_low, auc.above_floor_high)
            row: list[TableCell] = [label, FormattedNumber(auc.value), gain]
            for baseline in baselines:
                row += _create_baseline_cells(tests.get((label, baseline)))
            row.append(FormattedNumber(records[label].layer_jaccard))
            rows.append(row)
        header: list[str | Column] = [
            "run",
            Column("AUC", key="auc"),
            IntervalColumn("above the floor"),
        ]
        for baseline in baselines:
            header += [IntervalColumn(f"times {baseline}"), "p"]
        header.append(Column("Layer-Jaccard", key="layer_jaccard"))
        caption = (
            "The floor is measured on the stream's pool just before the passage is written. Tests "
            "are paired by stream, and each p is adjusted over the whole table. A ratio has no "
            "interval if the gain of its baseline may be zero."
        )
        yield Table(f"Leaderboard by {metric}", header, rows, text_column_count=1, caption=caption)


def _create_baseline_cells(test: LeaderboardComparison | None) -> list[TableCell]:
    """Return the AUC ratio and the adjusted p-value of a run against one baseline."""
    if test is None:
        return [None, None]
    return [FormattedInterval.from_estimate(test.ratio, ".2f"), PValue(test.p_adjusted)]


def _create_gate_table(records: Mapping[str, RunRecord]) -> Table:
    # Runs of the same command have identical gate records. Keying by JSON lists each once.
    gates = {
        record.gate.model_dump_json(): record.gate
        for record in records.values()
        if record.gate is not None
    }
    conditions = list(dict.fromkeys(name for gate in gates.values() for name in gate.conditions))
    rows: list[list[TableCell]] = [
        [
            metric,
            gate.facts,
            *(FormattedNumber(gate.conditions[name][metric]) for name in conditions),
        ]
        for gate in gates.values()
        for metric in METRICS
        if gate.conditions
    ]
    return Table(
        "Sanity gate, at step 0", ["metric", "facts", *conditions], rows, text_column_count=1
    )


def _create_layer_jaccard_table(records: Mapping[str, RunRecord]) -> Table:
    rows: list[list[TableCell]] = [
        [
            label,
            record.settings.get("drop"),
            record.settings.get("pool_rows"),
            FormattedNumber(record.layer_jaccard, ".4f"),
            FormattedNumber(record.layer_jaccard_chance, ".4f"),
            FormattedNumber(record.row_jaccard, ".4f"),
        ]
        for label, record in records.items()
        if record.layer_jaccard is not None
    ]
    header = ["run", "drop", "pool rows", "Layer-Jaccard", "by chance", "by row"]
    return Table("Agreement of the layers on what to evict", header, rows, text_column_count=2)


def create_survival_table(records: Mapping[str, RunRecord]) -> Table:
    """Return each run's row survival at its middle and last measured steps."""
    rows: list[list[TableCell]] = []
    for label, record in records.items():
        if not record.survival:
            continue
        accuracy = record.curves.get("target", {}).get("accuracy")
        per_layer, *other_measures = record.survival.values()
        for index in sorted({len(record.steps) // 2, len(record.steps) - 1}):
            row: list[TableCell] = [
                label,
                record.steps[index],
                FormattedNumber(accuracy[index] if accuracy else None),
                FormattedInterval(
                    per_layer.curve[index],
                    per_layer.low[index],
                    per_layer.high[index],
                    reference=per_layer.chance[index],
                ),
            ]
            for measure in other_measures:
                values = [
                    FormattedNumber(curve[index]) for curve in (measure.curve, measure.chance)
                ]
                row.append(CompositeCell("{} ({})", values))
            row.append(record.settings["at_least"])
            rows.append(row)
    return Table(
        "Rows of the written passage that survive",
        [
            "run",
            "step",
            "accuracy",
            IntervalColumn("per layer"),
            "in any layer",
            "in m or more",
            "m",
        ],
        rows,
        text_column_count=1,
        caption="In parentheses is the closed form for random eviction.",
    )


def _create_transition_table(records: Mapping[str, RunRecord]) -> Table:
    rows: list[list[TableCell]] = [
        [label, *transitions.model_dump().values()]
        for label, record in records.items()
        if (transitions := record.answer_transitions.get("target"))
    ]
    return Table(
        "Targets answered at the first and the last step",
        ["run", "robust (both)", "forgot (first)", "recovered (last)", "never"],
        rows,
        text_column_count=1,
    )


def _create_tertile_table(records: Mapping[str, RunRecord]) -> Table:
    rows: list[list[TableCell]] = [
        [
            label,
            position,
            tertile.facts,
            FormattedNumber(tertile.first),
            FormattedNumber(tertile.last),
            FormattedInterval.from_estimate(tertile.per_step),
        ]
        for label, record in records.items()
        for position, tertile in record.tertiles.items()
    ]
    header: list[str | Column] = [
        "run",
        "position",
        "facts",
        "step 0",
        "last",
        IntervalColumn("AUC per step"),
    ]
    return Table(
        "Accuracy by the answer's position in its passage", header, rows, text_column_count=2
    )


def _create_overlap_table(overlaps: Sequence[RetentionOverlap]) -> Table:
    rows: list[list[TableCell]] = [
        [
            overlap.a,
            overlap.b,
            FormattedNumber(overlap.last_step),
            FormattedNumber(overlap.all_steps),
        ]
        for overlap in overlaps
    ]
    header = ["run", "and run", "last step", "all steps"]
    return Table("Overlap of the targets retained (Jaccard)", header, rows, text_column_count=2)


def _create_drop_mode_table(records: Mapping[str, RunRecord]) -> Table:
    """Compare the pairs of runs whose results can differ only because of the `drop` setting."""
    records_by_config: dict[str, dict[str, RunRecord]] = {}
    for record in records.values():
        other_settings = {
            name: value
            for name, value in record.settings.items()
            if name not in ("drop", "out", "file")
        }
        config_key = repr((record.name, record.hashes, other_settings))
        records_by_config.setdefault(config_key, {})[record.settings.get("drop", "")] = record
    rows: list[list[TableCell]] = []
    for records_by_mode in records_by_config.values():
        per_layer_record = records_by_mode.get("per-layer")
        shared_record = records_by_mode.get("shared")
        if per_layer_record is None or shared_record is None:
            continue
        for metric, shared_auc in shared_record.auc.get("target", {}).items():
            per_layer_auc = per_layer_record.auc["target"][metric]
            rows.append([
                shared_record.name,
                metric,
                FormattedInterval.from_estimate(per_layer_auc, ".2f"),
                FormattedInterval.from_estimate(shared_auc, ".2f"),
                FormattedNumber(per_layer_auc.value - shared_auc.value, "+.2f"),
            ])  # fmt: skip
    header: list[str | Column] = [
        "policy",
        "metric",
        IntervalColumn("per-layer"),
        IntervalColumn("shared"),
        "gain",
    ]
    return Table(
        "The targets' AUC under per-layer and shared dropping", header, rows, text_column_count=2
    )


def _create_interference_tables(records: Mapping[str, RunRecord]) -> Iterator[Table]:
    """Yield one table per run. Rows are queried domains, and columns are written domains."""
    for label, record in records.items():
        domains = list(record.interference)
        rows: list[list[TableCell]] = [
            [
                f"{domain_number} {queried_domain}",
                *(
                    FormattedNumber(losses[domain].value, "+.3f") if domain in losses else None
                    for domain in domains
                ),
            ]
            for domain_number, (queried_domain, losses) in enumerate(record.interference.items(), 1)
        ]
        yield Table(
            f"Interference between domains: {label}",
            ["asked", *map(str, range(1, len(domains) + 1))],
            rows,
            text_column_count=1,
            caption=(
                "The probability that a row's answers lost while the column's domain was written."
            ),
        )
