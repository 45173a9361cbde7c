"""The long-term store of M+, which receives evicted rows and retrieves some for each prompt."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

UNKNOWN_WRITE_ID = -2
"""The write id of long-term rows restored from format 1, which does not store write ids."""

_DELETION_THRESHOLD = 0.01
"""A row is deleted when its recall counter is at most this value."""


@dataclass(frozen=True)
class RetrievalConfig:
    """The parameters of a long-term store, as defined by the checkpoint."""

    query_projection: Callable[[int, Tensor], Tensor]
    """Maps a layer index and hidden states `[tokens, width]` to `[tokens, retrieval_dim]`."""
    retrieved_row_count: int
    """The number of rows retrieved per layer for each prompt."""
    merge_interval: int
    """The number of writes between two merges of the staged rows."""
    initial_recall: float
    """The recall counter of a newly staged row."""
    recall_decay: float
    """The amount subtracted from every recall counter at a merge."""


@dataclass(frozen=True)
class LongTermStore:
    """An immutable state of the long-term store.

    Each tensor is `[layers, rows]`, with the merged rows first and the staged rows last.
    """

    retrieval_config: RetrievalConfig
    address: Tensor
    age: Tensor
    recall: Tensor
    alive: Tensor
    """Layers can delete different rows. A slot is removed once it is dead in every layer."""
    write_id: Tensor
    """-1 for the checkpoint's initial rows."""
    staged_rows: int = 0
    staged_writes: int = 0

    @classmethod
    def from_checkpoint_rows(
        cls, retrieval_config: RetrievalConfig, address: Tensor, age: Tensor, recall: Tensor
    ) -> LongTermStore:
        """Create a store of a checkpoint's initial rows. Each tensor is `[layers, rows]`."""
        write_id = torch.full_like(address, -1)
        return cls(retrieval_config, address, age, recall, address >= 0, write_id)

    def stage_evicted_rows(self, address: Tensor, age: Tensor, write_id: Tensor) -> LongTermStore:
        """Return the store with one write's evicted rows staged, and merged if a merge is due.

        Each tensor is `[layers, evicted rows]`. A negative `address` is an empty slot.
        """
        row_count = address.shape[1]
        recall = self.recall.new_full(address.shape, self.retrieval_config.initial_recall)
        updated_store = LongTermStore(
            self.retrieval_config,
            torch.cat([self.address, address], 1),
            torch.cat([self.age + row_count, age], 1),
            torch.cat([self.recall, recall], 1),
            torch.cat([self.alive, address >= 0], 1),
            torch.cat([self.write_id, write_id.clamp_min(-1)], 1),
            self.staged_rows + row_count,
            self.staged_writes + 1,
        )
        if updated_store.staged_writes >= self.retrieval_config.merge_interval:
            return updated_store._merge_staged_rows()
        return updated_store

    def purge_rows(self, purge_mask: Tensor) -> LongTermStore:
        """Return the store without the rows selected by `purge_mask`, `[layers, rows]`."""
        return replace(
            self,
            address=self.address.masked_fill(purge_mask, -1),
            write_id=self.write_id.masked_fill(purge_mask, -1),
            alive=self.alive & ~purge_mask,
        )

    def retrieve_addresses(self, layer: int, prompt: Tensor, retrieval_keys: Tensor) -> Tensor:
        """Return the addresses of the rows that `prompt` retrieves in `layer`, oldest first.

        Args:
            layer: The layer index.
            prompt: The prompt's hidden states, `[tokens, width]`.
            retrieval_keys: The layer's retrieval keys, `[addresses, retrieval_dim]`.
        """
        alive = self.alive[layer]
        address = self.address[layer, alive]
        age = self.age[layer, alive]
        requested_count = self.retrieval_config.retrieved_row_count
        merged_count = int(alive[: len(alive) - self.staged_rows].sum())
        if not merged_count:  # All merged rows were purged.
            return self.address.new_full((requested_count,), -1)
        if merged_count < requested_count:
            indices = torch.arange(-requested_count, 0, device=address.device) % merged_count
        else:
            scores = (
                self.retrieval_config.query_projection(layer, prompt) @ retrieval_keys[address].T
            )
            indices = scores.float().sigmoid().mean(0).topk(requested_count).indices.sort().values
        return address[indices[age[indices].argsort(stable=True)].flip(0)]

    def _merge_staged_rows(self) -> LongTermStore:
        """Merge the staged rows, decay the recall counters and delete the expired rows.

        A layer skips the decay if at most `retrieved_row_count` of its rows would survive.
        """
        decayed_recall = self.recall - self.retrieval_config.recall_decay
        survives = self.alive & (decayed_recall > _DELETION_THRESHOLD)
        has_enough_rows = survives.sum(1, keepdim=True) > self.retrieval_config.retrieved_row_count
        recall = decayed_recall.where(has_enough_rows, self.recall)
        alive = survives.where(has_enough_rows, self.alive)
        slot_mask = alive.any(0)
        return LongTermStore(
            self.retrieval_config,
            address=self.address[:, slot_mask],
            age=self.age[:, slot_mask],
            recall=recall[:, slot_mask],
            alive=alive[:, slot_mask],
            write_id=self.write_id[:, slot_mask],
        )
