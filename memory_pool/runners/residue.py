"""Decomposition of the difference between a forget-only purge and an exact purge.

An intermediate pool has the slots of the purged pool, but takes each remaining write's rows from
the replay without the target. It differs from the purged pool only in the conditioning of later
writes on the target, and from the replayed pool only in which rows were evicted.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, override

import torch
from torch import Tensor

from memory_pool.pool.state import PoolSnapshot
from memory_pool.protocols.streams import Stream
from memory_pool.runners.purge import purge_target_rows, replay_without_targets
from memory_pool.runners.retention import (
    ExperimentArm,
    MeasurementPoint,
    RetentionRunner,
    StreamState,
)

RESIDUE_POOL_INDICES = range(3)
"""The purged, intermediate and replayed pools. These indices are used as the measured steps."""


class ResidueRunner(RetentionRunner):
    """Measures the purged, intermediate and replayed pools of each stream, for a single arm."""

    write_pass_count = 2

    def __init__(self, *runner_arguments: Any) -> None:
        super().__init__(*runner_arguments)
        self.empty_slot_fractions: list[float] = []
        """For each target's pool, the fraction of its slots that the purge emptied."""

    @override
    def collect_measurement_points(
        self, streams: list[Stream], arms: Sequence[ExperimentArm], measured_steps: Sequence[int]
    ) -> list[MeasurementPoint]:
        stream_states, _ = self.write_streams(streams, arms, ())
        replayed_states = replay_without_targets(self, streams, arms)
        points: list[MeasurementPoint] = []
        for state, replayed_state in zip(stream_states, replayed_states, strict=True):
            [pool] = state.pools
            [replayed_pool] = replayed_state.pools
            purge_target_rows(state, pool, 1)
            snapshots = (
                pool.snapshot,
                _build_intermediate_snapshot(state, replayed_state),
                replayed_pool.snapshot,
            )
            points += (
                MeasurementPoint(index, state.stream, arms[0], snapshots[index])
                for index in RESIDUE_POOL_INDICES
            )
            if state.stream.is_target:
                self.empty_slot_fractions.append(float((pool.ledger.address < 0).float().mean()))
        return points


def _build_intermediate_snapshot(
    purged_state: StreamState, replayed_state: StreamState
) -> PoolSnapshot:
    """Return the purged pool's snapshot, with each row replaced by its replayed counterpart."""
    stream = purged_state.stream
    address, store = purged_state.pools[0].snapshot
    purged_write_indices = stream.gold_write_indices if stream.is_target else ()
    retained_ranges = [
        address_range
        for write_index, address_range in enumerate(purged_state.address_ranges)
        if write_index not in purged_write_indices
    ]
    address_map = torch.arange(purged_state.address_ranges[-1].stop, device=address.device)
    for old_range, new_range in zip(retained_ranges, replayed_state.address_ranges, strict=True):
        address_map[old_range.start : old_range.stop] += new_range.start - old_range.start

    def map_addresses(old_address: Tensor) -> Tensor:
        return address_map[old_address].where(old_address >= 0, old_address)

    if store:
        store = replace(store, address=map_addresses(store.address))
    return PoolSnapshot(map_addresses(address), store)
