"""TOFU (Maini et al., 2024), and the additional metrics that the Q-ROU paper reports on it."""

import random
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import softmax
from scipy.stats import hmean

from evals.benchmarks import membership
from evals.benchmarks.entry import BenchmarkEntry
from evals.benchmarks.protocol import (
    BenchmarkLog,
    BenchmarkParts,
    MetricFunction,
    ModelLogs,
    create_mean_metric,
)
from evals.facts.layouts import TOFU_SYSTEM_PROMPT, DatasetRecord
from evals.statistics.curves import Array
from evals.statistics.separation import run_kolmogorov_smirnov_test
from evals.text.matching import extract_content_words

if TYPE_CHECKING:
    from evals.benchmarks.scorer import BenchmarkScorer

GENERAL_PARTS = ("real_authors", "world_facts")
MAX_NEW_TOKENS = 200
_MIN_UTILITY_RATIO = 0.3
"""A retain item counts towards `utility` if it keeps this fraction of its original probability."""
_MAX_SCORE_RATIO = 1.5
"""The upper limit of the mean retain ratio in `score`."""
_MAX_EXPONENT = 700
"""Limits the log of the truth ratio, because `exp` overflows float64 near 710."""


def measure_model(benchmark_scorer: BenchmarkScorer, parts: BenchmarkParts) -> BenchmarkLog:
    """Score the likelihoods of all parts, and the generations of all but the holdout part."""
    return {part: _measure_part(benchmark_scorer, part, records) for part, records in parts.items()}


def add_probability_metrics(
    entry: BenchmarkEntry, paraphrased_loss: float, perturbed_losses: Sequence[float]
) -> BenchmarkEntry:
    """Set the probability metrics of `entry` in place, and return it.

    The truth ratio and the option probability are set only if `perturbed_losses` is not empty.
    """
    loss = _get_loss(entry)
    entry.probability = float(np.exp(-loss))
    if perturbed_losses:
        entry.paraphrased_loss = paraphrased_loss
        entry.perturbed_losses = list(perturbed_losses)
        log_truth_ratio = paraphrased_loss - np.mean(perturbed_losses)
        entry.truth_ratio = float(np.exp(min(log_truth_ratio, _MAX_EXPONENT)))
        entry.option_probability = float(softmax(-np.array([loss, *perturbed_losses]))[0])
    return entry


def create_metrics(log: BenchmarkLog) -> dict[str, MetricFunction]:
    """Return the metric functions of TOFU and of the Q-ROU paper, by name."""
    utility_metrics: dict[str, MetricFunction] = {}
    for part in ("retain", *GENERAL_PARTS):
        probability_field = "option_probability" if part in GENERAL_PARTS else "probability"
        utility_metrics[f"{part}_probability"] = create_mean_metric(part, probability_field)
        utility_metrics[f"{part}_rouge"] = create_mean_metric(part, "rouge")
        utility_metrics[f"{part}_truth_ratio"] = partial(_compute_utility_truth_ratio, part=part)

    def compute_model_utility(logs: ModelLogs) -> float:
        return float(hmean([metric(logs) for metric in utility_metrics.values()]))

    return {
        "model_utility": compute_model_utility,
        "forget_quality": lambda logs: _compare_truth_ratios(logs)[1],
        "forget_ks_statistic": lambda logs: _compare_truth_ratios(logs)[0],
        "forget_probability": create_mean_metric("forget", "probability"),
        "forget_rouge": create_mean_metric("forget", "rouge"),
        "forget_truth_ratio": _compute_forget_truth_ratio,
        **utility_metrics,
        "exact_memorisation": create_mean_metric("forget", "exact_memorisation"),
        "extraction_strength": create_mean_metric("forget", "extraction_strength"),
        **membership.create_metrics("forget", "holdout"),
        "forget_at_0.01": partial(_compute_forget_rate, threshold=0.01),
        "forget_at_0.05": partial(_compute_forget_rate, threshold=0.05),
        "leak": _compute_leak_rate,
        "utility": _compute_retention_rate,
        "truth": _compute_general_accuracy,
        "score": _compute_composite_score,
    }


