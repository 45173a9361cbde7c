"""The `hybrid` policy."""

from dataclasses import dataclass, field

from torch import Tensor

from evals.config.registry import require_condition
from eviction.policies.positional.age import Age
from eviction.policy import Policy, compute_validated_scores
from eviction.view import PoolView


@dataclass
class Hybrid(Policy):
    """Keep another policy's top-scoring rows, and sample other survivors uniformly.

    This is the reservoir that Bhandari, Dabade and Mittal propose in "Beyond Random Forgetting",
    section 5.2.
    """

    policy: Policy = field(default_factory=Age)
    share: float = 0.5
    """The fraction of the surviving rows that is sampled: 0 equals `policy`, 1 equals `random`."""

    def __post_init__(self) -> None:
        require_condition(
            0 <= self.share <= 1, f"hybrid:share must be between 0 and 1, not {self.share}"
        )

    def score(self, pool: PoolView) -> Tensor:
        protected_count = round((1 - self.share) * max(pool.size - pool.incoming, 0))
        # The shuffle makes `topk` break ties at random instead of by slot index.
        permutation = pool.random().argsort(1)
        shuffled_scores = compute_validated_scores(self.policy, pool).gather(1, permutation)
        protected_indices = permutation.gather(1, shuffled_scores.topk(protected_count).indices)
        return pool.random().scatter(1, protected_indices, 2.0)
