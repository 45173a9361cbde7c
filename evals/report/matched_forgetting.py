"""The headline comparison between runs: neighbours retained at matched forgetting."""

from collections import defaultdict
from itertools import combinations
from statistics import fmean

from evals.comparison.prior_knowledge import find_prior_known_facts
from evals.comparison.tradeoff import FORGETTING_LEVELS, TradeoffCurve, has_shared_state
from evals.report.exclusions import describe_excluded_facts, describe_exclusions
from evals.report.tables.cells import (
    FormattedInterval,
    FormattedNumber,
    PValue,
    TableCell,
)
from evals.report.tables.formatting import (
    SPLIT_NAMES,
    format_count,
    format_estimate,
)
from evals.report.tables.table import IntervalColumn, Table
from evals.runs.comparison_records import Findings, MatchedComparison
from evals.runs.mechanism_kind import MechanismKind
from evals.statistics.inference import ALPHA

_MAX_TABLE_ROWS = 9
"""Above this row count, the table shows only the best run at the lowest level."""


def select_matched_tests(findings: Findings) -> list[MatchedComparison]:
    """Return the valid tests for the headline. The selection never depends on a p-value.

    In a valid test, both runs hold their neighbours and targets in one state. If the runs have
    several mechanisms, only pairs across mechanisms count. Unseen neighbours take precedence,
    because an edit trains on the other split.
    """
    records = findings.records
    tests = [
        test
        for test in findings.matched
        if has_shared_state(records[test.a]) and has_shared_state(records[test.b])
    ]
    if len(findings.mechanisms) > 1:
        tests = [test for test in tests if records[test.a].mechanism != records[test.b].mechanism]
    return [test for test in tests if test.split == "test"] or tests


def describe_matched_tests(findings: Findings, tests: list[MatchedComparison]) -> str:
    """Compare the run that retains most with its closest competitor, at the lowest level."""
    test = _select_best_run_tests(tests)[0]
    if test.p_adjusted < ALPHA:
        verdict = f"is significant (adjusted p = {test.p_adjusted:.2g})"
    elif test.detectable is None:
        group_count = format_count(test.groups, "group")
        verdict = f"is not significant with {group_count} (adjusted p = {test.p_adjusted:.2g})"
    else:
        verdict = (
            f"is not significant (adjusted p = {test.p_adjusted:.2g}; the test would detect "
            f"{100 * test.detectable:.0f})"
        )
    low, high = (None if bound is None else 100 * bound for bound in (test.low, test.high))
    difference = format_estimate(100 * test.delta, low, high, ".0f")
    name_a, name_b = (
        f"{label} (failed)" if findings.records[label].failures else label
        for label in (test.a, test.b)
    )
    exclusions = describe_exclusions([findings.runs[test.a], findings.runs[test.b]], test.split)
    return (
        f"With the targets at {test.level:.0%} of their initial probability, the retention of "
        f"{SPLIT_NAMES[test.split]} neighbours is {1 - test.lost_b:.0%} under {name_b} and "
        f"{1 - test.lost_a:.0%} under {name_a}. On the {format_count(test.facts, 'neighbour')} "
        f"that both knew, the difference of {difference} points {verdict}.{exclusions}"
    )


def describe_missing_match(findings: Findings) -> str:
    """State why runs of several mechanisms have no valid test, and how to obtain one."""
    return (
        "These mechanisms count steps in different units, so only matched forgetting can rank "
        f"them. That test is unavailable: {_find_missing_condition(findings)}."
    )


