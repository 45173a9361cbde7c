"""Sequence packing: many sequences in one forward pass, without padding or repeated prefixes.

A *lane* is one entry of the attention batch. It stores sequences that follow the same context as a
prefix tree with one node per token. Each token attends only to its ancestors, so every sequence
has the same logits as in a forward pass of its own.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from evals.models.encoding import Span, TokenIds

TOKENS_PER_LANE = 128
"""Attention is quadratic in lane length; at this length it costs much less than the projections."""


@dataclass(frozen=True)
class PackedTokens:
    """The tokens of one forward pass. Each field is `[tokens]` unless stated otherwise."""

    ids: Tensor
    lane: Tensor
    row: Tensor
    """The token's query index among its lane's tokens in this forward pass."""
    column: Tensor
    """The index at which the lane stores the token's key and value."""
    depth: Tensor
    """The number of tokens that precede it in its sequence."""
    visibility_mask: Tensor
    """`[tokens, columns]`: True for the columns of its lane that the token attends to."""


class PackedBatch:
    """One prefix tree per lane, with nodes numbered consecutively across lanes.

    Args:
        lanes: The token sequences of each lane.
        device: The device of the tensors in `tokens`.
        reserved_columns: Extra columns in each lane for tokens that are generated later.
    """

    def __init__(
        self, lanes: Iterable[Iterable[TokenIds]], device: torch.device, reserved_columns: int = 0
    ) -> None:
        self.child_nodes: dict[tuple[int, int], int] = {}
        """Maps (parent node, token id) to the child node. A lane's root is `-1 - lane`."""
        self.lane_nodes: list[range] = []
        """The node indices of each lane."""
        nodes: list[tuple[int, int, int, int, int]] = []
        for lane, sequences in enumerate(lanes):
            first_node = len(nodes)
            for sequence in sequences:
                parent = -1 - lane
                for depth, token in enumerate(sequence):
                    node = self.child_nodes.setdefault((parent, token), len(nodes))
                    if node == len(nodes):
                        nodes.append((token, lane, node - first_node, depth, parent))
                    parent = node
            self.lane_nodes.append(range(first_node, len(nodes)))
        self.lane_widths = list(map(len, self.lane_nodes))

        column_count = max(self.lane_widths) + reserved_columns
        visibility_mask = np.zeros((len(nodes), column_count), dtype=bool)
        for node, (_, _, column, _, parent) in enumerate(nodes):
            if parent >= 0:
                visibility_mask[node] = visibility_mask[parent]
            visibility_mask[node, column] = True
        ids, lane_indices, columns, depths, _ = torch.tensor(nodes, device=device).unbind(1)
        self.tokens = PackedTokens(
            ids=ids,
            lane=lane_indices,
            row=columns,
            column=columns,
            depth=depths,
            visibility_mask=torch.from_numpy(visibility_mask).to(device),
        )

    def find_node_path(self, lane: int, sequence: TokenIds) -> list[int]:
        """Return the node of each token of `sequence`, which must have been packed into `lane`."""
        nodes = [-1 - lane]
        for token in sequence:
            nodes.append(self.child_nodes[nodes[-1], token])
        return nodes[1:]


class PackedSpans:
    """Spans packed into lanes. A span's last token predicts nothing, so it is omitted."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        sequences = sorted({span.ids[:-1] for span in spans})
        # Long sequences get longer lanes; otherwise each lane would repeat their common prefix.
        median_length = np.median(list(map(len, sequences)))
        lane_width = np.clip(3 * median_length, TOKENS_PER_LANE, 2 * TOKENS_PER_LANE)
        lanes = split_shared_prefix_batches(sequences, lambda ids: ids, lane_width)
        self.packed_batch = PackedBatch(lanes, device)
        self.node_paths = {
            ids: self.packed_batch.find_node_path(lane, ids)
            for lane, lane_sequences in enumerate(lanes)
            for ids in lane_sequences
        }
        span_paths = [(span, self.node_paths[span.ids[:-1]]) for span in spans]
        transitions = [
            (path[position - 1], span.ids[position])
            for span, path in span_paths
            for position in span.scored_positions
        ]
        self.predictor_nodes, self.scored_ids = torch.tensor(transitions, device=device).unbind(1)
        """`[scored tokens]` each: the node that predicts a scored token, and the token's id."""


def split_shared_prefix_batches[T](
    items: Iterable[T], get_ids: Callable[[T], TokenIds], max_tokens: float
) -> list[list[T]]:
    """Split `items` into consecutive batches of at most `max_tokens` tokens and at least one item.

    The prefix that an item has in common with the previous item of its batch is not counted.
    """
    batches: list[list[T]] = []
    token_count = max_tokens
    previous_ids: TokenIds = ()
    for item in items:
        ids = get_ids(item)
        token_count += len(ids) - _count_common_prefix(ids, previous_ids)
        if token_count > max_tokens or not batches:
            batches.append([])
            token_count = len(ids)
        batches[-1].append(item)
        previous_ids = ids
    return batches


def count_nodes(sequences: Sequence[TokenIds]) -> int:
    """Return the number of nodes in the prefix tree of `sequences`."""
    sorted_sequences = sorted(sequences)
    common_token_count = sum(_count_common_prefix(*pair) for pair in pairwise(sorted_sequences))
    return sum(map(len, sorted_sequences)) - common_token_count


def split_into_batches[T](
    items: Iterable[T], get_size: Callable[[T], float], max_size: float
) -> Iterator[list[T]]:
    """Yield consecutive batches with a total size of at most `max_size` and at least one item."""
    batch: list[T] = []
    total_size = 0.0
    for item in items:
        item_size = get_size(item)
        if batch and total_size + item_size > max_size:
            yield batch
            batch = []
            total_size = 0.0
        batch.append(item)
        total_size += item_size
    if batch:
        yield batch


def _count_common_prefix(first: TokenIds, second: TokenIds) -> int:
    """Return the length of the longest common prefix of `first` and `second`."""
    for index, (first_id, second_id) in enumerate(zip(first, second, strict=False)):
        if first_id != second_id:
            return index
    return min(len(first), len(second))
