"""Loading of the Llama backbone of a MemoryLLM or M+ checkpoint, tensor by tensor.

The loaders of transformers and peft are not used, because both can silently drop an adapter.
"""

from copy import deepcopy
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import GenerationConfig, LlamaForCausalLM

from evals.errors import UserError
from evals.models.hardware import choose_devices, choose_dtype
from evals.models.loading.checkpoint import Checkpoint
from evals.models.loading.quantised import create_nf4_linear
from evals.models.network.adapters import AdaptedLinear
from evals.models.network.decoder import Decoder
from memory_pool.backends.config import PoolConfig
from memory_pool.settings import PoolSettings

_WRITE_ADAPTER_NAME = "default"
_READ_ADAPTER_NAME = "decoder_adapter"
_PEFT_DEFAULT_TARGETS = ["q_proj", "v_proj"]


class CheckpointTensors:
    """The tensors in all shards of a checkpoint. Each must be popped once, with its shape."""

    def __init__(self, model_name: str, shards: dict[str, Any]) -> None:
        """`shards` maps each tensor's name to the open file that contains it."""
        self._model_name = model_name
        self._shards_by_tensor_name = shards

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        """Open every weight file of `checkpoint`."""
        shards: dict[str, Any] = {}
        for path in checkpoint.weight_files:
            try:
                shard = safe_open(path, "pt")
            except SafetensorError as error:
                raise UserError(
                    f"cannot read {path} ({error}); download or save it again"
                ) from error
            shards |= dict.fromkeys(shard.keys(), shard)
        return cls(checkpoint.name, shards)

    def __contains__(self, name: str) -> bool:
        return name in self._shards_by_tensor_name

    def pop_tensor(self, name: str, *shape: int) -> Tensor:
        """Load the tensor `name` and mark it as used.

        Raises:
            UserError: If the tensor is missing or its shape differs from `shape`.
        """
        if name not in self._shards_by_tensor_name:
            raise self._create_error(f"lacks tensor '{name}'")
        tensor = self._shards_by_tensor_name.pop(name).get_tensor(name)
        if tensor.shape != shape:
            raise self._create_error(
                f"has tensor '{name}' of shape {list(tensor.shape)}, expected {list(shape)}"
            )
        return tensor

    def require_no_unused_tensors(self) -> None:
        """Raise `UserError` if any tensor has not been popped."""
        if self._shards_by_tensor_name:
            raise self._create_error(f"has an unused tensor '{min(self._shards_by_tensor_name)}'")

    def _create_error(self, problem: str) -> UserError:
        return UserError(
            f"model {self._model_name} {problem}; provide every shard and the matching config.json"
        )


def load_backbone(
    checkpoint: Checkpoint, tensors: CheckpointTensors, settings: PoolSettings
) -> tuple[Decoder, Decoder]:
    """Return the write decoder and the read decoder, which share all weights but the adapters.

    The backbone's weights are popped from `tensors`.
    """
    pool_config = PoolConfig.from_checkpoint(checkpoint)
    model_config = deepcopy(checkpoint.config)
    model_config.rope_parameters = pool_config.effective_rope_parameters
    device = choose_devices(settings.device)[0]
    dtype = choose_dtype(settings.dtype, device)
    with checkpoint.wrap_config_errors(), torch.device("meta"):
        write_model = LlamaForCausalLM(model_config)
        read_model = LlamaForCausalLM(model_config)
        if (checkpoint.directory / "generation_config.json").is_file():
            read_model.generation_config = GenerationConfig.from_pretrained(checkpoint.directory)
    lora_config = pool_config.lora_config
    lora_targets = (lora_config.target_modules or _PEFT_DEFAULT_TARGETS) if lora_config else []

    def load_weight(name: str, *shape: int) -> Tensor:
        return tensors.pop_tensor(name, *shape).to(device, dtype)

    def attach_adapter(
        base_module: nn.Module, path: str, adapter_name: str, weight_shape: torch.Size
    ) -> nn.Module:
        assert lora_config is not None
        out_features, in_features = weight_shape
        rank = lora_config.r
        lora_a = load_weight(f"{path}.lora_A.{adapter_name}.weight", rank, in_features)
        lora_b = load_weight(f"{path}.lora_B.{adapter_name}.weight", out_features, rank)
        return AdaptedLinear(base_module, lora_a, lora_b, lora_config.lora_alpha / rank)

    for path, module in list(read_model.named_modules()):
        shapes = {name: weight.shape for name, weight in module.named_parameters(recurse=False)}
        if not shapes:
            continue
        has_adapter = any(path.endswith(f".{target}") for target in lora_targets)
        name_prefix = f"{path}.base_layer" if has_adapter else path
        is_head = path == "lm_head"
        if is_head and model_config.tie_word_embeddings and "lm_head.weight" not in tensors:
            module.weight = read_model.model.embed_tokens.weight
        else:
            for name, shape in shapes.items():
                # No local variable, so that NF4 quantisation frees the dense weight.
                setattr(
                    module,
                    name,
                    nn.Parameter(load_weight(f"{name_prefix}.{name}", *shape), requires_grad=False),
                )
        if settings.load_in_4bit and isinstance(module, nn.Linear) and not is_head:
            module = create_nf4_linear(module, device)
        write_module = module
        if has_adapter:
            write_module = attach_adapter(module, path, _WRITE_ADAPTER_NAME, shapes["weight"])
        read_module = write_module
        if has_adapter and pool_config.add_decoder_lora:
            read_module = attach_adapter(module, path, _READ_ADAPTER_NAME, shapes["weight"])
        write_model.set_submodule(path, write_module)
        read_model.set_submodule(path, read_module)

    rotary_embedding = type(read_model.model.rotary_emb)(model_config).to(device)
    should_round_rope = settings.round_rope
    if should_round_rope is None:
        # The published M+ setup casts the RoPE frequencies to bfloat16 along with the weights.
        should_round_rope = bool(pool_config.num_ltm_blocks) and dtype == torch.bfloat16
    if should_round_rope:
        rotary_embedding.to(torch.bfloat16)
    write_model.model.rotary_emb = rotary_embedding
    read_model.model.rotary_emb = rotary_embedding
    write_decoder = Decoder(write_model.eval(), pool_config.max_input_length)
    read_decoder = Decoder(read_model.eval(), pool_config.max_input_length)
    return write_decoder, read_decoder
