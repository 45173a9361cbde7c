"""Pool state: a ledger, the rows that it references, and the signals that policies read."""

from collections.abc import Callable, Sequence
from copy import copy, deepcopy
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from evals.models.encoding import TokenIds
from evals.models.network.attention import Prefix
from evals.models.packing import split_into_batches
from eviction import Ledger
from eviction.view import SignalProviders
from memory_pool.backends.base import Backend, InitialPool
from memory_pool.pool import signals
from memory_pool.storage.long_term import LongTermStore
from memory_pool.storage.rows import EncodedPassage, RowStore, RowTensors, gather_rows

MAX_ANSWER_DISTANCE = 512
"""The upper bound of `answer_distance`, and its value for a passage without an answer."""

_LONG_TERM_AGE_STATE = "place in write"
"""The row state that holds a row's distance from the end of its write. Saved pools store it."""


class PoolSnapshot(NamedTuple):
    """The addresses of a pool at one time. It is valid while the row store retains those rows."""

    address: Tensor
    long_term_store: LongTermStore | None

    def retrieve_prefix_addresses(self, row_store: RowStore, layer: int, prompt: Tensor) -> Tensor:
        """Return the addresses `[sink; retrieved rows; pool]` of `layer`.

        `prompt` holds the hidden states `[tokens, width]` that query the long-term store.
        """
        assert self.long_term_store is not None
        retrieved_addresses = self.long_term_store.retrieve_addresses(
            layer, prompt, row_store.rows.retrieval_keys[layer]
        )
        return torch.cat([row_store.sink_address, retrieved_addresses, self.address[layer]])


def build_pool_prefix(row_store: RowStore, snapshots: Sequence[PoolSnapshot]) -> Prefix:
    """Build the attention prefix of each snapshot: `[sink; retrieved rows, if any; pool]`."""
    store = snapshots[0].long_term_store
    if not store:
        return row_store.build_prefix([snapshot.address for snapshot in snapshots])
    # Retrieval depends on the prompt, so arbitrary addresses reserve the retrieved rows' slots.
    placeholders = store.address[:, :1].expand(-1, store.retrieval_config.retrieved_row_count)
    prefix = row_store.build_prefix(
        [torch.cat([placeholders, snapshot.address], 1) for snapshot in snapshots]
    )
    retrievers = [partial(snapshot.retrieve_prefix_addresses, row_store) for snapshot in snapshots]
    return replace(prefix, retrievers=retrievers)


