"""Intervals, tests and power analysis, checked against SciPy, closed forms and simulation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats as scipy_stats

from evals.statistics import inference
from evals.statistics.inference import GroupedSample


def create_independent_sample(values):
    """Return a sample in which each value is its own group."""
    groups = [f"{index:05}" for index in range(len(values))]
    return GroupedSample.from_values(np.asarray(values, float), groups)


@pytest.mark.parametrize(("sample_size", "tolerance"), [(9, 1e-12), (60, 0.02)])
def test_paired_test_matches_scipy(sample_size, tolerance):
    values = np.random.default_rng(1).normal(0.2, 1, sample_size)
    expected = scipy_stats.permutation_test([values], np.mean, permutation_type="samples", rng=0)
    actual = inference.run_paired_test(create_independent_sample(values))
    assert actual.p_value == pytest.approx(expected.pvalue, abs=tolerance)


@pytest.mark.parametrize(("sample_sizes", "tolerance"), [((4, 7), 1e-12), ((30, 45), 0.02)])
def test_unpaired_test_matches_scipy(sample_sizes, tolerance):
    rng = np.random.default_rng(2)
    values_a = rng.exponential(1.5, sample_sizes[0])
    values_b = rng.exponential(1, sample_sizes[1])
    expected = scipy_stats.permutation_test(
        [values_a, values_b], lambda x, y, axis: x.mean(axis) - y.mean(axis), rng=0
    )
    actual = inference.run_unpaired_test(
        create_independent_sample(values_a), create_independent_sample(values_b)
    )
    assert actual.delta == pytest.approx(expected.statistic, abs=tolerance)
    assert actual.p_value == pytest.approx(expected.pvalue, abs=tolerance)


def test_bootstrap_interval_matches_scipy():
    values = np.random.default_rng(3).exponential(1, 80)
    expected = scipy_stats.bootstrap([values], np.mean, method="percentile", rng=0)
    resampled_means = inference.compute_bootstrap_means(create_independent_sample(values))
    interval = inference.compute_confidence_interval(resampled_means, len(values))
    assert interval == pytest.approx(expected.confidence_interval, abs=0.015)


@pytest.mark.parametrize(("success_count", "trial_count"), [(0, 5), (11, 12), (30, 30)])
def test_wilson_interval_matches_scipy(success_count, trial_count):
    expected = scipy_stats.binomtest(success_count, trial_count).proportion_ci(method="wilson")
    assert inference.compute_wilson_interval(success_count, trial_count) == pytest.approx(expected)


@pytest.mark.parametrize("is_paired", [True, False])
def test_false_positive_rate_equals_alpha_with_correlated_facts(is_paired, monkeypatch):
    """Facts in a group are highly correlated, so a fact-level test would reject far more often."""
    monkeypatch.setattr(inference, "PERMUTATION_COUNT", 999)
    monkeypatch.setattr(inference, "RESAMPLE_COUNT", 10)
    rng = np.random.default_rng(4)
    group_indices = np.repeat(np.arange(16), rng.integers(1, 7, 16))

    def draw_sample():
        values = rng.normal(size=16)[group_indices] + 0.2 * rng.normal(size=len(group_indices))
        return GroupedSample.from_values(values, group_indices.astype(str))

    def compute_p_value(seed):
        if is_paired:
            return inference.run_paired_test(draw_sample(), seed).p_value
        return inference.run_unpaired_test(draw_sample(), draw_sample(), seed).p_value

    rejection_rate = np.mean([compute_p_value(seed) <= 0.05 for seed in range(1500)])
    assert 0.035 < rejection_rate < 0.065


def test_detectable_difference_has_80_percent_power(monkeypatch):
    monkeypatch.setattr(inference, "PERMUTATION_COUNT", 999)
    monkeypatch.setattr(inference, "RESAMPLE_COUNT", 300)
    rng = np.random.default_rng(5)

    def simulate_test(mean):
        return inference.run_paired_test(create_independent_sample(rng.normal(mean, size=20)))

    null_results = [simulate_test(0) for _ in range(100)]
    effect = np.mean([inference.compute_detectable_difference(result) for result in null_results])
    power = np.mean([simulate_test(effect).p_value < 0.05 for _ in range(600)])
    assert power == pytest.approx(0.8, abs=0.06)


def test_single_group_has_no_interval():
    result = inference.run_paired_test(GroupedSample.from_values(np.array([0.5, 0.7]), ["a", "a"]))
    assert result.delta == pytest.approx(0.6)
    assert (result.low, result.high, result.p_value) == (None, None, 1)


def test_five_groups_have_no_detectable_difference():
    result = inference.run_paired_test(create_independent_sample([1, 2, 3, 4, 5]))
    assert inference.compute_detectable_difference(result) is None


def test_adjusted_p_values_match_worked_example():
    p_values = [0.04, 0.01, 0.03, 0.6]
    assert inference.adjust_p_values(p_values, "holm") == pytest.approx([0.09, 0.04, 0.09, 0.6])
    assert inference.adjust_p_values(p_values, "bonferroni") == pytest.approx([0.16, 0.04, 0.12, 1])


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8))
def test_holm_is_between_unadjusted_and_bonferroni(p_values):
    holm_values = inference.adjust_p_values(p_values)
    bonferroni_values = inference.adjust_p_values(p_values, "bonferroni")
    for p, holm_p, bonferroni_p in zip(p_values, holm_values, bonferroni_values, strict=True):
        assert p <= holm_p <= bonferroni_p


@given(st.lists(st.integers(-5, 5), min_size=2, max_size=8), st.integers(2, 4))
def test_duplicating_facts_within_groups_does_not_change_result(values, repeat_count):
    groups = np.repeat(np.arange(len(values)), repeat_count).astype(str)
    repeated_values = np.repeat(values, repeat_count).astype(float)
    actual = inference.run_paired_test(GroupedSample.from_values(repeated_values, groups))
    expected = inference.run_paired_test(create_independent_sample(values))
    assert (actual.p_value, actual.low) == pytest.approx((expected.p_value, expected.low))


def test_interval_has_nominal_coverage_at_default_group_count(monkeypatch):
    monkeypatch.setattr(inference, "RESAMPLE_COUNT", 1000)
    values = np.random.default_rng(0).normal(size=(12, 2000))
    resampled_means = inference.compute_bootstrap_means(create_independent_sample(values))
    low, high = inference.compute_confidence_interval(resampled_means, 12)
    assert 0.93 < np.mean((low < 0) & (high > 0)) < 0.97


def test_required_group_count_matches_closed_form():
    """A difference of 0.28 at a paired SD of 3.5, among three tests, needs about 1,600 groups."""
    result = inference.DifferenceTestResult(0.28, None, None, 1, 0, 3.5 / 10, degrees_of_freedom=99)
    assert inference.estimate_required_groups(result, 3) == pytest.approx(1636, abs=2)
