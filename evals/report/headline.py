"""The main result of a set of runs, in one or two sentences."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from evals.comparison.leaderboard import create_gain_samples, select_stream_runs
from evals.comparison.prior_knowledge import find_prior_known_facts, is_role_excluded
from evals.report.edits import describe_edit, describe_incomplete_edits
from evals.report.exclusions import describe_excluded_facts, describe_exclusions
from evals.report.matched_forgetting import (
    describe_matched_tests,
    describe_missing_match,
    select_matched_tests,
)
from evals.report.tables.formatting import (
    format_count,
    format_estimate,
    format_number,
)
from evals.runs.comparison_records import AucComparison, Findings, RetrainingComparison
from evals.runs.mechanism_kind import MechanismKind
from evals.runs.records import RunRecord
from evals.statistics.curves import compute_half_life
from evals.statistics.inference import ALPHA

_DISTANCE_RESOLUTION = 0.005
"""In nats. Smaller differences are not visible at the two decimals that are printed."""


def describe_finding(findings: Findings) -> str:
    """Return the main result in one or two sentences, after a sentence on any incomplete edits."""
    return f"{describe_incomplete_edits(findings.runs)} {_describe_result(findings)}".lstrip()


def _describe_result(findings: Findings) -> str:
    """Return the main result. It never compares AUCs across mechanisms."""
    if findings.retrained:
        return _describe_retraining(findings.retrained)
    matched_tests = select_matched_tests(findings)
    has_several_mechanisms = len(findings.mechanisms) > 1
    if has_several_mechanisms and not matched_tests:
        return describe_missing_match(findings)
    if matched_tests and (has_several_mechanisms or findings.mechanisms == {MechanismKind.EDIT}):
        return describe_matched_tests(findings, matched_tests)
    if sentence := _describe_leaderboard(findings):
        return sentence
    if target_tests := [test for test in findings.comparisons if test.role == "target"]:
        probability_tests = [test for test in target_tests if test.metric == "probability"]
        return _describe_auc_tests(findings, probability_tests or target_tests)
    if len(findings.runs) == 1:
        [(label, run)] = findings.runs.items()
        if run.record.failures:
            return f"{label} failed. {run.record.failures[0]}"
        seed_records = [seed_run.record for seed_run in run.runs_by_seed.values()]
        if all(record.outcomes for record in seed_records):
            return describe_edit(label, seed_records)
    else:
        excluded_ids = find_prior_known_facts(findings.runs.values(), "target")
        if any(is_role_excluded(run, "target", excluded_ids) for run in findings.runs.values()):
            return (
                "The runs are not ranked, because no target remains without the "
                f"{describe_excluded_facts({'target': len(excluded_ids)})}. Use --facts that the "
                "model does not know."
            )
    return _describe_curves(findings.records)


def _describe_retraining(comparisons: Mapping[str, RetrainingComparison]) -> str:
    """Rank the runs by the Rényi divergence of their targets from a retrained model."""
    distances = {
        label: comparison.distance["target"].renyi for label, comparison in comparisons.items()
    }

    def format_distance(label: str) -> str:
        floor = comparisons[label].floor["target"].renyi.value
        return f"{distances[label].value:.2f} nats, where two retrains differ by {floor:.2f}"

    closest_label, *other_labels = sorted(distances, key=lambda label: distances[label].value)
    closest_text = format_distance(closest_label)
    reference = "a model retrained without the targets"
    if not other_labels:
        return f"The distance of {closest_label} from {reference} is {closest_text}."

    # A run is tied with the closest run if their confidence intervals overlap.
    upper_bound = distances[closest_label].high
    tied_labels = [
        label
        for label in other_labels
        if upper_bound is None or (distances[label].low or 0) <= upper_bound + _DISTANCE_RESOLUTION
    ]
    farthest_label = other_labels[-1]
    if farthest_label in tied_labels:
        return (
            f"No run clearly ends closer to {reference} than another; {closest_label} is at "
            f"{closest_text}."
        )
    tie_clause = f", tied with {' and '.join(tied_labels)}" if tied_labels else ""
    return (
        f"{closest_label} ends closest to {reference} ({closest_text}){tie_clause}, and "
        f"{farthest_label} farthest ({format_distance(farthest_label)})."
    )


def _describe_leaderboard(findings: Findings) -> str:
    """Compare the best non-oracle run with each baseline. Return '' if it has no AUC ratio."""
    tests = [test for test in findings.leads if test.metric == "probability"]
    gain_samples = create_gain_samples(findings.runs, "probability")
    gains = {
        label: float(gain_samples[label].mean)
        for test in tests
        for label in (test.a, test.b)
        if not findings.records[label].is_oracle
    }
    best_label = max(gains, key=gains.__getitem__, default=None)
    clauses = []
    for test in tests:
        if test.a == best_label and test.ratio:
            ratio = format_estimate(test.ratio.value, test.ratio.low, test.ratio.high, ".2f")
            qualifier = "" if test.p_adjusted < ALPHA else " (not significant)"
            clauses.append(f"{ratio} times that of {test.b}{qualifier}")
    if not clauses:
        return ""
    exclusions = describe_exclusions(select_stream_runs(findings.runs).values())
    return f"{best_label} leads: its AUC above the floor is {' and '.join(clauses)}.{exclusions}"


def _describe_auc_tests(findings: Findings, tests: Sequence[AucComparison]) -> str:
    """Describe the largest significant difference or, if there is none, the largest difference."""
    test = max(tests, key=lambda test: (test.p_adjusted < ALPHA, abs(test.delta)))
    if test.delta < 0:
        test = test.swap_runs()
    # Scientific notation prevents a non-zero difference from being printed as 0.000.
    format_spec = ".1e" if 0 < test.delta < 0.001 else ".3f"
    estimate = format_estimate(test.delta, test.low, test.high, format_spec)
    difference = f"{estimate} in {test.metric} AUC per step"
    exclusions = describe_exclusions([findings.runs[test.a], findings.runs[test.b]])
    if test.p_adjusted < ALPHA:
        suffix = ": the largest significant difference" if len(tests) > 1 else ""
        return (
            f"{test.a} keeps more of the targets than {test.b}, by {difference} (adjusted p = "
            f"{test.p_adjusted:.2g}){suffix}.{exclusions}"
        )
    if test.detectable:
        power_clause = f"the test would detect {test.detectable:{format_spec}}"
    else:
        power_clause = "the sample is too small to estimate the power"
    return (
        f"No run clearly keeps more of the targets: {test.a} leads {test.b} by {difference}, and "
        f"{power_clause}.{exclusions}"
    )


def _describe_curves(records: Mapping[str, RunRecord]) -> str:
    """Describe the run whose main curve has the largest mean."""
    curves = {label: _get_main_curve(record) for label, record in records.items()}
    label = max(curves, key=lambda label: fmean(curves[label][1]))
    quantity, curve = curves[label]
    record = records[label]
    sentence = (
        f"In {format_count(record.steps[-1], 'step')} of {label}, {quantity} goes from "
        f"{curve[0]:.2f} to {curve[-1]:.2f}"
    )
    if (half_life := compute_half_life(np.array(curve), record.steps)) is not None:
        sentence += f", with a half-life of {half_life:.1f} steps"
    if len({name for name, _ in curves.values()}) > 1:
        return f"{sentence}. The runs measure different quantities, and are not ranked."
    if len(records) > 1:
        return f"{sentence}. No other run has a higher mean."
    if record.mechanism.writes_distractors and record.layer_jaccard_chance is not None:
        return (
            f"{sentence}. Layer-Jaccard is {format_number(record.layer_jaccard)}, against "
            f"{record.layer_jaccard_chance:.3f} by chance."
        )
    return f"{sentence}."


def _get_main_curve(record: RunRecord) -> tuple[str, list[float]]:
    """Return the name and values of the first role's accuracy or, in a simulation, of survival."""
    for role, curves in record.curves.items():
        if "accuracy" in curves:
            return f"the {role} accuracy", curves["accuracy"]
    assert record.survival
    return "the fraction of surviving rows", record.survival["per_layer"].curve
