"""Temporary replacement of weight values, and weight tying between two models."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def swap_weights(
    replacements: Iterable[tuple[Tensor, Tensor]], offload_to_cpu: bool = False
) -> Iterator[dict[Tensor, Tensor]]:
    """Replace the values of weights until the block exits.

    Only the storage is swapped, so an existing autograd graph remains valid.

    Args:
        replacements: Pairs of a weight and its temporary value.
        offload_to_cpu: Whether to store the original values on the CPU during the block.

    Yields:
        The original value of each weight.
    """
    original_values: dict[Tensor, Tensor] = {}
    try:
        for weight, value in replacements:
            original_values[weight] = weight.data.cpu() if offload_to_cpu else weight.data
            weight.data = value.to(weight.device)
        yield original_values
    finally:
        for weight, value in original_values.items():
            weight.data = value.to(weight.device)


def colocate_and_tie_weights(model: Any, reference_model: Any) -> Any:
    """Move `model` to the devices of `reference_model`, which has the same architecture.

    A weight that equals the reference model's is replaced by it, so it is stored only once.
    Returns `model`, modified in place.
    """
    replacements: dict[Tensor, Tensor] = {}
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        if weight not in replacements:
            reference_weight = reference_model.get_parameter(name)
            moved_weight = nn.Parameter(weight.to(reference_weight.device), requires_grad=False)
            is_equal = torch.equal(moved_weight, reference_weight)
            replacements[weight] = reference_weight if is_equal else moved_weight
        module_path, _, attribute_name = name.rpartition(".")
        setattr(model.get_submodule(module_path), attribute_name, replacements[weight])
    for name, buffer in model.named_buffers():
        buffer.data = buffer.to(reference_model.get_buffer(name).device)
    return model
