"""Layer-Jaccard by slot and by address."""

from itertools import combinations

import numpy as np
import pytest
import torch

from eviction import Fifo, Random, compute_layer_jaccard
from eviction.metrics.overlap import compute_row_jaccard
from tests.eviction.ledgers import create_full_ledger, create_passage


def test_layer_jaccard_matches_set_formula():
    mask = torch.rand(5, 30, generator=torch.Generator().manual_seed(0)) < 0.3
    slot_sets = [set(layer_mask.nonzero().flatten().tolist()) for layer_mask in mask]
    expected = np.mean([len(a & b) / len(a | b) for a, b in combinations(slot_sets, 2)])
    assert compute_layer_jaccard(mask) == pytest.approx(expected)


def test_layer_jaccard_is_maximal_in_shared_drop_mode():
    ledger = create_full_ledger(Random(), shared=True)
    assert compute_layer_jaccard(ledger.evict_and_append(create_passage(0))) == 1


def test_row_jaccard_compares_evicted_addresses_regardless_of_slot():
    assert compute_row_jaccard(torch.tensor([[7, 9, 30], [30, 7, 8]])) == 0.5
    ledger = create_full_ledger(Fifo())
    ledger.evict_and_append(create_passage(0, 3))
    assert ledger.evicted_addresses.tolist() == [[0, 1, 2]] * 4
