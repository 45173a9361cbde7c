"""The ledger's columns, eviction selection and seeding."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from eviction import POLICIES, Ledger, Random, compute_layer_jaccard
from eviction.metrics.overlap import compute_chance_jaccard
from tests.eviction.ledgers import (
    CallbackPolicy,
    create_full_ledger,
    create_passage,
    create_tied_policy,
)


@given(
    spec=st.sampled_from(
        ["random", "fifo", "age", "age:noise=0.5", "hybrid", "fifo:noise=1:correlation=1"]
    ),
    write_lengths=st.lists(st.integers(1, 12), min_size=1, max_size=10),
    shared=st.booleans(),
)
def test_columns_track_write_id_position_and_token_of_every_row(spec, write_lengths, shared):
    ledger = Ledger(3, 12, POLICIES.resolve_instance(spec), shared=shared)
    next_address = 0
    origins_by_address = []
    for write_id, length in enumerate(write_lengths):
        passage = [100 * write_id + position for position in range(length)]
        ledger.evict_and_append(passage, next_address)
        origins_by_address += [(write_id, position) for position in range(length)]
        next_address += length
        assert ledger.address.shape == (3, min(next_address, 12))
        assert (ledger.address.diff() > 0).all()
        assert (ledger.write_id[:, -length:] == write_id).all()
        origins = torch.stack([ledger.write_id, ledger.position], -1)
        assert torch.equal(origins, torch.tensor(origins_by_address)[ledger.address])
        assert torch.equal(ledger.token_id, 100 * ledger.write_id + ledger.position)
        if shared:
            assert (ledger.address == ledger.address[0]).all()


@pytest.mark.parametrize("policy", [Random(), create_tied_policy()])
def test_random_and_tied_scores_match_chance_overlap_and_survival(policy):
    ledger = create_full_ledger(policy, layer_count=64, size=1000)
    ledger.evict_and_append(create_passage(0, 100))
    overlaps = [
        compute_layer_jaccard(ledger.evict_and_append(create_passage(step, 100)))
        for step in range(1, 11)
    ]
    assert np.mean(overlaps) == pytest.approx(compute_chance_jaccard(100, 1000), rel=0.03)
    assert float((ledger.write_id == 0).sum()) / 6400 == pytest.approx(0.9**10, abs=0.02)


def test_random_draws_depend_on_seed_and_passage_but_not_on_step():
    def compute_last_mask(token_ids, seed=0):
        ledger = create_full_ledger(Random(), seed=seed)
        masks = [ledger.evict_and_append(create_passage(token_id)) for token_id in token_ids]
        return masks[-1]

    assert torch.equal(compute_last_mask([1, 2, 3]), compute_last_mask([1, 3]))
    assert not torch.equal(compute_last_mask([3]), compute_last_mask([3], seed=1))
    assert not torch.equal(compute_last_mask([3]), compute_last_mask([3, 3]))


def test_positive_infinity_protects_a_row_and_negative_infinity_evicts_it():
    scores = torch.tensor([[torch.inf, 0, -torch.inf, 1]])
    policy = CallbackPolicy(lambda pool: scores)
    ledger = create_full_ledger(policy, layer_count=1, size=4, block_count=1)
    assert ledger.evict_and_append(create_passage(0, 3)).tolist() == [[False, True, True, True]]


def test_policy_cannot_mutate_ledger_columns():
    policy = CallbackPolicy(lambda pool: pool.write_id.zero_() + pool.position.zero_())
    ledger = create_full_ledger(policy)
    ledger.evict_and_append(create_passage(0))
    assert (ledger.write_id[:, :-4] < 0).all()
