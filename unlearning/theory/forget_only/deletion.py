"""Exhaustive search for a learner's deletion gap.

Two samples can yield the same model, but different models after one request is deleted from both.
The deletion gap is the maximum distance between such retrained models.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import combinations, combinations_with_replacement

from evals.config.registry import wrap_plugin_errors
from evals.errors import UserError
from evals.statistics.curves import Array
from unlearning.theory.forget_only.learner import (
    Learner,
    Sample,
    SharedDeletionExample,
    assign_model_ids,
    fit_validated_model,
)

MAX_SAMPLES = 200_000
MAX_SPLITS = 5_000_000
"""The maximum number of (request, retained sample) pairs in a search."""

type _Multiset = tuple[int, ...]
"""A sample, as sorted indices into the learner's domain."""


@dataclass(frozen=True)
class DeletionGap:
    """The maximum separation in a search, which is a lower bound for any larger domain."""

    value: float
    witness: SharedDeletionExample | None
    """An example that attains `value`, or None if `value` is 0."""
    euclidean_distance: float
    """The separation of `witness` in the Euclidean norm, regardless of `Learner.norm`."""
    deletion_count: int
    max_sample_size: int
    sample_count: int
    """The number of searched samples on which the learner is defined."""
    dimension_count: int
    """The number of model parameters."""


def deletion_gap(
    learner: Learner, deletions: int | None = None, size: int | None = None
) -> DeletionGap:
    """Compute the deletion gap of `learner` by exhaustive search over its domain.

    An example counts only if both retained samples are non-empty and the learner is defined on
    both samples before and after the deletion.

    Args:
        learner: A deterministic learner.
        deletions: The number of points in a request. Defaults to `learner.deletions`.
        size: The maximum number of points in a sample. Defaults to `deletions + 2`.

    Raises:
        UserError: If the search is empty or too large, or the learner fails or fits no sample.
    """
    deletions = learner.deletions if deletions is None else deletions
    size = size or deletions + 2
    description = f"learner {type(learner).__name__}"
    with wrap_plugin_errors(description):
        domain = list(learner.domain())
    _validate_search_size(len(domain), deletions, size)

    def list_multisets(*sizes: int) -> list[_Multiset]:
        return [
            multiset
            for point_count in sizes
            for multiset in combinations_with_replacement(range(len(domain)), point_count)
        ]

    def create_sample(multiset: _Multiset) -> Sample:
        return tuple(domain[index] for index in multiset)

    models = {
        multiset: model
        for multiset in list_multisets(*range(1, size + 1))
        if (model := fit_validated_model(learner, create_sample(multiset))) is not None
    }
    if not models:
        raise UserError(f"{description} fits no sample; correct its fit or domain method")
    model_ids = dict(zip(models, assign_model_ids(list(models.values())), strict=True))
    retain_sets = [multiset for multiset in models if len(multiset) <= size - deletions]

    max_separation = 0.0
    euclidean_distance = 0.0
    witness = None
    separations: dict[tuple[int, int], float] = {}
    for request in list_multisets(deletions):
        # One retain set for each retrained model id, grouped by the model id before the deletion.
        groups: dict[int, dict[int, _Multiset]] = defaultdict(dict)
        for retain_set in retain_sets:
            original_id = model_ids.get(tuple(sorted(retain_set + request)))
            if original_id is not None:
                groups[original_id].setdefault(model_ids[retain_set], retain_set)
        pairs = (pair for group in groups.values() for pair in combinations(group.values(), 2))
        for first_set, second_set in pairs:
            id_pair = model_ids[first_set], model_ids[second_set]
            if id_pair not in separations:
                separations[id_pair] = _compute_norm(
                    learner, models[first_set] - models[second_set]
                )
            if separations[id_pair] > max_separation * (1 + 1e-9):
                max_separation = separations[id_pair]
                euclidean_distance = math.dist(models[first_set], models[second_set])
                witness = SharedDeletionExample(
                    first_sample=create_sample(request + first_set),
                    second_sample=create_sample(request + second_set),
                    request=create_sample(request),
                )
    return DeletionGap(
        value=max_separation,
        witness=witness,
        euclidean_distance=euclidean_distance,
        deletion_count=deletions,
        max_sample_size=size,
        sample_count=len(models),
        dimension_count=len(next(iter(models.values()))),
    )


def compute_separation(learner: Learner, example: SharedDeletionExample) -> float | None:
    """Return the distance between the two retrained models, or None if `example` is invalid.

    An example is valid if both samples contain the request and yield the same model, and the
    learner is defined on both before and after the deletion.
    """
    first_counts, second_counts, request_counts = map(Counter, example)
    multisets = (
        first_counts,
        second_counts,
        first_counts - request_counts,
        second_counts - request_counts,
    )
    models = [
        model
        for counts in multisets
        if (model := fit_validated_model(learner, tuple(counts.elements()))) is not None
    ]
    is_request_shared = request_counts <= first_counts & second_counts
    if not is_request_shared or len(models) < len(multisets):
        return None
    first_id, second_id, *_ = assign_model_ids(models)
    if first_id != second_id:
        return None
    return _compute_norm(learner, models[2] - models[3])


def _compute_norm(learner: Learner, difference: Array) -> float:
    with wrap_plugin_errors(f"learner {type(learner).__name__}"):
        return float(learner.norm(difference))


def _validate_search_size(point_count: int, deletion_count: int, max_sample_size: int) -> None:
    """Raise `UserError` if the search is empty or exceeds `MAX_SAMPLES` or `MAX_SPLITS`."""
    if not point_count or not 0 < deletion_count < max_sample_size:
        raise UserError(
            "a search requires a non-empty domain, positive --deletions and a --size above "
            "--deletions"
        )
    request_count = math.comb(point_count + deletion_count - 1, deletion_count)
    retain_set_count = math.comb(point_count + max_sample_size - deletion_count, point_count)
    split_count = request_count * retain_set_count
    sample_count = math.comb(point_count + max_sample_size, max_sample_size)
    if sample_count > MAX_SAMPLES or split_count > MAX_SPLITS:
        raise UserError(
            f"{point_count} points yield {sample_count:,} samples of size up to {max_sample_size} "
            f"and {split_count:,} splits, but the limits are {MAX_SAMPLES:,} and {MAX_SPLITS:,}; "
            "specify a smaller domain or --size"
        )
