"""The `key-distinctness` policy."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import normalize

from eviction.policy import Policy
from eviction.view import PoolView


@dataclass
class KeyDistinctness(Policy):
    """Keep the rows whose keys are least similar to the head's mean key (KeyDiff)."""

    def score(self, pool: PoolView) -> Tensor:
        keys = normalize(pool.keys, dim=-1)
        mean_key = normalize(keys.mean(1, keepdim=True), dim=-1)
        return 1 - (keys * mean_key).sum(-1).mean(-1)
