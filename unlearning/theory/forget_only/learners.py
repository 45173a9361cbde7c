"""The learners of "Why Forget-Only Unlearning Needs Memorization", sections 3, D and F."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from statistics import median
from typing import Any

import numpy as np
from scipy.optimize import nnls

from evals.config.registry import Registry, require_condition
from evals.statistics.curves import Array
from unlearning.theory.forget_only.learner import Learner, Sample, SharedDeletionExample

_COMPLETION_WEIGHT_DECAY = 1e-12
_COMPLETION_ITERATION_COUNT = 3


def create_basis_vector(index: int, size: int, length: float = 1) -> tuple[float, ...]:
    """Return a vector of `size` components that is `length` at `index` and 0 elsewhere."""
    return tuple(length if axis == index else 0 for axis in range(size))


@dataclass
class MidpointThreshold(Learner):
    """The threshold midway between the largest negative and smallest positive point."""

    c: int = 3
    """Points are the integers from -c to c."""

    def __post_init__(self) -> None:
        require_condition(self.c >= 2, f"midpoint:c must be at least 2, not {self.c}")

    def domain(self) -> list[Any]:
        return list(product(range(-self.c, self.c + 1), (-1, 1)))

    def fit(self, sample: Sample) -> float | None:
        negatives = [x for x, y in sample if y == -1]
        positives = [x for x, y in sample if y == 1]
        if not negatives or not positives or max(negatives) >= min(positives):
            return None
        return (max(negatives) + min(positives)) / 2

    def get_known_example(self) -> SharedDeletionExample:
        request = (-self.c, -1), (1 - self.c, 1)
        return SharedDeletionExample(2 * request, (*request, (-self.c, -1), (self.c, 1)), request)


@dataclass
class LeftmostThreshold(Learner):
    """The threshold at the leftmost positive point, or past the end if there is none."""

    points: int = 6
    """Points are the integers from 1 to this value."""

    def domain(self) -> list[Any]:
        return list(product(range(1, self.points + 1), (0, 1)))

    def fit(self, sample: Sample) -> int | None:
        threshold = min((x for x, y in sample if y), default=self.points + 1)
        is_separable = all(y or x < threshold for x, y in sample)
        return threshold if is_separable else None


@dataclass
class SampleMedian(Learner):
    """The median; for an even number of points, the mean of the middle two."""

    c: int = 3
    """Points are the integers from -c to c."""
    deletions = 3

    def __post_init__(self) -> None:
        require_condition(self.c >= 1, f"median:c must be at least 1, not {self.c}")

    def domain(self) -> range:
        return range(-self.c, self.c + 1)

    def fit(self, sample: Sample) -> float:
        return median(sample)

    def get_known_example(self) -> SharedDeletionExample:
        request = 0, 0, 0
        return SharedDeletionExample(
            (*request, self.c, self.c), (*request, -self.c, -self.c), request
        )


@dataclass
class HardMarginSvm(Learner):
    """The hard-margin SVM without bias: the minimum-norm w with y <w, x> >= 1."""

    rho: float = 0.1
    """The scale of the points."""

    def __post_init__(self) -> None:
        require_condition(
            1e-100 < self.rho <= 0.5**0.5,
            f"svm:rho must be greater than 0 and at most 0.707, not {self.rho}",
        )

    def domain(self) -> list[Any]:
        return [point for slope in (0, 1, -1) for point in self._create_point_pair(slope)]

    def fit(self, sample: Sample) -> Array | None:
        # This is Lawson and Hanson's least-distance problem, solved by non-negative least squares.
        signed_points = np.array([np.multiply(x, y) for x, y in sample], float)
        scale = abs(signed_points).max() or 1
        matrix = np.vstack([signed_points.T / scale, np.ones(len(signed_points))])
        target = np.eye(len(matrix))[-1]
        residual = matrix @ nnls(matrix, target)[0] - target
        is_separable = abs(residual[-1]) > 1e-12
        return -residual[:-1] / residual[-1] / scale if is_separable else None

    def get_known_example(self) -> SharedDeletionExample:
        request = self._create_point_pair(0)
        return SharedDeletionExample(
            request + self._create_point_pair(1), request + self._create_point_pair(-1), request
        )

    def _create_point_pair(self, slope: int) -> Sample:
        """Return a negative and a positive point on the line through the origin with `slope`."""
        return tuple(((y * self.rho, y * slope * self.rho), y) for y in (-1, 1))


@dataclass
class CoordinatePca(Learner):
    """The coordinate axis with the largest second moment; ties select the first."""

    dimensions: int = 3

    def domain(self) -> list[Any]:
        return [
            create_basis_vector(axis, self.dimensions, length)
            for axis in range(self.dimensions)
            for length in (1, 2)
        ]

    def fit(self, sample: Sample) -> Sequence[float]:
        second_moments = np.square(sample).sum(0)
        return create_basis_vector(int(second_moments.argmax()), self.dimensions)


@dataclass
class SparseRegression(Learner):
    """Least squares with at most one feature per block; ties select the first."""

    blocks: int = 1
    width: int = 3
    """The number of features in a block."""

    def domain(self) -> list[Any]:
        feature_count = self.blocks * self.width
        return [
            (create_basis_vector(index, feature_count), y)
            for index in range(feature_count)
            for y in (1, 2)
        ]

    def fit(self, sample: Sample) -> Array:
        x, y = (np.array(column, float) for column in zip(*sample, strict=True))
        block_features = np.arange(x.shape[1]).reshape(self.blocks, self.width)
        supports = np.array(list(product(*block_features)))
        design_matrices = x[:, supports].transpose(1, 0, 2)  # [supports, points, blocks]
        weights = np.linalg.pinv(design_matrices) @ y
        losses = np.square(np.einsum("snb,sb->sn", design_matrices, weights) - y).sum(1)
        best_index = losses.round(9).argmin()  # Rounding error must not break ties.
        model = np.zeros(x.shape[1])
        model[supports[best_index]] = weights[best_index]
        return model


@dataclass
class MatrixCompletion(Learner):
    """Matrix completion with each row factorised as u v, under vanishing weight decay.

    A point `(row, a, y)` states that the dot product of `a` and that row is `y`.
    """

    size: int = 2
    """The number of rows and of columns."""

    def domain(self) -> list[Any]:
        measurement_vectors = [
            (1,) * self.size,
            *(create_basis_vector(column, self.size) for column in range(self.size)),
        ]
        return [(row, a, sum(a)) for row in range(self.size) for a in measurement_vectors]

    def fit(self, sample: Sample) -> Array:
        matrix = np.zeros((self.size, self.size))
        for row in {row for row, _, _ in sample}:
            observations = [(a, y) for point_row, a, y in sample if point_row == row]
            a, y = (np.array(column, float) for column in zip(*observations, strict=True))
            matrix[row] = fit_factorised_row(
                a, y, _COMPLETION_WEIGHT_DECAY, _COMPLETION_ITERATION_COUNT
            )
        return matrix


def fit_factorised_row(a: Array, y: Array, penalty: float, iteration_count: int) -> Array:
    """Return the product u v that minimises |a u v - y|² + penalty (u² + |v|²).

    Each iteration solves the ridge regression for the vector v, and then sets the scalar u so that
    both factors have equal norm. `a` is `[observations, width]` and `y` is `[observations]`.
    """
    u = 1.0
    width = a.shape[1]
    for _ in range(iteration_count):
        ridge_matrix = np.vstack([u * a, penalty**0.5 * np.eye(width)])
        v = np.linalg.lstsq(ridge_matrix, np.append(y, np.zeros(width)))[0]
        row = u * v
        u = float(np.linalg.norm(row)) ** 0.5
    return row


LEARNERS: Registry[Learner] = Registry(
    "learner",
    Learner,
    {
        "midpoint": MidpointThreshold,
        "leftmost": LeftmostThreshold,
        "median": SampleMedian,
        "svm": HardMarginSvm,
        "pca": CoordinatePca,
        "sparse": SparseRegression,
        "completion": MatrixCompletion,
    },
)
"""The built-in learners by name."""
