"""A size-limited cache of tensors that are constant during training."""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from evals.models.encoding import Span, TokenIds
from evals.storage.hashing import compute_digest

type Key = tuple[Hashable, TokenIds | Span]
"""A label for the quantity, and the tokens that it was computed for."""


class TensorCache:
    """Stores tensors up to `max_bytes` in total, and never evicts one.

    Snapshots include the cache, because a value recomputed in another batch would be rounded
    differently.
    """

    def __init__(self, max_bytes: int, device: torch.device) -> None:
        self._max_bytes = max_bytes
        self._device = device
        self._tensors: dict[Key, Tensor] = {}
        self._restored_tensors: dict[str, Tensor] = {}
        """Snapshot entries by key digest. Each moves to `_tensors` on its first lookup."""
        self.nbytes = 0

    def get_tensor(self, key: Key) -> Tensor | None:
        if self._restored_tensors:
            tensor = self._restored_tensors.pop(_compute_key_digest(key), None)
            if tensor is not None:
                self._tensors[key] = tensor
        return self._tensors.get(key)

    def add_tensor(self, key: Key, value: Tensor) -> None:
        """Store a detached copy of `value`, unless `key` exists or the limit would be exceeded."""
        if self.nbytes + value.nbytes <= self._max_bytes and self.get_tensor(key) is None:
            self._tensors[key] = value.detach().clone()
            self.nbytes += value.nbytes

    def export_state(self) -> dict[str, Tensor]:
        """Return all entries by key digest."""
        tensors = {_compute_key_digest(key): tensor for key, tensor in self._tensors.items()}
        return self._restored_tensors | tensors

    def restore_state(self, state: Mapping[str, Tensor]) -> None:
        """Replace the contents with a result of `export_state`."""
        self._tensors = {}
        self._restored_tensors = {
            digest: tensor.to(self._device, copy=True) for digest, tensor in state.items()
        }
        self.nbytes = sum(tensor.nbytes for tensor in state.values())


def _compute_key_digest(key: Key) -> str:
    return compute_digest(_format_key(key))[:24]


def _format_key(key: Key) -> str:
    """Return the text whose digest names a tensor in a snapshot. Its format must not change."""
    label, tokens = key
    if not isinstance(tokens, Span):
        return repr(key)
    return (
        f"({label!r}, Span(ids={tokens.ids!r}, start={tokens.start!r}, "
        f"carriers={tokens.fact_positions!r}, only={tokens.selected_positions!r}, "
        f"heads={tokens.phrase_starts!r}))"
    )
