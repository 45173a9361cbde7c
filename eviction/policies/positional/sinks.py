"""The `sinks` policy."""

from dataclasses import dataclass

import torch
from torch import Tensor

from evals.config.registry import require_condition
from eviction.policy import Policy
from eviction.view import PoolView


@dataclass
class Sinks(Policy):
    """Keep the first rows as attention sinks, and the newest rows (StreamingLLM)."""

    rows: int = 4
    """The number of sink rows."""

    def __post_init__(self) -> None:
        require_condition(self.rows >= 0, f"sinks:rows must be at least 0, not {self.rows}")

    def score(self, pool: PoolView) -> Tensor:
        return pool.slot.float().masked_fill(pool.slot < self.rows, torch.inf)
