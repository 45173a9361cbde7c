"""Gradient ascent and gradient difference."""

from dataclasses import dataclass

from torch import Tensor

from unlearning.methods.objective import Objective
from unlearning.training.outputs import Outputs


@dataclass(kw_only=True)
class GradientAscent(Objective):
    """Gradient ascent on the targets' negative log-likelihood."""

    source = "Jang et al., 2023"

    def loss(self, outputs: Outputs) -> Tensor:
        return outputs.log_prob


@dataclass(kw_only=True)
class GradDiff(GradientAscent):
    """Gradient ascent on the targets, and gradient descent on the retain set."""

    source = "Maini et al., 2024"
    retain: float = 1.0
