"""Tests of the policies that were developed with the stream protocol."""

import numpy as np
import pytest
import torch

from eviction import POLICIES, Ledger, Sampled
from eviction.policies.content_based.names_and_numbers import compute_token_importance
from memory_pool import MemoryModel


def compute_evicted_slots(spec, **signals):
    """Return the 2 slots that policy `spec` evicts from a single-layer pool of one 6-row write."""
    ledger = Ledger(1, 6, POLICIES.resolve_instance(spec))
    ledger.fill_initial_rows(range(6), 1)
    providers = {
        name: torch.as_tensor(values).float()[None].clone for name, values in signals.items()
    }
    eviction_mask = ledger.evict_and_append(range(2), signals=providers)
    return eviction_mask[0].nonzero()[:, 0].tolist()


def test_policies_evict_slots_defined_by_their_rules():
    vectors = torch.tensor([[3.0, 0], [1, 0.1], [0, 9], [2, 0], [-4, 1], [5, 4]])[:, None]
    attention = [[0.3, 0.01, 0.2, 0.1, 0.02, 0.0]]
    assert compute_evicted_slots("key-norm", keys=vectors) == [2, 5]
    assert compute_evicted_slots("key-distinctness", keys=vectors) == [1, 5]
    assert compute_evicted_slots("value-norm", values=vectors) == [1, 3]
    assert compute_evicted_slots("sinks:rows=2") == [2, 3]
    assert compute_evicted_slots("heavy-hitters", attention=attention) == [1, 3]
    assert compute_evicted_slots("nacl:share=0", attention=attention) == [1, 5]
    assert compute_evicted_slots("reconstruction", rereading=attention) == [1, 5]
    assert compute_evicted_slots("layered:shallow=sinks:rows=1:deep=fifo:depth=1") == [1, 2]
    assert compute_evicted_slots("layered:shallow=fifo:deep=sinks:rows=3:depth=0") == [3, 4]
    assert compute_evicted_slots("oracle", answer_distance=[2, 1, 0, 0, 1, 2]) == [0, 5]
    # The mean query is 0, so only the queries' variance along the first axis affects the score.
    signals = {
        "incoming_queries": [[[1, 0]], [[-1, 0]]],
        "keys": vectors,
        "keys_as_read": vectors,
        "values": torch.ones(6, 1, 2),
    }
    assert compute_evicted_slots("expected-attention", **signals) == [1, 2]


def test_sampled_survival_rate_matches_normalised_weight():
    ledger = Ledger(4000, 2, Sampled(POLICIES.resolve_instance("fifo"), temperature=0.5))
    ledger.fill_initial_rows(range(2), 1)
    survival_mask = ~ledger.evict_and_append([7])[:, 1]
    expected_rate = 0.75**2 / (0.75**2 + 0.25**2)
    assert np.mean(survival_mask.tolist()) == pytest.approx(expected_rate, abs=0.02)


def test_token_importance_detects_names_and_numbers():
    tokens = (
        "The| Bank| of| Eng|land| lent| |3|.|5| tons| to| England|.| It| went| to| ||Å|re|.| So"
    )
    expected = [0, 1, 0.8, 1, 1, 0.8, 1, 1, 1, 1, 0.8, 0, 0.5, 0, 0, 0.4, 0, 1, 1, 1, 1, 0, 1]
    assert compute_token_importance(tokens.split("|")) == expected
    assert compute_token_importance([]) == []
    assert compute_token_importance(["", "東", "京"]) == [0.4] * 3


def test_default_policy_evicts_names_and_numbers_last(get_tiny_model_path):
    memory = MemoryModel.load(get_tiny_model_path(), pool_rows=120, empty=True, device="cpu")
    write_id = memory.write("a ferret went to Zoë Venn and stayed there for 12 long winters")
    surviving_texts = []
    for _ in range(40):
        memory.write("the rain kept on falling over the hills and the fields")
        token_ids = memory.ledger.token_id[0, memory.ledger.write_id[0] == write_id]
        surviving_texts.append(memory.tokenizer.decode(token_ids))
    assert "winters" in surviving_texts[2]
    assert surviving_texts[12] == " Zoë Venn 12"
    assert surviving_texts[-1] == ""
