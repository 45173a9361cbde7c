"""PyTorch's private operators. No other module refers to them.

A PyTorch release or build may lack any of them, so each function falls back to public functions.
"""

from typing import Any

import torch
from torch import Tensor


def find_operator(namespace: str, name: str) -> Any | None:
    """Return `torch.ops.<namespace>.<name>`, or None if this PyTorch build lacks it."""
    return getattr(getattr(torch.ops, namespace), name, None)


ONEDNN_LINEAR = find_operator("mkldnn", "_linear_pointwise")
CPU_ATTENTION = find_operator("aten", "_scaled_dot_product_flash_attention_for_cpu")
CPU_ATTENTION_BACKWARD = find_operator(
    "aten", "_scaled_dot_product_flash_attention_for_cpu_backward"
)
_REORDER_WEIGHT = find_operator("mkldnn", "_reorder_linear_weight")
_IS_BFLOAT16_SUPPORTED = find_operator("mkldnn", "_is_mkldnn_bf16_supported")
_SILU_BACKWARD = find_operator("aten", "silu_backward")


def can_pack_weights(dtype: torch.dtype) -> bool:
    """Return whether oneDNN can pack and multiply float32 or bfloat16 weights on this CPU."""
    if not (torch.backends.mkldnn.is_available() and ONEDNN_LINEAR and _REORDER_WEIGHT):
        return False
    if dtype == torch.float32:
        return True
    if _IS_BFLOAT16_SUPPORTED:
        return bool(_IS_BFLOAT16_SUPPORTED())
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def pack_weight(weight: Tensor, token_count: int) -> Tensor:
    """Return `weight` `[outputs, inputs]` in the layout that `apply_linear` reads fastest.

    The layout is optimised for `token_count` input rows, and is valid for any number.
    """
    if not (ONEDNN_LINEAR and _REORDER_WEIGHT):
        return weight
    return _REORDER_WEIGHT(weight, token_count)


def apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `inputs @ weight.T + bias` for CPU `inputs` `[tokens, inputs]`, without a gradient.

    `weight` is a dense tensor or the result of `pack_weight`.
    """
    if ONEDNN_LINEAR:
        return ONEDNN_LINEAR(inputs, weight, bias, "none", [], "")
    with torch.no_grad():
        return torch.nn.functional.linear(inputs, weight, bias)


def compute_silu_gradient(output_gradient: Tensor, inputs: Tensor) -> Tensor:
    """Return the gradient at `inputs`, given `output_gradient` at `silu(inputs)`."""
    if _SILU_BACKWARD:
        return _SILU_BACKWARD(output_gradient, inputs)
    sigmoid = inputs.sigmoid()
    return output_gradient * sigmoid * (1 + inputs * (1 - sigmoid))
