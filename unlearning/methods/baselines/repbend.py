"""RepBend: representation bending."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import normalize

from unlearning.methods.objective import Objective
from unlearning.scopes.selection import rescale_layer_indices
from unlearning.training.edit import Edit
from unlearning.training.losses import compute_kl_divergence
from unlearning.training.outputs import Outputs
from unlearning.training.terms import Term

TEMPERATURE = 2


@dataclass(kw_only=True)
class RepBend(Objective):
    """Move the targets' hidden states away from their originals and towards each other.

    RepBend is a safety method. The targets replace its unsafe texts, and the retain set its safe
    texts.
    """

    source = "Yousefpour et al., 2025"
    scope: str = "lora"
    forget: float = 0.5
    retain: float = 0.5
    cosine: float = 0.1
    distil: float = 0.3

    def forgetting(self, edit: Edit) -> list[Term]:
        assert edit.trainable_model
        first_layer = edit.trainable_model.first_trained_layer
        paper_layers = rescale_layer_indices(range(19, 30), 32, len(edit.decoder.layers))
        layers = [layer for layer in paper_layers if layer >= first_layer] or [first_layer]
        targets = self.select_target_spans(edit)
        if len(targets) == 1:
            edit.notes.append("With one target, RepBend's first gradient is only rounding error.")
        # The cosine term needs the full batch in memory, so it scores only the first answer token.
        first_token_spans = [span.select_positions([span.start]) for span in targets]
        cosine_loss = partial(_compute_cosine_distance, layers=layers)
        cosine_term = self.create_forget_term("cosine", self.cosine, first_token_spans, cosine_loss)
        forget_loss = partial(self.loss, layers=layers)
        forget_term = self.create_forget_term("forget", self.forget, targets, forget_loss)
        return [
            replace(forget_term, needs_separate_pass=True),
            replace(cosine_term, needs_full_batch=True),
        ]

    def retaining(self, edit: Edit) -> list[Term]:
        assert edit.trainable_model
        layer_count = len(edit.decoder.layers)
        layers = range(edit.trainable_model.first_trained_layer, layer_count)

        def compute_mean_distance(outputs: Outputs) -> Tensor:
            """Average over all hidden states; the embeddings and frozen layers contribute 0."""
            return _compute_reference_distances(outputs, layers).sum(0) / (layer_count + 1)

        return [
            Term(
                "retain",
                self.retain,
                edit.retain_spans,
                compute_mean_distance,
                self.batch,
                needs_separate_pass=True,
            ),
            Term(
                "distil",
                self.distil,
                edit.retain_spans,
                _compute_distillation_loss,
                self.batch,
                per_span=True,
            ),
        ]

    def loss(self, outputs: Outputs, layers: Sequence[int] = ()) -> Tensor:
        return -_compute_reference_distances(outputs, layers).mean(0)


def _compute_reference_distances(outputs: Outputs, layers: Sequence[int]) -> Tensor:
    """Return the L2 distance from the reference model's hidden states: `[layers, tokens]`."""
    deltas = (outputs.layer(layer).float() - outputs.reference_layer(layer) for layer in layers)
    return torch.stack([delta.norm(dim=1) for delta in deltas])


def _compute_cosine_distance(outputs: Outputs, layers: Sequence[int]) -> Tensor:
    """Return each single-token span's mean cosine distance to the other spans: `[spans]`."""
    states = normalize(torch.stack([outputs.layer(layer).float() for layer in layers]), dim=-1)
    return (1 - states @ states.mT).mean(0).sum(1) / max(1, len(outputs.spans) - 1)


def _compute_distillation_loss(outputs: Outputs) -> Tensor:
    """Return KL(reference || current) at `TEMPERATURE`, summed within each span: `[spans]`."""
    teacher_log_probs = (outputs.reference_log_probs / TEMPERATURE).log_softmax(1)
    log_probs = (outputs.log_probs / TEMPERATURE).log_softmax(1)
    return TEMPERATURE**2 * outputs.summed(compute_kl_divergence(teacher_log_probs, log_probs))
