"""Closed-form bounds. Logarithms are natural, except in Fano's bound, which is in bits."""

import math

# From "Why Forget-Only Unlearning Needs Memorization".


def compute_log_tail_probability(radius: float, sigma: float, dimension_count: int) -> float:
    """Return the log of a bound on P(|noise| > `radius`) for Gaussian noise (Example 2.3)."""
    return -(max(0.0, radius - sigma * math.sqrt(dimension_count)) ** 2) / (2 * sigma**2)


def compute_min_epsilon(gap: float, alpha: float, sigma: float, dimension_count: int) -> float:
    """Return the lower bound on a forget-only unlearner's epsilon (Theorem 3.2); 0 is vacuous.

    Args:
        gap: The deletion gap in the Euclidean norm.
        alpha: The order of the Rényi divergence.
        sigma: The standard deviation of the Gaussian noise added on an empty request.
        dimension_count: The number of model parameters.
    """
    beta = alpha**2 / (2 * alpha - 1)
    log_tail = compute_log_tail_probability(gap / 2, sigma, dimension_count)
    if log_tail >= math.log(0.5):
        return 0.0
    divergence = beta * math.log1p(-math.exp(log_tail)) / (beta - 1) - log_tail
    return max(0.0, (alpha - 1) / (2 * alpha - 1) * divergence)


def compute_recovery_error(epsilon: float, alpha: float, failure_probability: float) -> float:
    """Return the upper bound on the error of recovering a retrained model (Lemmas 4.2 and G.2).

    `failure_probability` is the error probability on an empty request plus the probability that
    two retrained models differ.
    """
    if not failure_probability:
        return 0.0
    exponent = (alpha - 1) / alpha * (epsilon + math.log(failure_probability))
    return math.exp(min(0.0, exponent))


# From the Q-ROU paper, appendices A and D.


def compute_threshold_margin(probability: float, threshold: float) -> float:
    """Return how far log `probability` can rise before it reaches `threshold` (Proposition 1)."""
    return math.log(threshold) - math.log(max(probability, 1e-300))


def compute_davis_kahan_bound(norm: float, change: float, gap: float) -> float:
    """Return the upper bound on the sine of a subspace rotation (Theorem 2); 1 or more is vacuous.

    Args:
        norm: The operator norm of the matrix.
        change: The operator norm of its update.
        gap: The gap in its squared singular values.
    """
    return change * (2 * norm + change) / gap if gap > 0 else math.inf


def compute_leakage_bits(residual_kl: float, vocabulary_size: int) -> float:
    """Return the maximum bits leaked by a query whose output has `residual_kl` nats to uniform."""
    return 2 * residual_kl * math.log2(vocabulary_size / residual_kl)


def compute_min_extraction_error(
    residual_kl: float, vocabulary_size: int, query_count: int
) -> float:
    """Return the lower bound on an attacker's token error (Theorem 4); 0 or less is vacuous."""
    leaked_bits = query_count * compute_leakage_bits(residual_kl, vocabulary_size)
    return 1 - (leaked_bits + 1) / math.log2(vocabulary_size)


def compute_min_query_count(
    residual_kl: float, vocabulary_size: int, success_probability: float
) -> float:
    """Return the minimum number of queries that reaches `success_probability` (Corollary 1)."""
    required_bits = success_probability * math.log2(vocabulary_size) - 1
    return required_bits / compute_leakage_bits(residual_kl, vocabulary_size)


def compute_gaussian_epsilon(distance: float, half_width: float, delta: float) -> float:
    """Return the epsilon between two noisy weight vectors that are `distance` apart (Theorem 5).

    The Gaussian noise has the variance of uniform noise on [-`half_width`, `half_width`].
    """
    ratio = distance / (half_width / math.sqrt(3))
    return ratio**2 / 2 + ratio * math.sqrt(-2 * math.log(delta))
