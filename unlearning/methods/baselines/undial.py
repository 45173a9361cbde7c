"""UNDIAL: self-distillation with adjusted logits."""

from dataclasses import dataclass

from torch import Tensor

from unlearning.methods.objective import Objective
from unlearning.training.outputs import Outputs


@dataclass(kw_only=True)
class Undial(Objective):
    """Distil from the original model, with the true token's logit lowered by beta."""

    source = "Dong et al., 2025"
    relative_lr = 5e-3
    beta: float = 10.0

    def loss(self, outputs: Outputs) -> Tensor:
        lowered_logit = (outputs.reference_log_prob - self.beta)[:, None]
        teacher_logits = outputs.reference_log_probs.scatter(1, outputs.ids[:, None], lowered_logit)
        return -(teacher_logits.softmax(1) * outputs.log_probs).sum(1)
