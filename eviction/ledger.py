"""The row metadata of one pool, and the selection of the rows that each write evicts."""

from collections import Counter
from collections.abc import Sequence
from copy import copy, deepcopy
from typing import Any

import torch
from torch import Tensor

from evals.errors import UserError
from evals.storage.hashing import compute_digest, derive_seed
from eviction.metrics.signal_liveness import SignalLivenessTest
from eviction.policy import Policy, compute_validated_scores
from eviction.view import PoolView, SignalProviders

PURGED_WRITE_ID = -(2**30)
"""The write id of an empty slot."""

_EMPTY_SLOT_VALUES = {"address": -1, "write_id": PURGED_WRITE_ID, "position": 0, "token_id": -1}
"""The value of each column in an empty slot."""


class Ledger:
    """The metadata of a pool's rows: address, write id, position and token id.

    Each of these columns is `[layers, rows]`, in slot order, with at most `size` rows in a layer.
    `address` is the row's index in the backend's storage. It is negative for an empty slot, which
    is a slot whose row was purged. If `shared` is true, all layers evict the same slots.
    """

    def __init__(
        self,
        layer_count: int,
        size: int,
        policy: Policy,
        *,
        shared: bool = False,
        seed: int = 0,
        device: torch.device | None = None,
    ) -> None:
        self.size = size
        self.policy = policy
        self.shared = shared
        self.seed = seed
        empty_column = torch.empty(layer_count, 0, dtype=torch.long, device=device)
        self.address = empty_column
        self.write_id = empty_column
        self.position = empty_column
        self.token_id = empty_column
        self.evicted_addresses = empty_column
        """`[layers, evicted rows]`: the addresses that the most recent write evicted."""
        self.write_count = 0
        self.rows_written = 0
        self.skipped_write_ids: list[int] = []
        """The ids of the writes that a replay omitted. They are never reassigned."""
        self.has_empty_slots = False
        self.passage_digests: dict[int, str] = {}
        """The digest of each write's passage, by write id."""
        self._row_states: dict[str, tuple[Tensor, float | str]] = {}
        self._write_counts_by_digest: Counter[str] = Counter()
        self.signals_read: set[str] = set()
        self.liveness: SignalLivenessTest | None = None
        """If set, each eviction is selected twice and this test records the overlap."""

    @property
    def next_write_id(self) -> int:
        return self.write_count + len(self.skipped_write_ids)

    @property
    def effective_write_id(self) -> Tensor:
        """A copy of `write_id`, renumbered as if the skipped writes had never occurred."""
        if not self.skipped_write_ids:
            return self.write_id.clone()
        skipped_ids = self.write_id.new_tensor(self.skipped_write_ids)
        return self.write_id - torch.bucketize(self.write_id.contiguous(), skipped_ids)

    def fill_initial_rows(self, token_ids: Sequence[int], block_count: int) -> None:
        """Append a row per token, from address 0, as `block_count` writes with negative ids."""
        addresses = torch.arange(len(token_ids), device=self.address.device)
        block_indices = addresses * block_count // len(addresses)
        new_columns = {
            "address": addresses,
            "write_id": block_indices - block_count,
            "position": addresses - torch.searchsorted(block_indices, block_indices),
            "token_id": addresses.new_tensor(token_ids),
        }
        self._append_rows(new_columns, eviction_mask=None)

    def evict_and_append(
        self,
        passage: Sequence[int],
        start_address: int = 0,
        signals: SignalProviders | None = None,
        token_ids: Sequence[int] | None = None,
    ) -> Tensor:
        """Evict as many rows as one write requires, and append the write's rows.

        Args:
            passage: The token ids of the passage, which seed the random draws.
            start_address: The address of the first new row. The others follow consecutively.
            signals: The model signals that the policy may read.
            token_ids: The token id of each new row. Defaults to `passage`.

        Returns:
            The mask of the evicted slots, `[layers, rows before the write]`.

        Raises:
            UserError: If the write has more than `size` rows, or the policy fails.
        """
        token_ids = passage if token_ids is None else token_ids
        row_count = len(token_ids)
        require_pool_capacity(self.size, row_count)
        # The seed depends on the passage, not the step: omitting a write changes no other draw.
        digest = compute_digest(tuple(passage))
        seed = derive_seed(self.seed, tuple(passage), self._write_counts_by_digest[digest])
        eviction_count = self.address.shape[1] + row_count - self.size
        if self.has_empty_slots:  # Empty slots are reused before the pool grows.
            empty_slot_count = int((self.address < 0).sum(1).min())
            eviction_count = max(eviction_count, min(row_count, empty_slot_count))
        if eviction_count > 0:
            mask = self._compute_eviction_mask(row_count, eviction_count, seed, signals or {})
        else:
            mask = torch.zeros_like(self.address, dtype=torch.bool)
        self.evicted_addresses = self.address[mask].view(len(mask), max(eviction_count, 0))

        offsets = torch.arange(row_count, device=self.address.device)
        new_columns = {
            "address": start_address + offsets,
            "write_id": torch.full_like(offsets, self.next_write_id),
            "position": len(passage) - row_count + offsets,
            "token_id": offsets.new_tensor(token_ids),
        }
        self._append_rows(new_columns, mask)
        self.has_empty_slots = self.has_empty_slots and bool((self.address < 0).any())
        self.passage_digests[self.next_write_id] = digest
        self._write_counts_by_digest[digest] += 1
        self.write_count += 1
        self.rows_written += row_count
        return mask

    def purge_slots(self, purge_mask: Tensor) -> None:
        """Empty the slots where `purge_mask`, `[layers, rows]`, is true, and zero their state."""
        self._set_columns(
            {
                name: column.masked_fill(purge_mask, _EMPTY_SLOT_VALUES[name])
                for name, column in self._get_columns().items()
            }
        )
        for values, _ in self._row_states.values():
            values.masked_fill_(purge_mask, 0)
        self.has_empty_slots = self.has_empty_slots or bool(purge_mask.any())

    def purge_write(self, write_id: int) -> None:
        """Purge the rows of `write_id`, and the digest that could identify its passage."""
        self.purge_slots(self.write_id == write_id)
        self.passage_digests.pop(write_id, None)
        self._write_counts_by_digest = Counter(self.passage_digests.values())

    def get_row_state(self, name: str, new_rows: float | str) -> Tensor:
        """Return the per-row state `name`, creating it on first access. See `PoolView.state`."""
        if name not in self._row_states:
            initial_value = 0.0 if new_rows == "mean" else float(new_rows)
            values = torch.full_like(self.address, initial_value, dtype=torch.float32)
            self._row_states[name] = values, new_rows
        return self._row_states[name][0]

    def export_state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the arguments of `restore_state`: tensors and JSON-serialisable values."""
        tensors = self._get_columns()
        tensors |= {f"state.{name}": values for name, (values, _) in self._row_states.items()}
        return tensors, {
            "writes": self.write_count,
            "rows_written": self.rows_written,
            "times_written": self._write_counts_by_digest,
            "digests": self.passage_digests,
            "skipped": self.skipped_write_ids,
            "new_rows": {name: new_rows for name, (_, new_rows) in self._row_states.items()},
        }

    def restore_state(self, tensors: dict[str, Tensor], values: dict[str, Any]) -> None:
        """Replace the ledger's state with one that `export_state` returned."""
        self._set_columns(tensors)
        self.write_count = values["writes"]
        self.rows_written = values["rows_written"]
        self._write_counts_by_digest = Counter(values["times_written"])
        self.passage_digests = {
            int(write_id): digest for write_id, digest in values["digests"].items()
        }
        self.skipped_write_ids = values["skipped"]
        self.has_empty_slots = bool((self.address < 0).any())
        self._row_states = {
            name: (tensors[f"state.{name}"], new_rows)
            for name, new_rows in values["new_rows"].items()
        }

    def _get_columns(self) -> dict[str, Tensor]:
        """Return the columns by the names under which a saved pool stores them."""
        return {
            "address": self.address,
            "write_id": self.write_id,
            "position": self.position,
            "token_id": self.token_id,
        }

    def _set_columns(self, columns: dict[str, Tensor]) -> None:
        self.address = columns["address"]
        self.write_id = columns["write_id"]
        self.position = columns["position"]
        self.token_id = columns["token_id"]

    def _compute_eviction_mask(
        self, incoming_count: int, eviction_count: int, seed: int, signals: SignalProviders
    ) -> Tensor:
        """Return the mask `[layers, rows]` of the `eviction_count` slots that each layer evicts."""

        def compute_mask(ledger: Ledger, policy_seed: int) -> Tensor:
            pool = PoolView(ledger, incoming_count, policy_seed, signals)
            scores = compute_validated_scores(ledger.policy, pool)
            indices = self._select_eviction_indices(scores, eviction_count, policy_seed + 1)
            mask = indices.new_zeros(len(indices), scores.shape[1], dtype=torch.bool)
            return mask.scatter(1, indices, True)

        # Scoring may update the policy and the row states, so the copy must precede it.
        ledger_copy = self._copy_for_liveness_test() if self.liveness else self
        eviction_mask = compute_mask(self, seed)
        if self.liveness:
            self.liveness.record_overlap(eviction_mask, compute_mask(ledger_copy, seed + 2))
        return eviction_mask.expand(self.address.shape)

    def _copy_for_liveness_test(self) -> Ledger:
        """Return a shallow copy with deep copies of the policy and the row states."""
        ledger_copy = copy(self)
        ledger_copy.policy, ledger_copy._row_states = deepcopy((self.policy, self._row_states))
        return ledger_copy

    def _select_eviction_indices(self, scores: Tensor, eviction_count: int, seed: int) -> Tensor:
        """Return the slot indices of the `eviction_count` lowest `scores`, in arbitrary order.

        Empty slots are selected first, and ties are broken at random with `seed`. The result is
        `[layers, eviction_count]`, or `[1, eviction_count]` if `shared` is true.
        """
        if self.shared:
            # The mean of inf and -inf is NaN, which is replaced by the neutral score 0.
            scores = scores.float().mean(0, keepdim=True).nan_to_num(0, torch.inf, -torch.inf)
        generator = torch.Generator(scores.device).manual_seed(seed)
        sort_keys = torch.rand(scores.shape, generator=generator, device=scores.device)
        if self.has_empty_slots:
            is_empty = self.address < 0
            if self.shared:
                is_empty = is_empty.all(0, keepdim=True)
            scores = scores.where(~is_empty, scores.min())
            sort_keys = sort_keys.masked_fill(is_empty, -2)
        # The sort key is -2 for an empty slot, -1 below the threshold and 2 above it. Only rows
        # whose score equals the threshold keep their random key in [0, 1).
        lowest_scores = scores.topk(eviction_count, largest=False, sorted=False).values
        threshold = lowest_scores.amax(1, keepdim=True)
        sort_keys = sort_keys.where(scores >= threshold, sort_keys.clamp_max(-1))
        sort_keys = sort_keys.masked_fill(scores > threshold, 2)
        return sort_keys.topk(eviction_count, largest=False, sorted=False).indices

    def _append_rows(self, new_columns: dict[str, Tensor], eviction_mask: Tensor | None) -> None:
        """Remove the slots in `eviction_mask`, and append `new_columns` to every layer."""
        layer_count = len(self.address)
        row_count = len(new_columns["address"])
        survivor_indices = None
        if eviction_mask is not None:
            survivor_indices = (~eviction_mask).nonzero()[:, 1].view(layer_count, -1)

        def gather_survivors(column: Tensor) -> Tensor:
            return column if survivor_indices is None else column.gather(1, survivor_indices)

        def update_column(column: Tensor, new_values: Tensor) -> Tensor:
            return torch.cat([gather_survivors(column), new_values.expand(layer_count, -1)], 1)

        is_occupied = gather_survivors(self.address) >= 0 if self.has_empty_slots else None
        columns = self._get_columns()
        self._set_columns(
            {name: update_column(columns[name], new_columns[name]) for name in columns}
        )
        for name, (values, new_rows) in self._row_states.items():
            survivors = gather_survivors(values)
            if new_rows != "mean":
                initial_value = survivors.new_tensor(float(new_rows))
            elif is_occupied is None:
                initial_value = survivors.mean(1)[:, None].nan_to_num(0)
            else:
                layer_means = survivors.where(is_occupied, torch.nan).nanmean(1)
                initial_value = layer_means[:, None].nan_to_num(0)
            new_values = initial_value.expand(layer_count, row_count)
            self._row_states[name] = torch.cat([survivors, new_values], 1), new_rows


def require_pool_capacity(pool_size: int, row_count: int) -> None:
    """Raise `UserError` if a write of `row_count` rows exceeds `pool_size`."""
    if row_count > pool_size:
        raise UserError(
            f"a pool of {pool_size} rows is smaller than one write of {row_count}; "
            f"use --pool-rows {row_count} or more"
        )
