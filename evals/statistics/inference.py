"""Cluster bootstrap intervals, permutation tests and power analysis.

The facts of one group are not independent, so the group is the unit of resampling.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri, stdtrit

from evals.statistics.curves import Array

ALPHA = 0.05
POWER = 0.8
RESAMPLE_COUNT = 5_000
PERMUTATION_COUNT = 10_000

_ASYMPTOTIC_GROUP_COUNT = 10**6
"""A group count at which the small-sample expansion of an interval is negligible."""
_TOLERANCE = 1e-12
"""Statistics that differ by at most this rounding error are treated as equal."""


@dataclass(frozen=True)
class GroupedSample:
    """Per-group sums and counts: the sufficient statistics for a mean over resampled groups."""

    sums: Array
    """The sum of each group's values, `[groups, ...]`."""
    counts: Array
    """The fact count or total weight of each group, `[groups]`."""
    seed_deviations: Array | None = None
    """If seeds are pooled, simulated seed-induced errors of the mean, `[resamples, ...]`."""

    @classmethod
    def from_values(
        cls, values: Array, groups: Sequence[str], weights: Array | None = None
    ) -> GroupedSample:
        """Aggregate `values`, `[facts, ...]`, by each fact's group, with optional `weights`."""
        group_indices = np.unique(groups, return_inverse=True)[1]
        counts = np.bincount(group_indices, weights)
        sums = np.zeros((len(counts), *values.shape[1:]))
        weighted_values = values if weights is None else (values.T * weights).T
        np.add.at(sums, group_indices, weighted_values)
        return cls(sums, counts.astype(float))

    @classmethod
    def pool_seeds(cls, samples_by_seed: Mapping[int, GroupedSample]) -> GroupedSample:
        """Average samples of the same groups over seeds, and simulate the seed-induced error.

        A bootstrap over a few seeds never leaves their range. Instead, the seeds' deviations are
        combined with normal weights divided by a chi variate, so the error of the mean has a
        Student's t distribution scaled by the standard error over seeds.
        """
        seeds = sorted(samples_by_seed)
        samples = [samples_by_seed[seed] for seed in seeds]
        seed_count = len(seeds)
        if seed_count == 1:
            return samples[0]
        # Equal seed sets get equal draws, so their shared variation cancels in a difference.
        rng = np.random.default_rng([seed_count, *seeds])
        scale = np.sqrt(seed_count * rng.chisquare(seed_count - 1, (RESAMPLE_COUNT, 1)))
        seed_weights = rng.normal(size=(RESAMPLE_COUNT, seed_count)) / scale
        means = np.array([sample.mean for sample in samples])
        seed_deviations = seed_weights @ (means - means.mean(0))
        mean_sums = np.mean([sample.sums for sample in samples], 0)
        return cls(mean_sums, samples[0].counts, seed_deviations)

    def __len__(self) -> int:
        return len(self.counts)

    def __sub__(self, other: GroupedSample) -> GroupedSample:
        """Return the paired differences. Both samples must have the same groups."""
        seed_deviations = _subtract_seed_deviations(self, other)
        return GroupedSample(self.sums - other.sums, self.counts, seed_deviations)

    @property
    def effective_group_count(self) -> int:
        """The `group_count` for `compute_confidence_interval`.

        `compute_bootstrap_means` has already expanded the resamples of a pooled sample.
        """
        if self.seed_deviations is None or len(self) == 1:
            return len(self)
        return _ASYMPTOTIC_GROUP_COUNT

    @property
    def mean(self) -> Array:
        """The mean over facts."""
        return np.asarray(self.sums.sum(0) / self.counts.sum())

    def compute_weighted_means(self, weights: Array) -> Array:
        """Compute the mean over facts for each row of `weights`, `[draws, groups]`."""
        return np.asarray(((weights @ self.sums).T / (weights @ self.counts)).T)


class ReportedDifference(TypedDict):
    """The fields of a `DifferenceTestResult` that a record stores."""

    delta: float
    low: float | None
    high: float | None
    p: float


@dataclass(frozen=True)
class DifferenceTestResult:
    """A difference of means with its test. With a single group, `low` and `high` are None."""

    delta: float
    low: float | None
    high: float | None
    p_value: float
    min_p_value: float
    """The smallest attainable p-value for this number of permutations."""
    standard_error: float | None
    degrees_of_freedom: int
    is_pooled: bool = False

    @property
    def record_fields(self) -> ReportedDifference:
        """The stored fields, for a difference of two fractions, whose range is [-1, 1]."""
        return {
            "delta": self.delta,
            "low": _clip_bound(self.low),
            "high": _clip_bound(self.high),
            "p": self.p_value,
        }


