"""The backend interface, and the pool descriptions that a backend returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from evals.errors import UserError
from evals.models.encoding import TokenIds
from evals.models.loading.checkpoint import Checkpoint
from evals.models.network.decoder import Decoder
from evals.models.scoring import Scorer
from eviction import Policy
from eviction.settings import DEFAULT_POLICY, DROP_MODES
from eviction.signal_validation import select_feasible_policies
from memory_pool.settings import PoolSettings
from memory_pool.storage.long_term import LongTermStore
from memory_pool.storage.rows import EncodedPassage, RowTensors

MAX_WRITE_TOKENS = 512


@dataclass(frozen=True)
class PoolLayout:
    """The dimensions and defaults of a checkpoint's pool, available without loading weights."""

    layer_count: int
    context_length: int
    """The number of positions available for the pool and the text after it."""
    max_write_tokens: int
    """A study splits a longer passage into several writes."""
    pool_rows: int | None = None
    """The number of rows in each layer if training has fixed it, otherwise None."""
    write_rows: int | None = None
    """The number of rows per write if training has fixed it. If None, there is one per token."""
    default_drop_mode: str = DROP_MODES[0]
    default_policy: str = DEFAULT_POLICY
    unavailable_signals: frozenset[str] = frozenset()
    """The names of the signals that the backend does not provide to policies."""

    def count_write_rows(self, passage: TokenIds) -> int:
        return self.write_rows or len(passage)

    def resolve_pool_size(self, requested_rows: int | None) -> int | None:
        """Return `pool_rows` if it is fixed, otherwise `requested_rows`.

        Raises:
            UserError: If both are set and they differ.
        """
        if self.pool_rows and requested_rows not in (None, self.pool_rows):
            raise UserError(
                f"this checkpoint's trained pool has {self.pool_rows} rows; omit --pool-rows"
            )
        return self.pool_rows or requested_rows

    def require_context_fit(self, pool_size: int, text_token_count: int) -> None:
        """Raise `UserError` if `pool_size + text_token_count` exceeds `context_length`."""
        if pool_size + text_token_count <= self.context_length:
            return
        max_pool_size = self.context_length - text_token_count
        suggestion = "use shorter texts"
        if not self.pool_rows and max_pool_size > 0:
            suggestion = f"use --pool-rows {max_pool_size} or fewer"
        raise UserError(
            f"a pool of {pool_size} rows and a text of {text_token_count} tokens exceed the "
            f"{self.context_length} positions of the model's context; {suggestion}"
        )

    def resolve_policies(
        self,
        strategy: str | Policy | Iterable[str | Policy] | None,
        *extra_unavailable_signals: str,
    ) -> dict[str, tuple[str, Policy]]:
        """Return a `(spec, policy)` pair by name for `strategy`, or for `default_policy` if None.

        Raises:
            UnavailableSignalError: If an explicitly selected policy reads a signal in
                `unavailable_signals` or `extra_unavailable_signals`.
        """
        return select_feasible_policies(
            self.default_policy if strategy is None else strategy,
            {*self.unavailable_signals, *extra_unavailable_signals},
            reason="this pool does not provide",
            suggestion="specify a policy that does not read it",
        )


@dataclass(frozen=True)
class InitialPool:
    """The contents of a full pool before the first write, unrelated to the evaluated facts."""

    rows: RowTensors
    """The rows of the pool, followed by those of `long_term_store`."""
    token_ids: TokenIds
    """The token id of each row of the pool."""
    block_count: int
    """The number of earlier writes to which the ledger attributes the rows."""
    surprisal: Callable[[], Tensor] | None = None
    long_term_store: LongTermStore | None = None


class Backend(ABC):
    """An encoder of passages into pool rows. All backends read their rows through `Scorer`."""

    name: ClassVar[str]
    """The value of `settings.backend` in a run record."""

    def __init__(self, checkpoint: Checkpoint, decoder: Decoder) -> None:
        self.checkpoint = checkpoint
        self.decoder = decoder
        self.scorer = Scorer(decoder, checkpoint.tokenizer)

    @property
    @abstractmethod
    def sink_rows(self) -> RowTensors:
        """The rows that precede the pool in every read."""

    @classmethod
    @abstractmethod
    def read_layout(cls, checkpoint: Checkpoint) -> PoolLayout:
        """Return the pool layout of `checkpoint` without loading its weights."""

    @classmethod
    @abstractmethod
    def load_backend(cls, checkpoint: Checkpoint, settings: PoolSettings) -> Backend:
        """Load the weights of `checkpoint` with the device and precision in `settings`."""

    @abstractmethod
    def create_initial_pool(self, pool_size: int) -> InitialPool:
        """Return the initial contents of a pool with `pool_size` rows in each layer."""

    @abstractmethod
    def encode_passages(
        self, passages: Sequence[TokenIds], previous_rows: Sequence[RowTensors]
    ) -> list[EncodedPassage]:
        """Return the rows of each passage, given the rows of the write that precedes it.

        The result depends only on `passages` and `previous_rows`, never on eviction decisions.
        """
