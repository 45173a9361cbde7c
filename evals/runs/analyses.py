"""Per-fact analyses of a run: answer transitions, row survival, tertiles and interference."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import compress, pairwise

import numpy as np

from evals.runs.estimates import estimate_mean
from evals.runs.records import (
    SURVIVAL_MEASURES,
    AnswerTransitions,
    Estimate,
    RunItem,
    SurvivalCurve,
    TertileAccuracy,
)
from evals.statistics import inference
from evals.statistics.curves import compute_auc_per_step

type ItemsByFact = Sequence[Sequence[RunItem]]
"""A run's items, indexed as `[fact][step]`."""


def count_answer_transitions(items_by_fact: ItemsByFact) -> AnswerTransitions:
    """Count the facts by whether they are answered at the first step and at the last step."""
    transition_counts = Counter(
        (bool(items[0].accuracy), bool(items[-1].accuracy)) for items in items_by_fact
    )
    return AnswerTransitions(
        robust=transition_counts[True, True],
        forgot=transition_counts[True, False],
        recovered=transition_counts[False, True],
        never=transition_counts[False, False],
    )


def compute_survival_curves(items_by_fact: ItemsByFact) -> dict[str, SurvivalCurve] | None:
    """Return a curve for each of `SURVIVAL_MEASURES`, or None if no fact has survival values.

    Each group has the same weight, regardless of its number of facts.
    """
    measured_facts = [items for items in items_by_fact if items[0].survival]
    if not measured_facts:
        return None

    groups = [items[0].group for items in measured_facts]
    group_sizes = Counter(groups)
    weights = np.array([1 / group_sizes[group] for group in groups])

    def create_sample(field_name: str, measure: str) -> inference.GroupedSample:
        values = np.array(
            [[getattr(item, field_name)[measure] for item in items] for items in measured_facts]
        )
        return inference.GroupedSample.from_values(values, groups, weights)

    survival_curves = {}
    for measure in SURVIVAL_MEASURES:
        sample = create_sample("survival", measure)
        low, high = inference.compute_confidence_interval(
            inference.compute_bootstrap_means(sample), len(sample)
        )
        survival_curves[measure] = SurvivalCurve(
            curve=sample.mean.tolist(),
            low=low.tolist(),
            high=high.tolist(),
            chance=create_sample("survival_by_chance", measure).mean.tolist(),
        )
    return survival_curves


def compute_tertile_accuracy(
    items_by_fact: ItemsByFact, steps: Sequence[int]
) -> dict[str, TertileAccuracy]:
    """Return the accuracy of each non-empty tertile of `answer_position`.

    Facts with equal positions are in the same tertile. The result is empty if fewer than 3 facts
    have a position.
    """
    located_facts = [items for items in items_by_fact if items[0].answer_position is not None]
    if len(located_facts) < 3:
        return {}
    positions = np.array([items[0].answer_position for items in located_facts])
    tertile_indices = np.searchsorted(np.quantile(positions, [1 / 3, 2 / 3]), positions)
    tertiles = {}
    for index, name in enumerate(("early", "middle", "late")):
        tertile_facts = list(compress(located_facts, tertile_indices == index))
        if not tertile_facts:
            continue
        accuracy = np.array([[item.accuracy for item in items] for items in tertile_facts])
        groups = [items[0].group for items in tertile_facts]
        tertiles[name] = TertileAccuracy(
            facts=len(tertile_facts),
            first=accuracy[:, 0].mean(),
            last=accuracy[:, -1].mean(),
            per_step=estimate_mean(compute_auc_per_step(accuracy, steps), groups),
        )
    return tertiles


def compute_interference(items_by_fact: ItemsByFact) -> dict[str, dict[str, Estimate]]:
    """Return the mean probability loss between consecutive steps of a stream of domains.

    The result is indexed by the fact's domain, then by the domain that was written in between.
    """
    losses: dict[tuple[str, str], list[tuple[float, str]]] = defaultdict(list)
    for items in items_by_fact:
        for previous_item, item in pairwise(items):
            if item.domain is not None and item.last_domain is not None:
                loss = (previous_item.probability or 0) - (item.probability or 0)
                losses[item.domain, item.last_domain].append((loss, item.group))
    matrix: dict[str, dict[str, Estimate]] = defaultdict(dict)
    for (fact_domain, written_domain), observations in sorted(losses.items()):
        values, groups = zip(*observations, strict=True)
        matrix[fact_domain][written_domain] = estimate_mean(np.array(values), groups)
    return dict(matrix)
