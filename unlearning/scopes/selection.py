"""The `all`, `slug` and LoRA scopes, and the selection of layers to edit."""

import re
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from evals.config.registry import require_condition
from evals.models.encoding import Span
from evals.models.network.decoder import Decoder
from evals.storage.hashing import derive_seed
from unlearning.scopes.activation_capture import LayerActivations, capture_activations
from unlearning.training.trainable_model import Scope

SCOPE_NAMES = ("all", "slug", "lora", "lora-slug", "focused")
LAYER_SELECTION_MODES = ("auto", "activation", "gradient")
SLUG_LAYER_COUNT = 5

_MAX_PROFILED_SPANS = 64
"""Applies to the targets and to the anchors separately."""


def create_full_scope(decoder: Decoder, last_layer: int | None = None) -> Scope:
    """Return a scope of all weights, or of those on which the output of `last_layer` depends."""
    modules = [decoder.body, decoder.model.lm_head]
    if last_layer is not None:
        modules = [decoder.body.embed_tokens, *decoder.layers[: last_layer + 1]]
    weights = {weight for module in modules for weight in module.parameters()}
    return Scope([name for name, weight in decoder.model.named_parameters() if weight in weights])


def create_slug_scope(decoder: Decoder, layers: Iterable[int]) -> Scope:
    """Return a scope of the `down_proj` weights in `layers`."""
    return Scope([f"{path}.weight" for path in list_down_projections(decoder, layers)])


def create_lora_scope(decoder: Decoder, paths: Iterable[str], rank: int, seed: int) -> Scope:
    """Return LoRA adapters on `paths`, with alpha equal to `rank`, initialised as in peft."""
    generator = torch.Generator().manual_seed(derive_seed(seed, "lora"))
    projections = decoder.get_projections()

    def sample_down_matrix(in_features: int) -> Tensor:
        matrix = torch.empty(rank, in_features).uniform_(-1, 1, generator=generator)
        return matrix * in_features**-0.5

    return Scope(
        adapters={path: sample_down_matrix(projections[path].in_features) for path in paths}
    )


def list_down_projections(decoder: Decoder, layers: Iterable[int]) -> list[str]:
    """Return the module path of `down_proj` in each of `layers`."""
    return [path for path in decoder.get_projections(layers) if path.endswith(".down_proj")]


def select_qrou_layers(decoder: Decoder) -> list[int]:
    """Return the SLUG layers of the Q-ROU paper, rescaled to the depth of `decoder`."""
    return rescale_layer_indices((17, 19, 22, 24, 26), 28, len(decoder.layers))


def rescale_layer_indices(layers: Iterable[int], source_depth: int, target_depth: int) -> list[int]:
    """Map `layers` from `source_depth` to the same relative depths of `target_depth` layers."""
    return sorted({layer * target_depth // source_depth for layer in layers})


def parse_layer_list(text: str) -> list[int] | None:
    """Return the sorted indices in a list such as `18+20+23`, or None for a selection mode.

    Raises:
        UserError: If `text` is neither.
    """
    if text in LAYER_SELECTION_MODES:
        return None
    modes = ", ".join(LAYER_SELECTION_MODES)
    require_condition(
        bool(re.fullmatch(r"\d+(\+\d+)*", text)),
        f"layers must be {modes} or a list such as 18+20+23",
    )
    return sorted(set(map(int, text.split("+"))))


def select_layers_by_profiling(
    decoder: Decoder, targets: Sequence[Span], anchors: Sequence[Span], criterion: str
) -> list[int]:
    """Return the `SLUG_LAYER_COUNT` highest-scoring layers in the model's deeper half.

    With `criterion="gradient"`, the score is the norm of the `down_proj` gradient on `targets`.
    Otherwise it is the relative difference in mean activation between `targets` and `anchors`.
    """
    layers = range(len(decoder.layers) // 2, len(decoder.layers))
    targets = targets[:: 1 + len(targets) // _MAX_PROFILED_SPANS]
    anchors = anchors[:: 1 + len(anchors) // _MAX_PROFILED_SPANS]
    uses_gradients = criterion == "gradient"
    target_activations = capture_activations(decoder, targets, layers, uses_gradients)
    if uses_gradients:
        scores = {
            layer: (activations.output_gradients.float().T @ activations.inputs.float()).norm()
            for layer, activations in target_activations.items()
        }
    else:
        scores = {}
        for layer, anchor_activations in capture_activations(decoder, anchors, layers).items():
            anchor_mean = _compute_mean_activation(anchor_activations)
            target_mean = _compute_mean_activation(target_activations[layer])
            scores[layer] = (target_mean - anchor_mean).norm() / anchor_mean.norm()
    ranked_layers = sorted(layers, key=lambda layer: -float(scores[layer]))
    return sorted(ranked_layers[:SLUG_LAYER_COUNT])


def _compute_mean_activation(activations: LayerActivations) -> Tensor:
    """Return each neuron's mean absolute activation: `[MLP width]`."""
    return activations.inputs.float().abs().mean(0)
