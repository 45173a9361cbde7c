"""Row tensors, and the store that holds each row once for any number of pools."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from evals.models.encoding import TokenIds
from evals.models.network.attention import Prefix


@dataclass(frozen=True)
class RowTensors:
    """The contents of rows, each field `[layers, rows, ...]`. A written row is immutable."""

    keys: Tensor
    values: Tensor
    hidden: Tensor
    retrieval_keys: Tensor
    """The keys by which M+ retrieves rows. The last dimension is 0 for other backends."""

    @classmethod
    def concatenate_rows(cls, parts: Sequence[RowTensors]) -> RowTensors:
        """Concatenate `parts` along the row dimension."""
        tensors_by_field = zip(*(part.tensors for part in parts), strict=True)
        return cls(*(torch.cat(tensors, 1) for tensors in tensors_by_field))

    def __len__(self) -> int:
        return self.keys.shape[1]

    def __getitem__(self, rows: slice) -> RowTensors:
        return self.map_tensors(lambda tensor: tensor[:, rows])

    @property
    def tensors(self) -> list[Tensor]:
        return [getattr(self, field.name) for field in fields(self)]

    def map_tensors(self, transform: Callable[[Tensor], Tensor]) -> RowTensors:
        """Return the rows with `transform` applied to every field."""
        return RowTensors(*map(transform, self.tensors))


@dataclass(frozen=True)
class EncodedPassage:
    """A passage and the rows that a backend computed from it."""

    passage: TokenIds
    rows: RowTensors
    token_ids: TokenIds
    """The source token of each row, or -1 if it has none."""
    surprisal: Callable[[], Tensor] | None = None
    """Returns each row's surprisal, `[rows]`. It is computed lazily and cached."""
    answer_distance: Callable[[], Tensor] | None = None
    """Returns each token's distance to an answer, `[tokens]`. Only a study provides it."""


class RowStore:
    """Preallocated row storage, indexed by address.

    The sink rows, which start every prefix, are stored directly after the last address.
    """

    def __init__(self, sink: RowTensors, capacity: int) -> None:
        self._sink = sink
        self.rows = sink
        self.reset_storage(capacity)

    @property
    def row_bytes(self) -> int:
        """The size of one row in bytes, summed over all layers."""
        return sum(tensor[:, :1].nbytes for tensor in self.rows.tensors)

    def reset_storage(self, capacity: int) -> None:
        """Free all rows and allocate storage for `capacity` rows."""
        self.capacity = capacity
        self.used_row_count = 0
        self.rows = self._sink  # Release the old storage first, to limit peak memory.
        total_row_count = capacity + len(self._sink)
        self.rows = self._sink.map_tensors(
            lambda tensor: tensor.new_empty(len(tensor), total_row_count, *tensor.shape[2:])
        )
        self.sink_address = torch.arange(capacity, total_row_count, device=self.rows.keys.device)
        self._write_rows(capacity, self._sink)

    def add_rows(self, rows: RowTensors) -> int:
        """Append `rows` and return the address of the first row."""
        address = self.used_row_count
        assert address + len(rows) <= self.capacity
        self._write_rows(address, rows)
        self.used_row_count += len(rows)
        return address

    def truncate_rows(self, row_count: int) -> None:
        """Make all addresses from `row_count` onwards available for reuse."""
        self.used_row_count = row_count

    def compact_storage(self, address: Tensor, spare_row_count: int) -> Tensor:
        """Reallocate the storage with only the rows at `address`, `[layers, rows]`.

        The new storage has capacity for `spare_row_count` more rows.

        Returns:
            The new addresses, `[layers, rows]`. Negative addresses are unchanged.
        """
        live_rows = self.rows.map_tensors(lambda storage: gather_rows(storage, address))
        self.reset_storage(len(live_rows) + spare_row_count)
        self.add_rows(live_rows)
        return torch.arange(len(live_rows), device=address.device).where(address >= 0, address)

    def copy_to_device(self, device: torch.device | str) -> RowStore:
        """Return a copy of this store, which must be full, on `device`.

        Rows are immutable, so tensors that are already on `device` are shared.
        """
        assert self.used_row_count == self.capacity
        store_copy = copy(self)
        store_copy.rows = self.rows.map_tensors(lambda tensor: tensor.to(device))
        return store_copy

    def build_prefix(self, pool_addresses: Sequence[Tensor]) -> Prefix:
        """Build the attention prefix `[sink; pool]` from each pool's `[layers, rows]` addresses."""
        prefix_addresses = [
            torch.cat([self.sink_address.expand(len(address), -1), address], 1)
            for address in pool_addresses
        ]
        return Prefix(self.rows.keys, self.rows.values, prefix_addresses)

    def _write_rows(self, address: int, rows: RowTensors) -> None:
        for storage, tensor in zip(self.rows.tensors, rows.tensors, strict=True):
            storage[:, address : address + len(rows)] = tensor


def gather_rows(storage: Tensor, address: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Gather each layer's rows from `storage`, `[layers, addresses, ...]`.

    `address` is `[layers, rows]`, and the result is `[layers, rows, ...]`, converted to `dtype` if
    one is passed. An empty slot, which has a negative address, yields zeros.
    """
    rows = storage.new_empty(*address.shape, *storage.shape[2:], dtype=dtype)
    for layer_rows, layer_storage, indices in zip(rows, storage, address.clamp_min(0), strict=True):
        layer_rows.copy_(layer_storage.index_select(0, indices))
    rows[address < 0] = 0
    return rows