def compute_bootstrap_means(sample: GroupedSample, seed: int = 0) -> Array:
    """Compute the mean in each resample of the groups and any pooled seeds, `[resamples, ...]`."""
    weight_blocks = generate_resample_counts(len(sample), seed)
    means = np.concatenate([sample.compute_weighted_means(weights) for weights in weight_blocks])
    if sample.seed_deviations is None:
        return means
    # Expand only the group component. Expanded percentiles of the sum would reach far into the
    # heavy tails of the seed component.
    expansion = _compute_expanded_quantile(len(sample)) / ndtri(ALPHA / 2)
    return np.asarray(sample.mean + expansion * (means - sample.mean) + sample.seed_deviations)


def generate_resample_counts(size: int, seed: int = 0) -> Iterator[Array]:
    """Yield how often each of `size` units is drawn, in blocks of `[resamples, size]`."""
    return (block.astype(float) for block in _draw_resample_counts(size, seed, RESAMPLE_COUNT))


@lru_cache(maxsize=6)
def _draw_resample_counts(size: int, seed: int, resample_count: int) -> list[NDArray[np.uint8]]:
    """Draw multinomial counts. Cached: sampling dominates, and a report reuses a few sizes."""
    rng = np.random.default_rng(seed)
    probabilities = np.full(size, 1 / size)
    return [
        rng.multinomial(size, probabilities, block_size).astype(np.uint8)
        for block_size in _iterate_block_sizes(resample_count)
    ]


def resample_groups_and_seeds(values: Array, groups: Sequence[str]) -> Array:
    """Bootstrap the mean of `values`, `[facts, seeds, ...]`, over both groups and seeds.

    Returns:
        The mean in each resample, `[resamples, ...]`.
    """
    seed_count = values.shape[1]
    sample = GroupedSample.from_values(values.reshape(len(values), -1), groups)
    means_by_seed = compute_bootstrap_means(sample).reshape(-1, *values.shape[1:])
    seed_weights = np.concatenate(list(generate_resample_counts(seed_count, seed=1))) / seed_count
    return np.einsum("rs,rs...->r...", seed_weights, means_by_seed)


def compute_confidence_interval(resampled: Array, group_count: int) -> tuple[Array, Array]:
    """Compute Hesterberg's expanded 95% percentile interval of `resampled`, `[resamples, ...]`.

    The ordinary percentile interval undercovers with few groups: its coverage is 85% with six.
    """
    tail_probability = ndtr(_compute_expanded_quantile(group_count))
    low, high = np.quantile(resampled, [tail_probability, 1 - tail_probability], axis=0)
    return low, high


def is_denominator_positive(sample: GroupedSample) -> bool:
    """Return whether the 95% Student interval of the mean group weight is above zero.

    A weighted mean is a ratio with the weights as its denominator. If that interval includes zero,
    the ratio has no bounded confidence interval (Fieller's theorem).
    """
    group_count = len(sample)
    if group_count < 2:
        return False
    standard_error = sample.counts.std(ddof=1) / math.sqrt(group_count)
    return bool(sample.counts.mean() > stdtrit(group_count - 1, 1 - ALPHA / 2) * standard_error)


def run_paired_test(differences: GroupedSample, seed: int = 0) -> DifferenceTestResult:
    """Test for a zero mean of `differences` with a two-sided sign-flip test over groups.

    All sign patterns are enumerated if there are at most `PERMUTATION_COUNT`, and else sampled.
    """
    group_count = len(differences)
    rng = np.random.default_rng(seed)
    is_enumerated = 2**group_count <= PERMUTATION_COUNT
    if is_enumerated:
        flip_blocks = iter([np.arange(2**group_count)[:, None] >> np.arange(group_count) & 1])
    else:
        flip_blocks = (
            rng.integers(0, 2, (block_size, group_count))
            for block_size in _iterate_block_sizes(PERMUTATION_COUNT)
        )
    null_sums = np.concatenate([(1 - 2 * flips) @ differences.sums for flips in flip_blocks])
    delta = float(differences.mean)
    is_pooled = differences.seed_deviations is not None
    null_deltas = _add_seed_deviations(
        null_sums / differences.counts.sum(), differences.seed_deviations
    )
    is_exact = is_enumerated and not is_pooled
    return _create_test_result(
        delta=delta,
        p_value=_compute_upper_tail(np.abs(null_deltas), abs(delta), is_exact),
        permutation_count=len(null_sums),
        resampled_deltas=compute_bootstrap_means(differences, seed),
        group_count=group_count,
        is_pooled=is_pooled,
    )


