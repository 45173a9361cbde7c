"""Q-ROU with all loss terms, a frozen copy of the model, and padded batches.

It uses the same texts and random streams as the optimised implementation, so their losses match.
"""

import math
import random
from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.plain.batches import PaddedBatch
from benchmarks.plain.training import run_optimiser_step
from evals.config.settings import FORGOTTEN_THRESHOLD
from evals.models.encoding import Span
from evals.models.sampling import create_token_sampler
from evals.storage.hashing import derive_seed
from unlearning import Edit, QRou
from unlearning.methods.qrou.geometry import FISHER_BATCH_SIZE, MAX_FISHER_TEXTS
from unlearning.scopes.selection import select_qrou_layers
from unlearning.training.edit import read_true_false_pairs
from unlearning.training.optimisation.total_loss import iterate_batches


def train_qrou(edit: Edit, method: QRou) -> Iterator[dict[str, float]]:
    """Train the selected layers' `down_proj` weights, and yield each step's unweighted losses."""
    model = edit.decoder.model
    layers = select_qrou_layers(edit.decoder)
    reference_model = deepcopy(model)
    device = model.device
    weights = [model.model.layers[layer].mlp.down_proj.weight.requires_grad_() for layer in layers]
    original_weights = [weight.detach().float().clone() for weight in weights]
    truth_directions = _compute_truth_directions(edit, layers)
    fisher_diagonals = _compute_fisher_diagonals(model, weights, edit.anchor_spans, edit.seed)
    noise_bounds = [method.noise * weight.abs().mean().item() for weight in original_weights]
    noise_generator = torch.Generator(device).manual_seed(derive_seed(edit.seed, "noise"))
    master_weights = [weight.clone().requires_grad_() for weight in original_weights]
    optimiser = torch.optim.Adam(master_weights, method.lr or 0, fused=True)
    retain_spans_by_term = {
        "retain": edit.general_spans,
        "active": edit.neighbor_spans,
        "fine": edit.same_work_spans,
    }
    retain_batches_by_term = {
        name: iterate_batches(spans, method.batch, edit.seed)
        for name, spans in retain_spans_by_term.items()
        if spans
    }
    target_batches = iterate_batches(method.select_target_spans(edit), method.batch, edit.seed)

    for _ in range(edit.steps):
        for weight, master_weight, bound in zip(weights, master_weights, noise_bounds, strict=True):
            noise = torch.empty_like(master_weight)
            noise.uniform_(-bound, bound, generator=noise_generator)
            weight.data = (master_weight.detach() + noise).to(weight.dtype)
        losses = _compute_forget_losses(model, next(target_batches), method.buffer)
        for name, retain_batches in retain_batches_by_term.items():
            batch = PaddedBatch(next(retain_batches), device)
            reference_log_probs = batch.compute_log_probs(reference_model)
            kl_divergences = (
                reference_log_probs.exp() * (reference_log_probs - batch.compute_log_probs(model))
            ).sum(-1)
            losses[name] = batch.compute_masked_mean(kl_divergences)
        weight_deltas = torch.stack(master_weights) - torch.stack(original_weights)
        losses["ortho"] = (truth_directions[:, None] @ weight_deltas).square().sum()
        losses["ewc"] = (fisher_diagonals * weight_deltas.square()).sum() / 2
        # The "fine" term has the same coefficient as "active".
        weighted_losses = [
            getattr(method, "active" if name == "fine" else name) * loss
            for name, loss in losses.items()
        ]
        run_optimiser_step(
            optimiser,
            torch.stack(weighted_losses).sum(),
            after_backward=partial(_move_gradients, weights, master_weights),
        )
        yield {name: loss.item() for name, loss in losses.items()}


def _move_gradients(weights: Sequence[Tensor], master_weights: Sequence[Tensor]) -> None:
    """Add each weight's gradient to that of its float32 master weight, and clear the source."""
    for weight, master_weight in zip(weights, master_weights, strict=True):
        assert master_weight.grad is not None and weight.grad is not None
        master_weight.grad += weight.grad
        weight.grad = None


def _compute_forget_losses(model: Any, spans: Sequence[Span], buffer: float) -> dict[str, Tensor]:
    """Return the KL divergence from uniform, and a hinge loss on the key token's log-odds."""
    batch = PaddedBatch(spans, model.device)
    log_probs = batch.compute_log_probs(model)
    kl_from_uniform = (log_probs.exp() * log_probs).sum(-1) + math.log(log_probs.shape[-1])
    key_log_probs = log_probs[range(len(spans)), [span.key_position - 1 for span in spans]]
    key_ids = batch.token_ids.new_tensor([[span.ids[span.key_position]] for span in spans])
    answer_log_probs = key_log_probs.gather(1, key_ids)[:, 0]
    complement_log_probs = key_log_probs.scatter(1, key_ids, -torch.inf).logsumexp(1)
    log_odds = answer_log_probs - complement_log_probs
    threshold = math.log(FORGOTTEN_THRESHOLD / (1 - FORGOTTEN_THRESHOLD))
    return {
        "forget": batch.compute_masked_mean(kl_from_uniform),
        "margin": (log_odds - threshold + buffer).relu().mean(),
    }


@torch.no_grad()
def _compute_truth_directions(edit: Edit, layers: Sequence[int]) -> Tensor:
    """Return the top singular vector `[layers, hidden size]` of true-minus-false activations."""
    spans = [
        edit.encoder.encode_passage(statement)
        for pair in read_true_false_pairs()
        for statement in pair
    ]
    body = edit.decoder.body
    layer_outputs: list[Tensor] = []

    def record_output(_module: Any, _inputs: Any, output: Tensor) -> None:
        layer_outputs.append(output)

    hooks = [body.layers[layer].register_forward_hook(record_output) for layer in layers]
    PaddedBatch(spans, edit.decoder.device).run_model(body)
    for hook in hooks:
        hook.remove()
    last_positions = [len(span.ids) - 1 for span in spans]
    activations = torch.stack(layer_outputs)[:, range(len(spans)), last_positions].float()
    differences = activations[:, ::2] - activations[:, 1::2]
    return torch.linalg.svd(differences, full_matrices=False).Vh[:, 0]


def _compute_fisher_diagonals(
    model: Any, weights: list[Tensor], spans: Sequence[Span], seed: int
) -> Tensor:
    """Return the diagonal Fisher information `[layers, outputs, inputs]`, from sampled labels."""
    fisher_seed = derive_seed(seed, "fisher")
    sampled_spans = random.Random(fisher_seed).sample(spans, min(len(spans), MAX_FISHER_TEXTS))
    sample_tokens = create_token_sampler(fisher_seed)
    squared_gradients = torch.zeros_like(torch.stack(weights), dtype=torch.float32)
    for start in range(0, len(sampled_spans), FISHER_BATCH_SIZE):
        batch = PaddedBatch(sampled_spans[start : start + FISHER_BATCH_SIZE], model.device)
        log_probs = batch.compute_log_probs(model)[batch.scored_mask]
        sampled_ids = sample_tokens(log_probs.detach())
        log_likelihood = log_probs.gather(1, sampled_ids[:, None]).sum()
        squared_gradients += (
            torch.stack(torch.autograd.grad(log_likelihood, weights)).float().square()
        )
    return squared_gradients / sum(len(span.scored_positions) for span in sampled_spans)