class Pool:
    """One memory pool under one policy. Several pools can reference the same row store."""

    def __init__(self, ledger: Ledger, row_store: RowStore) -> None:
        self.ledger = ledger
        self.row_store = row_store
        self.long_term_store: LongTermStore | None = None
        self.surprisal_by_write: dict[int, Callable[[], Tensor]] = {}
        """The lazy `surprisal` signal of each write id."""
        self.answer_distance_by_write: dict[int, Callable[[], Tensor]] = {}
        """The lazy `answer_distance` signal of each write id."""
        self.last_write_row_count = 0

    @property
    def snapshot(self) -> PoolSnapshot:
        return PoolSnapshot(self.ledger.address, self.long_term_store)

    @property
    def previous_rows(self) -> RowTensors:
        """The rows that condition the next write: the last unpurged rows of each layer."""
        address = self.ledger.address
        if self.ledger.has_empty_slots:
            is_live = address >= 0
            row_count = min(self.last_write_row_count, int(is_live.sum(1).min()))
            sorted_address = address.gather(1, is_live.argsort(stable=True))  # Empty slots first.
            # The second slice handles a `row_count` of 0, for which the first selects every row.
            last_address = sorted_address[:, -row_count:][:, :row_count]
            return self.row_store.rows.map_tensors(partial(gather_rows, address=last_address))
        end = int(address[0, -1]) + 1 if self.last_write_row_count else 0
        return self.row_store.rows[end - self.last_write_row_count : end]

    def fill_initial_rows(self, initial_pool: InitialPool) -> None:
        """Fill the pool from `initial_pool`, whose rows must start at address 0 of the store."""
        self.ledger.fill_initial_rows(initial_pool.token_ids, initial_pool.block_count)
        self.long_term_store = initial_pool.long_term_store
        self.last_write_row_count = len(initial_pool.token_ids) // initial_pool.block_count
        if compute_surprisal := initial_pool.surprisal:
            row_write_ids = self.ledger.write_id[0]
            for write_id in range(-initial_pool.block_count, 0):
                self.surprisal_by_write[write_id] = partial(
                    lambda row_mask: compute_surprisal()[row_mask], row_write_ids == write_id
                )

    def apply_write(
        self, write: EncodedPassage, address: int, model_signals: SignalProviders
    ) -> Tensor:
        """Evict rows as needed and append `write`.

        Args:
            write: The encoded passage.
            address: The address of its first row, which must already be in the row store.
            model_signals: The providers of the signals that require the model.

        Returns:
            The eviction mask, `[layers, rows before the write]`.
        """
        ledger = self.ledger
        row_count = len(write.rows)
        previous_write_ids = ledger.write_id
        if self.long_term_store:
            # In M+, a row's age is its distance from the end of its write. It does not increase
            # while the row is in the pool.
            previous_ages = ledger.get_row_state(_LONG_TERM_AGE_STATE, new_rows=0)
        eviction_mask = ledger.evict_and_append(
            write.passage, address, self._collect_signals(write, model_signals), write.token_ids
        )
        if self.long_term_store:
            self.long_term_store = self.long_term_store.stage_evicted_rows(
                ledger.evicted_addresses,
                previous_ages.long()[eviction_mask].view(-1, row_count),
                previous_write_ids[eviction_mask].view(-1, row_count),
            )
            ages = ledger.get_row_state(_LONG_TERM_AGE_STATE, 0)
            ages[:, -row_count:] = torch.arange(row_count).flip(0)
        write_id = ledger.next_write_id - 1
        if write.surprisal:
            self.surprisal_by_write[write_id] = write.surprisal
        if write.answer_distance:
            self.answer_distance_by_write[write_id] = write.answer_distance
        self.last_write_row_count = row_count
        return eviction_mask

    def purge_rows(self, compute_purge_mask: Callable[[Tensor], Tensor]) -> None:
        """Purge rows from both the ledger and the long-term store.

        `compute_purge_mask` maps addresses `[layers, rows]` to a mask of the same shape.
        """
        self.ledger.purge_slots(compute_purge_mask(self.ledger.address))
        if store := self.long_term_store:
            self.long_term_store = store.purge_rows(compute_purge_mask(store.address))

    def purge_write(self, write_id: int) -> None:
        """Purge a write and free its rows. No other pool may reference the row store."""
        self.ledger.purge_write(write_id)
        if store := self.long_term_store:
            self.long_term_store = store.purge_rows(store.write_id == write_id)
        self.compact_storage(spare_row_count=0)

    def copy_to_device(self, device: torch.device | str) -> Pool:
        """Return an independent copy of the pool, with its rows on `device`."""
        pool_copy = copy(self)
        pool_copy.ledger = deepcopy(self.ledger)
        pool_copy.surprisal_by_write = dict(self.surprisal_by_write)
        pool_copy.row_store = self.row_store.copy_to_device(device)
        return pool_copy

    def compact_storage(self, spare_row_count: int) -> None:
        """Free the unreachable rows, and reserve capacity for `spare_row_count` more.

        No other pool may reference the row store, because the addresses change.
        """
        ledger = self.ledger
        store = self.long_term_store
        row_count = ledger.address.shape[1]
        old_address = torch.cat([ledger.address, store.address], 1) if store else ledger.address
        new_address = self.row_store.compact_storage(old_address, spare_row_count)
        ledger.address = new_address[:, :row_count]
        if store:
            self.long_term_store = replace(store, address=new_address[:, row_count:])
        live_write_ids = self.surprisal_by_write.keys() & set(ledger.write_id.unique().tolist())
        self.surprisal_by_write = {
            write_id: self.surprisal_by_write[write_id] for write_id in live_write_ids
        }

    def _collect_signals(
        self, write: EncodedPassage, model_signals: SignalProviders
    ) -> SignalProviders:
        """Return `model_signals` plus the providers of the signals that are already stored."""
        providers = dict(model_signals)
        for name, storage, incoming_tensor in (
            ("keys", self.row_store.rows.keys, write.rows.keys),
            ("values", self.row_store.rows.values, write.rows.values),
            ("hidden", self.row_store.rows.hidden, write.rows.hidden),
        ):
            providers[name] = partial(gather_rows, storage, self.ledger.address, torch.float32)
            providers[f"incoming_{name}"] = incoming_tensor.clone
        if write.surprisal:
            providers["surprisal"] = partial(self._gather_signal, self.surprisal_by_write, 0)
        if write.answer_distance:
            providers["answer_distance"] = partial(
                self._gather_signal, self.answer_distance_by_write, MAX_ANSWER_DISTANCE
            )
        return providers

    def _gather_signal(
        self, signal_by_write: dict[int, Callable[[], Tensor]], fill_value: float
    ) -> Tensor:
        """Look up a per-write signal at each row's write id and position, as `[layers, rows]`.

        The rows of a write that is missing from `signal_by_write` get `fill_value`.
        """
        write_ids, write_indices = self.ledger.write_id.unique(return_inverse=True)
        missing_signal = torch.full((1,), float(fill_value), device=write_ids.device)
        write_signals = [
            signal_by_write[write_id]() if write_id in signal_by_write else missing_signal
            for write_id in write_ids.tolist()
        ]
        table = torch.nn.utils.rnn.pad_sequence(
            write_signals, batch_first=True, padding_value=fill_value
        )
        return table[write_indices, self.ledger.position.clamp(0, table.shape[1] - 1)]


