"""The `surprisal` policy."""

from dataclasses import dataclass

from torch import Tensor

from eviction.policy import Policy
from eviction.view import PoolView


@dataclass
class Surprisal(Policy):
    """Score rows by their token's surprisal when it was written, divided by age."""

    def score(self, pool: PoolView) -> Tensor:
        return pool.surprisal / (pool.age + 2)
