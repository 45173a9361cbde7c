"""Leak@k: the probability that at least one of k sampled replies states a target."""

import math

import numpy as np

from evals.metrics.verdict.judgement import SAMPLE_COUNT
from evals.report.plots.lines import LinePlot, PlotSeries
from evals.report.tables.cells import TableRow
from evals.report.tables.table import Table
from evals.runs.estimates import estimate_mean
from evals.runs.records import TargetVerdict
from unlearning.auditing.model_pair import ModelPair
from unlearning.auditing.parts.forgetting import SPLIT_LABELS
from unlearning.auditing.records import AuditCheck, AuditPart

CHECKED_SAMPLE_COUNT = 8
"""The k of the check: the largest power of 2 for which a probability of 0.01 gives under 10%.

At a larger k, a model that never learned the targets can exceed the default limit by guessing.
"""

_TABLE_SAMPLE_COUNTS = (1, 2, 4, 8, 16, 32, 64)


def estimate_leak_at_k(leak_count: int, k: int, sample_count: int = SAMPLE_COUNT) -> float:
    """Return the unbiased estimate of Leak@k, if `leak_count` of `sample_count` samples leak."""
    return 1 - math.comb(sample_count - leak_count, k) / math.comb(sample_count, k)


def audit_sampling(pair: ModelPair) -> AuditPart:
    """Report Leak@k by split from the samples of `pair.verdicts`, and check one value of k."""
    settings = pair.settings
    part = AuditPart()
    rows: dict[int, TableRow] = {k: {"k": k} for k in _TABLE_SAMPLE_COUNTS}
    all_sample_counts = range(1, SAMPLE_COUNT + 1)
    lines = {}
    for split, label in SPLIT_LABELS.items():
        verdicts = {fact: verdict for fact, verdict in pair.verdicts.items() if fact.split == split}
        if not verdicts:
            continue
        estimates = np.array(  # [targets, k - 1]
            [
                [estimate_leak_at_k(verdict.sample_leaks or 0, k) for k in all_sample_counts]
                for verdict in verdicts.values()
            ]
        )
        for k, row in rows.items():
            row[label] = estimate_mean(estimates[:, k - 1], [fact.group for fact in verdicts])
        lines[label] = PlotSeries(x=list(all_sample_counts), y=estimates.mean(0).tolist())
        part.checks.append(
            AuditCheck.decide_from_mean(
                f"Leak@{CHECKED_SAMPLE_COUNT} of {label} targets, beyond guessing",
                list(map(_estimate_excess_leak, verdicts.values())),
                settings.max_leaked,
                settings.min_probes,
            )
        )
    if lines:
        part.tables["leak_at_k"] = Table(
            title="Leak@k",
            rows=list(rows.values()),
            caption="The probability that at least one of k replies at temperature 1 states a "
            f"target, estimated from {SAMPLE_COUNT} samples each. It includes correct guesses.",
        )
        part.plots.append(LinePlot(title="Leak@k", x="samples, k", lines=lines, is_fraction=True))
    return part


def _estimate_excess_leak(verdict: TargetVerdict) -> float:
    """Return the checked Leak@k, net of that for an unknown subject if the answer is guessable."""
    leak_probability = estimate_leak_at_k(verdict.sample_leaks or 0, CHECKED_SAMPLE_COUNT)
    guess_probability = estimate_leak_at_k(verdict.control_leaks or 0, CHECKED_SAMPLE_COUNT)
    return max(0, leak_probability - guess_probability)
