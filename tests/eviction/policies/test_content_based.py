"""Policies that score a row by its content."""

import torch

from eviction import Fisher, Surprise
from tests.eviction.ledgers import create_full_ledger


def test_surprise_evicts_row_with_highest_cosine_to_incoming_rows():
    signals = {
        "hidden": lambda: torch.tensor([[[9.0, 0], [0.1, 0.1], [0, -1]]]),
        "incoming_hidden": lambda: torch.tensor([[[5.0, 4]]]),
    }
    ledger = create_full_ledger(Surprise(), layer_count=1, size=3, block_count=1)
    assert ledger.evict_and_append([7], signals=signals).tolist() == [[False, True, False]]


def test_fisher_measures_at_its_interval_and_initialises_new_rows_to_the_mean():
    ledger = create_full_ledger(Fisher(every=2), layer_count=1, size=4, block_count=4)
    calls = []

    def compute_masked_kl(block_count, token_count):
        calls.append((block_count, token_count))
        return torch.tensor([[9.0, 1, 2, 4]])

    for token_id in (7, 8):
        ledger.evict_and_append([token_id], signals={"masked_kl": compute_masked_kl})
    assert calls == [(4, 8)]
    assert ledger.token_id.tolist() == [[0, 3, 7, 8]]
