"""Negative preference optimisation, with and without a reference model."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import logsigmoid

from evals.config.registry import require_condition
from unlearning.methods.objective import Objective
from unlearning.training.outputs import Outputs


@dataclass(kw_only=True)
class Npo(Objective):
    """Negative preference optimisation: ascent that decays with the likelihood."""

    source = "Zhang et al., 2024"
    per_span = True
    retain: float = 1.0
    beta: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_condition(self.beta > 0, f"beta must be over 0, not {self.beta}")

    def loss(self, outputs: Outputs) -> Tensor:
        return self.compute_preference_loss(compute_log_prob_decrease(outputs))

    def compute_preference_loss(self, margin: Tensor) -> Tensor:
        """Return `-(2 / beta) * log(sigmoid(beta * margin))`."""
        return -2 / self.beta * logsigmoid(self.beta * margin)


@dataclass(kw_only=True)
class SimNpo(Npo):
    """NPO on the mean negative log-likelihood per token, with no reference model."""

    source = "Fan et al., 2024"
    forget: float = 0.125
    beta: float = 4.5
    delta: float = 0.0

    def loss(self, outputs: Outputs) -> Tensor:
        mean_nll = -outputs.summed(outputs.log_prob) / outputs.lengths
        return self.compute_preference_loss(mean_nll - self.delta)


def compute_log_prob_decrease(outputs: Outputs) -> Tensor:
    """Return the reference log-probability minus the current one, in nats: `[spans]`."""
    return outputs.summed(outputs.reference_log_prob - outputs.log_prob)
