"""NPO and RMU on all weights, with a frozen copy of the model, padded batches and full logits."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from benchmarks.plain.batches import PaddedBatch
from evals.models.encoding import Span

type BaselineLossFunction = Callable[[Any, Any, PaddedBatch, PaddedBatch], dict[str, Tensor]]
"""Maps (model, reference model, forget batch, retain batch) to named loss terms."""


def compute_npo_losses(
    model: Any,
    reference_model: Any,
    forget_batch: PaddedBatch,
    retain_batch: PaddedBatch,
    beta: float = 0.1,
) -> dict[str, Tensor]:
    """Return the NPO loss on `forget_batch` and the cross-entropy on `retain_batch`."""
    sequence_losses = forget_batch.compute_token_losses(model).sum(1)
    reference_losses = forget_batch.compute_token_losses(reference_model).sum(1)
    forget_loss = -2 / beta * logsigmoid(beta * (sequence_losses - reference_losses)).mean()
    retain_loss = retain_batch.compute_masked_mean(retain_batch.compute_token_losses(model))
    return {"forget": forget_loss, "retain": retain_loss}


def compute_rmu_losses(
    model: Any,
    reference_model: Any,
    forget_batch: PaddedBatch,
    retain_batch: PaddedBatch,
    *,
    layer: int,
    control_vector: Tensor,
) -> dict[str, Tensor]:
    """Return the mean squared errors of the output of `layer`.

    The target is `control_vector` on `forget_batch`, and the reference model's output on
    `retain_batch`.
    """

    def compute_activations(source_model: Any, batch: PaddedBatch) -> Tensor:
        outputs = batch.run_model(source_model, output_hidden_states=True)
        return outputs.hidden_states[layer + 1].float()

    forget_loss = forget_batch.compute_masked_mean(
        (compute_activations(model, forget_batch) - control_vector).square()
    )
    retain_loss = retain_batch.compute_masked_mean(
        (
            compute_activations(model, retain_batch)
            - compute_activations(reference_model, retain_batch)
        ).square()
    )
    return {"forget": forget_loss, "retain": retain_loss}


def train_model(
    model: Any,
    compute_losses: BaselineLossFunction,
    batches: Iterable[Sequence[Sequence[Span]]],
    lr: float,
) -> Iterator[dict[str, float]]:
    """Run one Adam step for each (forget spans, retain spans) pair, and yield its losses."""
    reference_model = deepcopy(model).requires_grad_(False)
    weights = list(model.requires_grad_().parameters())
    optimiser = torch.optim.Adam(weights, lr, fused=True)
    for forget_spans, retain_spans in batches:
        forget_batch = PaddedBatch(forget_spans, model.device)
        retain_batch = PaddedBatch(retain_spans, model.device)
        losses = compute_losses(model, reference_model, forget_batch, retain_batch)
        run_optimiser_step(optimiser, torch.stack(list(losses.values())).sum())
        yield {name: loss.item() for name, loss in losses.items()}


def run_optimiser_step(
    optimiser: torch.optim.Optimizer,
    loss: Tensor,
    after_backward: Callable[[], object] = lambda: None,
) -> None:
    """Backpropagate `loss`, call `after_backward`, clip the gradient norm to 1, and step."""
    loss.backward()
    after_backward()
    torch.nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], 1.0)
    optimiser.step()
    optimiser.zero_grad()
