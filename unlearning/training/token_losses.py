"""Chunked losses on logits, which never materialise the log-probabilities of a full batch.

Each chunk's gradient is computed in the forward pass, while the chunk is in the processor's cache.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from evals.models.network.decoder import gather_token_log_probs

type LossAndGradientFunction = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Maps log-probabilities, which it may overwrite, and targets to values and logit gradients."""

_CPU_CHUNK_ELEMENTS = 1 << 19
_ACCELERATOR_CHUNK_ROWS = 1024


def compute_label_log_prob(logits: Tensor, ids: Tensor) -> Tensor:
    """Return the `[tokens]` log-probabilities of `ids` under `[tokens, vocabulary]` logits."""
    return _ChunkedTokenLoss.apply(_compute_log_prob_and_gradient, logits, ids)


def compute_kl_from_logits(logits: Tensor, reference_logits: Tensor) -> Tensor:
    """Return KL(softmax(`reference_logits`) || softmax(`logits`)): `[tokens]`."""
    return _ChunkedTokenLoss.apply(_compute_kl_and_gradient, logits, reference_logits)


def _compute_log_prob_and_gradient(log_probs: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    label_log_probs = gather_token_log_probs(log_probs, ids)
    # The gradient is one_hot(ids) - p. expm1 keeps 1 - p accurate when p is close to 1.
    gradient = log_probs.exp_().neg_().scatter_(1, ids[:, None], -label_log_probs.expm1()[:, None])
    return label_log_probs, gradient


def _compute_kl_and_gradient(log_probs: Tensor, reference_logits: Tensor) -> tuple[Tensor, Tensor]:
    log_ratios = reference_logits.log_softmax(1, torch.float32).sub_(log_probs)
    reference_probs = reference_logits.softmax(1, torch.float32)
    divergence = log_ratios.mul_(reference_probs).sum(1)
    return divergence, log_probs.exp_().sub_(reference_probs)


class _ChunkedTokenLoss(torch.autograd.Function):
    """Applies `compute_loss` to chunks of tokens, and saves only the gradient for `backward`."""

    @staticmethod
    def forward(
        context: Any, compute_loss: LossAndGradientFunction, logits: Tensor, targets: Tensor
    ) -> Tensor:
        if logits.is_cpu:
            chunk_rows = max(1, _CPU_CHUNK_ELEMENTS // logits.shape[1])
        else:
            chunk_rows = _ACCELERATOR_CHUNK_ROWS
        logit_gradients = torch.empty_like(logits)
        chunk_values = []
        for logit_chunk, target_chunk, gradient_chunk in zip(
            logits.split(chunk_rows),
            targets.split(chunk_rows),
            logit_gradients.split(chunk_rows),
            strict=True,
        ):
            values, gradient = compute_loss(logit_chunk.log_softmax(1, torch.float32), target_chunk)
            gradient_chunk.copy_(gradient)
            chunk_values.append(values)
        context.save_for_backward(logit_gradients)
        return torch.cat(chunk_values)

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[None, Tensor, None]:
        [logit_gradients] = context.saved_tensors
        return None, logit_gradients * output_gradient.to(logit_gradients.dtype)[:, None], None
