"""Pool the runs that differ only in their seed into one mean run."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from evals.runs.estimates import create_estimate
from evals.runs.records import METRICS, ConfidenceBand, Run, RunItem, RunRecord
from evals.runs.summary import summarise_items
from evals.statistics import curves, inference
from evals.statistics.curves import Array
from evals.storage.hashing import compute_digest

_AVERAGED_ITEM_FIELDS = (*METRICS, "whole_answer", "first_token")
_COPIED_ITEM_FIELDS = {"fact", "step", "role", "split", "group", "kind", "prompt", "answers"}
_AVERAGED_RECORD_FIELDS = (
    "layer_jaccard",
    "layer_jaccard_chance",
    "row_jaccard",
    "layer_jaccard_matrix",
)
_COPIED_RECORD_FIELDS = (
    "mechanism",
    "name",
    "scoring",
    "forgetting_rule",
    "is_oracle",
    "source",
    "spec",
    "versions",
)
_STATUSES_BY_SEVERITY = ("ok", "incomplete", "failed")
_SEED_DEPENDENT_HASHES = ("teaching", "saved_weights")


def create_role_sample(
    run: Run, role: str, get_values: Callable[[Run], Array]
) -> inference.GroupedSample:
    """Return a sample of the facts of `role`, pooled over the seeds of `run`.

    `get_values` returns the values of one seed's run as `[fact, ...]`.
    """
    indices = [index for index, item in enumerate(run.initial_items) if item.role == role]
    groups = [run.initial_items[index].group for index in indices]
    return inference.GroupedSample.pool_seeds(
        {
            seed: inference.GroupedSample.from_values(get_values(seed_run)[indices], groups)
            for seed, seed_run in run.runs_by_seed.items()
        }
    )


def compute_auc_above_floor(run: Run, metric: str) -> Array:
    """Return each fact's AUC per step minus its value in `run.before`, as `[fact]`."""
    floor = np.array([getattr(item, metric) for item in run.before])
    return curves.compute_auc_per_step(run.array(metric), run.record.steps) - floor


def aggregate_seeds(runs: Sequence[Run]) -> list[Run]:
    """Replace each set of runs that differ only in their seed with its mean run.

    Runs with the same seed are never pooled: the nth run of each seed belongs to the nth set.
    """
    run_sets: dict[tuple[str, int], dict[int, Run]] = {}
    occurrence_counts: Counter[tuple[str, int]] = Counter()
    for index, run in enumerate(runs):
        record = run.record
        settings = record.settings | dict.fromkeys(("seed", "out", "device"))
        fact_ids = [item.fact for item in run.initial_items]
        hashes = _select_seed_independent_hashes(record)
        configuration = (record.title, record.forgetting_rule, settings, hashes, fact_ids)
        is_poolable = run.before and "seed" in record.settings
        key = compute_digest(configuration if is_poolable else index)
        seed = record.settings.get("seed", 0)
        occurrence_counts[key, seed] += 1
        run_sets.setdefault((key, occurrence_counts[key, seed]), {})[seed] = run
    return [
        _create_mean_run(runs_by_seed) if len(runs_by_seed) > 1 else runs_by_seed.popitem()[1]
        for runs_by_seed in run_sets.values()
    ]


def _select_seed_independent_hashes(record: RunRecord) -> dict[str, str]:
    return {
        name: digest for name, digest in record.hashes.items() if name not in _SEED_DEPENDENT_HASHES
    }


