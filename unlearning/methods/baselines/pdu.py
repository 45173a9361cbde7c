"""PDU: primal-dual unlearning."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from unlearning.methods.objective import Objective
from unlearning.training.edit import Edit
from unlearning.training.loop import Plan
from unlearning.training.outputs import Outputs
from unlearning.training.terms import LossValues


@dataclass(kw_only=True)
class Pdu(Objective):
    """Flatten the targets' logits, with a primal-dual bound on the retain loss."""

    source = "Entesari et al., 2025"
    retain: float = 100.0
    """The initial value of the dual variable, which weights the retain loss."""
    eta: float = 5.0
    """The step size of the dual update."""
    bound: float | None = None
    """The upper bound on the retain loss. The default is its value at the first step."""
    warmup: int = 5
    """The number of steps before the first dual update."""

    def loss(self, outputs: Outputs) -> Tensor:
        return (outputs.logits.amax(1) - outputs.logits.mean(1)).square()

    def steer(self, edit: Edit, plan: Plan, steps: Iterator[LossValues]) -> Iterator[LossValues]:
        retain_term = plan.get_term("retain")
        bound = self.bound
        for step, losses in enumerate(steps, 1):
            if "retain" in losses:
                if bound is None:
                    bound = losses["retain"]
                edit.resolved_parameters["bound"] = bound
                if step > self.warmup:
                    violation = losses["retain"] - bound
                    # At weight 0 the loop would skip the term, and the weight could never rise.
                    retain_term.weight = max(1e-12, retain_term.weight + self.eta * violation)
            yield losses | {"dual": retain_term.weight}
