"""RMU: representation misdirection for unlearning."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from evals.storage.hashing import derive_seed
from unlearning.methods.objective import Objective
from unlearning.scopes.selection import rescale_layer_indices
from unlearning.training.edit import Edit
from unlearning.training.outputs import Outputs
from unlearning.training.terms import Term

_NORM_SAMPLE_SIZE = 32


@dataclass(kw_only=True)
class Rmu(Objective):
    """Steer one layer's output to a random vector on the targets; retain it elsewhere.

    The loss is computed at the last of `layers`, and no deeper layer is run.
    """

    source = "Li et al., 2024"
    relative_lr = 2.5e-3
    has_hidden_state_loss = True
    scope: str = "slug"
    retain: float = 1.0
    norm: float | None = None
    """The random vector's norm. No constant suits all models, so the default is the median norm of
    the targets' hidden states."""

    def select_default_layers(self, edit: Edit) -> list[int]:
        return rescale_layer_indices((5, 6, 7), 32, len(edit.decoder.layers))

    def find_last_loss_layer(self, edit: Edit) -> int | None:
        if self.active or self.fine or self.rule != "plain" or edit.request.previous_targets:
            return None
        return self.resolve_layers(edit)[-1]

    def forgetting(self, edit: Edit) -> list[Term]:
        assert edit.trainable_model
        targets = self.select_target_spans(edit)
        layer = self.resolve_layers(edit)[-1]
        norm = self.norm
        if norm is None:
            sampled_targets = targets[:_NORM_SAMPLE_SIZE]
            states = Outputs(edit.trainable_model, sampled_targets).reference_layer(layer)
            norm = states.float().norm(dim=1).median().item()
            edit.resolved_parameters["norm"] = norm
        generator = torch.Generator().manual_seed(derive_seed(edit.seed, "rmu"))
        vector = torch.rand(edit.decoder.hidden_size, generator=generator).to(edit.decoder.device)
        loss = partial(self.loss, layer=layer, target_state=norm * vector / vector.norm())
        return [self.create_forget_term("forget", self.forget, targets, loss)]

    def retaining(self, edit: Edit) -> list[Term]:
        loss = partial(self.loss, layer=self.resolve_layers(edit)[-1])
        return [Term("retain", self.retain, edit.retain_spans, loss, self.batch)]

    def loss(self, outputs: Outputs, layer: int = 0, target_state: Tensor | None = None) -> Tensor:
        """Return the mean squared error to `target_state` (default: the reference's output)."""
        if target_state is None:
            target_state = outputs.reference_layer(layer)
        return (outputs.layer(layer).float() - target_state).square().mean(1)
