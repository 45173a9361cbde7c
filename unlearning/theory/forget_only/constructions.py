"""Enumeration of the sample distributions and requests of Propositions F.1 to F.4."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations, product

from evals.errors import UserError
from unlearning.theory.forget_only.learner import Learner, Sample
from unlearning.theory.forget_only.learners import (
    CoordinatePca,
    LeftmostThreshold,
    MatrixCompletion,
    SparseRegression,
    create_basis_vector,
)

MAX_DRAWS = 50_000

type SampleWithRequests = tuple[Sample, list[Sample]]
"""A sample and its deletion requests."""


@dataclass(frozen=True)
class Construction:
    """A learner and a uniform distribution over `draws`."""

    learner: Learner
    draws: list[SampleWithRequests]


def build_constructions(choice_count: int, request_count: int) -> dict[str, Construction]:
    """Return the construction of each proposition, by name.

    Args:
        choice_count: The paper's q, and its r in Proposition F.2.
        request_count: The paper's m, which is also the number of points in a request.

    Raises:
        UserError: If a construction would have more than `MAX_DRAWS` draws.
    """
    q = choice_count
    m = request_count
    draw_count = max(q ** (2 * m), math.factorial(q))
    if draw_count > MAX_DRAWS:
        raise UserError(
            f"--choices {q} and --requests {m} yield {draw_count:,} samples to enumerate, "
            f"but the limit is {MAX_DRAWS:,}; reduce either"
        )
    domain_size = 2 * m * q
    return {
        "F.1 thresholds": Construction(
            LeftmostThreshold(domain_size), list(_generate_threshold_draws(q, m))
        ),
        "F.2 matrix completion": Construction(
            MatrixCompletion(q), list(_generate_completion_draws(q, m))
        ),
        "F.3 coordinate PCA": Construction(
            CoordinatePca(domain_size), list(_generate_pca_draws(q, m))
        ),
        "F.4 sparse regression": Construction(
            SparseRegression(m, q + 1), list(_generate_regression_draws(q, m))
        ),
    }


def _iterate_bin_choices(bin_count: int, bin_size: int) -> Iterator[tuple[int, ...]]:
    """Yield every tuple with one index from each of `bin_count` consecutive ranges."""
    return product(*(range(i * bin_size, (i + 1) * bin_size) for i in range(bin_count)))


def _generate_threshold_draws(q: int, m: int) -> Iterator[SampleWithRequests]:
    """Yield F.1's draws. Request i deletes the first i positive points and m - i negative ones."""
    for positions in _iterate_bin_choices(2 * m, q):
        sample = tuple(
            (position + 1, int(index + 1 >= m)) for index, position in enumerate(positions)
        )
        yield sample, [sample[: m - i] + sample[m - 1 : m - 1 + i] for i in range(1, m + 1)]


def _generate_completion_draws(r: int, m: int) -> Iterator[SampleWithRequests]:
    """Yield F.2's draws, one per permutation of the r columns.

    Request i deletes the m observations of row i's sum, and retains the entry of that row that
    the permutation selects.
    """
    row_sum_points = [m * ((row, (1,) * r, r),) for row in range(r)]
    for columns in permutations(range(r)):
        entry_points = tuple(
            (row, create_basis_vector(column, r), 1) for row, column in enumerate(columns)
        )
        yield sum(row_sum_points, entry_points), list(row_sum_points)


def _generate_pca_draws(q: int, m: int) -> Iterator[SampleWithRequests]:
    """Yield F.3's draws. Request i deletes the i points of largest norm and m - i of smallest."""
    point_count = 2 * m
    dimension_count = point_count * q
    points = [
        create_basis_vector(axis, dimension_count, point_count - axis // q)
        for axis in range(dimension_count)
    ]
    for axes in _iterate_bin_choices(point_count, q):
        sample = tuple(points[axis] for axis in axes)
        yield sample, [sample[:i] + sample[point_count - m + i :] for i in range(1, m + 1)]


def _generate_regression_draws(q: int, m: int) -> Iterator[SampleWithRequests]:
    """Yield F.4's draws, with m blocks that each have a shortcut feature and q candidates.

    The learner selects the shortcut instead of the drawn candidate, until request i deletes the
    shortcut points of block i.
    """
    block_width = q + 1
    feature_count = m * block_width
    shortcut_points = [
        m * ((create_basis_vector(block * block_width, feature_count), 2),) for block in range(m)
    ]
    for offsets in product(range(1, block_width), repeat=m):
        candidate_points = tuple(
            (create_basis_vector(block * block_width + offset, feature_count), 1)
            for block, offset in enumerate(offsets)
        )
        yield sum(shortcut_points, candidate_points), list(shortcut_points)
