"""Tiny seeded checkpoints in the published layouts of MemoryLLM and M+.

All have 2 layers of width 32, writes of 8 rows, a pool of 24 rows and one token per byte.
"""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks.speed.shapes import ModelShape, save_random_memoryllm

CHECKPOINT_NAMES = ["memoryllm-lora", "memoryllm-plain", "mplus"]
LAYER_COUNT = 2
HIDDEN_SIZE = 32
VOCABULARY_SIZE = 258
WRITE_ROW_COUNT = 8
POOL_BLOCK_COUNT = 3
STORE_ROW_COUNT = 20
SELECTOR_SIZE = 6

_MPLUS_FIELDS = {
    "num_blocks": POOL_BLOCK_COUNT + 2,
    "num_ltm_blocks": 2,
    "ltm_initial_size": STORE_ROW_COUNT,
    "add_selector": True,
    "selector_hidden_dim": SELECTOR_SIZE,
    "num_selector_layers": 2,
    "update_ltm_mode": "immediate",
    "update_ltm_frequency": 3,
    "decay_frequency": 1,
    "initial_rf_when_moving_stm_to_ltm": 10,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 96,
    },
}


def save_checkpoints(output_directory):
    """Save each of `CHECKPOINT_NAMES` in a subdirectory, and return `output_directory`."""
    template_directory = output_directory / "template"
    shape = ModelShape(LAYER_COUNT, HIDDEN_SIZE, 40, 4, 2, VOCABULARY_SIZE)
    save_random_memoryllm(template_directory, shape, POOL_BLOCK_COUNT, WRITE_ROW_COUNT, "cpu")
    _create_byte_tokenizer().save_pretrained(template_directory)

    def save_layout(name, convert_tensors, shard_count=1, **fields):
        def edit_tensors(tensors):
            _redraw_weights(tensors)
            convert_tensors(tensors)

        fields |= {"dtype": "float32", "max_position_embeddings": 512}
        copy_checkpoint(
            template_directory, output_directory / name, edit_tensors, shard_count, **fields
        )

    save_layout("memoryllm-lora", keep_tensors, rope_scaling={"type": "linear", "factor": 1.7})
    save_layout("memoryllm-plain", remove_adapters, 2, lora_config=None, add_decoder_lora=False)
    save_layout("mplus", _add_long_term_store, **_MPLUS_FIELDS)
    return output_directory


def keep_tensors(tensors):
    """Leave `tensors` unchanged."""


def copy_checkpoint(source, destination, edit_tensors=keep_tensors, shard_count=1, **fields):
    """Copy `source`, applying `edit_tensors` in place and overriding the config's `fields`."""
    shutil.copytree(source, destination, ignore=shutil.ignore_patterns("model*"))
    config = json.loads((source / "config.json").read_text())
    (destination / "config.json").write_text(json.dumps(config | fields))
    tensors = load_tensors(source)
    edit_tensors(tensors)
    if shard_count == 1:
        save_file(tensors, destination / "model.safetensors")
        return destination
    weight_map = {}
    for index in range(shard_count):
        file_name = f"model-{index + 1:05}-of-{shard_count:05}.safetensors"
        tensor_names = sorted(tensors)[index::shard_count]
        save_file({name: tensors[name] for name in tensor_names}, destination / file_name)
        weight_map |= dict.fromkeys(tensor_names, file_name)
    index_path = destination / "model.safetensors.index.json"
    index_path.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return destination


def load_tensors(directory):
    """Return the tensors of all shards in `directory`, by name."""
    shards = map(load_file, sorted(directory.glob("model*.safetensors")))
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def remove_adapters(tensors, except_projections=()):
    """Store each projection not in `except_projections` as a plain linear layer."""
    for name in list(tensors):
        if set(name.split(".")) & set(except_projections):
            continue
        if ".lora_" in name:
            del tensors[name]
        elif ".base_layer." in name:
            tensors[name.replace(".base_layer.", ".")] = tensors.pop(name)


def _redraw_weights(tensors):
    """Use float32 and a large standard deviation, so that each tensor affects the logits."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in sorted(tensors.items()):
        if tensor.is_floating_point():
            mean = 1.0 if name.endswith("norm.weight") else 0.0
            deviation = 0.07 if ".lora_" in name else 0.15
            tensors[name] = torch.normal(mean, deviation, tensor.shape, generator=generator)


def _add_long_term_store(tensors):
    """Add the long-term store and the selector networks of M+ to `tensors`."""
    generator = torch.Generator().manual_seed(1)

    def draw_normal(*shape):
        return torch.normal(0.0, 0.3, shape, generator=generator)

    def draw_integers(low, high):
        return torch.randint(low, high, (STORE_ROW_COUNT,), generator=generator).float()

    del tensors["initialized"]
    for layer in range(LAYER_COUNT):
        tensors[f"ltm.{layer}"] = draw_normal(STORE_ROW_COUNT, HIDDEN_SIZE)
        tensors[f"ltm_keys.{layer}"] = 3 * draw_normal(STORE_ROW_COUNT, SELECTOR_SIZE)
        tensors[f"ltm_ages.{layer}"] = draw_integers(0, 30)
        # Counters of 1 to 4 make each merge delete different rows in each layer.
        tensors[f"ltm_recall_frequencies.{layer}"] = draw_integers(1, 5)
        for network in ("query_proj", "key_proj"):
            prefix = f"model.layers.{layer}.self_attn.{network}"
            tensors[f"{prefix}.0.weight"] = draw_normal(2 * SELECTOR_SIZE, HIDDEN_SIZE)
            tensors[f"{prefix}.2.weight"] = draw_normal(SELECTOR_SIZE, 2 * SELECTOR_SIZE)


def _create_byte_tokenizer():
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
