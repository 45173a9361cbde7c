"""The base class of learners, and the validation and comparison of their models."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from evals.config.registry import wrap_plugin_errors
from evals.errors import UserError
from evals.statistics.curves import Array

type Sample = tuple[Any, ...]
"""A multiset of points."""

_RELATIVE_TOLERANCE = 1e-8
"""The tolerance of model equality, relative to the largest absolute value in any model."""


class SharedDeletionExample(NamedTuple):
    """Two samples that yield the same model, and a request that both contain."""

    first_sample: Sample
    second_sample: Sample
    request: Sample


class Learner(ABC):
    """The base class of learners, which map a sample deterministically to a model.

    Subclass it as a dataclass, whose fields are the learner's parameters.
    """

    deletions = 2
    """The default number of points in a deletion request."""

    @abstractmethod
    def domain(self) -> Sequence[Hashable]:
        """Return the points that a sample can contain."""

    @abstractmethod
    def fit(self, sample: Sample) -> ArrayLike | None:
        """Return the model's parameters, or None if the learner is undefined on `sample`."""

    def norm(self, difference: Array) -> float:
        """Return the norm of the difference between two models. The default is Euclidean."""
        return float(np.linalg.norm(difference))

    def get_known_example(self) -> SharedDeletionExample | None:
        """Return a known shared-deletion example, or None if there is none."""
        return None


def fit_validated_model(learner: Learner, sample: Sample) -> Array | None:
    """Return the model for `sample` as a flat array, or None if `learner` is undefined on it.

    Raises:
        UserError: If the learner raises or returns a non-finite value.
    """
    description = f"learner {type(learner).__name__}"
    with wrap_plugin_errors(description):
        model = learner.fit(sample)
        parameters = None if model is None else np.asarray(model, float).ravel()
    if parameters is not None and not np.isfinite(parameters).all():
        raise UserError(
            f"{description} returned {parameters} for {sample}; return finite numbers, or None"
        )
    return parameters


def assign_model_ids(models: Sequence[Array]) -> list[int]:
    """Return an id for each model. Models that are equal up to rounding error get the same id."""
    if len({len(model) for model in models}) > 1:
        raise UserError(
            "the learner's models differ in length; return the same number of parameters from fit"
        )
    parameters = np.array(models)
    # Cluster each column at the gaps in its sorted values. Rounding to a fixed grid could separate
    # two values that are within the tolerance.
    sort_indices = parameters.argsort(0)
    sorted_values = np.take_along_axis(parameters, sort_indices, 0)
    tolerance = _RELATIVE_TOLERANCE * abs(parameters).max()
    starts_cluster = np.diff(sorted_values, axis=0, prepend=sorted_values[:1]) > tolerance
    cluster_ids = np.empty(parameters.shape, int)
    np.put_along_axis(cluster_ids, sort_indices, starts_cluster.cumsum(0), 0)
    _, model_ids = np.unique(cluster_ids, axis=0, return_inverse=True)
    return model_ids.ravel().tolist()
