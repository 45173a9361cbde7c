"""Checkpoints with the shapes of published models and random weights, which need no download."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from evals.storage.text_files import DATA_DIRECTORY

LORA_TARGET_MODULES = ["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "down_proj"]
LORA_RANK = 8


@dataclass(frozen=True)
class ModelShape:
    """The dimensions of a Llama model. The field names are keys of `LlamaConfig`."""

    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int


SMOLLM2_135M = ModelShape(30, 576, 1536, 9, 3, 49_152)
LLAMA_3B = ModelShape(28, 3072, 8192, 24, 8, 128_256)
LLAMA_8B = ModelShape(32, 4096, 14_336, 32, 8, 128_256)


def format_token(token_id: int) -> str:
    """Return the placeholder word of `token_id`. Such words fill the end of the vocabulary."""
    return f"w{token_id}"


def save_random_model(output_directory: Path, shape: ModelShape, device: str) -> Path:
    """Save a random Llama whose word-level vocabulary contains the words of the bundled texts."""
    pre_tokenizer = pre_tokenizers.Whitespace()
    texts = (path.read_text(encoding="utf-8") for path in sorted(DATA_DIRECTORY.iterdir()))
    words = dict.fromkeys(
        word for text in texts for word, _ in pre_tokenizer.pre_tokenize_str(text)
    )
    weights = _create_random_weights(shape, device)
    _save_checkpoint(output_directory, shape, weights, extra_config={}, words=list(words))
    return output_directory


def save_random_memoryllm(
    output_directory: Path, shape: ModelShape, block_count: int, rows_per_block: int, device: str
) -> Path:
    """Save a random MemoryLLM in the layout of the published 8B model, with both adapters."""
    layer_count = shape.num_hidden_layers
    hidden_size = shape.hidden_size
    weights = _create_random_weights(shape, device)
    # Zero the logits of the special tokens, so that the model never generates the end token.
    weights["lm_head.weight"][:3] = 0

    def sample_weight(*size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.bfloat16, device=device).normal_(std=0.02).cpu()

    adapted_paths = [
        name.removesuffix(".weight")
        for name in weights
        if name.split(".")[-2] in LORA_TARGET_MODULES
    ]
    for path in adapted_paths:
        base_weight = weights.pop(f"{path}.weight")
        weights[f"{path}.base_layer.weight"] = base_weight
        output_size, input_size = base_weight.shape
        for adapter in ("default", "decoder_adapter"):
            weights[f"{path}.lora_A.{adapter}.weight"] = sample_weight(LORA_RANK, input_size)
            weights[f"{path}.lora_B.{adapter}.weight"] = sample_weight(output_size, LORA_RANK)
    weights |= {
        "memory": sample_weight(layer_count, block_count * rows_per_block, hidden_size),
        "bos_embedding": sample_weight(layer_count, 1, hidden_size),
        "new_memory_positional_emb": sample_weight(1, 1, hidden_size),
        "initialized": torch.tensor(1, dtype=torch.uint8),
    }
    memoryllm_config: dict[str, object] = {
        "num_blocks": block_count,
        "num_tokens": rows_per_block,
        "lora_config": {
            "r": LORA_RANK,
            "lora_alpha": 32,
            "lora_dropout": 0,
            "inference_mode": False,
            "target_modules": LORA_TARGET_MODULES,
        },
        "add_bos_embedding": True,
        "add_decoder_lora": True,
        "drop_memory_per_layer": True,
    }
    _save_checkpoint(output_directory, shape, weights, extra_config=memoryllm_config, words=[])
    return output_directory


def _create_random_weights(shape: ModelShape, device: str) -> dict[str, torch.Tensor]:
    """Return a bfloat16 state dict on the CPU, sampled on `device`."""
    torch.manual_seed(0)
    with torch.device("meta"):
        meta_weights = LlamaForCausalLM(LlamaConfig(**vars(shape))).state_dict()
    weights = {}
    for name, meta_weight in meta_weights.items():
        mean = 1.0 if meta_weight.ndim == 1 else 0.0  # The 1-D weights are norm scales.
        weight = torch.empty_like(meta_weight, dtype=torch.bfloat16, device=device)
        weights[name] = weight.normal_(mean, 0.02).cpu()
    return weights


def _save_checkpoint(
    output_directory: Path,
    shape: ModelShape,
    weights: dict[str, torch.Tensor],
    extra_config: dict[str, object],
    words: list[str],
) -> None:
    """Save `weights`, the configuration, and a tokenizer of `words` padded with placeholders."""
    tokens = ["<s>", "</s>", "<unk>", *words][: shape.vocab_size]
    tokens += map(format_token, range(len(tokens), shape.vocab_size))
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    backend_tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    backend_tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend_tokenizer, bos_token="<s>", eos_token="</s>"
    )
    tokenizer.save_pretrained(output_directory)
    save_file(weights, output_directory / "model.safetensors", {"format": "pt"})
    config = {
        "model_type": "llama",
        "dtype": "bfloat16",
        "bos_token_id": 0,
        "eos_token_id": 1,
        "max_position_embeddings": 8192,
        "rope_theta": 100_000,
        "rms_norm_eps": 1e-5,
    }
    (output_directory / "config.json").write_text(json.dumps(config | vars(shape) | extra_config))
