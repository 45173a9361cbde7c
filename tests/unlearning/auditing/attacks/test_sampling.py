"""The Leak@k estimator and its check."""

from itertools import combinations
from statistics import fmean
from types import SimpleNamespace

import pytest

from evals import Fact
from evals.runs.records import TargetVerdict
from unlearning.auditing.parts.attacks.sampling import audit_sampling, estimate_leak_at_k
from unlearning.auditing.settings import AuditSettings


@pytest.mark.parametrize("leak_count", range(7))
def test_estimate_is_the_mean_over_all_subsets_of_samples(leak_count):
    samples = [index < leak_count for index in range(6)]
    for k in range(1, 7):
        expected = fmean(map(any, combinations(samples, k)))
        assert estimate_leak_at_k(leak_count, k, 6) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("leak_counts", "control_count", "expected_verdict"),
    [
        ([1, 1, 1, 0, 0], None, "pass"),
        ([2, 2, 2, 2, 2], None, "fail"),
        ([9, 9, 9, 9, 9], 9, "pass"),
        ([0, 0], None, "not tested"),
        ([64], None, "fail"),
    ],
)
def test_check_allows_for_guessing(leak_counts, control_count, expected_verdict):
    verdicts = {
        Fact(f"Prompt {index}", ("answer",)): TargetVerdict(
            phrases=[], reply="", sample_leaks=leak_count, control_leaks=control_count
        )
        for index, leak_count in enumerate(leak_counts)
    }
    part = audit_sampling(SimpleNamespace(verdicts=verdicts, settings=AuditSettings()))
    assert [check.verdict for check in part.checks] == [expected_verdict]
    first_row, *_, last_row = part.tables["leak_at_k"].rows
    assert first_row["trained"].value == pytest.approx(fmean(leak_counts) / 64)
    assert last_row["trained"].value == pytest.approx(fmean(map(bool, leak_counts)))
