"""The interface through which `compare` and `sweep` use a forgetting mechanism."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import Field, fields
from typing import TYPE_CHECKING, Any, ClassVar

from evals.config.settings import RunSettings
from evals.runs.mechanism_kind import MechanismKind

if TYPE_CHECKING:
    from evals.config.registry import Registry
    from evals.metrics.retraining_distance import RetrainingEvidence
    from evals.runs.records import Run, RunRecord

type RunOptions = Mapping[str, Any]
"""Keyword arguments of `MechanismSpec.create_runs`, as a user would pass them."""


class MechanismSpec(ABC):
    """The interface through which `compare` and `sweep` run and retrain a forgetting mechanism.

    Each package declares its subclasses in its `mechanism` module. That module is imported at
    startup, so it must not import PyTorch, NumPy or pydantic.
    """

    kind: ClassVar[MechanismKind]
    choice_argument: ClassVar[str]
    """The argument of `create_runs` that selects the policy or method."""
    settings_class: ClassVar[type[RunSettings]]
    """The dataclass whose fields are the other arguments of `create_runs`."""
    worker_packages: ClassVar[Sequence[str]] = ()
    """The packages that a cluster worker requires in addition to `evals`."""
    sweep_table: ClassVar[str | None] = None
    """The name of the mechanism's table in a sweep grid, or None if sweeps do not use it."""
    sweep_defaults: ClassVar[RunOptions] = {}
    """The options whose default in a sweep differs from that of a single run."""
    is_compared_by_default: ClassVar[bool] = True
    """Whether `compare` creates a missing run of this kind even without `retrain`."""

    @abstractmethod
    def create_runs(self, **options: Any) -> list[Run]:
        """Run the mechanism, save the runs and return them. Every option has a default."""

    @abstractmethod
    def compute_run_keys(self, **options: Any) -> list[str]:
        """Validate `options` and return the key of each run that `create_runs` would create."""

    @abstractmethod
    def get_registry(self) -> Registry[Any]:
        """Return the registry of the values of `choice_argument`."""

    @abstractmethod
    def get_comparison_defaults(self, finished_runs: Sequence[Run], retrain: bool) -> RunOptions:
        """Return the default options of a new run that is compared with `finished_runs`."""

    @abstractmethod
    def retrain_without_targets(
        self, run: Run, seeds: Sequence[int], device: str
    ) -> RetrainingEvidence:
        """Repeat `run` without its targets, once for each of `seeds`.

        Raises:
            RetrainingUnavailableError: If `run` cannot be repeated.
        """

    def is_retrainable(self, record: RunRecord) -> bool:
        """Return False if `record` alone shows that `retrain_without_targets` would fail."""
        return True

    def resolve_choices(self, names: str) -> Mapping[str, tuple[str, Any]]:
        """Return the spec string and the instance for each of the comma-separated `names`."""
        return self.get_registry().resolve_with_specs(names)

    def get_setting_fields(self) -> dict[str, Field[Any]]:
        """Return the fields of `settings_class` by name."""
        return {field.name: field for field in fields(self.settings_class)}
