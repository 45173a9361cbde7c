"""Neighbour damage at matched target forgetting, which is independent of the step unit."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from evals.comparison.prior_knowledge import find_prior_known_facts
from evals.facts import SPLITS
from evals.metrics.knowledge import is_item_known
from evals.runs.comparison_records import MatchedComparison, NeighborDamage
from evals.runs.estimates import create_estimate
from evals.runs.records import Estimate, Run, RunRecord
from evals.statistics import inference
from evals.statistics.curves import Array, find_crossing_step

FORGETTING_LEVELS = (0.5, 0.25, 0.1)
"""The targets' probability at which runs are compared, as a fraction of its value at step 0."""


def has_shared_state(record: RunRecord) -> bool:
    """Return whether the targets and the neighbours are stored in the same weights or pools."""
    return not record.mechanism.has_pool or bool(record.settings.get("together"))


class TradeoffCurve:
    """The retention of a run's targets and neighbours, restricted to the facts known at step 0.

    Facts that were known before they were written or taught are excluded.
    """

    def __init__(self, run: Run) -> None:
        self.run = run

    @cached_property
    def known_fact_indices(self) -> dict[str, int]:
        """The index of each known target and neighbour by id; empty if no neighbour is scored."""
        items = self.run.initial_items
        if not any(item.role == "neighbor" and item.probability for item in items):
            return {}
        prior_known_ids = find_prior_known_facts([self.run])
        return {
            item.fact: index
            for index, item in enumerate(items)
            if item.role != "general"
            and item.fact not in prior_known_ids
            and item.probability
            and is_item_known(item)
        }

    def compute_retention(
        self, role: str, fact_ids: Collection[str] | None = None, split: str = ""
    ) -> Array | None:
        """Return the mean probability of `role` relative to step 0, as `[step]`.

        A neighbour's probability is capped at its value at step 0, as in `create_loss_sample`.
        The result is None if no known fact matches `role`, `fact_ids` and `split`.
        """
        indices = list(self._select_indices(role, fact_ids, split).values())
        if not indices:
            return None
        probabilities = self._probabilities[indices]
        if role == "neighbor":
            probabilities = np.minimum(probabilities, probabilities[:, :1])
        return probabilities.sum(0) / probabilities[:, 0].sum()

    def find_crossing_step(
        self, level: float, fact_ids: Collection[str] | None = None
    ) -> float | None:
        """Return the interpolated step at which target retention reaches `level`, or None."""
        target_retention = self.compute_retention("target", fact_ids)
        if target_retention is None:
            return None
        return find_crossing_step(target_retention, self.run.record.steps, level)

    def select_neighbors(self, split: str, fact_ids: Collection[str] | None = None) -> list[str]:
        """Return the ids of the known neighbours in `split`, optionally limited to `fact_ids`."""
        return list(self._select_indices("neighbor", fact_ids, split))

    def get_initial_probabilities(self, fact_ids: Sequence[str]) -> Array:
        """Return the probability of each of `fact_ids` at step 0."""
        return self._probabilities[[self.known_fact_indices[fact_id] for fact_id in fact_ids], 0]

    def create_loss_sample(
        self, step: float, fact_ids: Sequence[str], weights: Array
    ) -> inference.GroupedSample:
        """Return the fraction of its probability that each fact has lost by `step`, by group.

        The fraction lies in [0, 1]: a fact that gains probability has lost none, and offsets no
        other loss. For a pooled run, the sample includes the variance between seeds.
        """
        indices = [self.known_fact_indices[fact_id] for fact_id in fact_ids]
        groups = [self.run.initial_items[index].group for index in indices]
        initial_probabilities = self.get_initial_probabilities(fact_ids)
        samples = {}
        for seed, seed_run in self.run.runs_by_seed.items():
            curves = self._probabilities_by_seed[seed][indices]
            probabilities = np.array(
                [np.interp(step, seed_run.record.steps, curve) for curve in curves]
            )
            losses = (curves[:, 0] - probabilities).clip(min=0) / initial_probabilities
            samples[seed] = inference.GroupedSample.from_values(losses, groups, weights)
        return inference.GroupedSample.pool_seeds(samples)

    @cached_property
    def _probabilities(self) -> Array:
        return self.run.array("probability")

    @cached_property
    def _probabilities_by_seed(self) -> dict[int, Array]:
        if not self.run.seed_runs:
            return dict.fromkeys(self.run.runs_by_seed, self._probabilities)
        return {seed: run.array("probability") for seed, run in self.run.seed_runs.items()}

    def _select_indices(
        self, role: str, fact_ids: Collection[str] | None, split: str = ""
    ) -> dict[str, int]:
        """Filter `known_fact_indices`. An empty `split` matches every split."""
        return {
            fact_id: index
            for fact_id, index in self.known_fact_indices.items()
            if self.run.initial_items[index].role == role
            and split in ("", self.run.initial_items[index].split)
            and (fact_ids is None or fact_id in fact_ids)
        }


