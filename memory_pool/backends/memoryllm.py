"""The backend for the published MemoryLLM checkpoints (Wang et al., 2024).

A row is a vector of one layer's residual stream. Every write creates K = `num_tokens` rows in
each layer, regardless of the passage length.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from evals.errors import UserError
from evals.models.encoding import TokenIds
from evals.models.loading.checkpoint import Checkpoint
from evals.models.network.attention import LaneAttention, Prefix
from evals.models.network.decoder import Decoder
from evals.models.network.packed_linear import pack_linear_weights
from evals.models.packing import PackedBatch
from eviction.settings import DROP_MODES
from memory_pool.backends.backbone import CheckpointTensors, load_backbone
from memory_pool.backends.base import MAX_WRITE_TOKENS, Backend, InitialPool, PoolLayout
from memory_pool.backends.config import PoolConfig
from memory_pool.settings import PoolSettings
from memory_pool.storage.rows import EncodedPassage, RowTensors


@dataclass(frozen=True)
class PoolWeights:
    """The trained tensors that MemoryLLM and M+ checkpoints have in addition to the backbone."""

    memory: Tensor
    """`[layers, rows, width]`: the initial pool, on the CPU."""
    new_row_embedding: Tensor
    """`[1, width]`: the positional embedding that a write adds to its new rows."""
    bos_embedding: Tensor
    """`[layers, 0 or 1, width]`"""

    @classmethod
    def from_tensors(cls, tensors: CheckpointTensors, config: PoolConfig, decoder: Decoder) -> Self:
        """Pop the weights from `tensors`, and move the embeddings to the device of `decoder`."""
        layer_count = len(decoder.layers)
        width = decoder.hidden_size
        memory = tensors.pop_tensor("memory", layer_count, config.pool_rows, width)
        new_row_embedding = tensors.pop_tensor("new_memory_positional_emb", 1, 1, width)[0]
        bos_embedding = memory[:, :0]
        if config.add_bos_embedding:
            bos_embedding = tensors.pop_tensor("bos_embedding", layer_count, 1, width)
        return cls(
            memory,
            move_to_decoder(new_row_embedding, decoder),
            move_to_decoder(bos_embedding, decoder),
        )


class MemoryLLM(Backend):
    """A backend with separate write and read adapters on one backbone."""

    name = "MemoryLLM"

    def __init__(
        self,
        checkpoint: Checkpoint,
        write_decoder: Decoder,
        read_decoder: Decoder,
        weights: PoolWeights,
    ) -> None:
        super().__init__(checkpoint, read_decoder)
        self.config = PoolConfig.from_checkpoint(checkpoint)
        self.write_decoder = write_decoder
        self._weights = weights

    @classmethod
    def load_backend(cls, checkpoint: Checkpoint, settings: PoolSettings) -> Self:
        tensors = CheckpointTensors.from_checkpoint(checkpoint)
        write_decoder, read_decoder = load_backbone(checkpoint, tensors, settings)
        pack_linear_weights(write_decoder, read_decoder)
        backend = cls._from_tensors(checkpoint, write_decoder, read_decoder, tensors)
        tensors.require_no_unused_tensors()
        return backend

    @classmethod
    def _from_tensors(
        cls,
        checkpoint: Checkpoint,
        write_decoder: Decoder,
        read_decoder: Decoder,
        tensors: CheckpointTensors,
    ) -> Self:
        """Return the backend, with the weights that remain in `tensors` after `load_backbone`."""
        config = PoolConfig.from_checkpoint(checkpoint)
        weights = PoolWeights.from_tensors(tensors, config, read_decoder)
        if not tensors.pop_tensor("initialized"):
            raise UserError(
                f"the pool of {checkpoint.name} was never initialised; specify a trained checkpoint"
            )
        return cls(checkpoint, write_decoder, read_decoder, weights)

    @cached_property
    def sink_rows(self) -> RowTensors:
        return self.create_rows(self._weights.bos_embedding)

    @classmethod
    def read_layout(cls, checkpoint: Checkpoint) -> PoolLayout:
        config = PoolConfig.from_checkpoint(checkpoint)
        sink_row_count = 1 if config.add_bos_embedding else 0
        evicts_per_layer = config.drop_memory_per_layer or config.num_ltm_blocks > 0
        return PoolLayout(
            layer_count=checkpoint.config.num_hidden_layers,
            context_length=config.max_input_length - sink_row_count - config.retrieved_rows,
            max_write_tokens=min(MAX_WRITE_TOKENS, config.max_position_embeddings // 4),
            pool_rows=config.pool_rows,
            write_rows=config.num_tokens,
            default_drop_mode=DROP_MODES[0] if evicts_per_layer else DROP_MODES[1],
            unavailable_signals=frozenset({"surprisal"}),
        )

    def create_initial_pool(self, pool_size: int) -> InitialPool:
        return InitialPool(
            rows=self.create_checkpoint_rows(self._weights.memory),
            token_ids=(-1,) * pool_size,
            block_count=pool_size // self.config.num_tokens,
        )

    def create_checkpoint_rows(self, hidden: Tensor) -> RowTensors:
        """Return the rows for a checkpoint's `hidden`, `[layers, rows, width]`.

        They are projected block by block, and stay on the CPU until a `RowStore` copies them.
        """
        blocks = hidden.split(self.config.num_tokens, 1)
        return RowTensors.concatenate_rows(
            [
                self.create_rows(move_to_decoder(block, self.decoder)).map_tensors(Tensor.cpu)
                for block in blocks
            ]
        )

    @torch.no_grad()
    def create_rows(self, hidden: Tensor) -> RowTensors:
        """Return the rows for `hidden`, `[layers, rows, width]`, projected by the read adapter."""
        keys, values = _project_keys_and_values(self.decoder, hidden)
        return RowTensors(keys, values, hidden, retrieval_keys=hidden[..., :0])

    @torch.no_grad()
    def encode_passages(
        self, passages: Sequence[TokenIds], previous_rows: Sequence[RowTensors]
    ) -> list[EncodedPassage]:
        """Return the last K outputs of each layer on `[bos; previous K rows; passage]`.

        A passage of T < K tokens is left-padded with the last K - T previous rows, which pass
        through the layer again. The other previous rows contribute only keys and values, so they
        are an attention prefix.
        """
        write_rows = self.config.num_tokens
        device = self.decoder.device
        # There are fewer than K previous rows only after a purge of nearly the entire pool.
        previous_hidden = [
            pad(rows.hidden, (0, 0, write_rows - len(rows), 0)) for rows in previous_rows
        ]
        padded_passages = [(-1,) * (write_rows - len(passage)) + passage for passage in passages]
        prefix_parts = []
        padding_parts = []
        for passage, passage_hidden in zip(passages, previous_hidden, strict=True):
            prefix_length = min(len(passage), write_rows)
            prefix_parts.append(passage_hidden[:, :prefix_length])
            padding_parts.append(passage_hidden[:, prefix_length:])
        padding_hidden = torch.cat(padding_parts, 1)

        packed_batch = PackedBatch([[token_ids] for token_ids in padded_passages], device)
        attention = LaneAttention(
            self.write_decoder, packed_batch, self._build_write_prefix(prefix_parts)
        )
        is_padding = packed_batch.tokens.ids < 0
        output_indices = torch.tensor(
            [node for lane in packed_batch.lane_nodes for node in lane[-write_rows:]], device=device
        )
        hidden = self.write_decoder.embed_tokens(packed_batch.tokens.ids.clamp_min(0))
        layer_outputs = []
        for layer, layer_padding in enumerate(padding_hidden):
            hidden[is_padding] = layer_padding
            hidden[output_indices] += self._weights.new_row_embedding
            hidden = self.write_decoder.run_layers(hidden, attention, [layer])
            layer_outputs.append(hidden[output_indices])
        new_rows = self.create_rows(torch.stack(layer_outputs))
        return [
            EncodedPassage(
                passage,
                rows=new_rows[index * write_rows : (index + 1) * write_rows],
                token_ids=padded_passages[index][-write_rows:],
            )
            for index, passage in enumerate(passages)
        ]

    def _build_write_prefix(self, prefix_parts: list[Tensor]) -> Prefix:
        """Return `[bos; part]` for each of `prefix_parts`, projected by the write adapter."""
        bos_embedding = self._weights.bos_embedding
        prefixes = [torch.cat([bos_embedding, hidden], 1) for hidden in prefix_parts]
        end_offsets = list(accumulate(prefix.shape[1] for prefix in prefixes))
        addresses = torch.arange(end_offsets[-1], device=self.decoder.device)
        layer_addresses = addresses.expand(len(bos_embedding), -1)
        keys, values = _project_keys_and_values(self.write_decoder, torch.cat(prefixes, 1))
        return Prefix(keys, values, layer_addresses.tensor_split(end_offsets[:-1], 1))


def move_to_decoder(tensor: Tensor, decoder: Decoder) -> Tensor:
    """Return `tensor` on the device and in the dtype of `decoder`."""
    return tensor.to(decoder.device, decoder.dtype)


def _project_keys_and_values(decoder: Decoder, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Return keys and values, `[layers, rows, key heads, dim]`, from `[layers, rows, width]`."""
    projections = (
        decoder.project_keys_and_values(layer, layer_hidden)
        for layer, layer_hidden in enumerate(hidden)
    )
    keys, values = map(torch.stack, zip(*projections, strict=True))
    return keys, values
