"""Lower bounds on the information that a model must memorise (Theorems 4.3 and G.3).

All quantities are computed by enumerating the draws of a construction.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np

from evals.errors import UserError
from evals.statistics.curves import Array
from unlearning.theory.forget_only.constructions import Construction
from unlearning.theory.forget_only.learner import (
    Learner,
    Sample,
    assign_model_ids,
    fit_validated_model,
)


@dataclass(frozen=True)
class RetrainingTargetStatistics:
    """Statistics of one request's retrained model, conditioned on its history.

    The history is the requests up to this one, and the retrained models of the earlier requests.
    """

    entropy: float
    support_size: int
    """The maximum number of possible models over all histories."""
    spread: float
    """The expectation over histories of -log(the maximum probability mass in one ball)."""


@dataclass(frozen=True)
class MemorisationResult:
    """The information measures of a construction, in nats."""

    mutual_information: float
    """I(M; S) between the unmodified learner's model M and the sample S."""
    targets: list[RetrainingTargetStatistics]
    """One entry per request."""
    dimension_count: int

    @property
    def entropy_sum(self) -> float:
        return sum(target.entropy for target in self.targets)

    def compute_discrete_bound(self, recovery_error: float) -> float:
        """Return the bound of Theorem 4.3, with Fano's penalty for each target's support size."""
        fano_penalty = sum(
            math.log(2) + recovery_error * math.log(target.support_size - 1)
            for target in self.targets
            if target.support_size > 1
        )
        return self.entropy_sum - fano_penalty

    def compute_continuous_bound(self, recovery_error: float) -> float:
        """Return the bound of Theorem G.3."""
        return sum((1 - recovery_error) * target.spread - math.log(2) for target in self.targets)


def measure_memorisation(construction: Construction, radius: float) -> MemorisationResult:
    """Fit the learner on every draw, before and after each request, and compute the entropies.

    `radius` is the radius of the balls that define `RetrainingTargetStatistics.spread`.
    """
    learner = construction.learner
    draws = construction.draws
    original_ids = assign_model_ids([_fit_model(learner, sample) for sample, _ in draws])
    # For a deterministic learner, I(M; S) = H(M).
    mutual_information = _compute_entropy(Counter(original_ids).values())
    histories: list[Hashable] = [()] * len(draws)
    targets = []
    request_count = len(draws[0][1])
    for request_index in range(request_count):
        models = [
            _fit_model(learner, sample, requests[request_index]) for sample, requests in draws
        ]
        model_ids = assign_model_ids(models)
        models_by_id = dict(zip(model_ids, models, strict=True))
        histories = [
            (history, frozenset(Counter(requests[request_index]).items()))
            for history, (_, requests) in zip(histories, draws, strict=True)
        ]
        counts_by_history: dict[Hashable, Counter[int]] = defaultdict(Counter)
        for history, model_id in zip(histories, model_ids, strict=True):
            counts_by_history[history][model_id] += 1
        conditional_counts = list(counts_by_history.values())
        history_probabilities = [counts.total() / len(draws) for counts in conditional_counts]
        entropies = [_compute_entropy(counts.values()) for counts in conditional_counts]
        spreads = [
            -math.log(_compute_max_ball_mass(learner, counts, models_by_id, radius))
            for counts in conditional_counts
        ]
        targets.append(
            RetrainingTargetStatistics(
                entropy=np.dot(history_probabilities, entropies),
                support_size=max(map(len, conditional_counts)),
                spread=np.dot(history_probabilities, spreads),
            )
        )
        histories = list(zip(histories, model_ids, strict=True))
    return MemorisationResult(mutual_information, targets, len(models[0]))


def _fit_model(learner: Learner, sample: Sample, request: Sample = ()) -> Array:
    """Return the model for `sample` with the points of `request` deleted."""
    retained_sample = tuple((Counter(sample) - Counter(request)).elements())
    model = fit_validated_model(learner, retained_sample)
    if model is None:
        raise UserError(
            f"learner {type(learner).__name__} is undefined on {sample} after deleting {request}"
        )
    return model


def _compute_entropy(counts: Iterable[int]) -> float:
    """Return the entropy in nats of the distribution that is proportional to `counts`."""
    frequencies = np.array(list(counts))
    total_count = frequencies.sum()
    return float(frequencies @ np.log(total_count / frequencies) / total_count)


def _compute_max_ball_mass(
    learner: Learner, counts: Counter[int], models_by_id: dict[int, Array], radius: float
) -> float:
    """Return an upper bound on the fraction of `counts` in any ball of `radius`.

    The models in a ball are within `2 * radius` of each other, so the mass within that distance of
    one of them is at least the ball's mass.
    """
    neighborhood_counts = (
        sum(
            count
            for model_id, count in counts.items()
            if learner.norm(models_by_id[center_id] - models_by_id[model_id]) <= 2 * radius
        )
        for center_id in counts
    )
    return max(neighborhood_counts) / counts.total()
