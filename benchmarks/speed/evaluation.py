"""The evaluation workload: TOFU's likelihood and membership metrics on forget and holdout rows."""

from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.plain.evaluation import compute_baseline_metrics
from benchmarks.speed.workload import TimingResult, measure_runtime
from evals.benchmarks import tofu
from evals.benchmarks.scorer import BenchmarkScorer
from evals.errors import UserError
from evals.facts.benchmarks import open_benchmark
from evals.facts.layouts import TOFU_SYSTEM_PROMPT, DatasetRecord
from evals.models.loading.checkpoint import Checkpoint
from evals.models.network.decoder import Decoder
from evals.models.scoring import Scorer

_MEMBERSHIP_METRICS = ("loss", "zlib", "min_k", "min_k_plus_plus")
_FORGET_METRICS = ("probability", "exact_memorisation", "extraction_strength", "truth_ratio")
METRICS = [
    *(("holdout", name) for name in _MEMBERSHIP_METRICS),
    *(("forget", name) for name in _MEMBERSHIP_METRICS + _FORGET_METRICS),
]
"""Pairs of a dataset part and a metric name, in output order."""


@dataclass(frozen=True)
class EvaluationWorkload:
    """A `Workload` whose outputs are the per-row values of each of `METRICS`."""

    model: str | Path
    source: str
    device: str
    row_count: int = 40
    baseline_row_count: int = 40
    """The number of evenly spaced rows on which the baseline is timed."""

    def create_reduced_workload(self) -> EvaluationWorkload:
        return replace(self, row_count=1, baseline_row_count=1)

    def run_optimised(self, dtype: str) -> TimingResult:
        benchmark_scorer = self._load_scorer(dtype)
        rows_by_part = self._load_rows(self.row_count)

        def compute_metrics() -> list[float]:
            entries = {
                part: tofu.score_likelihoods(benchmark_scorer, part, rows)
                for part, rows in rows_by_part.items()
            }
            return [getattr(entry, name) for part, name in METRICS for entry in entries[part]]

        return measure_runtime(compute_metrics)

    def run_baseline(self, dtype: str) -> TimingResult:
        benchmark_scorer = self._load_scorer(dtype)
        rows_by_part = self._load_rows(self.baseline_row_count)

        def compute_metrics() -> list[float]:
            model = benchmark_scorer.scorer.decoder.model
            encoder = benchmark_scorer.create_encoder(TOFU_SYSTEM_PROMPT)
            metrics = compute_baseline_metrics(model, encoder, rows_by_part)
            return [value for key in METRICS for value in metrics[key]]

        return measure_runtime(compute_metrics, self.baseline_row_count / self.row_count)

    def _load_scorer(self, dtype: str) -> BenchmarkScorer:
        checkpoint = Checkpoint.from_name(self.model)
        decoder = Decoder.from_checkpoint(checkpoint, self.device, dtype)
        return BenchmarkScorer(Scorer(decoder, checkpoint.tokenizer))

    def _load_rows(self, row_count: int) -> dict[str, list[DatasetRecord]]:
        """Return up to `row_count` evenly spaced rows of the forget part and the holdout part."""
        benchmark = open_benchmark(self.source)
        if benchmark is None:
            raise UserError(f"{self.source} is not TOFU; pass the TOFU directory as --tofu")
        rows_by_part = {}
        for part in ("forget", "holdout"):
            rows = benchmark.parts[part]
            stride = max(1, len(rows) // row_count)
            rows_by_part[part] = rows[::stride][:row_count]
        return rows_by_part
