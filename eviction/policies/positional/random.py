"""The `random` policy."""

from dataclasses import dataclass

from torch import Tensor

from eviction.policy import Policy
from eviction.view import PoolView


@dataclass
class Random(Policy):
    """Evict uniformly at random, as MemoryLLM does (Wang et al., 2024)."""

    def score(self, pool: PoolView) -> Tensor:
        return pool.random()
