"""Exclusion of the facts that a model knew before they were written or taught."""

import pytest

from evals import Study
from evals.config.settings import CompareSettings
from evals.report.headline import describe_finding
from tests.support.synthetic_runs import create_facts_and_run

CONSTANT_CURVE = [0.8, 0.8, 0.8]
FORGOTTEN_CURVE = [0.8, 0.4, 0.0]
EXCLUSION_SUFFIX = "that the model knew before any write or teaching."


def create_run(
    name, target_curves, neighbor_curves=(), known_indices=(), mechanism="eviction", **settings
):
    """Return a run whose facts at `known_indices` are known in `before`. Targets come first."""
    rows = [("target", "train", curve) for curve in target_curves]
    rows += [("neighbor", "test", curve) for curve in neighbor_curves]
    _, run = create_facts_and_run(name, rows, mechanism, **settings)
    for index in known_indices:
        run.before[index] = run.initial_items[index].model_copy(update={"step": None})
    return run


def get_target_test(study):
    [test] = (
        test for test in study.comparisons if (test.role, test.metric) == ("target", "probability")
    )
    return test


def test_auc_test_excludes_a_fact_known_in_either_run_from_both():
    slow_run = create_run("slow", [CONSTANT_CURVE] * 10, known_indices=[8])
    fast_run = create_run("fast", [FORGOTTEN_CURVE] * 8 + [CONSTANT_CURVE] * 2, known_indices=[9])
    study = Study.create_from_runs([fast_run, slow_run])
    test = get_target_test(study)
    assert test.paired
    assert test.delta == pytest.approx(0.4)
    assert describe_finding(study).endswith(f"This excludes 2 targets {EXCLUSION_SUFFIX}")
    assert study.records["fast"].curves["target"]["probability"][-1] == pytest.approx(0.16)
    assert len(study.runs["fast"].initial_items) == 10


@pytest.mark.parametrize(("teach", "expected_delta"), [(True, 0.4), (False, 0.2)])
def test_only_a_taught_edit_has_excluded_facts(teach, expected_delta):
    options = {"known_indices": range(4), "mechanism": "edit", "teach": teach}
    study = Study.create_from_runs(
        [
            create_run("fast", [CONSTANT_CURVE] * 4 + [FORGOTTEN_CURVE] * 4, **options),
            create_run("slow", [CONSTANT_CURVE] * 8, **options),
        ]
    )
    assert get_target_test(study).delta == pytest.approx(expected_delta)
    assert ("This excludes 4 targets" in describe_finding(study)) == teach


def test_matched_test_excludes_known_targets_and_neighbors():
    # With its known target, the pool's target retention would not fall below 50%.
    target_curves = [CONSTANT_CURVE, FORGOTTEN_CURVE]
    neighbor_curves = [CONSTANT_CURVE] * 2 + [FORGOTTEN_CURVE] * 6
    pool_run = create_run("pool", target_curves, neighbor_curves, [0, 2, 3], together=True)
    edit_run = create_run("edit", [FORGOTTEN_CURVE] * 2, [CONSTANT_CURVE] * 8, mechanism="edit")
    headline = describe_finding(Study.create_from_runs([pool_run, edit_run]))
    assert headline.startswith("With the targets at 10%")
    assert "100% under edit and 10% under pool. On the 6 neighbours" in headline
    assert headline.endswith(f"This excludes 1 target and 2 neighbours {EXCLUSION_SUFFIX}")


def test_leaderboard_ranks_runs_without_the_known_targets():
    # "random" has the larger gain only on the 4 targets that "fifo" knew before their write.
    study = Study.create_from_runs(
        [
            create_run("random", [CONSTANT_CURVE] * 4 + [FORGOTTEN_CURVE] * 2, protocol="stream"),
            create_run("fifo", [CONSTANT_CURVE] * 6, known_indices=range(4), protocol="stream"),
        ]
    )
    headline = describe_finding(study)
    assert headline.startswith("fifo leads: its AUC above the floor is 2.00")
    assert headline.endswith(f"This excludes 4 targets {EXCLUSION_SUFFIX}")


def test_pooled_run_excludes_a_fact_known_under_any_seed():
    curves = [CONSTANT_CURVE] * 2 + [FORGOTTEN_CURVE] * 6
    runs = [create_run("fast", curves, known_indices=[seed], seed=seed) for seed in (0, 1)]
    runs += [create_run("slow", [CONSTANT_CURVE] * 8, seed=seed) for seed in (0, 1)]
    study = Study.create_from_runs(runs, CompareSettings(pool_seeds=True))
    assert get_target_test(study).delta == pytest.approx(0.4)
    assert "This excludes 2 targets" in describe_finding(study)


@pytest.mark.parametrize(
    "options", [{}, {"protocol": "stream"}, {"mechanism": "edit", "teach": True}]
)
def test_runs_are_not_ranked_if_every_target_is_excluded(options):
    study = Study.create_from_runs(
        [
            create_run(name, [curve] * 3, known_indices=range(3), **options)
            for name, curve in (("random", FORGOTTEN_CURVE), ("fifo", CONSTANT_CURVE))
        ]
    )
    assert not study.comparisons
    assert not study.leads
    assert study.format_text(verbose=True).startswith(
        "The runs are not ranked, because no target remains without the 3 targets"
    )


@pytest.mark.parametrize(
    ("known_indices", "expected"), [([0, 1], "2 targets"), ([2, 3, 4], "3 neighbours")]
)
def test_mechanisms_are_not_ranked_if_a_role_is_excluded(known_indices, expected):
    curves = ([FORGOTTEN_CURVE] * 2, [CONSTANT_CURVE] * 3)
    pool_run = create_run("pool", *curves, known_indices, together=True)
    study = Study.create_from_runs([pool_run, create_run("edit", *curves, mechanism="edit")])
    assert not study.matched
    assert f"unavailable: it excludes {expected} that the model knew" in describe_finding(study)
