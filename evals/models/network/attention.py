"""Attention for packed lanes, each preceded by its own prefix of stored keys and values.

A lane's *rows* are its query tokens in the current forward pass. Its *columns* are its keys: first
the *slots* of its prefix, then its tokens. The *group* is the number of query heads per key head.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from evals.models.network.decoder import Decoder, apply_softcap
from evals.models.packing import PackedBatch, PackedTokens

type Retriever = Callable[[int, Tensor], Tensor]
"""Maps a layer index and the prompt's input `[tokens, hidden size]` to addresses `[slots]`."""

_ATTENTION_WEIGHTS_PER_CHUNK = 1 << 20
"""The number of attention weights computed at a time: about the capacity of a CPU cache."""


@dataclass(frozen=True)
class Prefix:
    """The stored rows that precede each of several inputs, as addresses into one row store."""

    keys: Tensor
    """`[layers, stored rows, key heads, dim]`, before RoPE, which is applied by slot index."""
    values: Tensor
    addresses: Sequence[Tensor]
    """`[layers, slots]` for each input. The number of slots may differ between inputs.

    A slot with a negative address is empty: it occupies a position but is masked.
    """
    retrievers: Sequence[Retriever] = ()
    """If not empty, one function per input that computes addresses from the input's prompt."""

    def select_inputs(self, input_indices: Sequence[int]) -> Prefix:
        """Return a prefix for the inputs at `input_indices`, with the same row store."""
        return replace(
            self,
            addresses=[self.addresses[index] for index in input_indices],
            retrievers=[self.retrievers[index] for index in input_indices if self.retrievers],
        )


