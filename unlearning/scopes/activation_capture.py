"""Capture of the inputs and output gradients of each layer's `down_proj`."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from evals.models.encoding import Span
from evals.models.network.attention import LaneAttention
from evals.models.network.decoder import Decoder, apply_linear
from evals.models.packing import PackedSpans, count_nodes, split_shared_prefix_batches

MAX_CAPTURED_TOKENS = 6144


@dataclass(frozen=True)
class LayerActivations:
    """One `down_proj`'s activations. Each text's first token, the attention sink, is omitted."""

    inputs: Tensor
    """`[tokens, MLP width]`"""
    output_gradients: Tensor
    """`[tokens, width]`: the gradient of the scored tokens' summed log-probability.
    The shape is `[tokens, 0]` if gradients were not requested."""


class _RecordingLinear(nn.Module):
    """Wraps a projection and stores its latest inputs and outputs."""

    def __init__(self, base: nn.Module) -> None:
        super().__init__()
        self.base = base

    def forward(self, inputs: Tensor) -> Tensor:
        self.inputs = inputs.detach()
        self.outputs = apply_linear(self.base, inputs)
        return self.outputs.requires_grad_(torch.is_grad_enabled())


def capture_activations(
    decoder: Decoder, spans: Sequence[Span], layers: Sequence[int], with_gradients: bool = False
) -> dict[int, LayerActivations]:
    """Return the `down_proj` activations on `spans` for each of `layers`.

    Without `with_gradients`, the forward passes stop at the deepest of `layers`. More than
    `MAX_CAPTURED_TOKENS` tokens are subsampled: by gradient norm or, without gradients, evenly.
    """
    sorted_spans = sorted(spans, key=lambda span: span.ids)
    token_count = count_nodes([span.ids for span in spans])
    sample_fraction = MAX_CAPTURED_TOKENS / max(MAX_CAPTURED_TOKENS, token_count)
    layer_count = len(decoder.layers) if with_gradients else max(layers) + 1
    samples_by_layer: list[list[tuple[Tensor, Tensor]]] = [[] for _ in layers]
    with _install_recorders(decoder, layers) as recorders, torch.set_grad_enabled(with_gradients):
        for batch in split_shared_prefix_batches(
            sorted_spans, lambda span: span.ids, decoder.batch_limits.tokens / 4
        ):
            packed_spans = PackedSpans(batch, decoder.device)
            tokens = packed_spans.packed_batch.tokens
            hidden = decoder.run_layers(
                decoder.embed_tokens(tokens.ids),
                LaneAttention(decoder, packed_spans.packed_batch),
                range(layer_count),
            )
            outputs = [recorder.outputs for recorder in recorders]
            if with_gradients:
                log_probs = decoder.score_next_tokens(
                    hidden[packed_spans.predictor_nodes], packed_spans.scored_ids
                )[0]
                gradients = torch.autograd.grad(log_probs.sum(), outputs)
            else:
                gradients = tuple(output[:, :0] for output in outputs)
            token_mask = (tokens.depth > 0).cpu()
            for index, samples in enumerate(samples_by_layer):
                samples.append(
                    _sample_rows(
                        recorders[index].inputs[token_mask],
                        gradients[index][token_mask],
                        sample_fraction,
                    )
                )
    return {
        layer: LayerActivations(
            torch.cat([inputs for inputs, _ in samples]),
            torch.cat([output_gradients for _, output_gradients in samples]),
        )
        for layer, samples in zip(layers, samples_by_layer, strict=True)
    }


def _sample_rows(
    inputs: Tensor, output_gradients: Tensor, fraction: float
) -> tuple[Tensor, Tensor]:
    """Return `fraction` of the rows: those of largest gradient norm, else evenly spaced ones."""
    row_count = math.ceil(fraction * len(inputs))
    if output_gradients.numel():
        rows = output_gradients.norm(dim=1).topk(row_count).indices.sort().values
    else:
        rows = torch.arange(row_count) * len(inputs) // max(1, row_count)
    return inputs[rows], output_gradients[rows]


@contextmanager
def _install_recorders(decoder: Decoder, layers: Sequence[int]) -> Iterator[list[_RecordingLinear]]:
    """Wrap `down_proj` in each of `layers` temporarily, and yield the wrappers."""
    mlps = [decoder.layers[layer].mlp for layer in layers]
    for mlp in mlps:
        mlp.down_proj = _RecordingLinear(mlp.down_proj)
    try:
        yield [mlp.down_proj for mlp in mlps]
    finally:
        for mlp in mlps:
            mlp.down_proj = mlp.down_proj.base
