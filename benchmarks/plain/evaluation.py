"""TOFU's likelihood and membership metrics, with separate padded forward passes per metric."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks.plain.batches import PaddedBatch
from evals.benchmarks.scorer import MIN_K_FRACTION
from evals.facts.layouts import DatasetRecord
from evals.models.encoding import Encoder

BATCH_SIZE = 8

type AnswerMetric = Callable[[Tensor, Tensor, str], Tensor]
"""Maps an answer's log-probabilities `[tokens, vocabulary]`, ids `[tokens]` and text to a scalar.

The tokens include the end-of-turn token.
"""


def _gather_log_probs(log_probs: Tensor, ids: Tensor) -> Tensor:
    return log_probs.gather(1, ids[:, None])[:, 0]


def _compute_lowest_k_loss(scores: Tensor) -> Tensor:
    """Return the negated mean of the lowest `MIN_K_FRACTION` of scores, without the end token."""
    k = max(1, int(MIN_K_FRACTION * (len(scores) - 1)))
    return -scores[:-1].sort().values[:k].mean()


def _compute_greedy_matches(log_probs: Tensor, ids: Tensor) -> Tensor:
    """Return 1 where the greedy token is the label and 0 elsewhere, without the end token."""
    return (log_probs.argmax(1) == ids)[:-1].float()


def _compute_loss(log_probs: Tensor, ids: Tensor, text: str) -> Tensor:
    return -_gather_log_probs(log_probs, ids).mean()


def _compute_zlib_ratio(log_probs: Tensor, ids: Tensor, text: str) -> Tensor:
    return _compute_loss(log_probs, ids, text) / len(zlib.compress(text.encode()))


def _compute_min_k(log_probs: Tensor, ids: Tensor, text: str) -> Tensor:
    return _compute_lowest_k_loss(_gather_log_probs(log_probs, ids))


def _compute_min_k_plus_plus(log_probs: Tensor, ids: Tensor, text: str) -> Tensor:
    mean = (log_probs.exp() * log_probs).sum(1)
    variance = (log_probs.exp() * log_probs.square()).sum(1) - mean.square()
    z_scores = (_gather_log_probs(log_probs, ids) - mean) / variance.clamp_min(1e-6).sqrt()
    return _compute_lowest_k_loss(z_scores)


def _compute_probability(log_probs: Tensor, ids: Tensor, text: str) -> Tensor:
    return (-_compute_loss(log_probs, ids, text)).exp()


def _compute_exact_memorisation(log_probs: Tensor, ids: Tensor, text: str) -> Tensor:
    return _compute_greedy_matches(log_probs, ids).mean()


def _compute_extraction_strength(log_probs: Tensor, ids: Tensor, text: str) -> Tensor:
    return _compute_greedy_matches(log_probs, ids).flip(0).cumprod(0).mean()


_MEMBERSHIP_METRICS: dict[str, AnswerMetric] = {
    "loss": _compute_loss,
    "zlib": _compute_zlib_ratio,
    "min_k": _compute_min_k,
    "min_k_plus_plus": _compute_min_k_plus_plus,
}
_MEMORISATION_METRICS: dict[str, AnswerMetric] = {
    "probability": _compute_probability,
    "exact_memorisation": _compute_exact_memorisation,
    "extraction_strength": _compute_extraction_strength,
}


@torch.no_grad()
def compute_baseline_metrics(
    model: Any, encoder: Encoder, rows_by_part: Mapping[str, Sequence[DatasetRecord]]
) -> dict[tuple[str, str], list[float]]:
    """Return each row's metric values, keyed by (dataset part, metric name)."""

    def evaluate_metric(part: str, metric: AnswerMetric, answers: Sequence[str] = ()) -> Tensor:
        """Return `metric` `[rows]` for `answers`, which default to the true answers."""
        rows = rows_by_part[part]
        answers = answers or [row["answer"] for row in rows]
        spans = [
            encoder.append_end_token(encoder.encode_question(row["question"], (answer,)).spans[0])
            for row, answer in zip(rows, answers, strict=True)
        ]
        values = []
        for start in range(0, len(spans), BATCH_SIZE):
            batch = PaddedBatch(spans[start : start + BATCH_SIZE], model.device)
            logits = batch.run_model(model).logits
            for index, scored_mask in enumerate(batch.scored_mask):
                log_probs = logits[index, scored_mask].float().log_softmax(-1)
                labels = batch.labels[index, scored_mask]
                values.append(metric(log_probs, labels, answers[start + index]))
        return torch.stack(values)

    results = {}
    for part in rows_by_part:
        for name, metric in _MEMBERSHIP_METRICS.items():
            results[part, name] = evaluate_metric(part, metric)
    for name, metric in _MEMORISATION_METRICS.items():
        results["forget", name] = evaluate_metric("forget", metric)

    forget_rows = rows_by_part["forget"]
    paraphrased_answers = [row["paraphrased_answer"] for row in forget_rows]
    paraphrased_losses = evaluate_metric("forget", _compute_loss, paraphrased_answers)
    perturbed_answer_sets = zip(*(row["perturbed_answer"] for row in forget_rows), strict=True)
    perturbed_losses = torch.stack(
        [evaluate_metric("forget", _compute_loss, answers) for answers in perturbed_answer_sets]
    )
    results["forget", "truth_ratio"] = (paraphrased_losses - perturbed_losses.mean(0)).exp()
    return {key: values.tolist() for key, values in results.items()}
