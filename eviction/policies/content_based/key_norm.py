"""The `key-norm` policy."""

from dataclasses import dataclass

from torch import Tensor

from eviction.policy import Policy
from eviction.view import PoolView


@dataclass
class KeyNorm(Policy):
    """Keep the rows with the smallest key norm, which tend to receive high attention.

    Follows the kvpress implementation of arXiv 2406.11430.
    """

    def score(self, pool: PoolView) -> Tensor:
        return -pool.keys.norm(dim=-1).mean(-1)
