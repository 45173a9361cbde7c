"""AUC tests, labels, notes and overlaps of a study, on synthetic runs."""

import numpy as np

from evals import Study, compare
from tests.support.synthetic_runs import FAST_DECAY, SLOW_DECAY, create_synthetic_run


def test_runs_with_the_same_facts_are_paired_on_scaled_steps():
    eviction_run = create_synthetic_run("a", SLOW_DECAY)
    edit_run = create_synthetic_run("b", FAST_DECAY, "edit", steps=(0, 20, 40))
    study = Study.create_from_runs([eviction_run, edit_run])
    test = study.comparisons[0]
    assert (test.a, test.b, test.paired, test.delta, test.p) == ("b", "a", True, -0.5, 2 / 256)
    assert "different units" in str(study)
    assert "conditional" in study.format_text(verbose=True)


def test_pairing_is_independent_of_fact_order():
    values = np.random.default_rng(0).random((8, 3))
    values[:, -1] = 0  # This is also the value before the write, so no fact is excluded.
    run = create_synthetic_run("a", values)
    reversed_run = create_synthetic_run("b", values)
    reversed_run.items = [
        item for start in range(21, -1, -3) for item in reversed_run.items[start : start + 3]
    ]
    test = Study.create_from_runs([run, reversed_run]).comparisons[0]
    assert (test.paired, test.low, test.high, test.p) == (True, 0, 0, 1)


def test_runs_with_different_facts_are_unpaired_with_a_note():
    runs = [
        create_synthetic_run("a", SLOW_DECAY),
        create_synthetic_run("b", FAST_DECAY[:5], prompt_prefix="Other"),
    ]
    study = Study.create_from_runs(runs)
    assert not study.comparisons[0].paired
    assert "different facts" in str(study)


def test_correction_and_baseline_determine_the_adjusted_p_values(tmp_path):
    runs = [
        create_synthetic_run("a", SLOW_DECAY),
        create_synthetic_run("b", FAST_DECAY),
        create_synthetic_run("c", FAST_DECAY),
    ]

    def compute_scaled_p_values(**options):
        """Return the adjusted p-values in units of 1/128, the smallest p-value of 8 groups."""
        tests = compare(runs, out=tmp_path, **options).comparisons
        return {
            (test.a, test.b): test.p_adjusted * 128 for test in tests if test.metric == "accuracy"
        }

    assert compute_scaled_p_values() == {("b", "a"): 3, ("c", "a"): 3, ("c", "b"): 128}
    baseline_p_values = compute_scaled_p_values(baseline="a", correction="bonferroni")
    assert baseline_p_values == {("b", "a"): 2, ("c", "a"): 2}


def test_runs_with_the_same_name_have_unique_labels():
    runs = [create_synthetic_run("a", SLOW_DECAY, seed=seed) for seed in (0, 1, 1)]
    labels = list(Study.create_from_runs(runs).runs)
    assert labels == ["a (seed=0)", "a (seed=1) #1", "a (seed=1) #2"]


def test_note_lists_the_settings_that_differ_between_runs():
    run = create_synthetic_run("a", SLOW_DECAY, seed=0, out="x")
    other_seed_run = create_synthetic_run("b", SLOW_DECAY, seed=1, out="y")
    same_seed_run = create_synthetic_run("b", FAST_DECAY, seed=0)
    expected_note = "have different settings: seed."
    assert expected_note in str(Study.create_from_runs([run, other_seed_run]))
    assert "differ in" not in str(Study.create_from_runs([run, same_seed_run]))


def test_overlap_is_the_jaccard_index_of_answered_targets():
    runs = [
        create_synthetic_run("a", [[1, 0, 1], [1, 1, 0], [1, 0, 0], [0, 0, 1], [0, 1, 0]]),
        create_synthetic_run("b", [[1, 1, 1], [1, 1, 1], [0, 0, 0], [0, 0, 0], [0, 0, 0]]),
    ]
    [overlap] = Study.create_from_runs(runs).overlaps
    assert (overlap.last_step, overlap.all_steps) == (1 / 3, 4 / 9)
