"""The base class of all unlearning methods."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import ClassVar

from torch import Size

from evals.config.registry import require_condition
from evals.config.settings import MAX_STEPS
from unlearning.training.edit import Edit
from unlearning.training.terms import LossValues


@dataclass(frozen=True)
class ResourceEstimate:
    """A method's approximate cost, for the memory check and `--dry-run`."""

    trained_weight_count: int = 0
    """The number of trained weight elements, excluding adapters."""
    backward_fraction: float = 1
    """The fraction of the layers that the backward pass runs through."""
    texts_per_step: float = 16
    setup_token_count: int = 0
    """The number of tokens read or generated outside the training steps."""
    needs_nf4: bool = False
    """Whether the method uses the NF4 quantiser."""


@dataclass(kw_only=True)
class Method(ABC):
    """Base class of unlearning methods. Dataclass fields are the parameters."""

    source: ClassVar[str] = ""
    """The citation that `cli.py list --verbose` prints."""
    resumes_by_step: ClassVar[bool] = False
    """Lets `--resume` continue a user-defined method instead of restarting it. Requires that all
    steps come from `train`, losses are stateless, and the model is read through `edit.history`."""
    steps: int = 30

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, float):
                require_condition(
                    math.isfinite(value), f"{field.name} must be a finite number, not {value}"
                )
        require_condition(
            1 <= self.steps <= MAX_STEPS,
            f"steps must be between 1 and {MAX_STEPS:,}, not {self.steps}",
        )

    def require_minimum(self, minimum: float, *names: str) -> None:
        """Raise `UserError` if a field in `names` is below `minimum`. None is accepted."""
        for name in names:
            value = getattr(self, name)
            require_condition(
                value is None or value >= minimum, f"{name} must be {minimum} or more, not {value}"
            )

    @property
    def is_forget_only(self) -> bool:
        """Whether the method uses no data except the targets."""
        return False

    def validate_for_model(self, layer_count: int, in_4bit: bool) -> None:  # noqa: B027
        """Raise `UserError`, before any weights are loaded, if the method cannot edit the model."""

    def estimate_resources(self, shapes: Mapping[str, Size]) -> ResourceEstimate:
        """Estimate the method's cost from the shapes of the model's weights, by name."""
        return ResourceEstimate()

    @abstractmethod
    def run(self, edit: Edit) -> Iterator[LossValues]:
        """Update the weights of `edit.create_trainable_model(scope)`.

        Yields:
            A dict of metrics after each step, for at most `edit.steps` steps.
        """
