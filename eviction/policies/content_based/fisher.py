"""The `fisher` policy."""

from dataclasses import dataclass

from torch import Tensor

from evals.config.registry import require_condition
from eviction.policy import Policy
from eviction.view import PoolView


@dataclass
class Fisher(Policy):
    """Evict the block of slots whose masking changes the model's predictions least.

    From Bhandari, Dabade and Mittal, "Beyond Random Forgetting", section 5.2. The probe is a
    prefix of the incoming passage, so the policy never reads an evaluation question.
    """

    blocks: int | None = None
    """The number of blocks. Defaults to the pool's capacity in writes."""
    tokens: int = 8
    """The length of the probe in tokens."""
    every: int = 1
    """The measurement interval in writes. Until it is measured, a row has its layer's mean."""

    def __post_init__(self) -> None:
        counts = {
            "blocks": 1 if self.blocks is None else self.blocks,
            "tokens": self.tokens,
            "every": self.every,
        }
        for name, count in counts.items():
            require_condition(count >= 1, f"fisher:{name} must be at least 1, not {count}")

    def score(self, pool: PoolView) -> Tensor:
        importance = pool.state("fisher", new_rows="mean")
        if pool.writes % self.every == 0 or not importance.any():
            importance.copy_(pool.masked_kl(self.blocks or round(pool.capacity), self.tokens))
        return importance