def write_to_pools(
    backend: Backend,
    pools: Sequence[Pool],
    writes: Sequence[EncodedPassage],
    addresses: Sequence[int],
) -> list[Tensor]:
    """Apply `writes[i]`, stored at `addresses[i]`, to `pools[i]`, and return the eviction masks.

    The pools must have the same row store and the same number of rows. A signal that requires a
    forward pass is computed only if a policy reads it, and then for all pools in batches.
    """
    decoder = backend.decoder
    # Signals are computed lazily, when some pools may have changed, so capture the state first.
    snapshots = [pool.snapshot for pool in pools]
    row_tokens = [(pool.ledger.token_id, pool.last_write_row_count) for pool in pools]
    row_count = snapshots[0].address.shape[1]

    def compute_in_batches(
        compute_signal: Callable[..., Tensor], texts: Sequence[TokenIds], copy_count: int = 1
    ) -> Tensor:
        prefix = build_pool_prefix(pools[0].row_store, snapshots)
        batches = split_into_batches(
            range(len(pools)),
            lambda index: copy_count * len(texts[index]),
            decoder.batch_limits.tokens,
        )
        return torch.cat(
            [
                compute_signal(
                    decoder,
                    [texts[index] for index in batch],
                    prefix.select_inputs(batch),
                    row_count,
                )
                for batch in batches
            ]
        )

    @cache
    def compute_attention() -> Tensor:
        passages = [write.passage for write in writes]
        return compute_in_batches(signals.compute_mean_attention, passages)

    @cache
    def compute_rereading() -> Tensor:
        texts = []
        for (token_ids, last_write_row_count), write in zip(row_tokens, writes, strict=True):
            last_token_ids = token_ids[0, -last_write_row_count:].tolist()
            last_passage = tuple(token_id for token_id in last_token_ids if token_id >= 0)
            # A checkpoint's initial rows have no tokens, so the incoming passage substitutes.
            texts.append(last_passage or write.passage)
        return compute_in_batches(signals.compute_mean_attention, texts)

    @cache
    def compute_masked_kl(block_count: int, token_count: int) -> Tensor:
        return compute_in_batches(
            partial(signals.compute_masked_kl, block_count=block_count),
            [write.passage[:token_count] for write in writes],
            copy_count=block_count + 1,
        )

    def create_providers(index: int) -> SignalProviders:
        return {
            "attention": lambda: compute_attention()[index].clone(),
            "rereading": lambda: compute_rereading()[index].clone(),
            "incoming_queries": lambda: signals.compute_queries(decoder, writes[index].rows.hidden),
            "keys_as_read": lambda: signals.compute_rotated_keys(
                decoder,
                gather_rows(
                    pools[index].row_store.rows.keys, snapshots[index].address, torch.float32
                ),
            ),
            "spelled": partial(signals.decode_token_texts, backend.checkpoint.tokenizer),
            "masked_kl": lambda blocks, tokens: compute_masked_kl(blocks, tokens)[index].clone(),
        }

    return [
        pool.apply_write(write, address, create_providers(index))
        for index, (pool, write, address) in enumerate(zip(pools, writes, addresses, strict=True))
    ]
