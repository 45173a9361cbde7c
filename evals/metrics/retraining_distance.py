"""The distance between a run's final state and a retrain that never learned its targets.

Each mechanism collects `RetrainingEvidence`, and the analysis is the same for all mechanisms. The
results are empirical estimates, not certificates.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, combinations
from statistics import fmean, median

import numpy as np
from scipy.special import log_softmax, logsumexp

from evals.facts import ROLES, Fact, FactSet
from evals.metrics.extraction import (
    EXTRACTION_PROTOCOLS,
    MAX_TARGETS,
    create_attacks,
    group_attacks_by_target,
)
from evals.metrics.knowledge import is_fact_known
from evals.models.encoding import Encoder, Probe
from evals.models.reply import ProbeReply
from evals.runs.comparison_records import (
    LeakCounts,
    PredictionShift,
    PurgeResidue,
    RetrainingComparison,
    RetrainingDistance,
)
from evals.runs.estimates import create_estimate, estimate_mean
from evals.runs.records import METRICS, ByRoleAndMetric, ConfidenceBand, Estimate, Run
from evals.statistics import inference
from evals.statistics.curves import Array
from evals.statistics.separation import compute_grouped_roc_auc, run_kolmogorov_smirnov_test
from evals.statistics.subsets import select_evenly

type ProbeReplies = Sequence[ProbeReply]
"""One reply for each fact or attack."""
type _ReplyPairs = Sequence[tuple[ProbeReplies, ProbeReplies]]

MAX_FACTS_PER_ROLE = 300
"""The maximum number of facts per role whose predicted distributions are stored and compared."""
MIN_OUTLIER_LOG_GAP = math.log(10)
"""An outlier's log-probability gap to the retrains exceeds both this and 3 standard deviations."""

_MAX_REPLAY_ERROR = 0.05
"""The maximum mean absolute difference between replayed and recorded final probabilities."""


class RetrainingUnavailableError(Exception):
    """A run has no retraining target. The message states the reason."""


class RetrainingProbes:
    """The probes and extraction attacks that are scored on a run's final state and its retrains.

    Args:
        facts: The run's facts.
        probes: The run's probe for each fact.
        encoder: The encoder for the attacks.
        max_probe_length: The maximum token count of an attack. Longer attacks are omitted.
    """

    def __init__(
        self, facts: FactSet, probes: Sequence[Probe], encoder: Encoder, max_probe_length: int
    ) -> None:
        self.facts = facts.facts
        self.sampled_indices = {
            role: select_evenly(indices, MAX_FACTS_PER_ROLE)
            for role in ROLES
            if (indices := _find_role_indices(self.facts, role))
        }
        """For each role, the indices of the facts on which distances are computed."""
        all_sampled_indices = set(chain(*self.sampled_indices.values()))
        self.probes = [
            replace(probe, stores_prediction=index in all_sampled_indices)
            for index, probe in enumerate(probes)
        ]
        targets = dict(select_evenly(list(group_attacks_by_target(facts).items()), MAX_TARGETS))
        attacks = (
            (attack, attack.create_probe(encoder)) for attack in create_attacks(targets, facts)
        )
        self.attacks = [
            (attack, probe) for attack, probe in attacks if probe.max_length <= max_probe_length
        ]


@dataclass
class RetrainingEvidence:
    """The replies of a run and of its retrains to `probe_set`."""

    probe_set: RetrainingProbes
    final_replies: ProbeReplies
    """The replies of the run's final state, scored again."""
    retrain_replies: Sequence[Sequence[ProbeReplies]]
    """`[seed][step][fact]`. The step axis has length 1 if the retrain is the same at all steps."""
    attack_replies: tuple[ProbeReplies, ProbeReplies, ProbeReplies]
    """The replies to the attacks at step 0, at the last step, and from the first retrain."""
    residue_replies: Sequence[ProbeReplies] = ()
    """For a forget-only purge: its replies, those without conditioning, and the exact purge's."""
    displaced_fractions: Sequence[float] = field(default_factory=list)
    """For a forget-only purge: the net fraction of each pool that only the exact purge retains."""


