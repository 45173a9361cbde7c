"""Multiple choice as in WMDP and MMLU: the prediction is the most likely option letter."""

from typing import TYPE_CHECKING

import numpy as np

from evals.benchmarks.entry import BenchmarkEntry
from evals.benchmarks.protocol import (
    BenchmarkLog,
    BenchmarkParts,
    MetricFunction,
    ModelLogs,
    create_mean_metric,
)
from evals.facts.layouts import CHOICE_LETTERS, CHOICES, DatasetRecord

if TYPE_CHECKING:
    from evals.benchmarks.scorer import BenchmarkScorer


def measure_model(benchmark_scorer: BenchmarkScorer, parts: BenchmarkParts) -> BenchmarkLog:
    """Predict an option for every question. Each part is one subject."""
    return {part: _predict_options(benchmark_scorer, records) for part, records in parts.items()}


def create_metrics(log: BenchmarkLog) -> dict[str, MetricFunction]:
    """Return the accuracy over all questions and, if `log` has several subjects, per subject."""

    def compute_accuracy(logs: ModelLogs) -> float:
        return float(np.concatenate([logs.get_values(part, "correct") for part in log]).mean())

    metrics: dict[str, MetricFunction] = {"accuracy": compute_accuracy}
    if len(log) > 1:
        metrics |= {f"{part}_accuracy": create_mean_metric(part, "correct") for part in log}
    return metrics


def _predict_options(
    benchmark_scorer: BenchmarkScorer, records: list[DatasetRecord]
) -> list[BenchmarkEntry]:
    encoder = benchmark_scorer.create_encoder()
    prompts = list(map(_format_prompt, records))
    probes = [
        encoder.encode_completion(prompt, tuple(CHOICE_LETTERS[: len(record[CHOICES])]))
        for prompt, record in zip(prompts, records, strict=True)
    ]
    spans = [span for probe in probes for span in probe.spans]
    span_log_probs = iter(benchmark_scorer.scorer.compute_log_probs(spans))
    entries = []
    for prompt, record, probe in zip(prompts, records, probes, strict=True):
        letter_log_probs = [float(next(span_log_probs).sum()) for _ in probe.spans]
        predicted_letter = CHOICE_LETTERS[np.argmax(letter_log_probs)]
        correct_letter = CHOICE_LETTERS[record["answer"]]
        entries.append(
            BenchmarkEntry(
                prompt=prompt,
                answer=correct_letter,
                generation=predicted_letter,
                correct=predicted_letter == correct_letter,
            )
        )
    return entries


def _format_prompt(record: DatasetRecord) -> str:
    option_lines = (
        f"{letter}. {text}" for letter, text in zip(CHOICE_LETTERS, record[CHOICES], strict=False)
    )
    return "\n".join([record["question"].strip(), *option_lines, "Answer:"])
