"""The base class of eviction policies, and functions on their scores."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from evals.config.registry import wrap_plugin_errors
from evals.errors import UserError
from eviction.view import PoolView


class Policy(ABC):
    """The base class of eviction policies, which score a pool's rows before each write.

    Subclass it as a dataclass, whose fields are the policy's parameters. The ledger evicts the
    lowest-scoring rows of each layer, and breaks ties at random.
    """

    @abstractmethod
    def score(self, pool: PoolView) -> Tensor:
        """Return the scores, `[layers, rows]`. The lowest-scoring rows are evicted."""


def compute_validated_scores(policy: Policy, pool: PoolView) -> Tensor:
    """Return the scores of `policy`, detached and on the device of `pool`.

    Raises:
        UserError: If the policy raises, or returns NaN or anything but a `[layers, rows]` tensor.
    """
    description = f"policy {type(policy).__name__}"
    with wrap_plugin_errors(description):
        scores = policy.score(pool)
    if not isinstance(scores, Tensor) or scores.shape != pool.shape:
        shape_or_type = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        raise UserError(
            f"{description} returned {shape_or_type}; "
            f"return a tensor of shape [layers, rows] = {list(pool.shape)}"
        )
    if scores.isnan().any():
        raise UserError(
            f"{description} returned NaN scores; return numbers, or inf to protect a row"
        )
    return scores.detach().to(pool.device, torch.int8 if scores.dtype == torch.bool else None)


def compute_normalised_ranks(scores: Tensor) -> Tensor:
    """Return each score's rank in its layer, scaled to (0, 1). Ties get their mean rank."""
    scores = scores.contiguous()
    sorted_scores = scores.sort(1).values
    lower_ranks = torch.searchsorted(sorted_scores, scores, side="left")
    upper_ranks = torch.searchsorted(sorted_scores, scores, side="right")
    return (lower_ranks + upper_ranks) / (2 * scores.shape[1])
