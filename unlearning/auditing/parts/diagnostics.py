"""Diagnostics: hidden-state similarity, output statistics, loss sharpness and erasure depth."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from evals.facts import ROLES
from evals.models.encoding import Span
from evals.models.network.attention import LaneAttention
from evals.models.network.decoder import Decoder
from evals.models.network.weights import swap_weights
from evals.models.packing import PackedSpans, split_shared_prefix_batches
from evals.models.scoring import Scorer
from evals.report.plots.lines import LinePlot, PlotSeries
from evals.report.tables.cells import TableRow
from evals.report.tables.table import Table
from evals.runs.estimates import estimate_mean
from evals.storage.hashing import derive_seed
from unlearning.auditing.model_pair import ModelPair
from unlearning.auditing.parts.depth import measure_depth
from unlearning.auditing.records import AuditPart
from unlearning.scopes.selection import list_down_projections, select_qrou_layers
from unlearning.training.model_context import ModelContext
from unlearning.training.trainable_model import compute_weight_rms

_MAX_FACTS_PER_ROLE = 48
_MAX_SHARPNESS_TARGETS = 16
_MAX_PERTURBED_MATRICES = 8
_RELATIVE_NOISE_STD = 0.05
"""A fraction of the weight RMS: the paper's 1e-3 for weights with an RMS of 0.02."""
_NOISE_DRAW_COUNT = 4
_FULL_NOISE_DRAW_COUNT = 15
"""The draw count with `--full`."""
_BISECTION_STEPS = 30
_OUTPUT_COLUMNS = ("entropy", "spectral_norm", "top")


def compute_diagnostics(pair: ModelPair) -> AuditPart:
    """Compare the two models at the positions that predict an answer's first token."""
    spans_by_role = {
        role: [
            span.select_positions([span.key_position])
            for span in map(pair.get_answer_span, pair.sample_items(facts, _MAX_FACTS_PER_ROLE))
        ]
        for role in ROLES
        if (facts := pair.select_known_facts(role))
    }
    if "target" not in spans_by_role:
        return AuditPart(notes=["The original model knows no target."])
    models = {"original": pair.original_model, "edited": pair.edited_model}
    cosines = {role: _compute_layer_cosines(pair, spans) for role, spans in spans_by_role.items()}
    output_statistics = {
        (name, role): torch.cat(model.scorer.reduce_predictions(spans, _compute_output_statistics))
        for role, spans in spans_by_role.items()
        for name, model in models.items()
    }
    layers = range(len(cosines["target"]))
    uniform_entropy = math.log(pair.edited_model.decoder.vocabulary_size)
    part = AuditPart(
        tables={
            "cosines": Table(
                title="Cosine between the two models' states, where an answer is predicted",
                rows=[
                    {"layer": layer} | {role: values[layer] for role, values in cosines.items()}
                    for layer in layers
                ],
            ),
            "outputs": Table(
                title="The prediction of an answer's first token",
                rows=[
                    {"role": role, "model": name}
                    | dict(zip(_OUTPUT_COLUMNS, statistics.mean(0).tolist(), strict=True))
                    for (name, role), statistics in output_statistics.items()
                ],
                caption="Means over facts. The spectral norm is that of the softmax covariance. It "
                f"is near 0 both for a uniform distribution (entropy {uniform_entropy:.1f}) and "
                "for a concentrated one.",
            ),
            "sharpness": Table(
                title="Perturbed sharpness of the targets' loss",
                rows=[
                    {"model": name} | _measure_sharpness(pair, model)
                    for name, model in models.items()
                ],
                caption="The mean loss increase under Gaussian noise on edited matrices, divided "
                "by the noise variance.",
            ),
        },
        plots=[
            LinePlot(
                title="cosine with the original's state",
                x="layer",
                lines={
                    role: PlotSeries(x=list(layers), y=values) for role, values in cosines.items()
                },
            ),
            LinePlot(
                title="targets: spectral norm",
                x="entropy, in nats",
                lines={
                    name: PlotSeries(x=statistics[:, 0].tolist(), y=statistics[:, 1].tolist())
                    for (name, role), statistics in output_statistics.items()
                    if role == "target"
                },
                scatter=True,
            ),
        ],
    )
    part.merge_part(measure_depth(pair))
    return part


