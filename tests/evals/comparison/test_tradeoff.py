"""Neighbour damage at matched forgetting, and the headline that reports it."""

import numpy as np
import pytest

from evals import Study
from evals.config.settings import CompareSettings
from evals.report.headline import describe_finding
from tests.support.synthetic_runs import create_facts_and_run

FORGOTTEN_CURVE = [0.8, 0.4, 0.0]


def create_run(
    name, neighbor_curves, mechanism="edit", target_curve=FORGOTTEN_CURVE, together=True
):
    """Return a run with 2 targets, and one unseen neighbour for each of `neighbor_curves`."""
    rows = [("target", "train", target_curve)] * 2
    rows += [("neighbor", "test", curve) for curve in neighbor_curves]
    _, run = create_facts_and_run(name, rows, mechanism, together=together)
    return run


def test_damage_is_interpolated_where_the_targets_cross_each_level():
    # The last neighbour of "quick" is unknown at step 0, so it is excluded.
    quick_run = create_run(
        "quick", [[0.8, 0.4, 0.0]] * 6 + [[0.01, 0.9, 0.9]], target_curve=[0.8, 0.0, 0.0]
    )
    slow_run = create_run(
        "slow", [[0.8, 0.8, 0.64]] * 7, "eviction", [0.8, 0.6, 0.2], together=False
    )
    study = Study.create_from_runs([slow_run, quick_run])
    damage = {(entry.run, entry.level): entry for entry in study.damage}
    assert damage["slow", 0.1].step is None
    assert "never reached" in study.format_text(verbose=True)
    for label, expected_step, expected_loss in (("quick", 0.5, 0.25), ("slow", 1.5, 0.1)):
        assert damage[label, 0.5].step == pytest.approx(expected_step)
        assert damage[label, 0.5].lost["test"].value == pytest.approx(expected_loss)
    assert [(test.level, test.facts, test.p) for test in study.matched] == [
        (0.5, 6, 2 / 64),
        (0.25, 6, 2 / 64),
    ]
    assert [test.delta for test in study.matched] == pytest.approx([0.15, 0.175])
    assert "The neighbours of slow are in separate pools" in " ".join(study.notes)
    assert not Study.create_from_runs([slow_run, slow_run]).damage


def test_headline_compares_the_best_run_with_the_best_of_another_mechanism():
    # The targets reach 10% at step 1.8, where the neighbours retain 96%, 60% and 10%.
    runs = [
        create_run("edit", [[0.8, 0.8, 0.76]] * 8),
        create_run("slow", [[0.8, 0.8, 0.4]] * 8, "eviction"),
        create_run("fast", [[0.8, 0.4, 0.0]] * 8, "eviction"),
    ]
    for ordered_runs in (runs, runs[::-1]):
        study = Study.create_from_runs(ordered_runs)
        assert describe_finding(study) == (
            "With the targets at 10% of their initial probability, the retention of unseen "
            "neighbours is 96% under edit and 60% under slow. On the 8 neighbours that both knew, "
            "the difference of 36 [36, 36] points is significant (adjusted p = 0.016)."
        )
        assert "10% edit fast 8 96% 10% +86% [+86%, +86%] 0.0156 *" in " ".join(str(study).split())
        assert "AUC" not in str(study)


def test_headline_uses_the_lowest_level_that_both_runs_reach():
    edit_run = create_run("edit", [[0.8, 0.8, 0.8]] * 3)
    eviction_run = create_run("pool", [[0.8, 0.8, 0.4]] * 3, "eviction", [0.8, 0.8, 0.3])
    headline = describe_finding(Study.create_from_runs([edit_run, eviction_run]))
    assert headline.startswith("With the targets at 50%")
    assert "60% under pool" in headline
    assert "is not significant with 3 groups" in headline


@pytest.mark.parametrize(
    ("neighbor_curve", "options", "expected_reason"),
    [
        ([0.8, 0.8, 0.8], {"together": False}, "which evict --together writes"),
        ([0.01, 0.01, 0.01], {}, "no neighbour was known to two of them"),
        ([0.8, 0.8, 0.8], {"target_curve": [0.8, 0.8, 0.7]}, "did not fall to 50%"),
        ([0.8, 0.8, 0.8], {"target_curve": [0.01, 0.0, 0.0]}, "no target was known to two of them"),
    ],
)
def test_mechanisms_without_a_valid_test_are_not_ranked(neighbor_curve, options, expected_reason):
    edit_run = create_run("edit", [[0.8, 0.8, 0.8]] * 8)
    study = Study.create_from_runs(
        [edit_run, create_run("pool", [neighbor_curve] * 8, "eviction", **options)]
    )
    assert expected_reason in describe_finding(study)
    assert "AUC" not in str(study)


def test_table_names_the_runs_that_have_no_test():
    runs = [
        create_run("weak", [[0.8, 0.8, 0.8]] * 8, target_curve=[0.8, 0.8, 0.7]),
        create_run("strong", [[0.8, 0.4, 0.0]] * 8),
        create_run("pool", [[0.8, 0.8, 0.4]] * 8, "eviction"),
    ]
    runs[1].record.failures.append("The model collapsed.")
    text = " ".join(str(Study.create_from_runs(runs)).split())
    assert "No test for weak:" in text
    assert "10% under strong (failed)" in text


@pytest.mark.parametrize(
    ("final_probabilities", "is_significant"), [((0.8, 0.8, 0.8), True), ((0.8, 0.8, 0.0), False)]
)
def test_pooled_test_includes_the_variance_between_seeds(final_probabilities, is_significant):
    runs = [create_run("pool", [[0.8, 0.4, 0.4]] * 10, "eviction")]
    for seed, probability in enumerate(final_probabilities):
        runs.append(create_run("edit", [[0.8, probability, probability]] * 10))
        runs[-1].record.settings["seed"] = seed
    test = Study.create_from_runs(runs, CompareSettings(pool_seeds=True)).matched[-1]
    assert test.lost_a == pytest.approx(1 - np.mean(final_probabilities) / 0.8)
    assert (test.p_adjusted < 0.05) == is_significant


def test_neighbor_gains_do_not_offset_losses():
    run = create_run("edit", [[0.1, 0.9, 0.9], [0.1, 0.0, 0.0]] * 4)
    assert [entry.lost["test"].value for entry in Study.create_from_runs([run]).damage] == [0.5] * 3


def test_lost_fraction_has_no_interval_if_its_denominator_may_be_zero():
    # The weights 0.9, 0.06 and 0.06 have a mean of 0.34 and a standard error of 0.28.
    curves = [[0.9, 0.3, 0.3], [0.06, 0.06, 0.06], [0.06, 0.0, 0.0]]
    study = Study.create_from_runs([create_run("a", curves), create_run("b", curves)])
    estimate = study.damage[0].lost["test"]
    assert estimate.value == pytest.approx(0.66 / 1.02)
    assert (estimate.low, estimate.high) == (None, None)
    assert {(test.low, test.high) for test in study.matched} == {(None, None)}


@pytest.mark.parametrize("seed", range(8))
def test_lost_fractions_and_their_intervals_are_bounded(seed):
    rng = np.random.default_rng(seed)
    shape = (int(rng.integers(2, 12)), 3)
    study = Study.create_from_runs([create_run(name, rng.uniform(0.05, 1, shape)) for name in "ab"])
    for entry in study.damage:
        assert all(0 <= value <= 1 for _, value in entry.lost["test"] if value is not None)
    assert len(study.matched) == 3
    for test in study.matched:
        assert test.delta == pytest.approx(test.lost_a - test.lost_b)
        assert test.low is None or -1 <= test.low <= test.high <= 1
