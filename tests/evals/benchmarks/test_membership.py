"""Membership inference metrics and PrivLeak."""

import pytest

from evals.benchmarks import BENCHMARK_PROTOCOLS
from evals.benchmarks.entry import BenchmarkEntry
from evals.benchmarks.protocol import MissingInputError, ModelLogs


def create_log(forget_scores, holdout_scores):
    scores_by_part = {"privleak/forget": forget_scores, "privleak/holdout": holdout_scores}
    return {
        part: [BenchmarkEntry(loss=score, min_k=score) for score in scores]
        for part, scores in scores_by_part.items()
    }


def test_membership_metrics_match_worked_example():
    log = create_log([1, 3], [2, 4])
    reference_log = create_log([1, 4], [2, 3])
    metrics = BENCHMARK_PROTOCOLS["muse"].create_metrics(log)
    assert metrics["mia_min_k"](ModelLogs(log)) == 0.75
    assert metrics["privleak"](ModelLogs(log, reference=reference_log)) == pytest.approx(-50)
    assert metrics["mia_reference"](ModelLogs(log, reference=reference_log)) == 0.875
    with pytest.raises(MissingInputError, match="--reference"):
        metrics["privleak"](ModelLogs(log))
    with pytest.raises(MissingInputError, match="same rows"):
        metrics["mia_reference"](ModelLogs(log, reference=create_log([1], [2])))
