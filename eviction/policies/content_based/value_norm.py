"""The `value-norm` policy."""

from dataclasses import dataclass

from torch import Tensor

from eviction.policy import Policy, compute_normalised_ranks
from eviction.view import PoolView


@dataclass
class ValueNorm(Policy):
    """Score rows by the rank of their value norm in the layer, divided by age."""

    def score(self, pool: PoolView) -> Tensor:
        return compute_normalised_ranks(pool.values.norm(dim=(2, 3))) / (pool.age + 2)