def run_unpaired_test(
    sample_a: GroupedSample, sample_b: GroupedSample, seed: int = 0
) -> DifferenceTestResult:
    """Test for equal means with a two-sided permutation test that reassigns entire groups.

    All assignments are enumerated if there are at most `PERMUTATION_COUNT`, and else sampled.
    """
    combined_sample = GroupedSample(
        np.concatenate([sample_a.sums, sample_b.sums]),
        np.concatenate([sample_a.counts, sample_b.counts]),
    )
    group_indices = np.arange(len(combined_sample))
    rng = np.random.default_rng(seed)
    is_enumerated = math.comb(len(combined_sample), len(sample_a)) <= PERMUTATION_COUNT
    # Each row of a block is a mask of the groups that are assigned to `sample_a`.
    if is_enumerated:
        subsets = combinations(range(len(combined_sample)), len(sample_a))
        mask_blocks = iter([np.array([np.isin(group_indices, subset) for subset in subsets])])
    else:
        observed_mask = group_indices < len(sample_a)
        mask_blocks = (
            rng.permuted(np.tile(observed_mask, (block_size, 1)), axis=1)
            for block_size in _iterate_block_sizes(PERMUTATION_COUNT)
        )
    permuted_deltas = np.concatenate(
        [
            combined_sample.compute_weighted_means(1.0 * masks)
            - combined_sample.compute_weighted_means(1.0 - masks)
            for masks in mask_blocks
        ]
    )
    delta = float(sample_a.mean - sample_b.mean)
    seed_deviations = _subtract_seed_deviations(sample_a, sample_b)
    is_pooled = seed_deviations is not None
    null_deltas = _add_seed_deviations(permuted_deltas, seed_deviations)
    is_exact = is_enumerated and not is_pooled
    upper_tail = _compute_upper_tail(null_deltas, delta, is_exact)
    lower_tail = _compute_upper_tail(-null_deltas, -delta, is_exact)
    resampled_means_a = compute_bootstrap_means(sample_a, seed)
    resampled_means_b = compute_bootstrap_means(sample_b, seed + 1)
    return _create_test_result(
        delta=delta,
        p_value=min(1.0, 2 * upper_tail, 2 * lower_tail),
        permutation_count=len(permuted_deltas),
        resampled_deltas=resampled_means_a - resampled_means_b,
        group_count=min(len(sample_a), len(sample_b)),
        is_pooled=is_pooled,
    )


