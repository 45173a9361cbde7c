"""CE-U: cross-entropy unlearning."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from evals.models.encoding import Span
from unlearning.methods.objective import Objective
from unlearning.training.edit import Edit
from unlearning.training.outputs import Outputs


@dataclass(kw_only=True)
class Ceu(Objective):
    """Cross-entropy to the model's own prediction, with the true token masked."""

    source = "Yang, 2025"
    skip: int = 1
    """The number of leading answer tokens to exclude. The key token is never excluded."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_minimum(0, "skip")

    def select_target_spans(self, edit: Edit) -> list[Span]:
        spans = super().select_target_spans(edit)
        return [
            replace(span, start=min(span.start + self.skip, span.key_position)) for span in spans
        ]

    def loss(self, outputs: Outputs) -> Tensor:
        masked_logits = outputs.logits.detach().scatter(1, outputs.ids[:, None], -torch.inf)
        return -(masked_logits.softmax(1) * outputs.log_probs).sum(1)
