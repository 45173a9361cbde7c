"""The learners' solvers, compared with a general-purpose optimiser and a known solution."""

import numpy as np
import pytest
from scipy.optimize import minimize

from unlearning.theory.forget_only.learners import (
    HardMarginSvm,
    SparseRegression,
    fit_factorised_row,
)


@pytest.mark.parametrize("seed", range(5))
def test_solvers_match_reference_solutions(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(6, 3))
    y = np.sign(x @ rng.normal(size=3))
    margin_constraint = {"type": "ineq", "fun": lambda w: y * (x @ w) - 1}
    expected = minimize(lambda w: w @ w, np.ones(3), constraints=margin_constraint, tol=1e-10).x
    svm_weights = HardMarginSvm().fit(tuple(zip(x, y, strict=True)))
    assert svm_weights == pytest.approx(expected, rel=1e-3, abs=1e-4)
    assert HardMarginSvm().fit(((x[0], 1), (x[0], -1))) is None

    def compute_factorised_loss(factors):
        residuals = x[:2] @ (factors[0] * factors[1:]) - 3 * y[:2]
        return np.square(residuals).sum() + 0.1 * factors @ factors

    u, *v = minimize(compute_factorised_loss, np.ones(4), tol=1e-10).x
    assert fit_factorised_row(x[:2], 3 * y[:2], 0.1, 50) == pytest.approx(u * np.array(v), abs=1e-4)

    features = rng.normal(size=(9, 6))
    true_weights = np.array([0, 2.0, 0, 0, 0, -1.5])
    sample = tuple(zip(features, features @ true_weights, strict=True))
    assert SparseRegression(2, 3).fit(sample) == pytest.approx(true_weights)
