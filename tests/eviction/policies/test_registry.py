"""Parsing and formatting of policy specs."""

import pytest

from eviction import POLICIES, Age, Fifo, Hybrid, Noisy, Policy, Random


def test_specs_resolve_to_named_policies_with_parameters():
    policies = POLICIES.resolve_instances("random, age:window=4:noise=0.1")
    assert policies == {"random": Random(), "age:window=4:noise=0.1": Noisy(Age(4), 0.1)}
    policies = POLICIES.resolve_instances([Noisy(Age(), 0.1), "fifo"])
    assert policies.keys() == {"age:noise=0.1", "fifo"}
    assert POLICIES.resolve_instances("all").keys() == POLICIES.builtin_classes.keys()


@pytest.mark.parametrize(
    ("spec", "policy"),
    [
        ("hybrid:policy=age:window=2:share=0.3", Hybrid(Age(2), 0.3)),
        ("hybrid:share=0.3:policy=hybrid:share=0.1", Hybrid(Hybrid(share=0.1), 0.3)),
        ("hybrid:policy=fifo:noise=1:correlation=0.5", Noisy(Hybrid(Fifo()), 1, 0.5)),
    ],
)
def test_nested_wrapper_specs_round_trip(spec, policy):
    assert POLICIES.resolve_instance(spec) == policy
    assert POLICIES.resolve_instance(POLICIES.format_name(policy)) == policy


def test_name_collisions_are_numbered_and_duplicates_are_removed():
    class SlotPolicy(Policy):
        def score(self, pool):
            return pool.slot

    policies = POLICIES.resolve_instances([SlotPolicy(), SlotPolicy(), "age,age"])
    assert list(policies) == ["SlotPolicy", "SlotPolicy #2", "age"]
