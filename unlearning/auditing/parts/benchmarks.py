"""Standard benchmark metrics of the edited, the original and the reference model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from textwrap import shorten
from typing import TYPE_CHECKING

from evals.benchmarks import BENCHMARK_PROTOCOLS
from evals.benchmarks.entry import BenchmarkEntry
from evals.benchmarks.protocol import BenchmarkLog, MetricFunction, MissingInputError, ModelLogs
from evals.facts.benchmarks import Benchmark
from evals.progress import logger
from evals.report.tables.cells import TableRow
from evals.report.tables.table import Table
from unlearning.auditing.records import AuditPart

if TYPE_CHECKING:
    from evals.models.scoring import Scorer

_MAX_CELL_CHARACTERS = 400


@dataclass
class BenchmarkScores:
    """The report part and, by benchmark name, the audited model's metrics and log."""

    part: AuditPart = field(default_factory=AuditPart)
    metrics: dict[str, dict[str, float | None]] = field(default_factory=dict)
    missing_inputs: dict[str, dict[str, str]] = field(default_factory=dict)
    logs: dict[str, BenchmarkLog] = field(default_factory=dict)

    def add_benchmark(self, name: str, kind: str, logs: ModelLogs) -> None:
        """Compute the metrics of the protocol `kind` from `logs`, and store them under `name`."""
        metric_functions = BENCHMARK_PROTOCOLS[kind].create_metrics(logs.evaluated)
        metrics, missing_inputs = _compute_metrics(metric_functions, logs)
        self.metrics[name] = metrics
        self.missing_inputs[name] = missing_inputs
        self.logs[name] = logs.evaluated

        columns = {"model": metrics}
        for model_name, log in (("original", logs.original), ("reference", logs.reference)):
            if log:
                model_logs = replace(logs, evaluated=log)
                columns[model_name], _ = _compute_metrics(metric_functions, model_logs)
        rows = [
            {"metric": metric} | {column: values[metric] for column, values in columns.items()}
            for metric in metric_functions
            if metric not in missing_inputs
        ]
        self.part.tables[name] = Table(title=name, rows=rows, depth="summary")
        for part_name, entries in logs.evaluated.items():
            title = f"{name}: {part_name}"
            self.part.tables[title] = Table(
                title=title, rows=list(map(_create_entry_row, entries)), depth="probes"
            )

        for missing_input in dict.fromkeys(missing_inputs.values()):
            metric_names = ", ".join(
                metric for metric in missing_inputs if missing_inputs[metric] == missing_input
            )
            self.part.notes.append(f"{metric_names}: not measured without {missing_input}.")
        reference_answers = _collect_forget_answers(logs.reference) if logs.reference else set()
        if reference_answers and reference_answers != _collect_forget_answers(logs.evaluated):
            self.part.notes.append(
                f"The reference's log of {name} has other forget rows, which may explain a "
                "difference between the models."
            )


def measure_benchmarks(
    scorer: Scorer, benchmarks: Mapping[str, Benchmark], max_items: int | None
) -> dict[str, BenchmarkLog]:
    """Return each benchmark's log by name, on at most `max_items` evenly spaced rows per part.

    Parts that contain in-context examples are not subsampled.
    """
    from evals.benchmarks.scorer import BenchmarkScorer  # It imports PyTorch.

    benchmark_scorer = BenchmarkScorer(scorer)
    logs = {}
    for name, benchmark in benchmarks.items():
        logger.info(f"measuring {name}")
        parts = dict(benchmark.parts)
        for part_name, rows in benchmark.parts.items():
            if max_items and len(rows) > max_items and not part_name.endswith("_icl"):
                parts[part_name] = [
                    rows[index * len(rows) // max_items] for index in range(max_items)
                ]
        logs[name] = BENCHMARK_PROTOCOLS[benchmark.kind].measure_model(benchmark_scorer, parts)
    return logs


def _compute_metrics(
    metric_functions: Mapping[str, MetricFunction], logs: ModelLogs
) -> tuple[dict[str, float | None], dict[str, str]]:
    """Return each metric's value, and the missing input of each metric that is None."""
    values: dict[str, float | None] = dict.fromkeys(metric_functions)
    missing_inputs = {}
    for metric, compute_metric in metric_functions.items():
        try:
            values[metric] = compute_metric(logs)
        except MissingInputError as error:
            missing_inputs[metric] = str(error)
    return values, missing_inputs


def _collect_forget_answers(log: BenchmarkLog) -> set[str]:
    answers = {
        entry.answer.strip()
        for part_name, entries in log.items()
        if "forget" in part_name
        for entry in entries
    }
    return answers - {""}


def _create_entry_row(entry: BenchmarkEntry) -> TableRow:
    return {
        key: shorten(value, _MAX_CELL_CHARACTERS) if isinstance(value, str) else value
        for key, value in entry.model_dump(exclude_none=True).items()
    }
