"""Frozen linear layers with weights prepacked in the layout of oneDNN's CPU kernel.

Layers that have the same input are fused into one matrix product. With few tokens, as in
generation, this halves the run time: the kernel would otherwise repack each weight on every call.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from psutil import virtual_memory
from torch import Tensor, nn

from evals.models.network import private_ops
from evals.models.network.adapters import AdaptedLinear
from evals.models.network.decoder import Decoder, LinearModules

type LinearFunction = Callable[[Tensor], Tensor]

_TYPICAL_TOKEN_COUNT = 64
_MAX_MEMORY_FRACTION = 0.15
"""A fraction of total memory. Packing changes rounding, so it must not depend on free memory."""


def pack_linear_weights(*decoders: Decoder) -> None:
    """Make `decoders`, which have the same base weights, pack each linear layer on first use."""
    if _should_pack_weights(decoders[0], decoders[0].model):
        get_packed_linear = cache(_create_packed_linear)
        for decoder in decoders:
            decoder.packed_linear_lookup = cache(
                lambda modules: _create_fused_linear(modules, get_packed_linear)
            )


def pack_head_weights(decoder: Decoder) -> None:
    """Pack only `lm_head`, the largest layer, until `decoder.packed_linear_lookup` is replaced."""
    head = decoder.model.lm_head
    if _should_pack_weights(decoder, head):
        fused_linears: dict[LinearModules, Callable[[Tensor], Sequence[Tensor]]] = {
            (head,): _create_fused_linear((head,), _create_packed_linear)
        }
        decoder.packed_linear_lookup = fused_linears.get


def _should_pack_weights(decoder: Decoder, module: nn.Module) -> bool:
    """Return whether the CPU has the kernel and memory for a copy of the weights of `module`.

    Quantised weights, whose dtype differs from `decoder.dtype`, are never packed.
    """
    if decoder.device.type != "cpu" or not private_ops.can_pack_weights(decoder.dtype):
        return False
    weights = list(module.parameters())
    weight_bytes = sum(weight.nbytes for weight in weights)
    fits_in_memory = weight_bytes < _MAX_MEMORY_FRACTION * virtual_memory().total
    return fits_in_memory and all(weight.dtype == decoder.dtype for weight in weights)


def _create_fused_linear(
    modules: LinearModules, get_packed_linear: Callable[[LinearModules], LinearFunction]
) -> Callable[[Tensor], Sequence[Tensor]]:
    """Return a function from inputs to the output of each of `modules`, adapters included."""
    base_modules: LinearModules = tuple(
        module.base if isinstance(module, AdaptedLinear) else module for module in modules
    )
    packed_linear = get_packed_linear(base_modules)
    output_sizes = [len(module.weight) for module in base_modules]
    if base_modules == modules:
        if len(modules) == 1:
            return lambda inputs: [packed_linear(inputs)]
        return lambda inputs: packed_linear(inputs).split(output_sizes, 1)
    input_size = base_modules[0].weight.shape[1]
    down_factors: list[Tensor] = []
    up_factors: list[Tensor] = []
    for module in modules:
        if isinstance(module, AdaptedLinear):
            down_factors.append(module.down)
            up_factors.append(module.scale * module.up)
        else:  # A rank-0 adapter.
            down_factors.append(module.weight.new_empty(0, input_size))
            up_factors.append(module.weight.new_empty(len(module.weight), 0))
    down = torch.cat(down_factors).T
    up = torch.block_diag(*up_factors).T
    return lambda inputs: packed_linear(inputs).addmm_(inputs @ down, up).split(output_sizes, 1)


def _create_packed_linear(modules: Sequence[nn.Linear]) -> LinearFunction:
    """Return a function from inputs to the concatenated outputs of `modules`."""
    if len(modules) == 1:
        weight: Tensor = modules[0].weight
    else:
        weight = torch.cat([module.weight for module in modules])
    packed_weight = private_ops.pack_weight(weight, _TYPICAL_TOKEN_COUNT)
    bias = None if modules[0].bias is None else torch.cat([module.bias for module in modules])

    def apply_packed_linear(inputs: Tensor) -> Tensor:
        if inputs.requires_grad:
            return _PackedLinear.apply(inputs, apply_packed_linear, *modules)
        return private_ops.apply_linear(inputs, packed_weight, bias)

    return apply_packed_linear


class _PackedLinear(torch.autograd.Function):
    """Adds the input gradient, which the oneDNN kernel lacks, for a single packed layer."""

    @staticmethod
    def forward(
        context: Any, inputs: Tensor, packed_linear: LinearFunction, module: nn.Linear
    ) -> Tensor:
        context.weight = module.weight
        return packed_linear(inputs.detach())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ context.weight, None, None
