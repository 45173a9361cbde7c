"""The deletion gap search, compared with the paper's closed forms."""

import math

import pytest

from evals import UserError
from unlearning import Learner, deletion_gap
from unlearning.theory.forget_only.deletion import compute_separation
from unlearning.theory.forget_only.learner import SharedDeletionExample
from unlearning.theory.forget_only.learners import HardMarginSvm, MidpointThreshold, SampleMedian


@pytest.mark.parametrize(
    ("learner", "expected"),
    [
        *((MidpointThreshold(c), c - 0.5) for c in (2, 3, 5)),
        *((SampleMedian(c), 2 * c) for c in (1, 4)),
        *((HardMarginSvm(rho), 1 / rho) for rho in (0.7, 0.03, 1e-7)),
    ],
    ids=str,
)
def test_search_returns_published_gap_and_a_witness(learner, expected):
    gap = deletion_gap(learner)
    assert gap.value == pytest.approx(expected)
    assert compute_separation(learner, gap.witness) == pytest.approx(expected)
    assert compute_separation(learner, learner.get_known_example()) == pytest.approx(expected)


def test_midpoint_gap_does_not_grow_with_sample_size():
    assert deletion_gap(MidpointThreshold(2), size=6).value == 1.5


def test_median_gap_shrinks_with_fewer_deletions():
    assert deletion_gap(SampleMedian(2), deletions=1, size=3).value == 2


@pytest.mark.parametrize(
    "example",
    [
        pytest.param(SharedDeletionExample((0, 1, 1), (0, 2, 2), (0,)), id="different-models"),
        pytest.param(SharedDeletionExample((0, 1, 2), (1, 1, 1), (0,)), id="request-not-shared"),
    ],
)
def test_separation_is_none_for_invalid_example(example):
    assert compute_separation(SampleMedian(), example) is None


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        (lambda sample: 1 / 0, "ZeroDivisionError"),
        (lambda sample: math.nan, "finite"),
        (list, "differ in length"),
        (lambda sample: None, "fits no sample"),
    ],
)
def test_invalid_learner_raises_user_error(fit, message):
    class InvalidLearner(Learner):
        def domain(self):
            return [1, 2]

        def fit(self, sample):
            return fit(sample)

    with pytest.raises(UserError, match=message):
        deletion_gap(InvalidLearner())
