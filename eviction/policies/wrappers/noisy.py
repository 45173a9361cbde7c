"""The wrapper that implements the `noise` and `correlation` parameters of every policy."""

from dataclasses import dataclass

import torch
from torch import Tensor

from evals.config.registry import require_condition
from eviction.policy import Policy, compute_normalised_ranks, compute_validated_scores
from eviction.view import PoolView


@dataclass
class Noisy(Policy):
    """Add Gaussian noise to the normalised ranks of another policy's scores.

    Infinite scores are preserved. `correlation` changes the agreement between layers but not the
    marginal distribution of any layer, so it is a causal test of the independence hypothesis in
    "Beyond Random Forgetting", section 4.3.
    """

    policy: Policy
    noise: float
    """The standard deviation of the noise. Ranks range from 0 to 1."""
    correlation: float = 0.0
    """The correlation of the noise on one token's rows between any two layers."""

    def __post_init__(self) -> None:
        require_condition(
            0 <= self.noise <= 1000, f"noise must be between 0 and 1000, not {self.noise}"
        )
        require_condition(
            0 <= self.correlation <= 1,
            f"correlation must be between 0 and 1, not {self.correlation}",
        )

    def score(self, pool: PoolView) -> Tensor:
        scores = compute_validated_scores(self.policy, pool).float()
        unit_noise = torch.randn(pool.shape, generator=pool.generator, device=pool.device)
        if pool.shared:
            unit_noise = unit_noise[:1]  # The mean over layers would shrink independent noise.
        elif self.correlation:
            # Index by token: once layers diverge, a slot contains a different token in each layer.
            token_keys = pool.write_id * 2**32 + pool.position
            unique_keys, token_indices = token_keys.unique(return_inverse=True)
            token_noise = torch.randn(
                len(unique_keys), generator=pool.generator, device=pool.device
            )
            unit_noise = (
                self.correlation**0.5 * token_noise[token_indices]
                + (1 - self.correlation) ** 0.5 * unit_noise
            )
        noisy_ranks = compute_normalised_ranks(scores) + self.noise * unit_noise
        return scores.where(scores.isinf(), noisy_ranks)