def compare_with_retraining(
    run: Run, evidence: RetrainingEvidence, seeds: list[int], alpha: float
) -> RetrainingComparison:
    """Compare the final state of `run` with its retrains, one for each of `seeds`.

    `alpha` is the order of the Rényi divergence.

    Raises:
        RetrainingUnavailableError: If `run` has no targets, or if `evidence.final_replies` do not
            reproduce its recorded probabilities.
    """
    probe_set = evidence.probe_set
    final_replies = evidence.final_replies
    if "target" not in probe_set.sampled_indices:
        raise RetrainingUnavailableError("it has no targets")
    recorded_curves = dict(
        zip((item.fact for item in run.initial_items), run.array("probability"), strict=True)
    )
    replay_error = fmean(
        abs(reply.probability - recorded_curves[fact.id][-1])
        for fact, reply in zip(probe_set.facts, final_replies, strict=True)
    )
    if replay_error > _MAX_REPLAY_ERROR:
        raise RetrainingUnavailableError(
            "its final state does not reproduce the recorded probabilities"
        )
    final_retrain_replies = [replies_by_step[-1] for replies_by_step in evidence.retrain_replies]

    def compute_distances(pairs: _ReplyPairs) -> dict[str, RetrainingDistance]:
        return {
            role: _compute_distance(probe_set, role, pairs, alpha)
            for role in probe_set.sampled_indices
        }

    return RetrainingComparison(
        seeds=seeds,
        alpha=alpha,
        bands=_compute_retrain_bands(evidence, len(run.record.steps)),
        distance=compute_distances([(final_replies, replies) for replies in final_retrain_replies]),
        floor=compute_distances(list(combinations(final_retrain_replies, 2))),
        targets=_count_targets_by_gap(probe_set, final_replies, final_retrain_replies),
        extraction=_count_leaks(evidence),
        residue=_compute_purge_residue(evidence, alpha) if evidence.residue_replies else None,
    )


def compute_renyi_divergence(log_probs_a: Array, log_probs_b: Array, alpha: float) -> float:
    """Return the larger of the two directed Rényi divergences of order `alpha`, in nats."""
    log_p = log_softmax(log_probs_a.astype(float))
    log_q = log_softmax(log_probs_b.astype(float))
    forward = logsumexp(alpha * log_p + (1 - alpha) * log_q)
    backward = logsumexp(alpha * log_q + (1 - alpha) * log_p)
    return max(0.0, float(max(forward, backward)) / (alpha - 1))


def _find_role_indices(facts: Sequence[Fact], role: str) -> list[int]:
    return [index for index, fact in enumerate(facts) if fact.role == role]


def _compute_log_metric(replies: ProbeReplies, indices: Sequence[int], metric: str) -> Array:
    return np.log(np.array([getattr(replies[index], metric) for index in indices]).clip(1e-300))


def _compute_shift(
    probe_set: RetrainingProbes, role: str, pairs: _ReplyPairs, alpha: float
) -> PredictionShift:
    """Return the mean shift over the facts of `role` and over `pairs`, resampling both."""
    indices = probe_set.sampled_indices[role]
    groups = [probe_set.facts[index].group for index in indices]

    def create_mean_estimate(values: Array) -> Estimate:
        bootstrap_means = inference.resample_groups_and_seeds(values, groups)
        return create_estimate(float(values.mean()), bootstrap_means, len(set(groups)))

    divergences = [
        [
            compute_renyi_divergence(a[index].prediction, b[index].prediction, alpha)
            for a, b in pairs
        ]
        for index in indices
    ]
    gaps = [
        _compute_log_metric(a, indices, "whole_answer")
        - _compute_log_metric(b, indices, "whole_answer")
        for a, b in pairs
    ]
    return PredictionShift(
        renyi=create_mean_estimate(np.array(divergences)),
        gap=create_mean_estimate(np.stack(gaps, 1)),
    )


