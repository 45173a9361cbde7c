"""The `reconstruction` policy."""

from dataclasses import dataclass

from torch import Tensor

from eviction.policy import Policy, compute_normalised_ranks
from eviction.view import PoolView


@dataclass
class Reconstruction(Policy):
    """Score rows by their attention rank when their passage is reread, divided by age."""

    def score(self, pool: PoolView) -> Tensor:
        # Only the newest write is reread. Older rows keep their stored value.
        max_attention = pool.state("reconstruction", new_rows="mean")
        max_attention.copy_(pool.rereading.amax(1).where(pool.age == 0, max_attention))
        return compute_normalised_ranks(max_attention) / (pool.age + 2)