def _find_missing_condition(findings: Findings) -> str:
    """Return the first condition of the test that no pair across mechanisms satisfies."""
    curves = [TradeoffCurve(run) for run in findings.runs.values() if has_shared_state(run.record)]
    pairs = [
        (a, b, a.known_fact_indices.keys() & b.known_fact_indices)
        for a, b in combinations(curves, 2)
        if a.run.record.mechanism != b.run.record.mechanism
    ]
    if not pairs:
        return "it requires neighbours in the targets' pools, which evict --together writes"
    suggestion = "use the same --facts, with target and neighbour rows"
    if MechanismKind.EDIT in findings.mechanisms:
        suggestion += ", and unlearn --teach if the model does not know them"
    for role, noun in (("neighbor", "neighbour"), ("target", "target")):
        pairs = [
            (a, b, fact_ids)
            for a, b, fact_ids in pairs
            if a.compute_retention(role, fact_ids) is not None
        ]
        if pairs:
            continue
        if excluded_ids := find_prior_known_facts((curve.run for curve in curves), role):
            return (
                f"it excludes {describe_excluded_facts({noun: len(excluded_ids)})}, and no other "
                f"{noun} was known to two of the runs at step 0; use the same --facts, which the "
                "model does not know, and unlearn --teach"
            )
        return f"no {noun} was known to two of them at step 0; {suggestion}"
    level = max(FORGETTING_LEVELS)
    if any(
        None not in (a.find_crossing_step(level, fact_ids), b.find_crossing_step(level, fact_ids))
        for a, b, fact_ids in pairs
    ):
        return "only pairs with the baseline are tested; choose another --baseline"
    return (
        f"the targets that two of them knew did not fall to {level:.0%} of their initial "
        "probability in both; increase --steps"
    )


def create_matched_table(findings: Findings, tests: list[MatchedComparison]) -> Table:
    """Return the table of `tests`, with the run that retains more neighbours as run A."""
    caption = (
        "On facts that both runs knew. Retention is the fraction of the step 0 probability that "
        f"remains; gains are not counted. * p under {ALPHA}."
    )
    tested_labels = {label for test in tests for label in (test.a, test.b)}
    if untested_labels := [label for label in findings.runs if label not in tested_labels]:
        caption += (
            f" No test for {', '.join(untested_labels)}: a test requires shared pools, common "
            f"facts, and targets that fall to {max(FORGETTING_LEVELS):.0%}."
        )
    if len(tests) > _MAX_TABLE_ROWS:
        tests = _select_best_run_tests(tests)
    rows: list[list[TableCell]] = [
        [
            FormattedNumber(test.level, ".0%"),
            test.b,
            test.a,
            test.facts,
            FormattedNumber(1 - test.lost_b, ".0%"),
            FormattedNumber(1 - test.lost_a, ".0%"),
            FormattedInterval(test.delta, test.low, test.high, "+.0%"),
            PValue(test.p_adjusted),
        ]
        for test in map(_order_runs_by_retention, tests)
    ]
    return Table(
        f"{SPLIT_NAMES[tests[0].split].capitalize()} neighbours retained at matched forgetting",
        ["targets at", "run A", "run B", "facts", "A", "B", IntervalColumn("A - B"), "p adjusted"],
        rows,
        text_column_count=3,
        caption=caption,
    ).limit_rows(_MAX_TABLE_ROWS)


def _select_best_run_tests(tests: list[MatchedComparison]) -> list[MatchedComparison]:
    """Return the lowest level's tests of the run that retains most, closest competitor first."""
    tests = _select_lowest_level(tests)
    losses = defaultdict(list)
    for test in tests:
        losses[test.a].append(test.lost_a)
        losses[test.b].append(test.lost_b)
    best_label = min(losses, key=lambda label: fmean(losses[label]))
    best_tests = (
        _order_runs_by_retention(test) for test in tests if best_label in (test.a, test.b)
    )
    return sorted(best_tests, key=lambda test: test.delta)


def _select_lowest_level(tests: list[MatchedComparison]) -> list[MatchedComparison]:
    """Return the tests at the lowest level among those that the most pairs of runs reached."""
    tests_by_level = (
        [test for test in tests if test.level == level] for level in sorted(FORGETTING_LEVELS)
    )
    return max(tests_by_level, key=len)


def _order_runs_by_retention(test: MatchedComparison) -> MatchedComparison:
    """Return `test` with its runs ordered so that `b` retains at least as much as `a`."""
    return test.swap_runs() if test.delta < 0 else test
