"""The `heavy-hitters` policy."""

from dataclasses import dataclass

import torch
from torch import Tensor

from evals.config.registry import require_condition
from eviction.policy import Policy
from eviction.view import PoolView


@dataclass
class HeavyHitters(Policy):
    """Keep the newest rows and those with the highest cumulative attention (H2O)."""

    recent: float = 0.5
    """The fraction of the surviving rows that is reserved for the newest rows."""

    def __post_init__(self) -> None:
        require_condition(
            0 <= self.recent <= 1,
            f"heavy-hitters:recent must be between 0 and 1, not {self.recent}",
        )

    def score(self, pool: PoolView) -> Tensor:
        cumulative_attention = pool.state("attention in all")
        cumulative_attention.add_(pool.attention.mean(1), alpha=pool.incoming)
        recent_count = round(self.recent * (pool.size - pool.incoming))
        return cumulative_attention.masked_fill(pool.slot >= pool.rows - recent_count, torch.inf)
