"""The `layered` policy."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from evals.config.registry import require_condition
from eviction.policies.content_based.value_norm import ValueNorm
from eviction.policies.positional.fifo import Fifo
from eviction.policy import Policy, compute_normalised_ranks, compute_validated_scores
from eviction.view import PoolView


@dataclass
class Layered(Policy):
    """Apply one policy to the shallow layers and another to the deep layers."""

    shallow: Policy = field(default_factory=Fifo)
    deep: Policy = field(default_factory=ValueNorm)
    depth: float = 0.5
    """The fraction of the layers that use `shallow`."""

    def __post_init__(self) -> None:
        require_condition(
            0 <= self.depth <= 1, f"layered:depth must be between 0 and 1, not {self.depth}"
        )

    def score(self, pool: PoolView) -> Tensor:
        shallow_ranks, deep_ranks = (
            compute_normalised_ranks(compute_validated_scores(policy, pool).float())
            for policy in (self.shallow, self.deep)
        )
        shallow_count = round(self.depth * pool.layers)
        return torch.cat([shallow_ranks[:shallow_count], deep_ranks[shallow_count:]])
