"""Summarise a mechanism's replies as a run: items, curves, bands, AUCs and half-lives."""

import platform
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any, TypedDict

import numpy as np

from evals.facts import ROLES, SPLITS, Fact, FactSet
from evals.models.reply import ProbeReply
from evals.runs import analyses
from evals.runs.analyses import ItemsByFact
from evals.runs.estimates import estimate_mean
from evals.runs.records import (
    METRICS,
    VERSION,
    Auc,
    ConfidenceBand,
    FactCount,
    Run,
    RunItem,
    RunRecord,
    SplitSummary,
)
from evals.statistics import curves, inference
from evals.statistics.curves import Array

_RECORDED_LIBRARIES = ("torch", "transformers", "tokenizers", "numpy")


class Provenance(TypedDict):
    """The creation time and the library versions of a record."""

    created: str
    versions: dict[str, str]


def create_run(
    facts: FactSet,
    steps: list[int],
    before: Sequence[ProbeReply],
    replies: Sequence[Sequence[ProbeReply]],
    *,
    hashes: dict[str, str],
    get_item_fields: Callable[[int, int | None], dict[str, Any]] = lambda fact_index, step: {},
    **record_fields: Any,
) -> Run:
    """Create a run from the replies to `facts`.

    Args:
        facts: The probed facts.
        steps: The measured steps.
        before: The reply to each fact before it is written or taught.
        replies: The replies, indexed as `[fact][step]`.
        hashes: The input hashes, to which the hash of `facts` is added.
        get_item_fields: Returns additional `RunItem` fields for a fact index and a step.
        **record_fields: Additional `RunRecord` fields.
    """
    items = [
        _create_item(fact, step, reply, **get_item_fields(index, step))
        for index, (fact, fact_replies) in enumerate(zip(facts.facts, replies, strict=True))
        for step, reply in zip(steps, fact_replies, strict=True)
    ]
    before_items = [
        _create_item(fact, None, reply, **get_item_fields(index, None))
        for index, (fact, reply) in enumerate(zip(facts.facts, before, strict=True))
    ]
    return summarise_items(
        steps, before_items, items, hashes={**hashes, "facts": facts.hash}, **record_fields
    )


def summarise_items(
    steps: list[int], before_items: list[RunItem], items: list[RunItem], **record_fields: Any
) -> Run:
    """Create a run whose record summarises `items`, which are ordered by fact and then by step.

    `record_fields` are additional `RunRecord` fields. They override the provenance and the
    per-role summaries.
    """
    items_by_fact = [
        items[start : start + len(steps)] for start in range(0, len(items), len(steps))
    ]
    summary_fields: dict[str, Any] = defaultdict(dict)
    for role in ROLES:
        role_facts = _select_facts(items_by_fact, "role", role)
        if not role_facts:
            continue
        role_before_items = [item for item in before_items if item.role == role]
        summary, bands = _summarise_facts(steps, role_before_items, role_facts)
        summary_fields["counts"][role] = FactCount(facts=summary.facts, groups=summary.groups)
        summary_fields["before"][role] = summary.before
        summary_fields["curves"][role] = summary.curves
        summary_fields["bands"][role] = bands
        summary_fields["auc"][role] = summary.auc
        summary_fields["half_life"][role] = {
            metric: curves.compute_half_life(np.array(curve), steps)
            for metric, curve in summary.curves.items()
        }
        summary_fields["splits"][role] = _summarise_splits(steps, role_before_items, role_facts)
        if "accuracy" in summary.curves:
            transitions = analyses.count_answer_transitions(role_facts)
            summary_fields["answer_transitions"][role] = transitions
    targets = _select_facts(items_by_fact, "role", "target") or items_by_fact
    merged_fields: dict[str, Any] = {"is_oracle": False, **collect_provenance(), **summary_fields}
    merged_fields |= record_fields
    record = RunRecord(
        survival=analyses.compute_survival_curves(targets),
        tertiles=analyses.compute_tertile_accuracy(targets, steps),
        interference=analyses.compute_interference(targets),
        steps=steps,
        **merged_fields,
    )
    return Run(record, items, before_items)


def collect_provenance() -> Provenance:
    """Return the current UTC time and the versions of forgetlab, Python and the main libraries."""
    versions = {"forgetlab": VERSION, "python": platform.python_version()}
    versions |= {library: version(library) for library in _RECORDED_LIBRARIES}
    return {"created": datetime.now(UTC).isoformat(), "versions": versions}


def _select_facts(items_by_fact: ItemsByFact, field_name: str, value: str) -> ItemsByFact:
    return [items for items in items_by_fact if getattr(items[0], field_name) == value]


def _summarise_splits(
    steps: list[int], before_items: list[RunItem], items_by_fact: ItemsByFact
) -> dict[str, SplitSummary]:
    summaries = {}
    for split in SPLITS:
        if split_facts := _select_facts(items_by_fact, "split", split):
            split_before_items = [item for item in before_items if item.split == split]
            summaries[split], _ = _summarise_facts(steps, split_before_items, split_facts)
    return summaries


def _summarise_facts(
    steps: list[int], before_items: list[RunItem], items_by_fact: ItemsByFact
) -> tuple[SplitSummary, dict[str, ConfidenceBand]]:
    """Return the summary of the facts, and each metric's band if there are 2 or more groups."""
    groups = [items[0].group for items in items_by_fact]
    summary = SplitSummary(
        facts=len(items_by_fact), groups=len(set(groups)), before={}, curves={}, auc={}
    )
    bands = {}
    for metric in METRICS:
        if getattr(items_by_fact[0][0], metric) is None:
            continue
        values: Array = np.array(
            [[getattr(item, metric) for item in items] for items in items_by_fact]
        )
        sample = inference.GroupedSample.from_values(values, groups)
        auc = Auc(
            value=float(curves.compute_auc(sample.mean, steps)),
            low=None,
            high=None,
            per_step=float(curves.compute_auc_per_step(sample.mean, steps)),
        )
        if len(sample) > 1:
            bootstrap_curves = inference.compute_bootstrap_means(sample)
            low, high = inference.compute_confidence_interval(bootstrap_curves, len(sample))
            bands[metric] = ConfidenceBand(low=low.tolist(), high=high.tolist())
            bootstrap_aucs = curves.compute_auc(bootstrap_curves, steps)
            auc_interval = inference.compute_confidence_interval(bootstrap_aucs, len(sample))
            auc.low, auc.high = map(float, auc_interval)
        if before_items:
            floor = np.array([getattr(item, metric) for item in before_items])
            summary.before[metric] = float(floor.mean())
            above_floor = estimate_mean(curves.compute_auc(values - floor[:, None], steps), groups)
            auc.above_floor = above_floor.value
            auc.above_floor_low = above_floor.low
            auc.above_floor_high = above_floor.high
        summary.curves[metric] = sample.mean.tolist()
        summary.auc[metric] = auc
    return summary, bands


def _create_item(fact: Fact, step: int | None, reply: ProbeReply, **item_fields: Any) -> RunItem:
    return RunItem(
        fact=fact.id,
        step=step,
        role=fact.role,
        split=fact.split,
        kind=fact.kind,
        prompt=fact.prompt,
        answers=list(fact.answers),
        **reply.model_dump(exclude={"ended"}),
        group=item_fields.pop("group", fact.group),
        **item_fields,
    )
