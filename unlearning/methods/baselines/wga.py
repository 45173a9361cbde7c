"""Gradient ascent with per-token weights: WGA and SatImp."""

from dataclasses import dataclass

from torch import Tensor

from unlearning.methods.objective import Objective
from unlearning.training.outputs import Outputs


@dataclass(kw_only=True)
class Wga(Objective):
    """Gradient ascent with each token weighted by its probability."""

    source = "Wang et al., 2025"
    retain: float = 1.0
    beta: float = 1.0

    def loss(self, outputs: Outputs) -> Tensor:
        return self.compute_token_weights(outputs.log_prob.detach().exp()) * outputs.log_prob

    def compute_token_weights(self, probability: Tensor) -> Tensor:
        """Return `[tokens]` loss weights from the detached `[tokens]` probabilities."""
        return probability**self.beta


@dataclass(kw_only=True)
class SatImp(Wga):
    """Weighted gradient ascent that also down-weights tokens with probability near 1."""

    source = "Yang et al., 2025"
    retain: float = 0.1
    beta: float = 5.0
    beta2: float = 1.0

    def compute_token_weights(self, probability: Tensor) -> Tensor:
        return probability**self.beta * (1 - probability) ** self.beta2
