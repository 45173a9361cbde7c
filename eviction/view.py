"""The interface through which a policy reads a pool."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from evals.errors import UserError

type SignalProviders = Mapping[str, Callable[..., Any]]
"""The function that computes each model signal, by name. A policy may mutate the results."""


class MissingSignalError(UserError):
    """A policy read a signal that has no provider."""

    def __init__(self, signal: str) -> None:
        super().__init__(
            f"this pool has no '{signal}' signal; specify a policy that does not read it"
        )
        self.signal = signal


class LedgerState(Protocol):
    """The part of a `Ledger` that a `PoolView` reads."""

    size: int
    shared: bool
    write_count: int
    rows_written: int
    address: Tensor
    position: Tensor
    token_id: Tensor
    signals_read: set[str]

    @property
    def effective_write_id(self) -> Tensor: ...

    def get_row_state(self, name: str, new_rows: float | str) -> Tensor: ...


class PoolView:
    """A policy's view of a pool immediately before a write.

    Each signal is computed on first access. Rows are in slot order, oldest first, and shapes are
    `[layers, rows]` unless stated otherwise. No signal depends on the evaluation questions, and
    only `answer_distance` depends on their answers. An empty slot appears as a very old row of
    zeros, and is reused first regardless of its score.
    """

    def __init__(
        self, ledger: LedgerState, incoming_count: int, seed: int, signals: SignalProviders
    ) -> None:
        self._ledger = ledger
        self._seed = seed
        self._signal_providers = signals
        self.shape = ledger.address.shape
        self.layers, self.rows = self.shape
        self.device = ledger.address.device
        self.incoming = incoming_count
        """The number of rows that the write adds."""
        self.size = ledger.size
        """The maximum number of rows in a layer."""
        self.writes = ledger.write_count
        """The number of previous writes."""
        self.shared = ledger.shared
        """Whether all layers evict the same slots, selected by the mean score over layers."""

    @cached_property
    def generator(self) -> torch.Generator:
        """A random generator seeded by the run's seed and the incoming passage."""
        return torch.Generator(self.device).manual_seed(self._seed)

    def random(self) -> Tensor:
        """Return uniform random values in [0, 1), independent between layers."""
        return torch.rand(self.shape, generator=self.generator, device=self.device)

    def state(self, name: str, new_rows: float | str = 0.0) -> Tensor:
        """Return the per-row state `name`, which the policy may update in place.

        The values stay aligned with their rows across evictions. Each pool has separate state.

        Args:
            name: The key of the state.
            new_rows: The initial value of a row, or "mean" for the mean over the surviving rows
                of its layer.
        """
        return self._ledger.get_row_state(name, new_rows)

    @property
    def capacity(self) -> float:
        """The number of writes that fit in the pool, at the mean write size so far."""
        ledger = self._ledger
        return ledger.size * (ledger.write_count + 1) / (ledger.rows_written + self.incoming)

    @cached_property
    def slot(self) -> Tensor:
        """The row's index in its layer."""
        return torch.arange(self.rows, device=self.device).repeat(self.layers, 1)

    @cached_property
    def age(self) -> Tensor:
        """The number of writes that the row has survived; 0 for the newest rows."""
        return self._ledger.write_count - 1 - self._ledger.effective_write_id

    @cached_property
    def write_id(self) -> Tensor:
        """The id of the write that created the row; negative for the pool's initial rows."""
        return self._ledger.effective_write_id

    @cached_property
    def position(self) -> Tensor:
        """The index of the row's token in its passage."""
        return self._ledger.position.clone()

    @cached_property
    def token_id(self) -> Tensor:
        """The id of the row's token, or -1 if the row has no token."""
        return self._ledger.token_id.clone()

    @cached_property
    def keys(self) -> Tensor:
        """The keys before RoPE, `[layers, rows, key heads, dim]`."""
        return self._compute_signal("keys")

    @cached_property
    def values(self) -> Tensor:
        """The values, `[layers, rows, key heads, dim]`."""
        return self._compute_signal("values")

    @cached_property
    def hidden(self) -> Tensor:
        """The hidden states from which keys and values are projected, `[layers, rows, width]`."""
        return self._compute_signal("hidden")

    @cached_property
    def incoming_keys(self) -> Tensor:
        """The keys of the new rows before RoPE, `[layers, incoming, key heads, dim]`."""
        return self._compute_signal("incoming_keys")

    @cached_property
    def incoming_values(self) -> Tensor:
        """The values of the new rows, `[layers, incoming, key heads, dim]`."""
        return self._compute_signal("incoming_values")

    @cached_property
    def incoming_hidden(self) -> Tensor:
        """The hidden states of the new rows, `[layers, incoming, width]`."""
        return self._compute_signal("incoming_hidden")

    @cached_property
    def attention(self) -> Tensor:
        """The mean attention from the incoming passage to each row, `[layers, heads, rows]`."""
        return self._compute_signal("attention")

    @cached_property
    def surprisal(self) -> Tensor:
        """The negative log-probability of the row's token when it was written, in nats."""
        return self._compute_signal("surprisal")

    @cached_property
    def rereading(self) -> Tensor:
        """The mean attention from a second pass of the newest write, `[layers, heads, rows]`."""
        return self._compute_signal("rereading")

    @cached_property
    def incoming_queries(self) -> Tensor:
        """The queries of the new rows before RoPE, `[layers, incoming, heads, dim]`."""
        return self._compute_signal("incoming_queries")

    @cached_property
    def keys_as_read(self) -> Tensor:
        """The keys rotated relative to the positions after the pool, in the shape of `keys`.

        Their dot product with an unrotated query is its attention logit from those positions.
        """
        return self._compute_signal("keys_as_read")

    @cached_property
    def answer_distance(self) -> Tensor:
        """The distance in tokens to the nearest answer. Reading it marks the run as an oracle."""
        return self._compute_signal("answer_distance")

    def masked_kl(self, blocks: int, tokens: int) -> Tensor:
        """Return KL(intact || masked) for masking each row's block of slots in all layers.

        Args:
            blocks: The number of blocks into which the slots are divided.
            tokens: The number of leading tokens of the incoming passage over whose next-token
                distributions the divergence is averaged.
        """
        return self._compute_signal("masked_kl", blocks, tokens)

    def spelled(self, token_ids: Tensor) -> list[str]:
        """Return the text that each token adds when `token_ids`, `[tokens]`, is decoded.

        A token that ends in an incomplete character adds an empty string.
        """
        return self._get_signal_provider("spelled")(token_ids.tolist())

    def _compute_signal(self, name: str, *arguments: int) -> Tensor:
        return self._get_signal_provider(name)(*arguments).float()

    def _get_signal_provider(self, name: str) -> Callable[..., Any]:
        """Return the provider of the signal `name`, and add `name` to `signals_read`."""
        if name not in self._signal_providers:
            raise MissingSignalError(name)
        self._ledger.signals_read.add(name)
        return self._signal_providers[name]
