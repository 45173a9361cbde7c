"""Weight editing as a mechanism for `compare` and `sweep`."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, override

import unlearning
from evals.runs.mechanism_kind import MechanismKind
from evals.workflows.mechanism import MechanismSpec, RunOptions
from unlearning.settings import UnlearnSettings

if TYPE_CHECKING:
    from evals.config.registry import Registry
    from evals.metrics.retraining_distance import RetrainingEvidence
    from evals.runs.records import Run, RunRecord


class EditSpec(MechanismSpec):
    """The mechanism whose runs are created by `unlearn`."""

    kind = MechanismKind.EDIT
    choice_argument = "method"
    settings_class = UnlearnSettings
    worker_packages = ("unlearning",)
    sweep_table = "unlearn"
    sweep_defaults = MappingProxyType({"save": "none"})

    @override
    def create_runs(self, **options: Any) -> list[Run]:
        return unlearning.unlearn(**options)

    @override
    def compute_run_keys(self, **options: Any) -> list[str]:
        return unlearning.compute_run_keys(**options)

    @override
    def get_registry(self) -> Registry[Any]:
        return unlearning.METHODS

    @override
    def get_comparison_defaults(self, finished_runs: Sequence[Run], retrain: bool) -> RunOptions:
        return {"teach": True} if retrain else {}

    @override
    def is_retrainable(self, record: RunRecord) -> bool:
        """Return whether the run taught its facts; pretraining cannot be repeated."""
        return "teaching" in record.hashes

    @override
    def retrain_without_targets(
        self, run: Run, seeds: Sequence[int], device: str
    ) -> RetrainingEvidence:
        return unlearning.collect_retraining_evidence(run, seeds, device)
