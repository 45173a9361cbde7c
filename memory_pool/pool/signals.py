"""Policy signals that require the model or its tokenizer, such as attention to the pool."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor

from evals.models.encoding import TokenIds
from evals.models.network.attention import LaneAttention, Prefix, apply_rope
from evals.models.network.decoder import Decoder
from evals.models.packing import PackedBatch

_QUERY_POSITION_COUNT = 32
"""The number of positions after the pool over which the query rotation is averaged."""


def decode_token_texts(tokenizer: Any, token_ids: Sequence[int]) -> list[str]:
    """Return the text of each token, or an empty string for the id -1.

    Decoding is incremental, because a token decoded in isolation can lose its leading space or be
    an incomplete character.
    """
    decode_stream = DecodeStream(skip_special_tokens=True)
    backend_tokenizer = tokenizer.backend_tokenizer
    texts = (
        decode_stream.step(backend_tokenizer, token_id) if token_id >= 0 else None
        for token_id in token_ids
    )
    return [text or "" for text in texts]


@torch.no_grad()
def compute_queries(decoder: Decoder, hidden: Tensor) -> Tensor:
    """Compute the queries before RoPE, `[layers, rows, heads, dim]`.

    `hidden` holds the input of each layer, `[layers, rows, width]`.
    """
    return torch.stack(
        [decoder.project_qkv(layer, layer_input)[0] for layer, layer_input in enumerate(hidden)]
    )


def compute_rotated_keys(decoder: Decoder, keys: Tensor) -> Tensor:
    """Rotate `keys`, `[layers, rows, kv_heads, dim]`, for use with unrotated queries.

    Each key is rotated by its slot, and then inversely by the mean rotation of the
    `_QUERY_POSITION_COUNT` positions after the pool.
    """
    row_count = keys.shape[1]
    position_count = min(row_count + _QUERY_POSITION_COUNT, decoder.max_length)
    # Models that support a pool use the same RoPE kind in every layer.
    rope_tables = decoder.get_rope_tables(position_count, decoder.rope_kinds[0])
    cos, sin = (table.float() for table in rope_tables)
    return apply_rope(
        apply_rope(keys, cos[:row_count], sin[:row_count]),
        cos[row_count:].mean(0),
        -sin[row_count:].mean(0),
    )


@torch.no_grad()
def compute_mean_attention(
    decoder: Decoder, passages: Sequence[TokenIds], prefix: Prefix, row_count: int
) -> Tensor:
    """Compute each passage's mean attention to the last `row_count` slots of its prefix.

    Returns:
        `[passages, layers, heads, rows]`, averaged over the passage's tokens.
    """
    batch = PackedBatch([[token_ids] for token_ids in passages], decoder.device)
    attention = _RecordingAttention(decoder, batch, prefix)
    decoder.run_layers(decoder.embed_tokens(batch.tokens.ids), attention)
    pool_slots = slice(attention.slot_count - row_count, attention.slot_count)
    weight_sums = torch.stack(attention.weight_sums_by_layer, 1)[..., pool_slots]
    return weight_sums / weight_sums.new_tensor(batch.lane_widths)[:, None, None, None]


@torch.no_grad()
def compute_masked_kl(
    decoder: Decoder, probes: Sequence[TokenIds], prefix: Prefix, row_count: int, block_count: int
) -> Tensor:
    """Compute KL(intact || masked) of each probe's predictions for each block of pool slots.

    The last `row_count` slots of the prefix are split into `block_count` contiguous blocks. A lane
    holds one copy of its probe per block and one unmasked copy, so the pool is gathered only once.
    Each copy is masked from attending to its block, and no row is modified. The pass runs in
    float32, because the divergences that decide an eviction are below the error of bfloat16.

    Returns:
        `[probes, layers, rows]`: the divergence of each row's block, equal in all layers.
    """
    decoder = decoder.create_float32_view()
    device = decoder.device
    block_count = min(block_count, row_count)
    copy_indices = range(block_count + 1)
    # Packing would merge identical copies, so each is packed with its index as every token id.
    batch = PackedBatch(
        [[(index,) * len(probe) for index in copy_indices] for probe in probes], device
    )
    copy_by_token = batch.tokens.ids
    token_ids = copy_by_token.new_tensor(
        [token_id for probe in probes for _ in copy_indices for token_id in probe]
    )
    batch.tokens = replace(batch.tokens, ids=token_ids)
    unmasked_nodes = [
        nodes[-len(probe) :] for nodes, probe in zip(batch.lane_nodes, probes, strict=True)
    ]
    attention = LaneAttention(decoder, batch, prefix, prompt_nodes=unmasked_nodes)
    block_by_row = torch.arange(row_count, device=device) * block_count // row_count
    block_by_slot = torch.cat(
        [block_by_row.new_full((attention.slot_count - row_count,), -1), block_by_row]
    )
    attention.mask_slots(copy_by_token[:, None] == block_by_slot)

    hidden = decoder.run_layers(decoder.embed_tokens(token_ids), attention)
    row_divergences = []
    for lane_hidden in hidden.split(batch.lane_widths):
        log_probs = (
            decoder.compute_logits(lane_hidden)
            .log_softmax(-1)
            .unflatten(0, (len(copy_indices), -1))
        )
        intact_log_probs = log_probs[-1]
        block_divergence = (
            (intact_log_probs - log_probs[:-1]).mul_(intact_log_probs.exp()).sum(-1).mean(-1)
        )
        row_divergences.append(block_divergence[block_by_row].repeat(len(decoder.layers), 1))
    return torch.stack(row_divergences)


class _RecordingAttention(LaneAttention):
    """Attention that materialises its weights and records their sum over the query tokens."""

    def __init__(self, decoder: Decoder, batch: PackedBatch, prefix: Prefix) -> None:
        super().__init__(decoder, batch, prefix)
        self.weight_sums_by_layer: list[Tensor] = []
        """One `[lanes, heads, keys]` tensor per layer."""
        self._token_mask = torch.zeros(self.lane_count, 1, 1, self.row_count, device=decoder.device)
        """1 for a token and 0 for padding."""
        self._token_mask[self.tokens.lane, 0, 0, self.tokens.row] = 1

    def compute_attention(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        outputs = []
        weight_sums = []
        for lanes, weights in self.iterate_attention_weights(layer, queries, keys):
            weights_by_token = weights.view(*weights.shape[:2], self.row_count, -1)
            weight_sums.append(self._token_mask[lanes] @ weights_by_token.float())
            outputs.append(weights @ values[lanes])
        self.weight_sums_by_layer.append(
            torch.cat(weight_sums).view(self.lane_count, self.decoder.head_count, -1)
        )
        return torch.cat(outputs)
