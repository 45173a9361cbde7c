"""Measurement of the inputs of Q-ROU's bounds on an `unlearn` run."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from evals.errors import UserError
from evals.models.encoding import Span
from evals.models.loading.quantised import get_dense_weight
from evals.report.tables.cells import TableRow
from evals.runs.records import Run
from evals.runs.store import load_run
from unlearning.auditing.model_pair import ModelPair
from unlearning.auditing.retraining import load_model_pair, retrain_without_targets
from unlearning.methods.qrou.method import QRou
from unlearning.theory.calculators import BoundInputs
from unlearning.theory.settings import LimitsSettings

_QUANTISATION_FORMATS = ("int4-g32", "nf4")
_MAX_MATRIX_COUNT = 12
"""The rotation is measured on at most this many evenly spaced edited matrices."""


@torch.no_grad()
def measure_bound_inputs(source: Run | str | Path, settings: LimitsSettings) -> BoundInputs:
    """Measure the inputs of the bounds on `source`, a run or its directory.

    If the run taught its facts and `settings.distance` is None, this retrains the model without
    the targets to measure the weight distance.
    """
    run = source if isinstance(source, Run) else load_run(source)
    model_pair = load_model_pair(run, settings.device)
    edited_model = model_pair.edited_model
    target_facts = model_pair.fact_set.select_facts("target", "train")
    spans = [
        span.select_positions([span.key_position])
        for span in map(model_pair.get_answer_span, target_facts)
    ]
    projections = edited_model.decoder.get_projections()
    vocabulary_size = edited_model.decoder.vocabulary_size
    entropies = torch.cat(edited_model.scorer.reduce_predictions(spans, _compute_entropy))
    changed_paths = model_pair.changed_module_paths
    rotation_paths = []
    if changed_paths:
        stride = 1 + (len(changed_paths) - 1) // _MAX_MATRIX_COUNT
        rotation_paths = changed_paths[::stride]
    inputs = BoundInputs(
        margin_rows=_measure_margin_inputs(model_pair, spans),
        rotation_rows=[
            _measure_rotation_inputs(model_pair, path, settings.rank) for path in rotation_paths
        ],
        residual_kl=max(1e-12, math.log(vocabulary_size) - float(entropies.min())),
        vocabulary_size=vocabulary_size,
    )
    if changed_paths:
        relative_noise = run.record.settings.get("parameters", {}).get("noise") or QRou.noise
        inputs.noise_half_width = relative_noise * fmean(
            float(get_dense_weight(projections[path]).float().abs().mean())
            for path in changed_paths
        )
    if model_pair.inputs.teaching_facts and settings.distance is None:
        inputs.weight_distance = _measure_retraining_distance(model_pair)
    return inputs


def _compute_entropy(log_probs: Tensor, token_ids: Tensor) -> Tensor:
    return torch.special.entr(log_probs.exp()).sum(1)


def _measure_margin_inputs(model_pair: ModelPair, spans: Sequence[Span]) -> list[TableRow]:
    """Return a row per quantisation format, with the worst case over the targets in `spans`."""
    edited_model = model_pair.edited_model
    log_probs = torch.cat(edited_model.scorer.compute_log_probs(spans))
    rows: list[TableRow] = []
    for format_name in _QUANTISATION_FORMATS:
        with edited_model.quantise_temporarily(format_name):
            perturbations = torch.cat(edited_model.scorer.compute_log_probs(spans)) - log_probs
        rows.append(
            {
                "rounding": format_name,
                "probability": float(log_probs.max().exp()),
                "perturbation": float(perturbations.abs().max()),
            }
        )
    return rows


def _measure_rotation_inputs(model_pair: ModelPair, path: str, rank: int) -> TableRow:
    """Return the Davis-Kahan inputs of the matrix at `path`, and the measured sine."""
    original_weight, edited_weight = (
        get_dense_weight(model.decoder.get_projections()[path]).cpu().double()
        for model in (model_pair.original_model, model_pair.edited_model)
    )
    max_rank = min(original_weight.shape)
    if rank >= max_rank:
        raise UserError(f"--rank is {rank}, but {path} has rank {max_rank}; specify a lower --rank")
    _, singular_values, original_basis = torch.linalg.svd(original_weight, full_matrices=False)
    _, _, edited_basis = torch.linalg.svd(edited_weight, full_matrices=False)
    min_cosine = float(torch.linalg.svdvals(original_basis[:rank] @ edited_basis[:rank].T).min())
    return {
        "matrix": path.removeprefix("model."),
        "norm": float(singular_values[0]),
        "change": float(torch.linalg.matrix_norm(edited_weight - original_weight, 2)),
        "gap": float(singular_values[rank - 1] ** 2 - singular_values[rank] ** 2),
        "measured_sine": math.sqrt(max(0, 1 - min_cosine**2)),
    }


def _measure_retraining_distance(model_pair: ModelPair) -> float:
    """Return the Euclidean distance from the edited weights to those retrained without targets."""
    # With the run's teaching seed, the two training runs differ only in the targets.
    seed = model_pair.teach_settings.seed
    retrained_model = retrain_without_targets(model_pair, seed).decoder.model
    differences = (
        weight.float() - retrained_model.get_parameter(name).to(weight.device).float()
        for name, weight in model_pair.edited_model.decoder.model.named_parameters()
    )
    return math.hypot(*(float(difference.norm()) for difference in differences))