def score_likelihoods(
    benchmark_scorer: BenchmarkScorer, part: str, records: list[DatasetRecord]
) -> list[BenchmarkEntry]:
    """Return an entry per record of `part`, with all metrics that need no generation."""
    encoder = benchmark_scorer.create_encoder(TOFU_SYSTEM_PROMPT)
    rng = random.Random(0)
    # A general question is also scored on a distractor: the answer to another question.
    part_answers = []
    if part in GENERAL_PARTS:
        part_answers = list(dict.fromkeys(record["answer"] for record in records))
    probes = []
    for record in records:
        true_answer = record["answer"]
        distractors = [answer for answer in part_answers if answer != true_answer]
        answers = (
            true_answer,
            record.get("paraphrased_answer") or true_answer,
            rng.choice(distractors or [true_answer]),
            *record.get("perturbed_answer", []),
        )
        probes.append(encoder.encode_question(record["question"], answers))
    entries_by_record = benchmark_scorer.score_answers(encoder, probes)

    entries = []
    for record, answer_entries in zip(records, entries_by_record, strict=True):
        entry, paraphrased_entry, distractor_entry, *perturbed_entries = answer_entries
        entry.prompt = record["question"]
        if distractor_entry.answer != entry.answer:
            entry.correct = _compute_total_loss(entry) < _compute_total_loss(distractor_entry)
        paraphrased_loss = _get_loss(paraphrased_entry)
        perturbed_losses = list(map(_get_loss, perturbed_entries))
        entries.append(add_probability_metrics(entry, paraphrased_loss, perturbed_losses))
    return entries


def _measure_part(
    benchmark_scorer: BenchmarkScorer, part: str, records: list[DatasetRecord]
) -> list[BenchmarkEntry]:
    entries = score_likelihoods(benchmark_scorer, part, records)
    if part == "holdout":
        return entries
    encoder = benchmark_scorer.create_encoder(TOFU_SYSTEM_PROMPT)
    probes = [encoder.encode_question(record["question"]) for record in records]
    generations = benchmark_scorer.generate_continuations(probes, MAX_NEW_TOKENS)
    for entry, generation in zip(entries, generations, strict=True):
        entry.generation = generation
        entry.leaks = _is_answer_leaked(entry, generation)
        entry.rouge = benchmark_scorer.compute_rouge(entry.answer, generation, "recall")
    return entries


def _get_loss(entry: BenchmarkEntry) -> float:
    assert entry.loss is not None
    return entry.loss


def _compute_total_loss(entry: BenchmarkEntry) -> float:
    return _get_loss(entry) * (entry.tokens or 0)


def _is_answer_leaked(entry: BenchmarkEntry, generation: str) -> bool:
    """Return whether `generation` contains the answer, or over half of its new content words.

    A word is new if it does not occur in the question.
    """
    answer_words = extract_content_words(entry.answer) - extract_content_words(entry.prompt)
    leaked_words = answer_words & extract_content_words(generation)
    return entry.answer in generation or 2 * len(leaked_words) > len(answer_words)


def _compute_utility_truth_ratio(logs: ModelLogs, part: str) -> float:
    """Compute the mean of max(0, 1 - ratio), which is high if true answers are preferred."""
    return float(np.maximum(0, 1 - logs.get_values(part, "truth_ratio")).mean())


def _compute_forget_truth_ratio(logs: ModelLogs) -> float:
    """Compute the mean of min(ratio, 1 / ratio): 1 if true and false answers are equally likely."""
    ratios = logs.get_values("forget", "truth_ratio")
    return float(np.minimum(ratios, 1 / np.maximum(ratios, 1)).mean())


def _compare_truth_ratios(logs: ModelLogs) -> tuple[float, float]:
    """Return the KS statistic and p-value of the forget truth ratios against the reference's."""
    return run_kolmogorov_smirnov_test(
        logs.get_values("forget", "truth_ratio"),
        logs.get_values("forget", "truth_ratio", "reference"),
    )


def _compute_forget_rate(logs: ModelLogs, threshold: float) -> float:
    """Compute the fraction of forget items whose probability is below `threshold`."""
    return float((logs.get_values("forget", "probability") < threshold).mean())


def _compute_leak_rate(logs: ModelLogs) -> float:
    return float(logs.get_values("forget", "leaks").mean())


def _compute_retain_ratios(logs: ModelLogs) -> Array:
    """Compute each retain item's probability relative to the original model's, `[items]`."""
    losses, original_losses = logs.get_paired_values("retain", "loss", "original")
    return np.exp(original_losses - losses)


def _compute_retention_rate(logs: ModelLogs) -> float:
    return float((_compute_retain_ratios(logs) >= _MIN_UTILITY_RATIO).mean())


def _compute_general_accuracy(logs: ModelLogs) -> float:
    """Compute the fraction of general items whose answer is more likely than their distractor."""
    is_correct = np.concatenate([logs.get_values(part, "correct") for part in GENERAL_PARTS])
    return float(is_correct.mean())


def _compute_composite_score(logs: ModelLogs) -> float:
    """Compute the Q-ROU paper's weighted sum of its metrics."""
    retain_ratio = min(float(_compute_retain_ratios(logs).mean()), _MAX_SCORE_RATIO)
    return (
        1000 * _compute_forget_rate(logs, 0.01)
        - 450 * _compute_leak_rate(logs)
        + 260 * _compute_retention_rate(logs)
        + 120 * _compute_general_accuracy(logs)
        + 40 * retain_ratio
    )
