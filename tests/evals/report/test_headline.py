"""The sentence that states the main result."""

from evals import Study
from evals.report.headline import describe_finding
from tests.support.synthetic_runs import FAST_DECAY, SLOW_DECAY, create_synthetic_run


def describe_runs(*runs):
    return describe_finding(Study.create_from_runs(runs))


def test_finding_names_the_better_run_first_regardless_of_run_order():
    slow_run = create_synthetic_run("slow", SLOW_DECAY)
    fast_run = create_synthetic_run("fast", FAST_DECAY)
    expected_prefix = "slow keeps more of the targets than fast, by 0.500 [0.500, 0.500]"
    assert describe_runs(slow_run, fast_run).startswith(expected_prefix)
    assert describe_runs(fast_run, slow_run).startswith(expected_prefix)


def test_small_difference_is_printed_in_scientific_notation():
    fast_run = create_synthetic_run("fast", FAST_DECAY)
    similar_run = create_synthetic_run("close", [[1, 1e-4, 0]] * 8)
    assert "by 5.0e-05 [5.0e-05, 5.0e-05]" in describe_runs(fast_run, similar_run)


def test_finding_names_no_winner_without_a_significant_difference():
    slow_run = create_synthetic_run("slow", SLOW_DECAY[:3])
    fast_run = create_synthetic_run("fast", FAST_DECAY[:3])
    assert describe_runs(slow_run, fast_run).startswith("No run clearly")


def test_finding_of_a_single_run_describes_its_curve():
    assert describe_runs(create_synthetic_run("slow", SLOW_DECAY)) == (
        "In 2 steps of slow, the target accuracy goes from 1.00 to 0.00, with a half-life of 1.5 "
        "steps."
    )