def _create_mean_run(runs_by_seed: dict[int, Run]) -> Run:
    """Return the mean of the runs, on the union of their steps."""
    steps = sorted({step for run in runs_by_seed.values() for step in run.record.steps})
    seed_runs = {seed: _resample_run(run, steps) for seed, run in sorted(runs_by_seed.items())}
    records = [run.record for run in seed_runs.values()]
    first_record = records[0]
    record_fields: dict[str, Any] = {
        name: getattr(first_record, name) for name in _COPIED_RECORD_FIELDS
    }
    if first_record.layer_jaccard is not None:
        for name in _AVERAGED_RECORD_FIELDS:
            record_fields[name] = np.mean([getattr(record, name) for record in records], 0).tolist()
    failures = [
        f"Seed {seed}: {failure}"
        for seed, run in seed_runs.items()
        for failure in run.record.failures
    ]
    mean_run = summarise_items(
        steps,
        _compute_mean_items([run.before for run in seed_runs.values()]),
        _compute_mean_items([run.items for run in seed_runs.values()]),
        **record_fields,
        status=max((record.status for record in records), key=_STATUSES_BY_SEVERITY.index),
        failures=failures,
        seconds=sum(record.seconds for record in records),
        notes=list(dict.fromkeys(note for record in records for note in record.notes)),
        dead_signal=any(record.dead_signal for record in records),
        settings=first_record.settings | {"seed": list(seed_runs)},
        hashes=_select_seed_independent_hashes(first_record),
        # Transitions require binary accuracy, and split intervals would omit the seed variance.
        answer_transitions={},
        splits={},
    )
    mean_run.seed_runs = seed_runs
    for role in mean_run.record.curves:
        for metric in METRICS:
            _add_seed_variance(mean_run, role, metric)
    return mean_run


def _resample_run(run: Run, steps: list[int]) -> Run:
    """Interpolate `run` at `steps`. An edit that stopped early retains its final values."""
    if run.record.steps == steps:
        return run
    curves_by_field = {
        name: [np.interp(steps, run.record.steps, curve) for curve in run.array(name)]
        for name in _AVERAGED_ITEM_FIELDS
    }
    step_count = len(run.record.steps)
    verdicts = [item.verdict for item in run.items[step_count - 1 :: step_count]]
    items = [
        item.model_copy(
            update={"step": step, "verdict": verdicts[fact_index] if step == steps[-1] else None}
            | {name: values[fact_index][step_index] for name, values in curves_by_field.items()}
        )
        for fact_index, item in enumerate(run.initial_items)
        for step_index, step in enumerate(steps)
    ]
    record_fields = run.record.model_dump(
        include={*_COPIED_RECORD_FIELDS, "seconds", "settings", "hashes"}
    )
    auc = summarise_items(steps, run.before, items, **record_fields).record.auc
    record = run.record.model_copy(update={"steps": steps, "auc": auc})
    return Run(record, items, run.before, run.folder, extra_items=run.extra_items)


def _compute_mean_items(items_by_seed: list[list[RunItem]]) -> list[RunItem]:
    return [
        RunItem(
            **seed_items[0].model_dump(include=_COPIED_ITEM_FIELDS)
            | {
                name: fmean(getattr(item, name) for item in seed_items)
                for name in _AVERAGED_ITEM_FIELDS
            },
        )
        for seed_items in zip(*items_by_seed, strict=True)
    ]


def _add_seed_variance(run: Run, role: str, metric: str) -> None:
    """Recompute the band and the AUC intervals in place, including the variance between seeds."""
    sample = create_role_sample(run, role, partial(Run.array, metric=metric))
    if len(sample) < 2:
        return
    record = run.record
    last_step = record.steps[-1]
    group_count = sample.effective_group_count

    bootstrap_curves = inference.compute_bootstrap_means(sample)
    bounds = inference.compute_confidence_interval(bootstrap_curves, group_count)
    low, high = np.clip(bounds, 0, 1).tolist()
    record.bands[role][metric] = ConfidenceBand(low=low, high=high)

    auc = record.auc[role][metric]
    bootstrap_aucs = curves.compute_auc(bootstrap_curves, record.steps).clip(0, last_step)
    auc_estimate = create_estimate(auc.value, bootstrap_aucs, group_count)
    auc.low = auc_estimate.low
    auc.high = auc_estimate.high

    gain_sample = create_role_sample(run, role, partial(compute_auc_above_floor, metric=metric))
    bootstrap_gains = last_step * inference.compute_bootstrap_means(gain_sample)
    gain_estimate = create_estimate(0, bootstrap_gains.clip(-last_step, last_step), group_count)
    auc.above_floor_low = gain_estimate.low
    auc.above_floor_high = gain_estimate.high
