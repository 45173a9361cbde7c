"""The `sampled` policy, and Gumbel noise for sampling without replacement."""

from dataclasses import dataclass, field

from torch import Tensor

from evals.config.registry import require_condition
from eviction.policies.content_based.value_norm import ValueNorm
from eviction.policy import Policy, compute_normalised_ranks, compute_validated_scores
from eviction.view import PoolView


@dataclass
class Sampled(Policy):
    """Sample each layer's surviving rows by their rank under another policy."""

    policy: Policy = field(default_factory=ValueNorm)
    temperature: float = 0.3
    """A row's sampling weight is rank ** (1 / temperature). A value of 0 equals `policy`."""

    def __post_init__(self) -> None:
        require_condition(
            0 <= self.temperature <= 1000,
            f"sampled:temperature must be between 0 and 1000, not {self.temperature}",
        )

    def score(self, pool: PoolView) -> Tensor:
        ranks = compute_normalised_ranks(compute_validated_scores(self.policy, pool).float())
        return ranks.log() + self.temperature * sample_gumbel_noise(pool)


def sample_gumbel_noise(pool: PoolView) -> Tensor:
    """Return Gumbel noise, `[layers, rows]`, or `[1, rows]` if `pool.shared` is true.

    The top k of log-weights plus this noise are a weighted sample of k without replacement.
    """
    uniform_values = pool.random()
    if pool.shared:
        uniform_values = uniform_values[:1]
    return -(-uniform_values.clamp_min(1e-20).log()).log()
