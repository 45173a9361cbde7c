"""The prefix trees and visibility masks of packed batches."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from evals.models.packing import PackedBatch, count_nodes


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5).map(tuple), min_size=1))
def test_token_attends_to_exactly_itself_and_its_ancestors(sequences):
    packed_batch = PackedBatch([sequences], torch.device("cpu"))
    tokens = packed_batch.tokens
    assert len(tokens.ids) == count_nodes(sequences)
    for sequence in sequences:
        for depth, node in enumerate(packed_batch.find_node_path(0, sequence)):
            assert tuple(tokens.ids[tokens.visibility_mask[node]]) == sequence[: depth + 1]
            assert tokens.depth[node] == depth
