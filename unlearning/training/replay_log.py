"""Snapshots and replay, which let interrupted training resume with identical results.

A method is a generator, whose state cannot be serialised. On resume it runs again from the start
and receives the recorded result of each computation, until it reaches the last snapshot.
"""

import json
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from evals.progress import logger
from evals.storage.atomic_files import write_file_atomically
from evals.storage.journal import (
    Journal,
    create_corrupt_file_error,
    deserialise_value,
    serialise_value,
)

_EVENTS_KEY = "events"
_MIN_SNAPSHOT_INTERVAL_SECONDS = 60
_SNAPSHOT_BYTES_PER_SECOND = 20e6
"""Sets the default interval: at a disk speed of 200 MB/s, snapshots take 10% of the run time."""


class ReplayLog:
    """The ordered results that a training run has read from its model, and its last snapshot.

    Args:
        file: The snapshot's path, or None to disable recording.
        snapshot_interval: Seconds between snapshots, or None to derive it from their size.
        events: The serialised results stored in `file`, or None if there is no snapshot.
    """

    def __init__(
        self,
        file: Path | None = None,
        snapshot_interval: float | None = None,
        events: list[str] | None = None,
    ) -> None:
        self._file = file
        self._snapshot_interval = snapshot_interval
        self._last_snapshot_time = time.monotonic()
        self._events = events or []
        self._next_event_index = 0
        self.has_pending_snapshot = events is not None
        """Whether a snapshot must be loaded when the replay ends."""

    @classmethod
    def from_journal(
        cls, journal: Journal | None, name: str, snapshot_interval: float | None
    ) -> Self:
        """Return the log `name` of `journal`, with the events of its snapshot if one exists."""
        if not journal or not journal.directory:
            return cls()
        file = journal.directory / f"{name}.safetensors"
        if not file.is_file():
            return cls(file, snapshot_interval)
        encoded_events = _read_tensors(file, lambda key: key == _EVENTS_KEY)[_EVENTS_KEY]
        return cls(file, snapshot_interval, json.loads(encoded_events.numpy().tobytes()))

    @property
    def is_replaying(self) -> bool:
        return self._next_event_index < len(self._events)

    def once[T](self, result_type: type[T], compute: Callable[[], T]) -> T:
        """Return and record `compute()` or, during a replay, return the next recorded result.

        A replay skips `compute`, so it must have no side effect that the snapshot does not restore.
        """
        if not self._file:
            return compute()
        if self.is_replaying:
            result: T = deserialise_value(result_type, self._events[self._next_event_index])
        else:
            result = compute()
            self._events.append(serialise_value(result_type, result))
        self._next_event_index += 1
        return result

    def load_snapshot(self) -> dict[str, Tensor]:
        """Return the tensors of the pending snapshot, and restart the snapshot timer."""
        self.has_pending_snapshot = False
        self._last_snapshot_time = time.monotonic()
        assert self._file
        return _read_tensors(self._file, lambda key: key != _EVENTS_KEY)

    def save_snapshot_if_due(
        self, byte_count: int, get_state: Callable[[], Mapping[str, Tensor]]
    ) -> None:
        """Save `get_state()`, of about `byte_count` bytes, if the interval has elapsed.

        A failed write logs a warning and does not interrupt training.
        """
        interval = self._snapshot_interval
        if interval is None:
            interval = max(_MIN_SNAPSHOT_INTERVAL_SECONDS, byte_count / _SNAPSHOT_BYTES_PER_SECOND)
        if not self._file or time.monotonic() - self._last_snapshot_time < interval:
            return
        event_bytes = bytearray(json.dumps(self._events), "ascii")
        tensors = {name: tensor.contiguous() for name, tensor in get_state().items()}
        tensors[_EVENTS_KEY] = torch.frombuffer(event_bytes, dtype=torch.uint8)
        try:
            with write_file_atomically(self._file) as temporary_path:
                save_file(tensors, temporary_path)
        except (OSError, SafetensorError) as error:
            logger.warning(f"continuing without a snapshot for --resume ({error})")
        self._last_snapshot_time = time.monotonic()

    def delete_snapshot(self) -> None:
        """Delete the snapshot file. Call this after the run's result has been saved."""
        if self._file:
            self._file.unlink(missing_ok=True)


def _read_tensors(path: Path, is_requested: Callable[[str], bool]) -> dict[str, Tensor]:
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in filter(is_requested, file.keys())}
    except SafetensorError:
        raise create_corrupt_file_error(path) from None
