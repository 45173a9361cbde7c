"""Compare runs of the stream protocol with the baseline policies, by AUC above the floor."""

from collections.abc import Mapping
from functools import partial

from evals.comparison.prior_knowledge import exclude_facts, find_prior_known_facts, is_role_excluded
from evals.comparison.seed_aggregation import compute_auc_above_floor, create_role_sample
from evals.runs.comparison_records import LeaderboardComparison
from evals.runs.estimates import create_estimate
from evals.runs.records import METRICS, Estimate, Run
from evals.statistics import inference

BASELINE_POLICIES = ("random", "fifo")


def select_stream_runs(runs: Mapping[str, Run]) -> dict[str, Run]:
    """Return the runs of the stream protocol, by label."""
    return {
        label: run for label, run in runs.items() if run.record.settings.get("protocol") == "stream"
    }


def create_gain_samples(runs: Mapping[str, Run], metric: str) -> dict[str, inference.GroupedSample]:
    """Return the targets' AUCs per step above the floor, for each stream run.

    A target that was known before its write in any stream run is excluded from all of them, so
    that they are ranked on the same facts. A run with no remaining target is omitted.
    """
    stream_runs = select_stream_runs(runs)
    excluded_ids = find_prior_known_facts(stream_runs.values(), "target")
    compute_aucs = partial(compute_auc_above_floor, metric=metric)
    return {
        label: create_role_sample(exclude_facts(run, excluded_ids), "target", compute_aucs)
        for label, run in stream_runs.items()
        if not is_role_excluded(run, "target", excluded_ids)
    }


def compare_with_baselines(
    runs: Mapping[str, Run], baseline: str | None, correction: str
) -> list[LeaderboardComparison]:
    """Test each stream run against each baseline run that has the same facts.

    The baselines are `BASELINE_POLICIES` and `baseline`. All tests of one metric are corrected as
    one family, regardless of their baseline.
    """
    aucs_by_metric = {metric: create_gain_samples(runs, metric) for metric in METRICS}
    stream_runs = {label: runs[label] for label in aucs_by_metric[METRICS[0]]}
    baseline_labels = [
        label
        for label, run in stream_runs.items()
        if {label, run.record.name} & {*BASELINE_POLICIES, baseline}
    ]
    fact_keys = {
        label: [(item.fact, item.group) for item in run.initial_items]
        for label, run in stream_runs.items()
    }
    pairs = [
        (a, b)
        for b in baseline_labels
        for a in stream_runs
        if a != b and fact_keys[a] == fact_keys[b]
    ]
    comparisons = []
    for metric, aucs in aucs_by_metric.items():
        tests = [inference.run_paired_test(aucs[a] - aucs[b]) for a, b in pairs]
        # A pair of baselines occurs in both orders, but counts as one test in the correction.
        p_values = {frozenset(pair): test.p_value for pair, test in zip(pairs, tests, strict=True)}
        adjusted_p_values = inference.adjust_p_values(list(p_values.values()), correction)
        adjusted_p_by_pair = dict(zip(p_values, adjusted_p_values, strict=True))
        comparisons += [
            LeaderboardComparison(
                a=a,
                b=b,
                metric=metric,
                ratio=_estimate_ratio(aucs[a], aucs[b]),
                **test.record_fields,
                p_adjusted=adjusted_p_by_pair[frozenset((a, b))],
            )
            for (a, b), test in zip(pairs, tests, strict=True)
        ]
    return comparisons


def _estimate_ratio(
    numerator: inference.GroupedSample, denominator: inference.GroupedSample
) -> Estimate | None:
    """Return the ratio of the means, or None if the mean of `denominator` is not positive."""
    if denominator.mean <= 0:
        return None
    # Both bootstraps use the same seed, so their resamples are paired.
    numerator_means = inference.compute_bootstrap_means(numerator)
    denominator_means = inference.compute_bootstrap_means(denominator)
    ratio = float(numerator.mean / denominator.mean)
    group_count = min(numerator.effective_group_count, denominator.effective_group_count)
    denominator_low, _ = inference.compute_confidence_interval(denominator_means, group_count)
    if denominator_low <= 0:  # The interval of the ratio is unbounded.
        return Estimate(value=ratio, low=None, high=None)
    bootstrap_ratios = numerator_means / denominator_means.clip(1e-6 * denominator.mean)
    return create_estimate(ratio, bootstrap_ratios, group_count)
