"""Detection of the signals that a policy reads, by a dry run before any weights are loaded."""

from collections.abc import Collection, Iterable
from copy import deepcopy
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from evals.errors import UserError
from evals.progress import logger
from eviction.ledger import Ledger
from eviction.policies.registry import POLICIES
from eviction.policy import Policy
from eviction.view import MissingSignalError

ORACLE_SIGNAL = "answer_distance"

# The dimensions of the dummy pool.
_LAYER_COUNT = 2
_ROW_COUNT = 16
_INCOMING_COUNT = 4
_HEAD_COUNT = 2
_HEAD_DIM = 8

_SIGNAL_SHAPES = {
    "keys": (_LAYER_COUNT, _ROW_COUNT, _HEAD_COUNT, _HEAD_DIM),
    "values": (_LAYER_COUNT, _ROW_COUNT, _HEAD_COUNT, _HEAD_DIM),
    "hidden": (_LAYER_COUNT, _ROW_COUNT, _HEAD_COUNT * _HEAD_DIM),
    "incoming_keys": (_LAYER_COUNT, _INCOMING_COUNT, _HEAD_COUNT, _HEAD_DIM),
    "incoming_values": (_LAYER_COUNT, _INCOMING_COUNT, _HEAD_COUNT, _HEAD_DIM),
    "incoming_hidden": (_LAYER_COUNT, _INCOMING_COUNT, _HEAD_COUNT * _HEAD_DIM),
    "attention": (_LAYER_COUNT, _HEAD_COUNT, _ROW_COUNT),
    "rereading": (_LAYER_COUNT, _HEAD_COUNT, _ROW_COUNT),
    "incoming_queries": (_LAYER_COUNT, _INCOMING_COUNT, _HEAD_COUNT, _HEAD_DIM),
    "keys_as_read": (_LAYER_COUNT, _ROW_COUNT, _HEAD_COUNT, _HEAD_DIM),
    ORACLE_SIGNAL: (_LAYER_COUNT, _ROW_COUNT),
    "masked_kl": (_LAYER_COUNT, _ROW_COUNT),
    "surprisal": (_LAYER_COUNT, _ROW_COUNT),
}
MODEL_SIGNALS = frozenset({*_SIGNAL_SHAPES, "spelled"})
"""The names of the signals that require a model."""


class UnavailableSignalError(UserError):
    """A policy reads a signal that the pool does not provide."""

    def __init__(self, policy_name: str, signal: str, reason: str, suggestion: str) -> None:
        self.signal = signal
        self.problem = f"policy {policy_name} reads the signal '{signal}', which {reason}"
        """The message without `suggestion`."""
        super().__init__(f"{self.problem}; {suggestion}" if suggestion else self.problem)
        self._arguments = (policy_name, signal, reason, suggestion)

    def __reduce__(self) -> tuple[type[Self], tuple[str, ...]]:
        return type(self), self._arguments


def find_missing_signal(policy: Policy, unavailable_signals: Collection[str]) -> str | None:
    """Return the first of `unavailable_signals` that a copy of `policy` reads on a dummy pool."""
    if not unavailable_signals:
        return None
    write_count = _ROW_COUNT // _INCOMING_COUNT
    ledger = Ledger(_LAYER_COUNT, _ROW_COUNT, deepcopy(policy))
    ledger.fill_initial_rows(range(_ROW_COUNT), write_count)
    signals = {
        name: partial(_create_dummy_signal, name)
        for name in MODEL_SIGNALS - set(unavailable_signals)
    }
    try:
        for _ in range(write_count):
            ledger.evict_and_append(range(_INCOMING_COUNT), signals=signals)
    except MissingSignalError as error:
        return error.signal
    except UserError:
        pass  # The policy may depend on the real pool's shape. The real run reports other errors.
    return None


def select_feasible_policies(
    strategy: str | Policy | Iterable[str | Policy],
    unavailable_signals: Collection[str],
    reason: str,
    suggestion: str = "",
) -> dict[str, tuple[str, Policy]]:
    """Resolve `strategy` to policies that read none of `unavailable_signals`.

    A policy that only `all` selects is omitted if it reads an unavailable signal (with a warning)
    or `ORACLE_SIGNAL` (without one).

    Args:
        strategy: A comma-separated list of specs, `all`, a policy, or an iterable of those.
        unavailable_signals: The names of the signals that the pool does not provide.
        reason: The clause that completes "reads the signal 'x', which ..." in messages.
        suggestion: The fix to append to the error message.

    Returns:
        A `(spec, policy)` pair by policy name.

    Raises:
        UnavailableSignalError: If an explicitly selected policy reads an unavailable signal.
    """
    policies = POLICIES.resolve_with_specs(strategy)
    requested_names = list(map(str.strip, strategy.split(","))) if isinstance(strategy, str) else []
    for name, (_, policy) in list(policies.items()):
        is_implicit = (
            "all" in requested_names
            and name not in requested_names
            and name in POLICIES.builtin_classes
        )
        excluded_signals = (
            {*unavailable_signals, ORACLE_SIGNAL} if is_implicit else unavailable_signals
        )
        try:
            _require_signals(name, policy, excluded_signals, reason, suggestion)
        except UnavailableSignalError as error:
            if not is_implicit:
                raise
            if error.signal != ORACLE_SIGNAL:
                logger.warning(f"skipped: {error.problem}")
            del policies[name]
    return policies


def _require_signals(
    name: str, policy: Policy, unavailable_signals: Collection[str], reason: str, suggestion: str
) -> None:
    if signal := find_missing_signal(policy, unavailable_signals):
        raise UnavailableSignalError(name, signal, reason, suggestion)


def _create_dummy_signal(name: str, *arguments: Any) -> Tensor | list[str]:
    if name == "spelled":
        return [" word"] * len(arguments[0])
    return torch.rand(_SIGNAL_SHAPES[name], generator=torch.Generator().manual_seed(0))