def compute_tradeoff(
    runs: Mapping[str, Run], pairs: Iterable[tuple[str, str]], correction: str
) -> tuple[list[NeighborDamage], list[MatchedComparison]]:
    """Return each run's damage at `FORGETTING_LEVELS`, and the matched tests of `pairs`.

    A run whose neighbours are in separate pools has no trade-off, so a pair of two such runs is
    not tested. Both results are empty if all runs are of that kind.
    """
    shared_state_labels = {label for label, run in runs.items() if has_shared_state(run.record)}
    if not shared_state_labels:
        return [], []
    curves = {label: TradeoffCurve(run) for label, run in runs.items()}
    damage = [
        _compute_damage(label, curve, level)
        for label, curve in curves.items()
        if all(curve.compute_retention(role) is not None for role in ("target", "neighbor"))
        for level in FORGETTING_LEVELS
    ]
    # Pairs across mechanisms are the primary result, so they are corrected as a separate family.
    families: dict[bool, list[tuple[str, str]]] = defaultdict(list)
    for a, b in pairs:
        if shared_state_labels & {a, b}:
            is_same_mechanism = runs[a].record.mechanism == runs[b].record.mechanism
            families[is_same_mechanism].append((a, b))
    comparisons: list[MatchedComparison] = []
    for level, split, family in product(FORGETTING_LEVELS, SPLITS, families.values()):
        comparisons += _compare_pairs(curves, family, level, split, correction)
    return damage, comparisons


def _compute_damage(label: str, curve: TradeoffCurve, level: float) -> NeighborDamage:
    step = curve.find_crossing_step(level)
    lost_fractions = {}
    for split in SPLITS:
        if step is not None and (neighbor_ids := curve.select_neighbors(split)):
            weights = curve.get_initial_probabilities(neighbor_ids)
            sample = curve.create_loss_sample(step, neighbor_ids, weights)
            lost_fractions[split] = _estimate_fraction(sample)
    return NeighborDamage(run=label, level=level, step=step, lost=lost_fractions)


def _estimate_fraction(sample: inference.GroupedSample) -> Estimate:
    if not inference.is_denominator_positive(sample):
        return Estimate(value=float(sample.mean), low=None, high=None)
    return create_estimate(
        float(sample.mean),
        inference.compute_bootstrap_means(sample).clip(0, 1),
        sample.effective_group_count,
    )


def _compare_pairs(
    curves: Mapping[str, TradeoffCurve],
    pairs: Iterable[tuple[str, str]],
    level: float,
    split: str,
    correction: str,
) -> Iterator[MatchedComparison]:
    """Yield a test for each pair in which both runs reach `level`, corrected as one family."""
    samples = {
        (a, b): sample
        for a, b in pairs
        if (sample := _create_paired_sample(curves[a], curves[b], level, split))
    }
    tests = [
        inference.run_paired_test(sample.lost_a - sample.lost_b) for sample in samples.values()
    ]
    adjusted_p_values = inference.adjust_p_values([test.p_value for test in tests], correction)
    for ((a, b), sample), test, p_adjusted in zip(
        samples.items(), tests, adjusted_p_values, strict=True
    ):
        has_interval = inference.is_denominator_positive(sample.lost_a)
        yield MatchedComparison(
            a=a,
            b=b,
            level=level,
            split=split,
            facts=sample.fact_count,
            groups=len(sample.lost_a),
            lost_a=float(sample.lost_a.mean),
            lost_b=float(sample.lost_b.mean),
            delta=test.delta,
            low=test.low if has_interval else None,
            high=test.high if has_interval else None,
            p=test.p_value,
            p_adjusted=p_adjusted,
            detectable=inference.compute_detectable_difference(test, len(tests)),
        )


class _PairedSample(NamedTuple):
    fact_count: int
    lost_a: inference.GroupedSample
    lost_b: inference.GroupedSample


def _create_paired_sample(
    a: TradeoffCurve, b: TradeoffCurve, level: float, split: str
) -> _PairedSample | None:
    """Return both runs' losses at `level` on the facts known in both, or None if undefined.

    Each neighbour is weighted by the lower of its two probabilities at step 0.
    """
    common_fact_ids = a.known_fact_indices.keys() & b.known_fact_indices
    step_a = a.find_crossing_step(level, common_fact_ids)
    step_b = b.find_crossing_step(level, common_fact_ids)
    neighbors = a.select_neighbors(split, common_fact_ids)
    if step_a is None or step_b is None or not neighbors:
        return None
    weights = np.minimum(
        a.get_initial_probabilities(neighbors), b.get_initial_probabilities(neighbors)
    )
    return _PairedSample(
        len(neighbors),
        a.create_loss_sample(step_a, neighbors, weights),
        b.create_loss_sample(step_b, neighbors, weights),
    )
