"""Eviction statistics that are accumulated over all ledgers of one run."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from operator import truediv
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evals.config.registry import serialise_parameters
from evals.runs.mechanism_kind import MechanismKind
from evals.storage.hashing import derive_seed
from eviction.ledger import Ledger
from eviction.metrics.overlap import (
    compute_chance_jaccard,
    compute_jaccard_matrix,
    compute_off_diagonal_mean,
    compute_row_jaccard,
)
from eviction.metrics.signal_liveness import SignalLivenessTest
from eviction.policies.positional.random import Random
from eviction.policy import Policy

_MAX_LIVENESS_WRITES_PER_POOL = 40
"""The liveness test of a pool stops after this many writes."""
_MAX_LIVENESS_WRITES_PER_RUN = 200
"""A pool that is created after this many writes of a run has no liveness test."""


@dataclass
class EvictionCounters:
    """JSON-serialisable sums over the recorded writes."""

    write_count: int = 0
    chance_jaccard_sum: float = 0
    row_jaccard_sum: float = 0
    layer_jaccard_by_step: dict[int, tuple[float, int]] = field(default_factory=dict)
    """For each step, the sum of Layer-Jaccard and the number of writes in that sum."""
    jaccard_matrix_sum: list[list[float]] = field(default_factory=list)
    """`[layers, layers]`"""
    liveness: SignalLivenessTest = field(default_factory=SignalLivenessTest)
    signals_read: set[str] = field(default_factory=set)


class EvictionTrace:
    """The eviction statistics of one policy in one drop mode, over all pools of a run."""

    def __init__(self, policy_name: str, policy: Policy, drop_mode: str, seed: int) -> None:
        self.policy_name = policy_name
        self.policy = policy
        self.drop_mode = drop_mode
        self.seed = seed
        self.shared = drop_mode == "shared"
        self.counters = EvictionCounters()

    @property
    def counters(self) -> EvictionCounters:
        """The sums so far. Assign to it to resume a run."""
        self._counters.jaccard_matrix_sum = self._jaccard_matrix_sum.tolist()
        return self._counters

    @counters.setter
    def counters(self, counters: EvictionCounters) -> None:
        self._counters = counters
        self._jaccard_matrix_sum = np.array(counters.jaccard_matrix_sum or [[0.0]])

    def create_ledger(
        self, layer_count: int, size: int, device: torch.device | None = None, salt: str = ""
    ) -> Ledger:
        """Return an empty ledger. Each `salt` gives different random draws for the same passage."""
        # The copy prevents state that a policy stores on itself from reaching the next pool.
        policy = deepcopy(self.policy)
        seed = derive_seed(self.seed, salt) if salt else self.seed
        ledger = Ledger(layer_count, size, policy, shared=self.shared, seed=seed, device=device)
        is_random = isinstance(self.policy, Random)
        if not is_random and self._counters.write_count < _MAX_LIVENESS_WRITES_PER_RUN:
            ledger.liveness = self._counters.liveness
        return ledger

    def record_eviction(self, ledger: Ledger, eviction_mask: Tensor, steps: Sequence[int]) -> None:
        """Add a write's `eviction_mask`, `[layers, rows]`, to the totals and each of `steps`."""
        counters = self._counters
        jaccard_matrix = compute_jaccard_matrix(eviction_mask)
        layer_jaccard = compute_off_diagonal_mean(jaccard_matrix)
        # Not in place: the initial `[1, 1]` array is broadcast to `[layers, layers]`.
        self._jaccard_matrix_sum = self._jaccard_matrix_sum + jaccard_matrix.numpy()
        for step in steps:
            jaccard_sum, write_count = counters.layer_jaccard_by_step.get(step, (0, 0))
            counters.layer_jaccard_by_step[step] = jaccard_sum + layer_jaccard, write_count + 1
        counters.write_count += 1
        counters.signals_read |= ledger.signals_read
        counters.row_jaccard_sum += compute_row_jaccard(ledger.evicted_addresses)
        evicted_count = int(eviction_mask[0].sum())
        counters.chance_jaccard_sum += compute_chance_jaccard(evicted_count, ledger.size)
        if ledger.write_count >= _MAX_LIVENESS_WRITES_PER_POOL or counters.liveness.is_alive:
            ledger.liveness = None

    def build_record_fields(self, steps: Sequence[int], settings: dict[str, Any]) -> dict[str, Any]:
        """Return the eviction-specific fields of the run record.

        Per-step Layer-Jaccard is None for the stream protocol and for a purge, which writes only
        at step 0.
        """
        counters = self._counters
        is_purge = settings.get("purge")
        sums_by_step = counters.layer_jaccard_by_step
        jaccard_sum, write_count = map(sum, zip(*sums_by_step.values(), strict=True))
        jaccard_per_step = None
        if not is_purge and settings.get("protocol") != "stream":
            jaccard_per_step = [truediv(*sums_by_step[step]) for step in steps]
        mean_jaccard_matrix = self._jaccard_matrix_sum / counters.write_count
        policy_settings = {"drop": self.drop_mode, "parameters": serialise_parameters(self.policy)}
        return {
            "mechanism": MechanismKind.PURGE if is_purge else MechanismKind.EVICTION,
            "name": self.policy_name,
            "layer_jaccard": jaccard_sum / write_count,
            "layer_jaccard_per_step": jaccard_per_step,
            "layer_jaccard_matrix": mean_jaccard_matrix.round(4).tolist(),
            "layer_jaccard_chance": counters.chance_jaccard_sum / counters.write_count,
            "row_jaccard": counters.row_jaccard_sum / counters.write_count,
            "dead_signal": counters.liveness.is_dead,
            "settings": settings | policy_settings,
        }
