"""The components of a training loss: terms on model outputs and penalties on weight changes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from torch import Tensor

from evals.models.encoding import Span
from unlearning.training.outputs import Outputs

type LossFunction = Callable[[Outputs], Tensor]
type LossValues = dict[str, float]
"""One step's losses and other metrics, by name."""


@dataclass
class Term:
    """A weighted loss: the mean of `loss` over each step's batch of `spans`.

    Terms with the same `spans` object, `batch_size` and `weight_context` share a batch and its
    forward pass. `weight` and `spans` may be reassigned between steps.
    """

    name: str
    weight: float
    spans: Sequence[Span]
    loss: LossFunction
    """Returns `[tokens]`, or `[spans]` if `per_span` is set."""
    batch_size: int = 16
    per_span: bool = False
    is_forget_loss: bool = False
    """Whether the term suppresses the targets, as opposed to retaining other behaviour."""
    needs_full_batch: bool = False
    """Disables micro-batching, for a loss that compares the spans of a batch with each other."""
    weight_context: Callable[[], AbstractContextManager[object]] = nullcontext
    """Creates the context in which the loss is evaluated, for example with quantised weights."""
    needs_separate_pass: bool = False
    """Prevents sharing a forward pass with other batches, which would round the outputs differently
    from the reference. Set it for a loss that is not differentiable at the reference, where
    rounding error alone would produce a full-size gradient."""


@dataclass(frozen=True)
class Penalty:
    """A weighted loss on each trained weight's change, summed over the weights."""

    name: str
    weight: float
    loss: Callable[[str, Tensor], Tensor]
    """Maps a weight's name and its difference from the original weight to a scalar."""
    is_forget_loss = False
