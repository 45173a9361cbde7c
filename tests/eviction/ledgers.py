"""Ledgers, passages and policies for the eviction tests, which use no model."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from eviction import Ledger, Policy


@dataclass
class CallbackPolicy(Policy):
    """A policy that returns `compute_scores(pool)`."""

    compute_scores: Callable

    def score(self, pool):
        return self.compute_scores(pool)


def create_tied_policy():
    """Return a policy that gives every row the score 0."""
    return CallbackPolicy(lambda pool: torch.zeros(pool.shape))


def create_full_ledger(policy, layer_count=4, size=40, block_count=10, **options):
    """Return a ledger whose `size` initial rows have their slot index as the token id."""
    ledger = Ledger(layer_count, size, policy, **options)
    ledger.fill_initial_rows(range(size), block_count)
    return ledger


def create_passage(token_id, length=4):
    return [token_id] * length
