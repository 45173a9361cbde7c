"""Area under the curve and half-life."""

import numpy as np
import pytest
from scipy import integrate

from evals.statistics import curves


def test_auc_uses_trapezoidal_rule_on_uneven_steps():
    values = np.random.default_rng(0).random((3, 4))
    steps = [0, 1, 5, 20]
    assert curves.compute_auc(values, steps) == pytest.approx(integrate.trapezoid(values, steps))
    assert curves.compute_auc_per_step(np.array([1, 0.5, 0.5]), [0, 2, 10]) == pytest.approx(0.55)


@pytest.mark.parametrize(
    ("curve", "expected"),
    [([0.8, 0.6, 0.2], 6), ([1, 0.5, 0.9], 2), ([1, 0.9, 0.6], None), ([0, 0, 0], None)],
)
def test_half_life_interpolates_first_crossing(curve, expected):
    assert curves.compute_half_life(np.array(curve), [0, 2, 10]) == pytest.approx(expected)