class Workspace:
    """A buffer that consecutive batches reuse: mapping new pages costs more than filling them."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0)

    def allocate_tensor(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """Return an uninitialised view of the buffer, which may overlap previous results.

        If the buffer is too small, it is reallocated with the dtype and device of `like`.
        """
        size = math.prod(shape)
        if size > len(self._buffer):
            self._buffer = torch.empty(0)  # Free the old buffer before allocating the new one.
            self._buffer = like.new_empty(size + size // 8)
        return self._buffer[:size].view(*shape)


class LaneAttention:
    """An `AttentionFunction` in which a token attends to its lane's prefix and to its ancestors.

    Args:
        decoder: The decoder that calls this function.
        packed_batch: The tokens of the first forward pass.
        prefix: The stored rows that precede each lane.
        workspace: If set, keys and values are cached in it, so that `prepare_forward_pass` can
            add generated tokens.
        prompt_nodes: For each lane, the nodes that its retriever reads. The default is all nodes.
    """

    def __init__(
        self,
        decoder: Decoder,
        packed_batch: PackedBatch,
        prefix: Prefix | None = None,
        workspace: Workspace | None = None,
        prompt_nodes: Sequence[Sequence[int]] | None = None,
    ) -> None:
        self.decoder = decoder
        self.prefix = prefix
        self.lane_count = len(packed_batch.lane_widths)
        self._prompt_nodes = prompt_nodes or packed_batch.lane_nodes
        if prefix:
            prefix_lengths = [addresses.shape[1] for addresses in prefix.addresses]
        else:
            prefix_lengths = [0] * self.lane_count
        self.slot_count = max(prefix_lengths)
        self.column_count = self.slot_count + packed_batch.tokens.visibility_mask.shape[1]
        self._prefix_lengths = torch.tensor(prefix_lengths, device=decoder.device)
        self._can_have_empty_slots = False
        if prefix and self.slot_count:
            # Unused columns are masked but must be finite, so they address an arbitrary stored row.
            padding = prefix.addresses[prefix_lengths.index(self.slot_count)][:, None, :1]
            self._addresses = padding.clamp_min(0).repeat(1, self.lane_count, self.column_count)
            for lane, addresses in enumerate(prefix.addresses):
                self._addresses[:, lane, : addresses.shape[1]] = addresses
            self._can_have_empty_slots = bool(prefix.retrievers or (self._addresses < 0).any())
        self.prepare_forward_pass(packed_batch.tokens)
        self._kv_shape = (
            self.lane_count,
            decoder.key_head_count,
            self.column_count,
            decoder.head_dim,
        )
        self._column_to_token = self._compute_inverse_indices(
            self._token_to_column, self.column_count
        )
        cache_shape = (len(decoder.layers), 2, *self._kv_shape)
        self._kv_cache = workspace.allocate_tensor(cache_shape, self.mask) if workspace else None
        self._cached_layers: set[int] = set()

    def prepare_forward_pass(self, tokens: PackedTokens) -> None:
        """Compute the RoPE tables, gather indices and additive mask for a pass over `tokens`."""
        self.tokens = tokens
        self.row_count = int(tokens.row.max()) + 1
        prefix_lengths = self._prefix_lengths[tokens.lane]
        positions = prefix_lengths + tokens.depth
        position_count = max(int(positions.max()) + 1, self.slot_count)
        self._token_rope = {}
        self._slot_rope = {}
        for kind in set(self.decoder.rope_kinds):
            cos, sin = self.decoder.get_rope_tables(position_count, kind)
            self._token_rope[kind] = cos[positions], sin[positions]
            self._slot_rope[kind] = cos[: self.slot_count, 0], sin[: self.slot_count, 0]

        # Flat indices allow index_select, which copies vectors; advanced indexing copies scalars.
        self._token_to_row = self._compute_flat_indices(tokens.row, self.row_count)
        self._row_to_token = self._compute_inverse_indices(self._token_to_row, self.row_count)
        self._token_to_column = self._compute_flat_indices(
            self.slot_count + tokens.column, self.column_count
        )

        slots = torch.arange(self.slot_count, device=prefix_lengths.device)
        is_in_prefix = slots < prefix_lengths[:, None]
        is_masked = ~torch.cat([is_in_prefix, tokens.visibility_mask], 1)
        mask = cos.new_zeros(self.lane_count, self.row_count, self.column_count)
        mask[tokens.lane, tokens.row] = cos.new_zeros(is_masked.shape).masked_fill_(
            is_masked, -torch.inf
        )
        # The query heads of a group are folded into the query axis, so no key is repeated.
        group_size = self.decoder.head_count // self.decoder.key_head_count
        self.mask = mask.repeat_interleave(group_size, 1)[:, None]

    def retain_lanes(self, lanes: Collection[int]) -> dict[int, int]:
        """Drop all lanes except `lanes`, and return the new index of each retained lane.

        Call `prepare_forward_pass` before the next forward pass.
        """
        assert self._kv_cache is not None
        self.lane_count = len(lanes)
        free_indices = (lane for lane in range(self.lane_count) if lane not in lanes)
        new_indices = {lane: next(free_indices) for lane in lanes if lane >= self.lane_count}
        for lane, new_index in new_indices.items():
            self._kv_cache[:, :, new_index] = self._kv_cache[:, :, lane]
            self._prefix_lengths[new_index] = self._prefix_lengths[lane]
            if self._can_have_empty_slots:
                self._addresses[:, new_index] = self._addresses[:, lane]
        self._kv_cache = self._kv_cache[:, :, : self.lane_count]
        return {lane: new_indices.get(lane, lane) for lane in lanes}

    def mask_slots(self, slot_mask: Tensor) -> None:
        """Mask the prefix slots at which `slot_mask` `[tokens, slots]` is True."""
        grouped_mask = self.mask.view(self.lane_count, self.row_count, -1, self.column_count)
        prefix_mask = grouped_mask[..., : self.slot_count]
        indices = self.tokens.lane, self.tokens.row
        prefix_mask[indices] = prefix_mask[indices].masked_fill(slot_mask[:, None], -torch.inf)

    def __call__(
        self, layer: int, hidden: Tensor, queries: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        """Return the attention output `[tokens, heads * dim]` of layer index `layer`."""
        token_count, key_head_count, dim = keys.shape
        cos, sin = self._token_rope[self.decoder.rope_kinds[layer]]
        token_keys = apply_rope(keys, cos, sin).flatten(0, 1)
        token_values = values.flatten(0, 1)
        if self.slot_count or self._kv_cache is not None:
            keys, values = self._load_keys_and_values(layer, hidden)
            keys.view(-1, dim).index_copy_(0, self._token_to_column, token_keys)
            values.view(-1, dim).index_copy_(0, self._token_to_column, token_values)
        else:
            keys = token_keys.index_select(0, self._column_to_token).view(self._kv_shape)
            values = token_values.index_select(0, self._column_to_token).view(self._kv_shape)

        token_queries = apply_rope(queries, cos, sin).view(token_count * key_head_count, -1)
        lane_queries = token_queries.index_select(0, self._row_to_token).view(
            self.lane_count, key_head_count, -1, dim
        )
        outputs = self.compute_attention(layer, lane_queries, keys, values)
        outputs = outputs.reshape(len(self._row_to_token), -1)
        return outputs.index_select(0, self._token_to_row).view(token_count, -1)

    def compute_attention(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        """Return masked scaled dot-product attention, in the shape of `queries`.

        `queries` is `[lanes, key heads, rows * group, dim]`. `keys` and `values` are
        `[lanes, key heads, columns, dim]`.
        """
        # The fused CPU kernel uses no bfloat16 instructions; explicit products take half the time.
        if (queries.is_cpu and queries.dtype == torch.bfloat16) or self.decoder.attention_softcap:
            chunks = self.iterate_attention_weights(layer, queries, keys)
            if torch.is_grad_enabled():
                return torch.cat([weights @ values[lanes] for lanes, weights in chunks])
            outputs = torch.empty_like(queries)
            for lanes, weights in chunks:
                torch.matmul(weights, values[lanes], out=outputs[lanes])
            return outputs
        return scaled_dot_product_attention(queries, keys, values, self._get_layer_mask(layer))

    def iterate_attention_weights(
        self, layer: int, queries: Tensor, keys: Tensor
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield slices of lanes with their weights `[lanes, key heads, rows * group, columns]`."""
        queries = queries * queries.shape[-1] ** -0.5
        mask = self._get_layer_mask(layer)
        weights_per_lane = math.prod(queries.shape[1:3]) * self.column_count
        lanes_per_chunk = max(1, _ATTENTION_WEIGHTS_PER_CHUNK // weights_per_lane)
        for start in range(0, self.lane_count, lanes_per_chunk):
            lanes = slice(start, start + lanes_per_chunk)
            scores = apply_softcap(queries[lanes] @ keys[lanes].mT, self.decoder.attention_softcap)
            yield lanes, scores.add_(mask[lanes]).softmax(-1)

    def _compute_flat_indices(self, offsets: Tensor, width: int) -> Tensor:
        """Return indices `[tokens * key heads]` into a flattened `[lanes, key heads, width]`.

        `offsets` `[tokens]` are the indices along the last axis.
        """
        heads = torch.arange(self.decoder.key_head_count, device=offsets.device)
        lane_heads = self.tokens.lane[:, None] * len(heads) + heads
        return (lane_heads * width + offsets[:, None]).flatten()

    def _compute_inverse_indices(self, flat_indices: Tensor, width: int) -> Tensor:
        """Return the inverse of `_compute_flat_indices`, `[lanes * key heads * width]`.

        A padding entry maps to index 0. It is either masked or never read.
        """
        inverse = flat_indices.new_zeros(self.lane_count * self.decoder.key_head_count * width)
        source_indices = torch.arange(len(flat_indices), device=flat_indices.device)
        return inverse.index_copy_(0, flat_indices, source_indices)

    def _get_layer_mask(self, layer: int) -> Tensor:
        """Return `mask` with the empty slots of `layer` also masked."""
        if self._can_have_empty_slots:
            empty_slots = self._addresses[layer, : self.lane_count] < 0
            if empty_slots.any():
                return self.mask.masked_fill(empty_slots[:, None, None], -torch.inf)
        return self.mask

    def _load_keys_and_values(self, layer: int, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return key and value buffers `[lanes, key heads, columns, dim]` that contain the prefix.

        With a cache, the prefix is gathered only in the first forward pass.
        """
        if self._kv_cache is None:
            keys = self.mask.new_empty(self._kv_shape)
            values = self.mask.new_empty(self._kv_shape)
        else:
            keys, values = self._kv_cache[layer]
            if layer in self._cached_layers:
                return keys, values
            self._cached_layers.add(layer)
        if self.prefix is None or not self.slot_count:
            return keys.zero_(), values.zero_()
        for lane, retriever in enumerate(self.prefix.retrievers):
            prompt_nodes = list(self._prompt_nodes[lane])
            addresses = retriever(layer, hidden[prompt_nodes].to(self.prefix.keys.dtype))
            self._addresses[layer, lane, : len(addresses)] = addresses
        head_count = self.decoder.key_head_count
        heads = torch.arange(head_count, device=keys.device)[:, None]
        indices = (self._addresses[layer, :, None].clamp_min(0) * head_count + heads).flatten()
        for row_store, buffer in ((self.prefix.keys, keys), (self.prefix.values, values)):
            source = row_store[layer].flatten(0, 1)
            destination = buffer.flatten(0, 2)
            if source.dtype == destination.dtype:
                torch.index_select(source, 0, indices, out=destination)
            else:
                destination.copy_(source.index_select(0, indices))
        cos, sin = self._slot_rope[self.decoder.rope_kinds[layer]]
        _apply_rope_in_place(keys[:, :, : self.slot_count], cos, sin)
        return keys, values


def apply_rope(vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Return `vectors` rotated by RoPE in the half-split convention.

    Only the first `2 * cos.shape[-1]` dimensions are rotated, which in Phi-3 may not be all.
    """
    if vectors.requires_grad and torch.is_grad_enabled():
        return _Rope.apply(vectors, cos, sin)
    return _apply_rope_in_place(vectors.clone(memory_format=torch.contiguous_format), cos, sin)


class _Rope(torch.autograd.Function):
    """RoPE whose backward pass applies the inverse rotation to the gradient."""

    @staticmethod
    def forward(context: Any, vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        context.rope_tables = cos, sin
        return apply_rope(vectors.detach(), cos, sin)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = context.rope_tables
        return apply_rope(gradient, cos, -sin), None, None


def _apply_rope_in_place(vectors: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first_half, second_half, _ = vectors.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], -1)
    first_half_sin = first_half * sin
    first_half.mul_(cos).addcmul_(second_half, sin, value=-1)
    torch.addcmul(first_half_sin, second_half, cos, out=second_half)
    return vectors
