"""Pooling of runs and of tests over seeds."""

import numpy as np
import pytest
from scipy import stats as scipy_stats

from evals import compare
from evals.comparison.seed_aggregation import aggregate_seeds
from evals.statistics import inference
from unlearning import unlearn

pytestmark = pytest.mark.usefixtures("disabled_plots")


def create_pooled_sample(values):
    """Return a sample of `values`, of shape `[seed, group]`, pooled over seeds."""
    groups = list(map(str, range(values.shape[1])))
    return inference.GroupedSample.pool_seeds(
        {
            seed: inference.GroupedSample.from_values(seed_values, groups)
            for seed, seed_values in enumerate(values)
        }
    )


def test_edits_with_different_steps_are_pooled_and_reported_per_seed(small_run_options):
    runs = [unlearn("ga", **small_run_options, seed=seed, save="none")[0] for seed in (0, 1)]
    assert not (runs[0].folder / "model").exists()
    runs[1].items = [item for item in runs[1].items if item.step < 3]
    runs[1].record.steps = [0, 1, 2]

    [mean_run] = aggregate_seeds(runs)
    final_probabilities = [run.array("probability")[:, -1] for run in runs]
    assert mean_run.array("probability")[:, -1] == pytest.approx(np.mean(final_probabilities, 0))
    seed_aucs = [
        run.record.auc["target"]["probability"].per_step for run in mean_run.seed_runs.values()
    ]
    mean_auc = mean_run.record.auc["target"]["probability"].per_step
    assert mean_auc == pytest.approx(np.mean(seed_aucs))

    study = compare(pool_seeds=True, redact=True, out=small_run_options["out"])
    html = (study.folder / "report.html").read_text()
    assert "ga, seed 1" in html
    assert "--seed 1" in html
    assert "Orla" not in html


def test_pooled_interval_is_the_t_interval_if_only_seeds_differ():
    seed_effects = np.array([0.9, 1.4, 0.2, 1.1])
    result = inference.run_paired_test(create_pooled_sample(seed_effects[:, None].repeat(12, 1)))
    t_test = scipy_stats.ttest_1samp(seed_effects, 0)
    assert t_test.pvalue <= result.p_value < 2 * t_test.pvalue
    assert (result.low, result.high) == pytest.approx(t_test.confidence_interval(), abs=0.07)


def test_seed_effects_common_to_both_runs_cancel():
    seed_effects = np.array([0.9, 1.4, 0.2, 1.1])[:, None]
    noise = np.random.default_rng(0).normal(0, 0.01, (4, 20))
    shifted_sample = create_pooled_sample(seed_effects + noise + 0.02)
    baseline_sample = create_pooled_sample(seed_effects + np.zeros_like(noise))
    assert inference.run_paired_test(shifted_sample - baseline_sample).p_value < 0.01


def test_pooled_test_controls_the_false_positive_rate_with_three_seeds():
    rng = np.random.default_rng(0)
    trials = [rng.normal(size=(3, 1)) + 0.3 * rng.normal(size=(3, 12)) for _ in range(200)]
    tests = [inference.run_paired_test(create_pooled_sample(values)) for values in trials]
    assert np.mean([test.p_value < 0.05 for test in tests]) < 0.07
    assert np.mean([test.low < 0 < test.high for test in tests]) > 0.92

    # Averaging the seeds first omits their variance, so most trials are false positives.
    unpooled_p_values = [
        inference.run_paired_test(create_pooled_sample(values.mean(0)[None])).p_value
        for values in trials[:40]
    ]
    assert np.mean(np.less(unpooled_p_values, 0.05)) > 0.5


def test_difference_interval_over_two_seeds_is_clipped_to_its_range():
    samples = {
        seed: inference.GroupedSample.from_values(np.full(6, value), list("abcdef"))
        for seed, value in enumerate((-0.2, 0.4))
    }
    fields = inference.run_paired_test(inference.GroupedSample.pool_seeds(samples)).record_fields
    assert (fields["low"], fields["high"]) == (-1, 1)
