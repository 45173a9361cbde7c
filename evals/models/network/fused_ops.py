"""RMSNorm and SwiGLU with explicit backward passes.

Autograd would need twice the memory and twice as many passes over the activations.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from evals.models.network.private_ops import compute_silu_gradient

_RMS_NORM_CLASS_NAMES = {
    f"{family}RMSNorm" for family in ("Llama", "Qwen2", "Qwen3", "Mistral", "Phi3")
}
"""The classes that compute the same function as `_RmsNorm`."""


def apply_norm(norm: Any, hidden: Tensor) -> Tensor:
    """Return `norm(hidden)` for `hidden` `[tokens, hidden size]`."""
    if hidden.requires_grad and type(norm).__name__ in _RMS_NORM_CLASS_NAMES:
        return _RmsNorm.apply(hidden, norm.weight, norm.variance_epsilon)
    return norm(hidden)


def apply_gated_activation(activation: nn.Module, gate: Tensor, up: Tensor) -> Tensor:
    """Return `activation(gate) * up`."""
    if gate.requires_grad and type(activation).__name__.startswith("SiLU"):
        return _SwiGlu.apply(gate, up)
    return activation(gate) * up


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        hidden_float32 = hidden.float()
        inverse_rms = (hidden_float32.square().mean(1, keepdim=True) + epsilon).rsqrt()
        context.save_for_backward(hidden, weight.detach(), inverse_rms)
        return weight * (hidden_float32 * inverse_rms).to(hidden.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, inverse_rms = context.saved_tensors
        normalised_hidden = hidden * inverse_rms
        output_gradient = gradient.float()
        token_weight_gradients = output_gradient * normalised_hidden
        weight = weight.float()
        # Normalisation removes the gradient's component along `normalised_hidden`.
        projection = (token_weight_gradients @ weight)[:, None] / hidden.shape[1]
        input_gradient = (
            normalised_hidden.mul_(-projection).addcmul_(output_gradient, weight).mul_(inverse_rms)
        )
        weight_gradient = token_weight_gradients.sum(0) if context.needs_input_grad[1] else None
        return input_gradient, weight_gradient, None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor) -> Tensor:
        context.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = context.saved_tensors
        gate_gradient = compute_silu_gradient(gradient * up, gate)
        up_gradient = silu(gate).mul_(gradient)
        return gate_gradient, up_gradient
