"""The `age` policy."""

from dataclasses import dataclass

import torch
from torch import Tensor

from evals.config.registry import require_condition
from eviction.policy import Policy
from eviction.view import PoolView


@dataclass
class Age(Policy):
    """Protect the most recent writes, and score other rows by 1 / (age + 1).

    From Bhandari, Dabade and Mittal, "Beyond Random Forgetting", section 3.1. Without noise, the
    oldest write is evicted first, and each layer selects its rows of that write independently.
    """

    window: int | None = None
    """The number of protected writes. Defaults to a quarter of the pool's capacity in writes."""

    def __post_init__(self) -> None:
        require_condition(
            self.window is None or self.window >= 0,
            f"age:window must be at least 0, not {self.window}",
        )

    def score(self, pool: PoolView) -> Tensor:
        window = pool.capacity / 4 if self.window is None else self.window
        is_recent = pool.age < window
        # A window that leaves too few evictable rows is ignored, so eviction stays oldest-first.
        has_enough_old_rows = (~is_recent).sum(1, keepdim=True) >= pool.incoming
        return (1 / (pool.age + 1)).masked_fill(is_recent & has_enough_old_rows, torch.inf)
