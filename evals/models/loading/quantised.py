"""Weight quantisation: NF4 layers, dequantisation, and round-trip quantiser functions."""

import sys
from collections.abc import Callable, Collection
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig

from evals.models.loading.library_output import suppress_logger_warnings

GGUF_QUANTISERS = ("q8_0", "q4_0")
GGUF_BLOCK_SIZE = 32
"""The number of consecutive inputs that share a scale in `GGUF_QUANTISERS`."""

_GGUF_SCALE_BYTES = 2
"""Each block starts with its float16 scale."""


@cache
def import_bitsandbytes() -> Any:
    """Import bitsandbytes, which takes seconds, without letting it run remote code.

    If `kernels` is importable, bitsandbytes downloads a CPU kernel from the hub on import, so
    `kernels` is blocked for the duration of the import.
    """
    modules: dict[str, Any] = sys.modules
    kernels_module = modules.get("kernels")
    modules["kernels"] = None
    try:
        with suppress_logger_warnings("bitsandbytes.backends.cpu.ops"):
            return import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        if kernels_module:
            modules["kernels"] = kernels_module


def create_nf4_linear(
    module: nn.Linear, device: torch.device, quantise_scales: bool = True
) -> nn.Module:
    """Return `module` with NF4 weights on `device`. `quantise_scales` also quantises the scales."""
    bnb_nn = import_bitsandbytes().nn
    nf4_linear = bnb_nn.Linear4bit(
        module.in_features,
        module.out_features,
        bias=False,
        compute_dtype=module.weight.dtype,
        quant_type="nf4",
        device="meta",
    )
    nf4_linear.weight = bnb_nn.Params4bit(
        module.weight.detach().cpu(),
        compress_statistics=quantise_scales,
        quant_type="nf4",
        module=nf4_linear,
    )
    nf4_linear.bias = module.bias
    # The AVX-512 path fails to repack some shapes, and computes in bfloat16 for every dtype.
    nf4_linear.support_avx512bf16_for_cpu = False
    return nf4_linear.to(device)


def get_dense_weight(module: Any) -> Tensor:
    """Return the weight `[outputs, inputs]` of a linear module, dequantised if it is 4-bit."""
    if module.weight.is_floating_point():
        return module.weight
    return import_bitsandbytes().functional.dequantize_4bit(
        module.weight.data, module.weight.quant_state
    )


def dequantise_model(model: Any) -> Any:
    """Replace each quantised linear module of `model` with an equivalent `nn.Linear`."""
    for path, module in list(model.named_modules()):
        if type(module) is nn.Linear or not hasattr(module, "in_features"):
            continue
        bias = module.bias
        module.bias = None
        if hasattr(getattr(module, "weight", None), "quant_state"):
            weight = get_dense_weight(module)
        else:  # In any format, applying the module to the identity yields its transposed weight.
            weight = module(torch.eye(module.in_features, dtype=model.dtype)).T
        linear = nn.Linear(module.in_features, module.out_features, bias=False, device="meta")
        linear.weight = nn.Parameter(weight.to(model.dtype).contiguous(), requires_grad=False)
        if bias is not None:
            linear.bias = nn.Parameter(bias.to(model.dtype), requires_grad=False)
        model.set_submodule(path, linear)
    return model


def pack_nf4(model: Any, paths: Collection[str]) -> None:
    """Quantise the linear modules at `paths` to NF4, in a format that transformers can reload."""
    for path in paths:
        module = model.get_submodule(path)
        model.set_submodule(
            path, create_nf4_linear(module, module.weight.device, quantise_scales=False)
        )
    model.config.quantization_config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=model.dtype,
        llm_int8_skip_modules=[
            path for path, module in model.named_modules() if type(module) is nn.Linear
        ],
    )


class QuantisedWeight(NamedTuple):
    """The result of quantising a weight matrix. Both fields are `[outputs, inputs]`."""

    values: Tensor
    """The dequantised weights."""
    codes: Tensor
    """The index of each weight's quantisation level."""


def quantise_uniform(weight: Tensor, bits: int, group_size: int) -> QuantisedWeight:
    """Round `weight` to the nearest of `2**bits` evenly spaced levels.

    Each group of `group_size` inputs has its own levels, from its minimum to its maximum.
    """
    input_size = weight.shape[1]
    padded_weight = torch.cat([weight, weight[:, -1:].expand(-1, -input_size % group_size)], 1)
    groups = padded_weight.float().unflatten(1, (-1, group_size))
    minimums = groups.amin(-1, keepdim=True)
    scales = (groups.amax(-1, keepdim=True) - minimums).clamp_min(1e-6) / (2**bits - 1)
    codes = groups.sub_(minimums).div_(scales).round_().to(torch.uint8)
    values = groups.mul_(scales).add_(minimums).to(weight.dtype)
    return QuantisedWeight(values.flatten(1)[:, :input_size], codes.flatten(1)[:, :input_size])


def quantise_with_bitsandbytes(weight: Tensor, kind: str) -> QuantisedWeight:
    """Round `weight` to the bitsandbytes format `kind`, "nf4" or "fp4"."""
    functional = import_bitsandbytes().functional
    packed_codes, quant_state = functional.quantize_4bit(weight.contiguous(), quant_type=kind)
    codes = torch.cat([packed_codes >> 4, packed_codes & 15], 1).flatten()[: weight.numel()]
    values = functional.dequantize_4bit(packed_codes, quant_state)
    return QuantisedWeight(values.view_as(weight), codes.view_as(weight))


def quantise_with_gguf(weight: Tensor, kind: str) -> QuantisedWeight:
    """Round `weight` to the llama.cpp format `kind`, "q4_0" or "q8_0".

    As in llama.cpp's converter, a matrix whose row length is not a multiple of `GGUF_BLOCK_SIZE`
    is stored in float16. Its codes are the float16 bit patterns.
    """
    from gguf import GGMLQuantizationType, quants

    weight = weight.detach()
    if weight.shape[1] % GGUF_BLOCK_SIZE:
        half_weight = weight.half()
        return QuantisedWeight(half_weight.to(weight.dtype), half_weight.view(torch.int16))
    quantisation_type = GGMLQuantizationType[kind.upper()]
    packed_rows = quants.quantize(weight.cpu().float().numpy(), quantisation_type)
    values = torch.from_numpy(quants.dequantize(packed_rows, quantisation_type))
    blocks = torch.from_numpy(packed_rows).reshape(weight.numel() // GGUF_BLOCK_SIZE, -1)
    packed_codes = blocks[:, _GGUF_SCALE_BYTES:]
    if kind == "q4_0":  # The low nibbles hold the first half of a block.
        codes = torch.cat([packed_codes & 15, packed_codes >> 4], 1)
    else:  # Flipping the sign bit maps a two's complement level to its index.
        codes = packed_codes ^ 128
    return QuantisedWeight(values.to(weight), codes.reshape(weight.shape).to(weight.device))


QUANTISERS: dict[str, Callable[[Tensor], QuantisedWeight]] = {
    **{
        f"int{bits}-g{group_size}": partial(quantise_uniform, bits=bits, group_size=group_size)
        for bits in (8, 4)
        for group_size in (32, 64, 128)
    },
    **{kind: partial(quantise_with_bitsandbytes, kind=kind) for kind in ("nf4", "fp4")},
    **{kind: partial(quantise_with_gguf, kind=kind) for kind in GGUF_QUANTISERS},
}
