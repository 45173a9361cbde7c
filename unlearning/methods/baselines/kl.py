"""KL divergence to the uniform distribution."""

import math
from dataclasses import dataclass

from torch import Tensor

from unlearning.methods.objective import Objective
from unlearning.training.outputs import Outputs


@dataclass(kw_only=True)
class KlToUniform(Objective):
    """Maximise the entropy at the targets: Q-ROU's forget loss alone."""

    source = "The Q-ROU paper"

    def loss(self, outputs: Outputs) -> Tensor:
        """Return KL(P || uniform), which equals log(vocabulary size) minus the entropy."""
        log_probs = outputs.log_probs
        return (log_probs.exp() * log_probs).sum(-1) + math.log(log_probs.shape[-1])
