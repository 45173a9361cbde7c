"""Device placement of a loaded model, with optional 4-bit quantisation."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from evals.errors import UserError
from evals.models import hardware
from evals.models.loading.quantised import create_nf4_linear

_MAX_WEIGHT_MEMORY_FRACTION = 0.75
"""The fraction of a GPU's free memory that weights may use. The remainder is working memory."""
_NF4_COMPRESSION_RATIO = 3


def get_transformer_body(model: Any) -> Any:
    """Return the module that contains the embeddings, the layers and the final norm.

    Multimodal Gemma 3 nests it in `language_model`, next to a vision tower.
    """
    return getattr(model.model, "language_model", model.model)


def move_to_devices(model: Any, devices: Sequence[torch.device], in_4bit: bool = False) -> Any:
    """Move `model` to `devices[0]` or, if it does not fit, distribute its layers over `devices`.

    With `in_4bit`, the linear modules of each layer are quantised to NF4.
    """
    body = get_transformer_body(model)
    layers = body.layers
    layer_devices = [devices[0]] * len(layers)
    compression_ratio = _NF4_COMPRESSION_RATIO if in_4bit else 1
    if len(devices) == 1 and devices[0].type == "cuda":
        required_bytes = _count_parameter_bytes(model) / compression_ratio
        suggestion = "try --dtype bfloat16 or --load-in-4bit"
        hardware.require_memory(devices[0], required_bytes, "the model", suggestion)
    if len(devices) > 1:
        scale = _MAX_WEIGHT_MEMORY_FRACTION * compression_ratio
        available_bytes = {
            index: int(scale * hardware.get_free_bytes(device))
            for index, device in enumerate(devices)
        }
        device_indices = assign_layers_to_devices(model, available_bytes)
        layer_devices = [devices[index] for index in device_indices]
    for layer, device in zip(layers, layer_devices, strict=True):
        if in_4bit:
            for path, module in list(layer.named_modules()):
                if isinstance(module, torch.nn.Linear):
                    layer.set_submodule(path, create_nf4_linear(module, device))
        layer.to(device)
    # Remove the layers temporarily, so that `to` moves only the other modules.
    body.layers = None
    model.to(devices[0])
    body.layers = layers
    return model


def assign_layers_to_devices(model: Any, available_bytes: Mapping[int, int]) -> list[int]:
    """Return each layer's device index, given the `available_bytes` of each device index.

    Device 0 also stores all modules outside the layers.

    Raises:
        UserError: If the model does not fit on the devices.
    """
    from accelerate.utils import get_balanced_memory, infer_auto_device_map

    layers = get_transformer_body(model).layers
    model_bytes = _count_parameter_bytes(model)
    if model_bytes <= available_bytes[0]:
        return [0] * len(layers)
    non_layer_bytes = model_bytes - _count_parameter_bytes(layers)
    layer_capacities = {**available_bytes, 0: max(0, available_bytes[0] - non_layer_bytes)}
    options = {"no_split_module_classes": [type(layers[0]).__name__]}
    balanced_capacities = get_balanced_memory(layers, layer_capacities, **options)
    device_map = infer_auto_device_map(layers, balanced_capacities, clean_result=False, **options)
    if not set(device_map.values()) <= available_bytes.keys():
        raise UserError("the model exceeds the combined memory of the GPUs; try --load-in-4bit")
    return [device_map[str(index)] for index in range(len(layers))]


def _count_parameter_bytes(module: torch.nn.Module) -> int:
    return sum(weight.nbytes for weight in module.parameters())
