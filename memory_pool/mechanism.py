"""Eviction and purging as mechanisms for `compare` and `sweep`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, override

import eviction
import memory_pool
from evals.runs.mechanism_kind import MechanismKind
from evals.workflows.mechanism import MechanismSpec, RunOptions
from memory_pool.settings import EvictSettings

if TYPE_CHECKING:
    from evals.config.registry import Registry
    from evals.metrics.retraining_distance import RetrainingEvidence
    from evals.runs.records import Run

_POOL_SETTINGS = ("together", "pool_rows", "seed", "distractors", "dtype", "preset", "gate")
"""The settings that a new run copies from a finished run to start from the same pools."""


class _PoolSpec(MechanismSpec):
    """Base class of the mechanisms that run through `evict`."""

    choice_argument = "strategy"
    settings_class = EvictSettings
    worker_packages = ("eviction", "memory_pool")

    @override
    def create_runs(self, **options: Any) -> list[Run]:
        return memory_pool.evict(**options)

    @override
    def compute_run_keys(self, **options: Any) -> list[str]:
        return memory_pool.compute_run_keys(**options)

    @override
    def get_registry(self) -> Registry[Any]:
        return eviction.POLICIES

    @override
    def resolve_choices(self, names: str) -> Mapping[str, tuple[str, Any]]:
        return eviction.select_feasible_policies(names, unavailable_signals=(), reason="")

    @override
    def get_comparison_defaults(self, finished_runs: Sequence[Run], retrain: bool) -> RunOptions:
        # The comparison at matched forgetting requires targets and neighbours to share pools.
        if not retrain:
            return {"together": True}
        if pool_runs := [run for run in finished_runs if run.record.mechanism.has_pool]:
            return _get_matching_options(pool_runs)
        # A deterministic policy gives identical retrains, and therefore no noise floor.
        return {"together": True, "strategy": "random"}

    @override
    def retrain_without_targets(
        self, run: Run, seeds: Sequence[int], device: str
    ) -> RetrainingEvidence:
        return memory_pool.collect_retraining_evidence(run, seeds, device)


class EvictionSpec(_PoolSpec):
    """Forgetting by eviction: distractors displace the target's rows."""

    kind = MechanismKind.EVICTION
    sweep_table = "evict"


class PurgeSpec(_PoolSpec):
    """Forgetting by deletion of the target's rows.

    A sweep selects this mechanism with the `purge` setting of the `evict` table.
    """

    kind = MechanismKind.PURGE
    is_compared_by_default = False

    @override
    def create_runs(self, **options: Any) -> list[Run]:
        return super().create_runs(purge=True, **options)

    @override
    def compute_run_keys(self, **options: Any) -> list[str]:
        return super().compute_run_keys(purge=True, **options)


def _get_matching_options(pool_runs: Sequence[Run]) -> RunOptions:
    """Return the options with which new runs start from the same pools as `pool_runs`."""
    first_settings = pool_runs[0].record.settings
    drop_modes = dict.fromkeys(run.record.settings["drop"] for run in pool_runs)
    return {name: first_settings[name] for name in _POOL_SETTINGS} | {
        "strategy": [run.python_options.get("strategy") or run.record.spec for run in pool_runs],
        "drop": ",".join(drop_modes),
    }
