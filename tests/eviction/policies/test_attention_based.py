"""Policies that score a row by the attention that it receives."""

import pytest
import torch

from eviction import Attention
from tests.eviction.ledgers import create_full_ledger


def test_attention_average_stays_aligned_with_rows():
    ledger = create_full_ledger(Attention(), layer_count=1, size=3, block_count=1)

    def write_token(token_id, attention):
        """Write one row, and return the moving averages afterwards."""
        signals = {"attention": lambda: torch.tensor([[attention]])}
        ledger.evict_and_append([token_id], signals=signals)
        return ledger.get_row_state("attention", "mean")[0].tolist()

    assert write_token(7, [0.6, 0.1, 0.2]) == pytest.approx([0.06, 0.02, 0.04])
    assert write_token(8, [0.0, 0.5, 0.1]) == pytest.approx([0.054, 0.068, 0.061])
    assert ledger.token_id.tolist() == [[0, 2, 8]]
