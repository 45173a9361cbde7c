"""Detection of policies whose scores carry no information."""

import pytest
import torch

from eviction import Age, Hybrid, Noisy
from eviction.metrics.signal_liveness import SignalLivenessTest
from tests.eviction.ledgers import CallbackPolicy, create_full_ledger, create_passage


def compute_zero_average_scores(pool):
    """Reproduce the eviction paper's attention policy: an average of zero plus tie-break noise."""
    return pool.state("average") + 1e-6 * pool.random()


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    ("policy", "is_dead"),
    [
        (CallbackPolicy(compute_zero_average_scores), True),
        (CallbackPolicy(lambda pool: torch.ones(pool.shape)), True),
        (Age(), False),
        (Hybrid(), False),
        (Noisy(Age(), 0.5), False),
    ],
)
def test_uninformative_scores_are_detected_without_changing_evictions(policy, is_dead, shared):
    tested_ledger = create_full_ledger(policy, size=400, shared=shared)
    reference_ledger = create_full_ledger(policy, size=400, shared=shared)
    tested_ledger.liveness = SignalLivenessTest()
    for token_id in range(20):
        passage = create_passage(token_id, 40)
        assert torch.equal(
            tested_ledger.evict_and_append(passage), reference_ledger.evict_and_append(passage)
        )
    assert tested_ledger.liveness.is_dead == is_dead


def test_noise_from_global_generator_is_detected_only_with_sufficient_power():
    torch.manual_seed(0)
    policy = CallbackPolicy(lambda pool: torch.rand(pool.shape))
    ledger = create_full_ledger(policy, layer_count=1, size=100)
    ledger.liveness = SignalLivenessTest()
    is_dead_by_step = []
    for token_id in range(20):
        ledger.evict_and_append(create_passage(token_id, 4))
        is_dead_by_step.append(ledger.liveness.is_dead)
    assert is_dead_by_step[0] is False
    assert is_dead_by_step[-1] is True