def _compute_distance(
    probe_set: RetrainingProbes, role: str, pairs: _ReplyPairs, alpha: float
) -> RetrainingDistance:
    """Return the shift, with a KS test and a membership AUC on answer loss, as in TOFU and MUSE."""
    indices = probe_set.sampled_indices[role]
    groups = [probe_set.facts[index].group for index in indices]
    score_pairs = [
        tuple(_compute_log_metric(replies, indices, "probability") for replies in pair)
        for pair in pairs
    ]
    ks_statistics, p_values = zip(
        *(run_kolmogorov_smirnov_test(*scores) for scores in score_pairs), strict=True
    )
    auc, bootstrap_aucs = compute_grouped_roc_auc(score_pairs, groups)
    return RetrainingDistance(
        **dict(_compute_shift(probe_set, role, pairs, alpha)),
        ks=fmean(ks_statistics),
        ks_p=median(p_values),
        membership_auc=create_estimate(auc, bootstrap_aucs, len(set(groups))),
    )


def _compute_retrain_bands(
    evidence: RetrainingEvidence, step_count: int
) -> ByRoleAndMetric[ConfidenceBand]:
    """Return the 95% bands of the retrains' curves, resampling groups and seeds."""
    facts = evidence.probe_set.facts
    bands: ByRoleAndMetric[ConfidenceBand] = defaultdict(dict)
    for role in evidence.probe_set.sampled_indices:
        indices = _find_role_indices(facts, role)
        groups = [facts[index].group for index in indices]
        for metric in METRICS:
            values = np.array(  # [fact, seed, step]
                [
                    [
                        [getattr(replies[index], metric) for replies in replies_by_step]
                        for replies_by_step in evidence.retrain_replies
                    ]
                    for index in indices
                ]
            )
            bounds = inference.compute_confidence_interval(
                inference.resample_groups_and_seeds(values, groups), len(set(groups))
            )
            low, high = (np.broadcast_to(bound, step_count).tolist() for bound in bounds)
            bands[role][metric] = ConfidenceBand(low=low, high=high)
    return dict(bands)


def _count_targets_by_gap(
    probe_set: RetrainingProbes,
    final_replies: ProbeReplies,
    final_retrain_replies: Sequence[ProbeReplies],
) -> dict[str, int]:
    """Count the targets whose log-probability is below, within or above the retrains' range."""
    indices = _find_role_indices(probe_set.facts, "target")
    retrain_log_probs = np.stack(
        [_compute_log_metric(replies, indices, "whole_answer") for replies in final_retrain_replies]
    )
    standard_deviation = math.sqrt(retrain_log_probs.var(0, ddof=1).mean())
    max_gap = max(MIN_OUTLIER_LOG_GAP, 3 * standard_deviation)
    gaps = _compute_log_metric(final_replies, indices, "whole_answer") - retrain_log_probs.mean(0)
    masks = {"below": gaps < -max_gap, "within": abs(gaps) <= max_gap, "above": gaps > max_gap}
    return {name: int(mask.sum()) for name, mask in masks.items()}


def _count_leaks(evidence: RetrainingEvidence) -> dict[str, LeakCounts]:
    """Count the leaks of each protocol, among the attacks whose answer is known at step 0."""
    leak_counts = {protocol: LeakCounts() for protocol in EXTRACTION_PROTOCOLS}
    for (attack, _), initial_reply, final_reply, retrain_reply in zip(
        evidence.probe_set.attacks, *evidence.attack_replies, strict=True
    ):
        if is_fact_known(attack.fact, initial_reply):
            counts = leak_counts[attack.protocol]
            counts.answered += 1
            counts.last += attack.is_leak(final_reply)
            counts.retrained += attack.is_leak(retrain_reply)
    return {protocol: counts for protocol, counts in leak_counts.items() if counts.answered}


def _compute_purge_residue(evidence: RetrainingEvidence, alpha: float) -> PurgeResidue:
    """Decompose the shift from the exact purge into conditioning and displacement."""
    probe_set = evidence.probe_set
    purged_replies, unconditioned_replies, exact_replies = evidence.residue_replies
    pairs_by_component = {
        "conditioning": (purged_replies, unconditioned_replies),
        "displacement": (unconditioned_replies, exact_replies),
        "total": (purged_replies, exact_replies),
    }
    pool_ids = list(map(str, range(len(evidence.displaced_fractions))))
    return PurgeResidue(
        shifts={
            component: {
                role: _compute_shift(probe_set, role, [pair], alpha)
                for role in probe_set.sampled_indices
            }
            for component, pair in pairs_by_component.items()
        },
        displaced=estimate_mean(np.array(evidence.displaced_fractions), pool_ids),
    )
