"""Losses shared by several methods. Each returns `[tokens]`, one value per scored token."""

import math

import torch
from torch import Tensor

from evals.config.settings import FORGOTTEN_THRESHOLD
from unlearning.training.outputs import Outputs


def compute_nll(outputs: Outputs) -> Tensor:
    return -outputs.log_prob


def compute_reference_kl(outputs: Outputs) -> Tensor:
    """Return KL(reference model || current model)."""
    return outputs.divergence


def compute_top_k_reference_kl(outputs: Outputs, top_k: int) -> Tensor:
    """Return KL(reference || current) over the reference's `top_k` tokens and one remainder bin."""
    reference_log_probs, token_ids = outputs.reference_top(top_k)
    current_log_probs = outputs.log_probs.gather(1, token_ids)
    return compute_kl_divergence(
        _append_remainder_bin(reference_log_probs), _append_remainder_bin(current_log_probs)
    )


def _append_remainder_bin(log_probs: Tensor) -> Tensor:
    """Extend `[tokens, k]` log-probabilities to a distribution of shape `[tokens, k + 1]`."""
    log_remainder = (1 - log_probs.exp().sum(1, keepdim=True)).clamp_min(1e-6).log()
    return torch.cat([log_probs, log_remainder], 1).log_softmax(1)


def compute_margin_loss(log_odds: Tensor, margin: float) -> Tensor:
    """Return a hinge loss that is 0 from `margin` nats below logit(`FORGOTTEN_THRESHOLD`) down."""
    threshold_log_odds = math.log(FORGOTTEN_THRESHOLD / (1 - FORGOTTEN_THRESHOLD))
    return (log_odds - threshold_log_odds + margin).relu()


def compute_kl_divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    """Return KL(P || Q) over the last dimension, from log-probabilities."""
    return (log_p.exp() * (log_p - log_q)).sum(-1)
