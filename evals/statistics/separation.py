"""Measures of the separation between two samples of scores: ROC AUC and the KS test."""

import warnings
from collections.abc import Sequence

import numpy as np
from scipy import stats

from evals.statistics.curves import Array
from evals.statistics.inference import generate_resample_counts


def compute_roc_auc(positive_scores: Array, negative_scores: Array) -> float:
    """Compute the ROC AUC: the probability that a positive score exceeds a negative score."""
    pair_count = len(positive_scores) * len(negative_scores)
    test_result = stats.mannwhitneyu(positive_scores, negative_scores, method="asymptotic")
    return float(test_result.statistic) / pair_count


def compute_grouped_roc_auc(
    score_pairs: Sequence[Sequence[Array]], groups: Sequence[str]
) -> tuple[float, Array]:
    """Compute the mean ROC AUC over `score_pairs`, and its cluster bootstrap distribution.

    Args:
        score_pairs: Pairs of positive and negative scores, each `[facts]`, of the same facts.
        groups: The group of each fact.

    Returns:
        The mean AUC, and its value in each resample of the groups, `[resamples]`.
    """
    mean_signs = np.mean(
        [np.sign(positives[:, None] - negatives) for positives, negatives in score_pairs], 0
    )
    pairwise_auc = mean_signs / 2 + 0.5
    group_names, group_indices = np.unique(groups, return_inverse=True)
    resampled_aucs = []
    for group_weights in generate_resample_counts(len(group_names)):
        fact_weights = group_weights[:, group_indices]
        weighted_sums = ((fact_weights @ pairwise_auc) * fact_weights).sum(1)
        resampled_aucs.append(weighted_sums / fact_weights.sum(1) ** 2)
    return float(pairwise_auc.mean()), np.concatenate(resampled_aucs)


def run_kolmogorov_smirnov_test(first_sample: Array, second_sample: Array) -> tuple[float, float]:
    """Return the statistic and the p-value of the two-sided two-sample test."""
    # Near p = 1, SciPy warns that it falls back to the asymptotic distribution.
    with warnings.catch_warnings(action="ignore"):
        test_result = stats.ks_2samp(first_sample, second_sample)
    return float(test_result.statistic), float(test_result.pvalue)