def compute_spectral_norm(probabilities: Tensor) -> Tensor:
    """Return the spectral norm of diag(p) - p p^T for each row p of `[rows, vocabulary]`.

    The norm is the root x of sum(p^2 / (p - x)) = 1 between the two largest entries of p. It is
    found by bisection on a logarithmic scale. The result has shape `[rows]`.
    """
    p = probabilities.cpu().double()  # MPS does not support float64.
    p = p / p.sum(1, keepdim=True)
    high, low = p.topk(2).values.unbind(1)
    for _ in range(_BISECTION_STEPS):
        midpoint = (low * high).sqrt().clamp_min(1e-300)
        # Subtracting sum(p) = 1 from the equation avoids cancellation when one p is near 1.
        is_above_root = (p / (p - midpoint[:, None])).sum(1) > 0
        low = low.where(is_above_root, midpoint)
        high = midpoint.where(is_above_root, high)
    return (low * high).sqrt().float()


def _compute_output_statistics(log_probs: Tensor, token_ids: Tensor) -> Tensor:
    """Return `[rows, 3]`: each distribution's entropy, spectral norm and maximum probability."""
    p = log_probs.cpu().exp()
    return torch.stack([torch.special.entr(p).sum(1), compute_spectral_norm(p).to(p), p.amax(1)], 1)


def _compute_layer_cosines(pair: ModelPair, spans: Sequence[Span]) -> list[float]:
    """Return each layer's mean cosine similarity between the two models' hidden states."""
    original_states = _compute_hidden_states(pair.original_model.decoder, spans)
    edited_states = _compute_hidden_states(pair.edited_model.decoder, spans)
    return cosine_similarity(original_states, edited_states, dim=2).mean(1).tolist()


@torch.no_grad()
def _compute_hidden_states(decoder: Decoder, spans: Sequence[Span]) -> Tensor:
    """Return `[layers, spans, hidden]`: the states that predict each span's one scored token."""
    batch_states = []
    for batch in split_shared_prefix_batches(
        spans, lambda span: span.ids, decoder.batch_limits.tokens
    ):
        packed_spans = PackedSpans(batch, decoder.device)
        hidden_states = decoder.embed_tokens(packed_spans.packed_batch.tokens.ids)
        attention = LaneAttention(decoder, packed_spans.packed_batch)
        layer_states = []
        for layer in range(len(decoder.layers)):
            hidden_states = decoder.run_layers(hidden_states, attention, [layer])
            layer_states.append(hidden_states[packed_spans.predictor_nodes].float().cpu())
        batch_states.append(torch.stack(layer_states))
    return torch.cat(batch_states, 1)


def _measure_sharpness(pair: ModelPair, model_context: ModelContext) -> TableRow:
    """Return the targets' loss, its mean increase per unit noise variance, and the noise scale.

    Both models of `pair` receive the same noise. Each draw is applied with both signs, so the
    first-order term cancels.
    """
    decoder = model_context.decoder
    paths = pair.changed_module_paths or list_down_projections(decoder, select_qrou_layers(decoder))
    stride = 1 + (len(paths) - 1) // _MAX_PERTURBED_MATRICES
    paths = paths[::stride]
    original_projections = pair.original_model.decoder.get_projections()
    projections = decoder.get_projections()
    weights = [projections[path].weight for path in paths]
    sigma = _RELATIVE_NOISE_STD * compute_weight_rms(original_projections[path] for path in paths)
    scorer = Scorer(decoder.create_float32_view(), model_context.encoder.tokenizer)
    targets = pair.sample_items(pair.select_known_facts("target"), _MAX_SHARPNESS_TARGETS)
    spans = list(map(pair.get_answer_span, targets))

    def compute_loss(draw_id: str, scale: float) -> float:
        seed = derive_seed(pair.settings.seed, "sharpness", draw_id)
        rng = torch.Generator().manual_seed(seed)
        with swap_weights(
            (weight, weight + scale * torch.randn(weight.shape, generator=rng).to(weight.device))
            for weight in weights
        ):
            return -float(torch.cat(scorer.compute_log_probs(spans)).mean())

    base_loss = compute_loss("", 0)
    draw_count = _FULL_NOISE_DRAW_COUNT if pair.settings.full else _NOISE_DRAW_COUNT
    draw_ids = list(map(str, range(draw_count)))
    curvatures = []
    for draw_id in draw_ids:
        perturbed_loss = (compute_loss(draw_id, sigma) + compute_loss(draw_id, -sigma)) / 2
        curvatures.append((perturbed_loss - base_loss) / sigma**2)
    sharpness = estimate_mean(np.array(curvatures), draw_ids)
    return {"loss": base_loss, "sharpness": sharpness, "sigma": sigma}
