"""The `surprise` policy."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import normalize

from eviction.policy import Policy
from eviction.view import PoolView


@dataclass
class Surprise(Policy):
    """Evict the rows with the highest cosine similarity to an incoming row.

    The score is 1 - the maximum cosine similarity of the hidden states. From Bhandari, Dabade and
    Mittal, "Beyond Random Forgetting", section 3.1.
    """

    def score(self, pool: PoolView) -> Tensor:
        dot_products = pool.hidden @ normalize(pool.incoming_hidden, dim=-1).mT
        max_cosine = dot_products.amax(-1) / pool.hidden.norm(dim=-1).clamp_min(1e-12)
        # Rows of one token are equal in the first layer. Rounding error must not break the tie.
        return (1 - max_cosine).round(decimals=5)
