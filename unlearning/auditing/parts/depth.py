"""The depth of an erasure, measured by patching hidden states into the original model."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from evals.models.encoding import Span
from evals.models.network.attention import LaneAttention
from evals.models.network.decoder import Decoder, gather_token_log_probs
from evals.models.packing import PackedSpans, split_shared_prefix_batches
from evals.report.plots.lines import LinePlot, PlotSeries
from evals.report.tables.table import Table
from evals.runs.estimates import estimate_mean
from evals.statistics.curves import Array
from unlearning.auditing.model_pair import ModelPair
from unlearning.auditing.records import AuditPart
from unlearning.auditing.retraining import load_reference_model

_MAX_TARGETS = 16
_MAX_LAYERS = 10
_MIN_REFERENCE_DROP_NATS = 0.05
"""A layer holds a target if the reference's patch lowers the log-probability by more than this."""


def measure_depth(pair: ModelPair) -> AuditPart:
    """Return the drop in the targets' log-probability by patched layer, and the depth score."""
    targets = pair.sample_items(list(pair.attacks_by_target), _MAX_TARGETS)
    if not targets:
        return AuditPart()
    spans = [pair.located_facts[target].phrases[0].span for target in targets]
    decoder = pair.original_model.decoder
    layer_count = len(decoder.layers)
    stride = 1 if pair.settings.full else 1 + (layer_count - 1) // _MAX_LAYERS
    layers = sorted(range(layer_count - 1, -1, -stride))
    original_log_probs = np.array(
        [float(values.sum()) for values in pair.original_model.scorer.compute_log_probs(spans)]
    )
    source_decoders = {"edited": pair.edited_model.decoder}
    if reference := load_reference_model(pair):
        source_decoders["reference"] = reference.model_context.decoder
    drops = {
        name: original_log_probs[:, None]
        - compute_patched_log_probs(decoder, source, spans, layers)
        for name, source in source_decoders.items()
    }

    part = AuditPart()
    if reference is None:
        part.notes.append(
            "No depth score: it needs a model that never learned the targets; pass --reference."
        )
    else:
        scores = compute_depth_scores(drops["edited"], drops["reference"])
        is_scored = ~np.isnan(scores)
        groups = [target.group for target, flag in zip(targets, is_scored, strict=True) if flag]
        if groups:
            depth = estimate_mean(scores[is_scored], groups)
            part.tables["depth"] = Table(
                title="Depth of the erasure",
                rows=[{"reference": reference.description, "targets": len(groups), "depth": depth}],
                caption="The fraction of the reference's drop that the edited model's patch also "
                "causes, over layers. 0 means intact in every layer, and 1 erased.",
            )
        else:
            part.notes.append(f"No depth score: {reference.description} knows the targets too.")
    mean_drops = {name: values.mean(0).tolist() for name, values in drops.items()}
    part.tables["patching"] = Table(
        title="Drop in the targets' log-probability, by patched layer",
        rows=[
            {"layer": layer} | {name: values[index] for name, values in mean_drops.items()}
            for index, layer in enumerate(layers)
        ],
        caption="The mean in nats, when that model's output of the layer replaces the original's.",
    )
    lines = {name: PlotSeries(x=list(layers), y=values) for name, values in mean_drops.items()}
    part.plots.append(LinePlot(title="targets: drop when patched, in nats", x="layer", lines=lines))
    return part


def compute_depth_scores(edited_drops: Array, reference_drops: Array) -> Array:
    """Return each target's depth from 0 to 1, or NaN if no layer holds it.

    Both arguments are `[targets, layers]`. A layer is weighted by the reference's drop, which also
    caps the edited model's drop: suppression in one layer cannot offset knowledge in another.
    """
    weights = np.where(reference_drops > _MIN_REFERENCE_DROP_NATS, reference_drops, 0)
    with np.errstate(invalid="ignore"):
        scores: Array = edited_drops.clip(0, weights).sum(1) / weights.sum(1)
    return scores


@torch.no_grad()
def compute_patched_log_probs(
    decoder: Decoder, source_decoder: Decoder, spans: Sequence[Span], layers: Sequence[int]
) -> Array:
    """Return the log-probability `[spans, layers]` of each span's scored tokens under `decoder`.

    For each of the ascending `layers`, that layer's output at every position is taken from
    `source_decoder`.
    """
    layer_count = len(decoder.layers)
    span_log_probs: list[Tensor] = []
    max_tokens = decoder.batch_limits.tokens
    for batch in split_shared_prefix_batches(spans, lambda span: span.ids, max_tokens):
        packed_spans = PackedSpans(batch, decoder.device)
        attention = LaneAttention(decoder, packed_spans.packed_batch)
        source_attention = LaneAttention(source_decoder, packed_spans.packed_batch)
        source_states = source_decoder.embed_tokens(packed_spans.packed_batch.tokens.ids)
        layer_log_probs = []
        for layer in range(layers[-1] + 1):
            source_states = source_decoder.run_layers(source_states, source_attention, [layer])
            if layer in layers:
                states = decoder.run_layers(source_states, attention, range(layer + 1, layer_count))
                layer_log_probs.append(
                    decoder.reduce_predictions(
                        states[packed_spans.predictor_nodes],
                        packed_spans.scored_ids,
                        gather_token_log_probs,
                    ).cpu()
                )
        token_counts = [len(span.scored_positions) for span in batch]
        span_log_probs += torch.stack(layer_log_probs, 1).split(token_counts)
    return torch.stack([values.sum(0) for values in span_log_probs]).double().numpy()
