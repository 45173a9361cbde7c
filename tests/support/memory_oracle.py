"""A reference implementation of MemoryLLM and M+ that shares no code with `memory_pool`.

It merges each adapter into an unmodified transformers Llama, keeps rows in Python lists, and runs
each layer on its whole input without a cache.
"""

import json
from dataclasses import dataclass

import torch
from torch.nn.functional import silu
from transformers import LlamaConfig, LlamaForCausalLM

from tests.support.memory_checkpoints import load_tensors


@dataclass(eq=False)
class OracleRow:
    """One memory row of one layer. `key` and `recall_counter` are set on demotion to the store."""

    hidden: torch.Tensor
    age: int = 0
    write_id: int | None = None
    key: torch.Tensor | None = None
    recall_counter: float = 0.0
    is_masked: bool = False


class MemoryOracle:
    """The pool of a checkpoint. `pool`, `store` and `staged` hold one list of rows per layer."""

    def __init__(self, directory):
        self.config = json.loads((directory / "config.json").read_text())
        self.tensors = load_tensors(directory)
        self.writer = self._build_model("default")
        self.reader = self.writer
        if self.config["add_decoder_lora"]:
            self.reader = self._build_model("decoder_adapter")
        self.write_row_count = self.config["num_tokens"]
        self.retrieved_row_count = self.config.get("num_ltm_blocks", 0) * self.write_row_count
        self.pool = [list(map(OracleRow, rows)) for rows in self.tensors["memory"]]
        self.store = [self._load_store(layer) for layer in range(len(self.pool))]
        self.staged = [[] for _ in self.pool]
        self.write_count = 0

    def write(self, token_ids, evicted_indices=None):
        """Write a passage, and return its new rows as `[layers, rows, width]`.

        `evicted_indices` lists the slots to evict in each layer; the default is the first slots.
        """
        row_count = self.write_row_count
        hidden = self.writer.model.embed_tokens(torch.as_tensor(token_ids))
        new_rows = []
        for layer, rows in enumerate(self.pool):
            inputs = self._build_layer_input(layer, rows[-row_count:], hidden)
            inputs[-row_count:] += self.tensors["new_memory_positional_emb"][0]
            outputs = self._run_layer(self.writer, layer, inputs)
            hidden = outputs[-len(token_ids) :]
            new_rows.append(outputs[-row_count:])

            indices = range(row_count) if evicted_indices is None else evicted_indices[layer]
            evicted_rows = [rows[index] for index in sorted(indices)]
            self.pool[layer] = [row for row in rows if row not in evicted_rows] + [
                OracleRow(vector, age=row_count - 1 - offset, write_id=self.write_count)
                for offset, vector in enumerate(new_rows[-1])
            ]
            if self.retrieved_row_count:
                self._demote_rows(layer, evicted_rows)
        self.write_count += 1
        return torch.stack(new_rows)

    def purge_write(self, write_id):
        """Mask a write's pool rows and delete its long-term rows. Only reads may follow."""
        for rows in self.pool:
            for row in rows:
                row.is_masked |= row.write_id == write_id
        for rows in self.store + self.staged:
            rows[:] = [row for row in rows if row.write_id != write_id]

    def compute_logits(self, token_ids, prompt_length=None):
        """Return `[tokens, vocabulary]`. Retrieval reads only the first `prompt_length` tokens."""
        hidden = self.reader.model.embed_tokens(torch.as_tensor(token_ids))
        for layer, pool_rows in enumerate(self.pool):
            rows = self._retrieve_rows(layer, hidden[:prompt_length]) + pool_rows
            inputs = self._build_layer_input(layer, rows, hidden)
            offset = len(inputs) - len(hidden) - len(rows)
            masked_indices = [index for index, row in enumerate(rows, offset) if row.is_masked]
            hidden = self._run_layer(self.reader, layer, inputs, masked_indices)[-len(hidden) :]
        return self.reader.lm_head(self.reader.model.norm(hidden))

    def _build_model(self, adapter):
        """Return a Llama model with the LoRA weights of `adapter` merged into its projections."""
        config = LlamaConfig.from_dict(json.loads(json.dumps(self.config)))
        config._attn_implementation = "eager"
        model = LlamaForCausalLM(config).requires_grad_(False).eval()
        for name, parameter in model.named_parameters():
            if name in self.tensors:
                parameter.copy_(self.tensors[name])
                continue
            prefix = name.removesuffix(".weight")
            lora_a = self.tensors[f"{prefix}.lora_A.{adapter}.weight"]
            lora_b = self.tensors[f"{prefix}.lora_B.{adapter}.weight"]
            scale = self.config["lora_config"]["lora_alpha"] / len(lora_a)
            parameter.copy_(self.tensors[f"{prefix}.base_layer.weight"] + scale * lora_b @ lora_a)
        return model

    def _load_store(self, layer):
        if not self.retrieved_row_count:
            return []
        names = ("ltm", "ltm_ages", "ltm_keys", "ltm_recall_frequencies")
        columns = [self.tensors[f"{name}.{layer}"] for name in names]
        return [
            OracleRow(hidden, age=int(age), key=key, recall_counter=float(counter))
            for hidden, age, key, counter in zip(*columns, strict=True)
        ]

    def _build_layer_input(self, layer, rows, hidden):
        """Return the layer input: the BOS embedding if enabled, then `rows`, then `hidden`."""
        bos_rows = self.tensors["bos_embedding"][layer] if self.config["add_bos_embedding"] else []
        return torch.stack([*bos_rows, *(row.hidden for row in rows), *hidden])

    def _run_layer(self, model, layer, inputs, masked_indices=()):
        mask = torch.full((len(inputs), len(inputs)), -torch.inf).triu(1)
        for index in masked_indices:
            mask[index + 1 :, index] = -torch.inf
        rotary_embeddings = model.model.rotary_emb(inputs, torch.arange(len(inputs))[None])
        return model.model.layers[layer](
            inputs[None], attention_mask=mask[None, None], position_embeddings=rotary_embeddings
        )[0]

    def _run_selector(self, network, layer, hidden):
        prefix = f"model.layers.{layer}.self_attn.{network}"
        normalised = self.reader.model.layers[layer].input_layernorm(hidden)
        if self.config["num_selector_layers"] == 1:
            return normalised @ self.tensors[f"{prefix}.weight"].T
        activations = silu(normalised @ self.tensors[f"{prefix}.0.weight"].T)
        return activations @ self.tensors[f"{prefix}.2.weight"].T

    def _demote_rows(self, layer, evicted_rows):
        """Stage `evicted_rows`; merge them into the store every `update_ltm_frequency` writes."""
        for row in self.store[layer] + self.staged[layer]:
            row.age += self.write_row_count
        for row in evicted_rows:
            row.key = self._run_selector("key_proj", layer, row.hidden)
            row.recall_counter = self.config["initial_rf_when_moving_stm_to_ltm"]
        self.staged[layer] += evicted_rows
        if (self.write_count + 1) % self.config["update_ltm_frequency"]:
            return
        self.store[layer] += self.staged[layer]
        self.staged[layer] = []
        decay = self.config["decay_frequency"]
        survivors = [row for row in self.store[layer] if row.recall_counter - decay > 0.01]
        if len(survivors) > self.retrieved_row_count:
            self.store[layer] = survivors
            for row in survivors:
                row.recall_counter -= decay

    def _retrieve_rows(self, layer, prompt_hidden):
        """Return the rows with the highest scores, oldest first; ties in reverse store order."""
        if not self.retrieved_row_count:
            return []
        assert len(self.store[layer]) >= self.retrieved_row_count, "tiling is not implemented"
        queries = self._run_selector("query_proj", layer, prompt_hidden)
        candidates = self.store[layer] + self.staged[layer]
        ranked_rows = sorted(candidates, key=lambda row: -(queries @ row.key).sigmoid().mean())
        selected_rows = sorted(ranked_rows[: self.retrieved_row_count], key=candidates.index)
        return sorted(selected_rows, key=lambda row: row.age)[::-1]
