"""The backend for M+ (Wang et al., 2025), which moves evicted rows to a long-term store."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from evals.models.loading.checkpoint import Checkpoint
from evals.models.network.decoder import Decoder
from memory_pool.backends.backbone import CheckpointTensors
from memory_pool.backends.base import InitialPool
from memory_pool.backends.config import PoolConfig
from memory_pool.backends.memoryllm import MemoryLLM, PoolWeights, move_to_decoder
from memory_pool.storage.long_term import LongTermStore, RetrievalConfig
from memory_pool.storage.rows import RowTensors

type _SelectorNetwork = list[list[Tensor]]
"""For each decoder layer, the weight matrices of an MLP."""


@dataclass(frozen=True)
class LongTermWeights:
    """The retriever's query and key networks, and the initial long-term store."""

    query_network: _SelectorNetwork
    key_network: _SelectorNetwork
    hidden: Tensor
    """`[layers, rows, width]`"""
    retrieval_keys: Tensor
    """`[layers, rows, selector width]`"""
    ages: Tensor
    """`[layers, rows]`"""
    recall_frequencies: Tensor
    """`[layers, rows]`"""

    @classmethod
    def from_tensors(cls, tensors: CheckpointTensors, config: PoolConfig, decoder: Decoder) -> Self:
        """Pop the weights from `tensors`, and move the networks to the device of `decoder`."""
        layers = range(len(decoder.layers))
        key_width = config.selector_hidden_dim
        weight_shapes = {
            "0.weight": (2 * key_width, decoder.hidden_size),
            "2.weight": (key_width, 2 * key_width),
        }
        if config.num_selector_layers == 1:
            weight_shapes = {"weight": (key_width, decoder.hidden_size)}

        def load_mlp(path: str) -> list[Tensor]:
            return [
                move_to_decoder(tensors.pop_tensor(f"{path}.{name}", *shape), decoder)
                for name, shape in weight_shapes.items()
            ]

        def load_network(name: str) -> _SelectorNetwork:
            return [load_mlp(f"model.layers.{layer}.self_attn.{name}") for layer in layers]

        def load_column(name: str, *shape: int) -> Tensor:
            row_count = config.ltm_initial_size
            return torch.stack(
                [tensors.pop_tensor(f"{name}.{layer}", row_count, *shape) for layer in layers]
            )

        query_network = load_network("query_proj")
        key_network = load_network("key_proj")
        if config.add_encoder_retriever:
            load_network("encoder_query_proj")  # Used only in training, so it is discarded.
        return cls(
            query_network,
            key_network,
            hidden=load_column("ltm", decoder.hidden_size),
            retrieval_keys=load_column("ltm_keys", key_width),
            ages=load_column("ltm_ages").long(),
            recall_frequencies=load_column("ltm_recall_frequencies").double(),
        )


class MPlus(MemoryLLM):
    """A `MemoryLLM` backend with a long-term store, whose rows also have retrieval keys."""

    name = "MPlus"

    def __init__(
        self,
        checkpoint: Checkpoint,
        write_decoder: Decoder,
        read_decoder: Decoder,
        weights: PoolWeights,
        long_term_weights: LongTermWeights,
    ) -> None:
        super().__init__(checkpoint, write_decoder, read_decoder, weights)
        self._long_term_weights = long_term_weights

    @classmethod
    def _from_tensors(
        cls,
        checkpoint: Checkpoint,
        write_decoder: Decoder,
        read_decoder: Decoder,
        tensors: CheckpointTensors,
    ) -> Self:
        config = PoolConfig.from_checkpoint(checkpoint)
        weights = PoolWeights.from_tensors(tensors, config, read_decoder)
        long_term_weights = LongTermWeights.from_tensors(tensors, config, read_decoder)
        return cls(checkpoint, write_decoder, read_decoder, weights, long_term_weights)

    def create_initial_pool(self, pool_size: int) -> InitialPool:
        """Return the checkpoint's pool and long-term store, whose addresses follow the pool's."""
        initial_pool = super().create_initial_pool(pool_size)
        device = self.decoder.device
        weights = self._long_term_weights
        retrieval_keys = weights.retrieval_keys.to(self.decoder.dtype)
        long_term_rows = replace(
            self.create_checkpoint_rows(weights.hidden), retrieval_keys=retrieval_keys
        )
        retrieval_config = RetrievalConfig(
            query_projection=partial(self._apply_selector, weights.query_network),
            retrieved_row_count=self.config.retrieved_rows,
            merge_interval=self.config.update_ltm_frequency,
            initial_recall=self.config.initial_rf_when_moving_stm_to_ltm,
            recall_decay=self.config.decay_frequency,
        )
        offsets = torch.arange(len(long_term_rows), device=device).expand(len(weights.ages), -1)
        recall_dtype = torch.float32 if device.type == "mps" else None  # MPS has no float64.
        long_term_store = LongTermStore.from_checkpoint_rows(
            retrieval_config,
            pool_size + offsets,
            weights.ages.to(device),
            weights.recall_frequencies.to(device, recall_dtype),
        )
        rows = RowTensors.concatenate_rows([initial_pool.rows, long_term_rows])
        return replace(initial_pool, rows=rows, long_term_store=long_term_store)

    @torch.no_grad()
    def create_rows(self, hidden: Tensor) -> RowTensors:
        key_network = self._long_term_weights.key_network
        retrieval_keys = [
            self._apply_selector(key_network, layer, layer_hidden)
            for layer, layer_hidden in enumerate(hidden)
        ]
        return replace(super().create_rows(hidden), retrieval_keys=torch.stack(retrieval_keys))

    def _apply_selector(self, network: _SelectorNetwork, layer: int, hidden: Tensor) -> Tensor:
        """Project `hidden`, `[rows, width]`, to `[rows, selector width]` with one layer's MLP."""
        hidden = self.decoder.layers[layer].input_layernorm(hidden)
        for weight in network[layer][:-1]:
            hidden = silu(linear(hidden, weight))
        return linear(hidden, network[layer][-1])
