"""The `nacl` policy."""

from dataclasses import dataclass

from torch import Tensor

from evals.config.registry import require_condition
from eviction.policies.wrappers.sampled import sample_gumbel_noise
from eviction.policy import Policy
from eviction.view import PoolView


@dataclass
class Nacl(Policy):
    """Keep the most attended rows, and sample other survivors by attention (NACL).

    Follows Chen et al., 2024, "NACL", with the incoming passage as the proxy tokens.
    """

    share: float = 0.6
    """The fraction of the surviving rows that is sampled."""

    def __post_init__(self) -> None:
        require_condition(
            0 <= self.share <= 1, f"nacl:share must be between 0 and 1, not {self.share}"
        )

    def score(self, pool: PoolView) -> Tensor:
        attention = pool.attention.mean(1)
        protected_count = round((1 - self.share) * (pool.size - pool.incoming))
        protected_indices = attention.topk(protected_count).indices
        scores = attention.log() + sample_gumbel_noise(pool)
        return scores.scatter(1, protected_indices, float("inf"))
