"""The `fifo` policy."""

from dataclasses import dataclass

from torch import Tensor

from eviction.policy import Policy
from eviction.view import PoolView


@dataclass
class Fifo(Policy):
    """Evict the oldest rows first, so that the pool is a sliding window."""

    def score(self, pool: PoolView) -> Tensor:
        return pool.slot
