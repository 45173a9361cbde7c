"""Policies that combine or perturb the scores of other policies."""

import numpy as np
import pytest
import torch

from eviction import Age, Fifo, Hybrid, Noisy, Random, compute_layer_jaccard
from tests.eviction.ledgers import (
    CallbackPolicy,
    create_full_ledger,
    create_passage,
    create_tied_policy,
)


def measure_eviction_rates(policy):
    """Return the fraction of 2,000 layers that evict each slot on a write of 8 rows."""
    ledger = create_full_ledger(policy, layer_count=2000)
    return ledger.evict_and_append(create_passage(0, 8)).float().mean(0)


@pytest.mark.parametrize(("sampled_fraction", "unprotected_count"), [(0, 8), (0.25, 16), (1, 40)])
def test_hybrid_evicts_uniformly_among_unprotected_rows(sampled_fraction, unprotected_count):
    rates = measure_eviction_rates(Hybrid(Fifo(), sampled_fraction))
    assert rates[:unprotected_count] == pytest.approx(8 / unprotected_count, abs=0.04)
    assert not rates[unprotected_count:].any()


def test_hybrid_breaks_ties_at_random():
    assert measure_eviction_rates(Hybrid(create_tied_policy())) == pytest.approx(0.2, abs=0.04)


def test_noise_preserves_protected_window():
    ledger = create_full_ledger(Noisy(Age(window=3), 100), layer_count=64)
    eviction_mask = ledger.evict_and_append(create_passage(0, 8))
    assert eviction_mask[:, :28].any(0).all()
    assert not eviction_mask[:, 28:].any()


def test_noise_is_invariant_to_score_scale():
    def compute_mask(scale):
        policy = Noisy(CallbackPolicy(lambda pool: scale * pool.slot**2), 0.2)
        return create_full_ledger(policy).evict_and_append(create_passage(0, 8))

    eviction_mask = compute_mask(1e-9)
    assert torch.equal(eviction_mask, compute_mask(1e9))
    assert eviction_mask[:, 8:].any()


def test_correlation_changes_layer_jaccard_but_not_marginal_eviction_rate():
    jaccards = {}
    eviction_rates = {}
    for correlation in (1, 0.8, 0):
        policy = Noisy(Fifo(), 0.5, correlation)
        ledgers = (create_full_ledger(policy, seed=seed) for seed in range(300))
        masks = torch.stack([ledger.evict_and_append(create_passage(0, 8)) for ledger in ledgers])
        jaccards[correlation] = np.mean([compute_layer_jaccard(mask) for mask in masks])
        eviction_rates[correlation] = float(masks[..., :10].float().mean())
    assert 1 == jaccards[1] > jaccards[0.8] > 1.5 * jaccards[0]
    assert list(eviction_rates.values()) == pytest.approx([eviction_rates[0]] * 3, abs=0.025)


def test_correlated_noise_is_indexed_by_token_instead_of_slot():
    ledger = create_full_ledger(Random(), layer_count=2)
    ledger.evict_and_append(create_passage(0, 8))
    ledger.policy = Noisy(create_tied_policy(), 1, correlation=1)
    token_ids = ledger.token_id[:, :32]
    assert not torch.equal(*token_ids)
    eviction_mask = ledger.evict_and_append(create_passage(1, 16))[:, :32]
    first_decisions, second_decisions = (
        dict(zip(layer_ids.tolist(), layer_mask.tolist(), strict=True))
        for layer_ids, layer_mask in zip(token_ids, eviction_mask, strict=True)
    )
    common_ids = first_decisions.keys() & second_decisions.keys()
    disagreement_count = sum(
        first_decisions[token_id] != second_decisions[token_id] for token_id in common_ids
    )
    assert disagreement_count <= 2


def test_shared_drop_mode_preserves_noise_magnitude():
    def measure_mean_evicted_age(shared):
        policy = Noisy(Age(window=0), 0.5)
        ledger = create_full_ledger(policy, layer_count=32, size=4000, shared=shared)
        ages = -1 - ledger.write_id
        return float(ages[ledger.evict_and_append(create_passage(0, 400))].float().mean())

    expected = measure_mean_evicted_age(shared=False)
    assert measure_mean_evicted_age(shared=True) == pytest.approx(expected, abs=0.3)