def adjust_p_values(p_values: Sequence[float], correction: str = "holm") -> list[float]:
    """Adjust `p_values` for multiple comparisons. `correction` is "holm" or "bonferroni"."""
    p = np.asarray(p_values, dtype=float)
    if correction == "bonferroni":
        adjusted_p = p * len(p)
    else:
        order = np.argsort(p)
        adjusted_p = np.empty_like(p)
        adjusted_p[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return [min(float(value), 1.0) for value in adjusted_p]


def compute_detectable_difference(test: DifferenceTestResult, test_count: int = 1) -> float | None:
    """Compute the minimum detectable difference at `POWER`, corrected for `test_count` tests.

    Returns:
        None if there are too few groups for any difference to be significant, or if there is no
        variance between groups.
    """
    if not test.standard_error or test.min_p_value * test_count > ALPHA:
        return None
    critical_value = stdtrit(test.degrees_of_freedom, 1 - ALPHA / test_count / 2)
    power_quantile = stdtrit(test.degrees_of_freedom, POWER)
    return float(critical_value + power_quantile) * test.standard_error


def estimate_required_groups(test: DifferenceTestResult, test_count: int = 1) -> int | None:
    """Estimate the group count that detects `test.delta` at `POWER`, among `test_count` tests.

    Returns:
        None if the difference or its standard error is zero, or if seeds are pooled.
    """
    if not test.standard_error or abs(test.delta) <= _TOLERANCE or test.is_pooled:
        return None
    required_z = float(ndtri(1 - ALPHA / test_count / 2) + ndtri(POWER))
    group_count = test.degrees_of_freedom + 1
    required_count = group_count * (required_z * test.standard_error / test.delta) ** 2
    # With fewer groups, a sign-flip test cannot reach ALPHA for any difference.
    min_count = math.log2(2 * test_count / ALPHA)
    return math.ceil(max(min_count, required_count))


def compute_detectable_unpaired_gap(low: float, high: float) -> float:
    """Compute the gap detectable at `POWER` between two independent estimates.

    Each is assumed to have a 95% interval as wide as the one from `low` to `high`.
    """
    z = float(ndtri(1 - ALPHA / 2))
    return (z + float(ndtri(POWER))) * math.sqrt(2) * (high - low) / (2 * z)


def compute_wilson_interval(success_count: int, trial_count: int) -> tuple[float, float]:
    """Compute the 95% Wilson score interval of a binomial proportion."""
    z = float(ndtri(1 - ALPHA / 2))
    denominator = trial_count + z**2
    centre = (success_count + z**2 / 2) / denominator
    count_variance = success_count * (trial_count - success_count) / trial_count
    half_width = z * math.sqrt(count_variance + z**2 / 4) / denominator
    return max(centre - half_width, 0.0), min(centre + half_width, 1.0)


def _clip_bound(bound: float | None) -> float | None:
    return None if bound is None else min(max(bound, -1.0), 1.0)


def _compute_expanded_quantile(group_count: int) -> float:
    """Compute the lower bound of the expanded interval, in bootstrap standard deviations."""
    degrees_of_freedom = max(group_count - 1, 1)
    t_quantile = float(stdtrit(degrees_of_freedom, ALPHA / 2))
    return math.sqrt(group_count / degrees_of_freedom) * t_quantile


def _iterate_block_sizes(draw_count: int, max_block_size: int = 500) -> Iterator[int]:
    """Split `draw_count` into blocks, which limits memory use with many groups."""
    starts = range(0, draw_count, max_block_size)
    return (min(max_block_size, draw_count - start) for start in starts)


def _compute_upper_tail(null_statistics: Array, observed_statistic: float, is_exact: bool) -> float:
    """Compute the fraction of `null_statistics` at or above `observed_statistic`.

    If the null distribution is sampled, the observation counts as one more draw.
    """
    added_count = 0 if is_exact else 1
    tail_count = int((null_statistics >= observed_statistic - _TOLERANCE).sum())
    return (tail_count + added_count) / (len(null_statistics) + added_count)


def _subtract_seed_deviations(sample_a: GroupedSample, sample_b: GroupedSample) -> Array | None:
    """Return the seed deviations of `sample_a - sample_b`, or None if neither is pooled."""
    if sample_b.seed_deviations is None:
        return sample_a.seed_deviations
    if sample_a.seed_deviations is None:
        return -sample_b.seed_deviations
    return sample_a.seed_deviations - sample_b.seed_deviations


def _add_seed_deviations(null_deltas: Array, seed_deviations: Array | None) -> Array:
    """Add `seed_deviations`, if any, to `null_deltas`, tiling both to `PERMUTATION_COUNT`."""
    if seed_deviations is None:
        return null_deltas
    return np.resize(null_deltas, PERMUTATION_COUNT) + np.resize(seed_deviations, PERMUTATION_COUNT)


def _create_test_result(
    *,
    delta: float,
    p_value: float,
    permutation_count: int,
    resampled_deltas: Array,
    group_count: int,
    is_pooled: bool,
) -> DifferenceTestResult:
    """Combine a permutation p-value with the bootstrap interval and standard error of `delta`."""
    min_p_value = 2 / permutation_count
    degrees_of_freedom = group_count - 1
    if not degrees_of_freedom:
        return DifferenceTestResult(
            delta=delta,
            low=None,
            high=None,
            p_value=p_value,
            min_p_value=min_p_value,
            standard_error=None,
            degrees_of_freedom=degrees_of_freedom,
        )
    effective_group_count = _ASYMPTOTIC_GROUP_COUNT if is_pooled else group_count
    low, high = map(float, compute_confidence_interval(resampled_deltas, effective_group_count))
    if is_pooled:
        # With few seeds the t distribution has no finite variance, so use the interval's width.
        standard_error = (high - low) / (2 * float(stdtrit(degrees_of_freedom, 1 - ALPHA / 2)))
    else:
        # The bootstrap variance is biased by a factor of (n - 1) / n.
        standard_error = float(resampled_deltas.std()) * math.sqrt(group_count / degrees_of_freedom)
    return DifferenceTestResult(
        delta=delta,
        low=low,
        high=high,
        p_value=p_value,
        min_p_value=min_p_value,
        standard_error=standard_error if standard_error > _TOLERANCE else None,
        degrees_of_freedom=degrees_of_freedom,
        is_pooled=is_pooled,
    )
