"""A statistical test of whether a policy's scores carry information.

Each eviction is selected a second time with a different seed. If the scores are constant or pure
noise, the overlap of the two selections is at chance level, and the signal is reported as dead.
"""

from dataclasses import dataclass

from torch import Tensor

_MAX_DEAD_Z_SCORE = 3
"""A signal is dead if the overlap is fewer than this many standard errors above chance."""
_CONCLUSIVE_Z_SCORE = 10
"""A signal is alive above this z-score, and dead only if identical selections would exceed it."""


@dataclass
class SignalLivenessTest:
    """The overlap of repeated evictions in excess of chance, summed over layers and writes."""

    excess_overlap: float = 0.0
    """The number of rows in both selections, minus its expectation under random eviction."""
    max_excess_overlap: float = 0.0
    """The value that `excess_overlap` would have for identical selections."""
    variance: float = 0.0
    """The hypergeometric variance of the overlap under random eviction."""

    def record_overlap(self, first_mask: Tensor, second_mask: Tensor) -> None:
        """Add two masks `[independent layers, rows]` that evict equally many rows in each layer."""
        layer_count, row_count = first_mask.shape
        evicted_count = int(first_mask[0].sum())
        fraction = evicted_count / row_count
        total_count = layer_count * evicted_count
        survivor_count = row_count - evicted_count
        self.excess_overlap += int((first_mask & second_mask).sum()) - total_count * fraction
        self.max_excess_overlap += total_count * (1 - fraction)
        self.variance += (
            total_count * fraction * (1 - fraction) * survivor_count / max(row_count - 1, 1)
        )

    @property
    def is_alive(self) -> bool:
        """Whether the overlap is conclusively above chance, so that the test can stop."""
        return self.excess_overlap > _CONCLUSIVE_Z_SCORE * self.variance**0.5 > 0

    @property
    def is_dead(self) -> bool:
        """Whether the overlap is at chance level although the test has sufficient power."""
        standard_error = self.variance**0.5
        has_power = self.max_excess_overlap > _CONCLUSIVE_Z_SCORE * standard_error
        return bool(self.excess_overlap < _MAX_DEAD_Z_SCORE * standard_error and has_power)
