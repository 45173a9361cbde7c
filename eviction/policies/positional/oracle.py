"""The `oracle` reference policy."""

from dataclasses import dataclass

from torch import Tensor

from eviction.policy import Policy
from eviction.view import PoolView


@dataclass
class Oracle(Policy):
    """Keep the rows nearest to the answers, which it reads: an upper bound."""

    def score(self, pool: PoolView) -> Tensor:
        return 1 / (pool.answer_distance + 2) / (pool.age + 2)
