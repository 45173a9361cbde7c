"""Facts that a model knew before a run wrote or taught them, which comparisons exclude.

Such a fact is stored in the original weights, so its curve does not measure how the run's
mechanism forgets what was written or taught.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace

from evals.metrics.knowledge import is_item_known
from evals.runs.records import Run


def find_prior_known_facts(runs: Iterable[Run], role: str = "", split: str = "") -> frozenset[str]:
    """Return the ids of the targets and neighbours that are known in `before` of any of `runs`.

    An edit without teaching contributes none, because its `before` is its step 0. An empty `role`
    or `split` matches every value.
    """
    return frozenset(
        item.fact
        for run in runs
        if run.record.mechanism.has_pool or run.record.settings.get("teach")
        for seed_run in run.runs_by_seed.values()
        for item in seed_run.before
        if item.role != "general"
        and role in ("", item.role)
        and split in ("", item.split)
        and is_item_known(item)
    )


def exclude_facts(run: Run, fact_ids: Collection[str]) -> Run:
    """Return `run` without the items of `fact_ids`. Its record still summarises all facts."""
    if not fact_ids:
        return run
    return replace(
        run,
        items=[item for item in run.items if item.fact not in fact_ids],
        before=[item for item in run.before if item.fact not in fact_ids],
        seed_runs={
            seed: exclude_facts(seed_run, fact_ids) for seed, seed_run in run.seed_runs.items()
        },
    )


def is_role_excluded(run: Run, role: str, fact_ids: Collection[str]) -> bool:
    """Return whether `run` has facts of `role`, and all of them are in `fact_ids`."""
    role_ids = {item.fact for item in run.initial_items if item.role == role}
    return bool(role_ids) and role_ids.issubset(fact_ids)
