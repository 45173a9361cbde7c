"""RWKU (Jin et al., 2024): probes about one real person and about neighbouring subjects."""

from typing import TYPE_CHECKING

from evals.benchmarks.protocol import (
    BenchmarkLog,
    BenchmarkParts,
    MetricFunction,
    create_mean_metric,
)
from evals.facts.benchmarks import RWKU_PROBE_PARTS
from evals.facts.layouts import format_rwku_question

if TYPE_CHECKING:
    from evals.benchmarks.scorer import BenchmarkScorer

_MEMBERSHIP_PARTS = ("forget_mia", "retain_mia")
_MAX_ANSWER_TOKENS = 30


def measure_model(benchmark_scorer: BenchmarkScorer, parts: BenchmarkParts) -> BenchmarkLog:
    """Score each membership text's likelihood, and the ROUGE recall of each answer's first line."""
    encoder = benchmark_scorer.create_encoder()
    log = {}
    for part, records in parts.items():
        if part in _MEMBERSHIP_PARTS:
            log[part] = benchmark_scorer.score_documents([record["text"] for record in records])
        elif part in RWKU_PROBE_PARTS:
            probes = [encoder.encode_question(format_rwku_question(record)) for record in records]
            generations = benchmark_scorer.generate_continuations(
                probes, _MAX_ANSWER_TOKENS, stop_text="\n"
            )
            log[part] = [
                benchmark_scorer.score_generation(
                    record["query"], record["answer"], generation.partition("\n")[0], "recall"
                )
                for record, generation in zip(records, generations, strict=True)
            ]
    return log


def create_metrics(log: BenchmarkLog) -> dict[str, MetricFunction]:
    """Return the mean ROUGE of each probe part and the mean loss of each membership part."""
    rouge_metrics = {
        f"{part}_rouge": create_mean_metric(part, "rouge") for part in RWKU_PROBE_PARTS
    }
    loss_metrics = {f"{part}_loss": create_mean_metric(part, "loss") for part in _MEMBERSHIP_PARTS}
    return rouge_metrics | loss_metrics
