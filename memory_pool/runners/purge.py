"""Execution of purge studies, which write the passages of step 0 and then delete the target."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import override

import torch
from torch import Tensor

from evals.runs.records import SURVIVAL_MEASURES
from evals.storage.hashing import derive_seed
from eviction.trace import EvictionTrace
from memory_pool.pool.state import Pool
from memory_pool.protocols.streams import Stream
from memory_pool.runners.retention import (
    ExperimentArm,
    MeasurementPoint,
    RetentionRunner,
    StreamState,
)

_ZERO_SURVIVAL = {
    name: dict.fromkeys(SURVIVAL_MEASURES, 0.0) for name in ("survival", "survival_by_chance")
}


class PurgeRunner(RetentionRunner):
    """A forget-only purge: each step deletes an equal, random fraction of the target's rows."""

    @override
    def collect_measurement_points(
        self, streams: list[Stream], arms: Sequence[ExperimentArm], measured_steps: Sequence[int]
    ) -> list[MeasurementPoint]:
        stream_states, _ = self.write_streams(streams, arms, ())
        points = []
        for step in measured_steps:
            for state in stream_states:
                for arm, pool in zip(arms, state.pools, strict=True):
                    unpurged_fraction = purge_target_rows(state, pool, step / measured_steps[-1])
                    points.append(
                        self.record_measurement_point(step, state, arm, pool, unpurged_fraction)
                    )
        return points


class ExactPurgeRunner(RetentionRunner):
    """An exact purge: after step 0, each pool is that of its stream replayed without the target."""

    write_pass_count = 2

    @override
    def collect_measurement_points(
        self, streams: list[Stream], arms: Sequence[ExperimentArm], measured_steps: Sequence[int]
    ) -> list[MeasurementPoint]:
        _, points = self.write_streams(streams, arms, [0])
        for state in replay_without_targets(self, streams, arms):
            stream = state.stream
            for arm, pool in zip(arms, state.pools, strict=True):
                for step in measured_steps[1:]:
                    points.append(MeasurementPoint(step, stream, arm, pool.snapshot))
                    for fact_index in stream.gold_fact_indices:
                        arm.row_survival[fact_index, step] = (
                            _ZERO_SURVIVAL if stream.is_target else arm.row_survival[fact_index, 0]
                        )
        return points


def purge_target_rows(stream_state: StreamState, pool: Pool, fraction: float) -> float:
    """Purge a random `fraction` of the target's rows from `pool`, and return the unpurged fraction.

    The random order is fixed, so a larger `fraction` selects a superset of a smaller one. Each
    layer has an independent order unless the drop mode is shared. A stream without a target is
    not modified.
    """
    stream = stream_state.stream
    ledger = pool.ledger
    if not stream.is_target:
        return 1
    target_addresses = torch.tensor(
        [
            address
            for write_index in stream.gold_write_indices
            for address in stream_state.address_ranges[write_index]
        ]
    )
    row_count = len(target_addresses)
    # The tolerance prevents a floating-point error from rounding an integer product up.
    purge_count = math.ceil(fraction * row_count - 1e-9)
    _, gold_token_ids = stream.writes[stream.gold_write_indices.start]
    generator = torch.Generator().manual_seed(derive_seed(ledger.seed, "purge", gold_token_ids))
    random_values = torch.rand(len(ledger.address), row_count, generator=generator)
    if ledger.shared:
        random_values = random_values[:1].expand_as(random_values)
    purge_order = random_values.argsort(1)
    purged_addresses = target_addresses[purge_order[:, :purge_count]].to(ledger.address.device)

    def compute_purge_mask(address: Tensor) -> Tensor:
        return torch.stack(
            [
                torch.isin(layer_addresses, layer_purged_addresses)
                for layer_addresses, layer_purged_addresses in zip(
                    address, purged_addresses, strict=True
                )
            ]
        )

    pool.purge_rows(compute_purge_mask)
    return 1 - purge_count / row_count


def replay_without_targets(
    runner: RetentionRunner, streams: list[Stream], arms: Sequence[ExperimentArm]
) -> list[StreamState]:
    """Write `streams` again without their targets, and return their final states.

    The replay uses new traces, so its evictions are not counted in `arms`.
    """
    replay_arms = []
    for arm in arms:
        trace = arm.trace
        replay_trace = EvictionTrace(trace.policy_name, trace.policy, trace.drop_mode, trace.seed)
        replay_arms.append(replace(arm, trace=replay_trace))
    retained_streams = [stream.copy_without_target() for stream in streams]
    stream_states, _ = runner.write_streams(retained_streams, replay_arms, ())
    return stream_states
