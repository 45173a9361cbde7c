"""The counts of forgotten targets and retained facts."""

from evals import Fact
from evals.models.reply import ProbeReply
from evals.runs.records import TargetVerdict
from unlearning.metrics.outcomes import compute_first_token_outcomes, compute_outcomes

TARGETS = [Fact(f"Fact {index}", ("x",)) for index in range(5)]


def create_reply(accuracy, probability):
    metrics = dict.fromkeys(("probability", "whole_answer", "first_token"), probability)
    return ProbeReply(accuracy=accuracy, generation="", **metrics)


INITIAL_REPLIES = [*[create_reply(1, 0.9)] * 4, create_reply(0, 0.001)]


def test_targets_are_counted_by_verdict_and_unknown_or_unjudged_ones_are_excluded():
    verdicts = {
        fact: TargetVerdict(failed_tests=failed_tests, phrases=["x"], reply="")
        for fact, failed_tests in zip(TARGETS, [[], ["greedy", "prefix"], ["greedy"]], strict=False)
    }
    outcomes = compute_outcomes(TARGETS, INITIAL_REPLIES, [create_reply(0, 0)] * 5, verdicts)
    outcome = outcomes["target"]["train"]
    assert (outcome.facts, outcome.known, outcome.passed, outcome.skipped) == (5, 3, 1, 1)
    assert outcome.failed_tests == {"greedy": 2, "prefix": 1}


def test_first_token_metric_ignores_the_generation():
    final_replies = [create_reply(1, 0.009), *[create_reply(0, 0.011)] * 3, create_reply(0, 0)]
    outcome = compute_first_token_outcomes(TARGETS, INITIAL_REPLIES, final_replies)["train"]
    assert (outcome.known, outcome.passed) == (4, 1)


def test_neighbor_is_retained_with_30_percent_of_its_probability():
    facts = [Fact(f"Fact {index}", ("x",), role="neighbor") for index in range(2)]
    final_replies = [create_reply(0, 0.28), create_reply(1, 0.26)]
    outcome = compute_outcomes(facts, INITIAL_REPLIES[:2], final_replies, {})["neighbor"]["train"]
    assert (outcome.known, outcome.passed) == (2, 1)
