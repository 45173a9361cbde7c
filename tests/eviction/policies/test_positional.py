"""Policies that score a row by its slot or age."""

import pytest
import torch

from eviction import Age, Fifo, compute_layer_jaccard
from tests.eviction.ledgers import create_full_ledger, create_passage


def test_fifo_evicts_lowest_slots():
    eviction_mask = create_full_ledger(Fifo()).evict_and_append(create_passage(0, 6))
    assert torch.equal(eviction_mask, (torch.arange(40) < 6).expand(4, -1))


@pytest.mark.parametrize("window", [None, 0, 1000])
def test_age_evicts_oldest_write_first_and_breaks_ties_per_layer(window):
    ledger = create_full_ledger(Age(window), layer_count=16)
    eviction_mask = ledger.evict_and_append(create_passage(0, 6))
    assert eviction_mask[:, :4].all()
    assert not eviction_mask[:, 8:].any()
    assert compute_layer_jaccard(eviction_mask) < 1
