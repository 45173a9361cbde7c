"""MemoryLLM at batch size 1, which recomputes the pool's keys and values for every prompt."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

type KeyValueCache = dict[int, tuple[Tensor, Tensor]]
"""Maps a layer index to its keys and values, each `[key heads, positions, dim]`."""


class BaselineMemory:
    """A MemoryLLM with random eviction, or FIFO eviction if `use_fifo` is set.

    The checkpoint must have both adapters and unscaled RoPE. Each passage must have at least
    `write_row_count` tokens, which is K in the MemoryLLM paper.
    """

    def __init__(
        self, config: dict[str, Any], weights: dict[str, Tensor], device: str, use_fifo: bool
    ) -> None:
        self.config = config
        self.weights = weights
        self.device = device
        self.use_fifo = use_fifo
        self.write_row_count = self.config["num_tokens"]
        self.head_dim = self.config["hidden_size"] // self.config["num_attention_heads"]
        self.reset_pool()

    @classmethod
    def from_checkpoint(
        cls, checkpoint_directory: Path, device: str, dtype: torch.dtype, use_fifo: bool = False
    ) -> Self:
        """Load the configuration and the weights in `checkpoint_directory`."""
        config = json.loads((checkpoint_directory / "config.json").read_text())
        state_dict = load_file(checkpoint_directory / "model.safetensors")
        weights = {name: weight.to(device, dtype) for name, weight in state_dict.items()}
        return cls(config, weights, device, use_fifo)

    def reset_pool(self) -> None:
        """Restore `pool` `[layers, rows, hidden size]` to the checkpoint's values."""
        self.pool = self.weights["memory"].clone()

    @torch.no_grad()
    def write_passage(self, ids: Sequence[int]) -> None:
        """In each layer, evict `write_row_count` rows and append as many for the passage `ids`."""
        hidden = self._embed_tokens(ids)
        row_count = self.pool.shape[1]
        rope_table = self._compute_rope_table(0, 1 + self.write_row_count + len(ids))
        for layer, rows in enumerate(self.pool):
            inputs = torch.cat(
                [self.weights["bos_embedding"][layer], rows[-self.write_row_count :], hidden]
            )
            inputs[-self.write_row_count :] += self.weights["new_memory_positional_emb"][0]
            hidden = self._run_layer(layer, "default", inputs, len(ids), rope_table, {})
            if self.use_fifo:
                retention_order = torch.arange(row_count).flip(0)
            else:
                retention_order = torch.randperm(row_count)
            retained_indices = retention_order[: row_count - self.write_row_count].sort().values
            self.pool[layer] = torch.cat([rows[retained_indices], hidden[-self.write_row_count :]])

    @torch.no_grad()
    def compute_next_logits(self, ids: Sequence[int], cache: KeyValueCache) -> Tensor:
        """Return the logits `[vocabulary]` after `ids`, and extend `cache`.

        If `cache` is empty, `ids` directly follow the pool.
        """
        hidden = self._embed_tokens(ids)
        cached_length = cache[0][0].shape[1] if cache else 0
        context_length = cached_length or 1 + self.pool.shape[1]
        rope_table = self._compute_rope_table(cached_length, context_length + len(ids))
        for layer, rows in enumerate(self.pool):
            if not cached_length:
                hidden = torch.cat([self.weights["bos_embedding"][layer], rows, hidden])
            hidden = self._run_layer(layer, "decoder_adapter", hidden, len(ids), rope_table, cache)
        last_hidden = self._apply_norm("model.norm", hidden[-1])
        return linear(last_hidden, self.weights["lm_head.weight"]).float()

    def generate_tokens(self, ids: Sequence[int], token_count: int) -> list[int]:
        """Return the greedy continuation of `ids`, with exactly `token_count` tokens."""
        cache: KeyValueCache = {}
        generated_ids: list[int] = []
        while len(generated_ids) < token_count:
            input_ids = generated_ids[-1:] or ids
            generated_ids.append(int(self.compute_next_logits(input_ids, cache).argmax()))
        return generated_ids

    def _run_layer(
        self,
        layer: int,
        adapter: str,
        inputs: Tensor,
        query_count: int,
        rope_table: Tensor,
        cache: KeyValueCache,
    ) -> Tensor:
        """Return the layer's output `[query_count, hidden size]` for the last rows of `inputs`."""
        path = f"model.layers.{layer}"

        def apply_projection(name: str, features: Tensor) -> Tensor:
            down = self.weights[f"{path}.{name}.lora_A.{adapter}.weight"]
            up = self.weights[f"{path}.{name}.lora_B.{adapter}.weight"]
            scale = self.config["lora_config"]["lora_alpha"] / len(down)
            base_outputs = linear(features, self.weights[f"{path}.{name}.base_layer.weight"])
            return base_outputs + scale * linear(linear(features, down), up)

        def compute_heads(name: str, features: Tensor) -> Tensor:
            outputs = apply_projection(f"self_attn.{name}", features)
            return outputs.unflatten(1, (-1, self.head_dim)).transpose(0, 1)

        normalised_hidden = self._apply_norm(f"{path}.input_layernorm", inputs)
        queries = _apply_rope(
            compute_heads("q_proj", normalised_hidden[-query_count:]), rope_table[:, -query_count:]
        )
        keys = _apply_rope(compute_heads("k_proj", normalised_hidden), rope_table)
        values = compute_heads("v_proj", normalised_hidden)
        if layer in cache:
            keys = torch.cat([cache[layer][0], keys], 1)
            values = torch.cat([cache[layer][1], values], 1)
        cache[layer] = keys, values
        mask = causal_lower_right(query_count, keys.shape[1]) if query_count > 1 else None
        attention_output = scaled_dot_product_attention(
            queries[None], keys[None], values[None], mask, enable_gqa=True
        )
        attention_output = attention_output[0].transpose(0, 1).flatten(1)
        output_weight = self.weights[f"{path}.self_attn.o_proj.weight"]
        hidden = inputs[-query_count:] + linear(attention_output, output_weight)
        normalised_hidden = self._apply_norm(f"{path}.post_attention_layernorm", hidden)
        activations = silu(apply_projection("mlp.gate_proj", normalised_hidden))
        activations = activations * apply_projection("mlp.up_proj", normalised_hidden)
        return hidden + apply_projection("mlp.down_proj", activations)

    def _embed_tokens(self, ids: Sequence[int]) -> Tensor:
        return self.weights["model.embed_tokens.weight"][list(ids)]

    def _apply_norm(self, path: str, hidden: Tensor) -> Tensor:
        weight = self.weights[f"{path}.weight"]
        return rms_norm(hidden, weight.shape, weight, self.config["rms_norm_eps"])

    def _compute_rope_table(self, start: int, stop: int) -> Tensor:
        """Return the cosines and sines `[2, positions, dim / 2]` for `range(start, stop)`."""
        exponents = torch.arange(0, self.head_dim, 2) / self.head_dim
        frequencies = self.config["rope_theta"] ** -exponents
        angles = torch.arange(start, stop)[:, None] * frequencies
        return torch.stack([angles.cos(), angles.sin()]).to(self.pool)


def _apply_rope(vectors: Tensor, rope_table: Tensor) -> Tensor:
    x1, x2 = vectors.chunk(2, -1)
    cos, sin = rope_table
    return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], -1)
