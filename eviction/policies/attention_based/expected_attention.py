"""The `expected-attention` policy."""

from dataclasses import dataclass

import torch
from torch import Tensor

from eviction.policy import Policy
from eviction.view import PoolView


@dataclass
class ExpectedAttention(Policy):
    """Score rows by the expected attention of future queries, times the value norm.

    Follows the kvpress implementation of arXiv 2510.00636. Future queries are modelled as
    Gaussian, with the mean and covariance of the incoming passage's queries.
    """

    def score(self, pool: PoolView) -> Tensor:
        # Both are [layers, key heads, query heads per key head or 1, rows or tokens, dim].
        keys = pool.keys_as_read.transpose(1, 2)[:, :, None] * pool.keys.shape[-1] ** -0.5
        queries = pool.incoming_queries.transpose(1, 2).unflatten(1, (keys.shape[1], -1))
        query_mean = queries.mean(3, keepdim=True)
        covariance = (queries - query_mean).mT @ (queries - query_mean) / pool.incoming
        logits = ((query_mean + keys @ covariance / 2) * keys).sum(-1)
        expected_attention = logits.softmax(-1).mean(2)
        return torch.einsum("lhr,lrh->lr", expected_attention, pool.values.norm(dim=-1))
