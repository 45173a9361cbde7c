"""Point estimates with bootstrap intervals, in the form that records store."""

from collections.abc import Sequence

from evals.runs.records import Estimate
from evals.statistics import inference
from evals.statistics.curves import Array


def estimate_mean(values: Array, groups: Sequence[str]) -> Estimate:
    """Return the mean of `values`, with a 95% interval from a bootstrap over `groups`."""
    sample = inference.GroupedSample.from_values(values, groups)
    return create_estimate(
        float(sample.mean), inference.compute_bootstrap_means(sample), len(sample)
    )


def create_estimate(value: float, bootstrap_samples: Array, group_count: int) -> Estimate:
    """Return `value` with the 95% interval of `bootstrap_samples`, if `group_count` exceeds 1."""
    if group_count <= 1:
        return Estimate(value=value, low=None, high=None)
    low, high = inference.compute_confidence_interval(bootstrap_samples, group_count)
    return Estimate(value=value, low=float(low), high=float(high))
