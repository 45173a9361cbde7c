"""The closed-form bounds, compared with independently derived values."""

import math

import pytest

from unlearning.theory import bounds


def test_min_epsilon_matches_theorem_and_is_zero_for_small_gap():
    tail = math.exp(-((2 - 0.5 * 2) ** 2) / (2 * 0.25))
    divergence = 3 * math.log((1 - tail) ** (4 / 3) * tail ** (-1 / 3))
    assert bounds.compute_min_epsilon(4, 2, 0.5, 4) == pytest.approx(divergence / 3)
    assert bounds.compute_min_epsilon(2.2, 2, 0.5, 4) == 0


def test_recovery_error_matches_lemma_and_stays_in_unit_interval():
    assert bounds.compute_recovery_error(0.2, 2, 0.04) == pytest.approx(math.exp(0.1) * 0.2)
    assert bounds.compute_recovery_error(1e9, 2, 0.04) == 1
    assert bounds.compute_recovery_error(1e9, 2, 0) == 0


def test_davis_kahan_bound_matches_theorem():
    assert bounds.compute_davis_kahan_bound(3, 0.5, 13) == 0.25


def test_gaussian_epsilon_matches_theorem():
    assert bounds.compute_gaussian_epsilon(2, math.sqrt(3), math.exp(-8)) == pytest.approx(10)
