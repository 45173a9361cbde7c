"""The `attention` policy."""

from dataclasses import dataclass

from torch import Tensor

from evals.config.registry import require_condition
from eviction.policy import Policy
from eviction.view import PoolView


@dataclass
class Attention(Policy):
    """Evict the rows with the lowest moving average of attention from new passages.

    From Bhandari, Dabade and Mittal, "Beyond Random Forgetting", section 3.1.
    """

    alpha: float = 0.9
    """The decay factor of the exponential moving average."""

    def __post_init__(self) -> None:
        require_condition(
            0 <= self.alpha < 1,
            f"attention:alpha must be at least 0 and less than 1, not {self.alpha}",
        )

    def score(self, pool: PoolView) -> Tensor:
        # A new row starts at its layer's mean. At zero it would always be evicted next.
        moving_average = pool.state("attention", new_rows="mean")
        return moving_average.lerp_(pool.attention.mean(1), 1 - self.alpha)
