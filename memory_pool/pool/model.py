"""`MemoryModel`: the interactive API for one model with one pool."""

from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from evals.errors import UserError
from evals.facts import Fact
from evals.models.encoding import DEFAULT_MAX_NEW_TOKENS, Encoder, Probe, TokenIds
from evals.models.loading.checkpoint import POOL_FAMILIES, Checkpoint
from evals.models.network.attention import Prefix
from evals.models.reply import ProbeReply
from eviction import POLICIES, Ledger, Policy
from eviction.ledger import require_pool_capacity
from eviction.signal_validation import ORACLE_SIGNAL
from memory_pool.backends import select_backend_class
from memory_pool.backends.base import Backend
from memory_pool.pool.serialization import restore_pool, save_pool
from memory_pool.pool.state import Pool, build_pool_prefix, write_to_pools
from memory_pool.settings import PoolSettings
from memory_pool.storage.long_term import UNKNOWN_WRITE_ID
from memory_pool.storage.rows import RowStore

DEFAULT_POOL_ROWS = 512

type TextOrTokenIds = str | Tensor | Sequence[int]


class MemoryModel:
    """A language model that attends to a fixed-size memory pool.

    Create one with `load`. Only `write`, `forget` and `restore` change the pool's contents.
    """

    _replay_base: Pool
    """The pool as it was loaded or restored, on the CPU. An exact `forget` starts from it."""

    def __init__(self, backend: Backend, pool: Pool) -> None:
        self.backend = backend
        self.tokenizer = backend.scorer.tokenizer
        self._encoder = Encoder(self.tokenizer, add_bos=False)
        self._layout = backend.read_layout(backend.checkpoint)
        self._pool = pool
        self._reset_replay_state()

    @classmethod
    def from_backend(cls, backend: Backend, ledger: Ledger, *, empty: bool = False) -> Self:
        """Create a model from a loaded backend and a new ledger.

        The pool starts with the initial rows of `backend`, or with no rows if `empty`.
        """
        pool = Pool(ledger, RowStore(backend.sink_rows, 0))
        if not empty:
            initial_pool = backend.create_initial_pool(ledger.size)
            pool.row_store.reset_storage(len(initial_pool.rows))
            pool.row_store.add_rows(initial_pool.rows)
            pool.fill_initial_rows(initial_pool)
        return cls(backend, pool)

    @classmethod
    def load(
        cls,
        model: str | Path,
        policy: str | Policy | None = None,
        *,
        empty: bool = False,
        **options: Any,
    ) -> MemoryModel:
        """Load a model and create its memory pool.

        A MemoryLLM or M+ checkpoint starts with its trained pool. Any other supported model gets a
        training-free pool that is initialised from filler text.

        Args:
            model: A Hugging Face model id or a checkpoint directory.
            policy: An eviction policy or its spec, such as `"age:window=256"`. The default
                depends on the backend.
            empty: Whether a training-free pool starts with no rows instead of filler text.
            **options: `pool_rows`, `drop`, `seed`, `device`, `dtype`, `load_in_4bit` and
                `round_rope`.

        Raises:
            UserError: If the model is unsupported, or the policy or an option is invalid for it.
        """
        settings = PoolSettings(**options)
        requested_policy = POLICIES.resolve_instance(policy) if policy else policy
        checkpoint = Checkpoint.from_name(model, POOL_FAMILIES)
        backend_class = select_backend_class(checkpoint)
        layout = backend_class.read_layout(checkpoint)
        # Checking for a signal takes a dry run of the policy. A caller's instance is not run only
        # for the oracle signal: if it reads that signal, its first write fails instead.
        unavailable_signals = [ORACLE_SIGNAL] if isinstance(policy, str) else []
        [(_, resolved_policy)] = layout.resolve_policies(
            requested_policy, *unavailable_signals
        ).values()
        default_pool_size = min(DEFAULT_POOL_ROWS, (layout.context_length + 1) // 2)
        pool_size = layout.resolve_pool_size(settings.pool_rows) or default_pool_size
        layout.require_context_fit(pool_size, 1)
        drop_mode, *extra_drop_modes = settings.parse_drop_modes(layout.default_drop_mode)
        if extra_drop_modes:
            raise UserError(
                f"drop is '{settings.drop}', but a pool has one drop mode; specify only one"
            )
        if empty and checkpoint.has_pool:
            raise UserError(f"the trained pool of {model} is always full; omit empty")
        backend = backend_class.load_backend(checkpoint, settings)
        ledger = Ledger(
            layout.layer_count,
            pool_size,
            resolved_policy,
            shared=drop_mode == "shared",
            seed=settings.seed,
            device=backend.decoder.device,
        )
        return cls.from_backend(backend, ledger, empty=empty)

    @property
    def ledger(self) -> Ledger:
        """The pool's metadata: the write id, position and token of each row."""
        return self._pool.ledger

    def write(self, passage: TextOrTokenIds) -> int:
        """Write a passage to the pool, evicting rows as needed, and return its write id.

        Args:
            passage: Text, or a 1-D sequence of token ids.

        Raises:
            UserError: If `passage` is empty, has invalid token ids or exceeds the pool's size.
        """
        token_ids = self._convert_to_token_ids(passage)
        write_id = self.ledger.next_write_id
        self._write_passage(self._pool, token_ids)
        self._passages_by_write[write_id] = token_ids
        return write_id

    def forget(self, write_id: int, exact: bool = False) -> None:
        """Delete a write from the pool, by purging its rows or by replaying the other writes.

        The other writes keep their ids.

        Args:
            write_id: An id returned by `write`.
            exact: If false, purge the write's rows; the rows of later writes that were conditioned
                on them are unchanged. If true, replay all other passages on the pool as it was
                loaded or restored.

        Raises:
            UserError: If `write_id` does not exist, or if `exact` is set for a write that was
                restored from a file.
        """
        self._validate_write_id(write_id)
        is_restored_write = write_id < self._replay_base.ledger.next_write_id
        if exact and is_restored_write:
            raise UserError(
                f"write {write_id} is from a saved pool, which stores no passages to replay; "
                "omit exact, or write the other passages to a new pool"
            )
        if exact:
            self._pool = self._replay_writes(excluded_write_id=write_id)
        else:
            self._pool.purge_write(write_id)
        if is_restored_write:  # Otherwise a later replay would reintroduce the write.
            replay_base = self._replay_base.copy_to_device(self.backend.decoder.device)
            replay_base.purge_write(write_id)
            self._replay_base = replay_base.copy_to_device("cpu")
        self._passages_by_write.pop(write_id, None)

    def logits(self, text: TextOrTokenIds) -> Tensor:
        """Return the float32 logits `[tokens, vocabulary]` of `text`, conditioned on the pool.

        `text` is a string or a 1-D sequence of token ids. The pool is not modified.
        """
        token_ids = self._convert_to_token_ids(text)
        return self.backend.scorer.compute_logits(token_ids, self._build_prefix())

    def generate(self, prompt: TextOrTokenIds, max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS) -> str:
        """Return the greedy continuation of `prompt`, conditioned on the pool.

        `prompt` is a string or a 1-D sequence of token ids. At most `max_new_tokens` tokens are
        generated. The pool is not modified.
        """
        if max_new_tokens < 1:
            raise UserError(f"max_new_tokens is {max_new_tokens}; specify 1 or more")
        probe = Probe(self._convert_to_token_ids(prompt), max_new_tokens=max_new_tokens)
        return self.backend.scorer.evaluate_probes([probe], self._build_prefix())[0].generation

    def ask(self, facts: Sequence[Fact]) -> list[ProbeReply]:
        """Score `facts` against the pool, as `evict` does, and return one reply per fact.

        A reply has the generated text, its accuracy and the answer's probability. The pool is not
        modified.
        """
        probes = [self._encoder.encode_fact(fact) for fact in facts]
        return self.backend.scorer.evaluate_probes(probes, self._build_prefix())

    def save(self, path: str | Path) -> None:
        """Save the pool to one safetensors file, atomically.

        The file contains the rows, the ledger with its per-row policy state, and any long-term
        store. It does not contain the model's weights.

        Raises:
            UserError: If `path` cannot be written.
        """
        save_pool(self._pool, Path(path).expanduser(), self.backend.checkpoint.hash)

    def restore(self, path: str | Path) -> None:
        """Replace the pool with one that `save` wrote for the same weights.

        Later writes use this model's policy and seed.

        Raises:
            UserError: If `path` is not a saved pool, has a newer format or is for other weights.
        """
        restore_pool(self._pool, Path(path).expanduser(), self.backend.checkpoint.hash)
        self._reset_replay_state()

    def _reset_replay_state(self) -> None:
        """Make the current pool the base of future replays, and clear the recorded passages."""
        self._replay_base = self._pool.copy_to_device("cpu")
        self._passages_by_write: dict[int, TokenIds] = {}

    def _replay_writes(self, excluded_write_id: int) -> Pool:
        """Return a new pool with every recorded passage but `excluded_write_id` written again."""
        pool = self._replay_base.copy_to_device(self.backend.decoder.device)
        for write_id in range(pool.ledger.next_write_id, self.ledger.next_write_id):
            if write_id in self._passages_by_write and write_id != excluded_write_id:
                self._write_passage(pool, self._passages_by_write[write_id])
            else:
                pool.ledger.skipped_write_ids.append(write_id)
        return pool

    def _write_passage(self, pool: Pool, token_ids: TokenIds) -> None:
        row_count = self._layout.count_write_rows(token_ids)
        require_pool_capacity(pool.ledger.size, row_count)
        [write] = self.backend.encode_passages([token_ids], [pool.previous_rows])
        if pool.row_store.used_row_count + row_count > pool.row_store.capacity:
            # The extra capacity amortises compaction over several writes.
            pool.compact_storage(spare_row_count=row_count + pool.ledger.size // 2)
        address = pool.row_store.add_rows(write.rows)
        write_to_pools(self.backend, [pool], [write], [address])

    def _validate_write_id(self, write_id: int) -> None:
        """Raise `UserError` unless `write_id` exists and all its rows can be identified."""
        write_count = self.ledger.next_write_id
        if (
            type(write_id) is bool
            or not isinstance(write_id, Integral)
            or not 0 <= write_id < write_count
        ):
            raise UserError(
                f"there is no write {write_id!r} among the {write_count} writes; pass an id "
                "returned by write()"
            )
        is_restored_without_digest = (
            write_id < self._replay_base.ledger.next_write_id
            and write_id not in self.ledger.passage_digests
        )
        store = self._pool.long_term_store
        if is_restored_without_digest and store and (store.write_id == UNKNOWN_WRITE_ID).any():
            raise UserError(
                "the pool was saved in format 1, which does not record the long-term rows of write "
                f"{write_id}; write the other passages to a new pool"
            )

    def _build_prefix(self) -> Prefix:
        return build_pool_prefix(self._pool.row_store, [self._pool.snapshot])

    def _convert_to_token_ids(self, text: TextOrTokenIds) -> TokenIds:
        """Tokenise `text` if it is a string, and validate the token ids."""
        token_ids = torch.as_tensor(
            self._encoder.tokenise_text(text) if isinstance(text, str) else text
        )
        if not token_ids.numel():
            raise UserError("the text is empty; pass at least one token")
        vocabulary_size = self.backend.decoder.vocabulary_size
        if (
            token_ids.ndim != 1
            or token_ids.is_floating_point()
            or token_ids.min() < 0
            or token_ids.max() >= vocabulary_size
        ):
            raise UserError(
                "invalid token ids; pass text or a 1-D tensor of integers from 0 to "
                f"{vocabulary_size - 1}"
            )
        return tuple(token_ids.tolist())
