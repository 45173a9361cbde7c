"""Execution of the stream protocol, which measures each scored passage at fixed lags."""

from collections.abc import Sequence
from typing import Any, override

from evals.models.encoding import Probe
from evals.models.reply import ProbeReply
from memory_pool.pool.state import Pool
from memory_pool.protocols.streams import Stream
from memory_pool.runners.retention import (
    ExperimentArm,
    MeasurementPoint,
    RetentionRunner,
    StreamState,
)

_PRE_WRITE_LAG = -1
"""The lag at which the floor is measured: the stream's pool one step before the passage."""


class StreamRunner(RetentionRunner):
    """A runner whose measured steps are lags: steps since each fact's passage was written.

    The pool before a write depends on the policy, so `run_streams` stores the pre-write replies in
    each arm's `pre_write_replies` and returns an empty dict.
    """

    @override
    def run_streams(
        self,
        streams: Sequence[Stream],
        arms: Sequence[ExperimentArm],
        measured_steps: Sequence[int],
        **options: Any,
    ) -> dict[int, ProbeReply]:
        self._lags = {_PRE_WRITE_LAG, *measured_steps}
        for arm in arms:
            arm.probe_selector = self._select_probes
        last_step = max(stream.writes[-1][0] for stream in streams)
        super().run_streams(streams, arms, range(last_step + 1), measure_before_write=False)
        write_step_by_fact = {
            fact_index: write_step
            for stream in streams
            for fact_index, write_step in stream.write_step_by_fact.items()
        }
        for arm in arms:
            arm.replies = {
                (fact_index, step - write_step_by_fact[fact_index]): reply
                for (fact_index, step), reply in arm.replies.items()
            }
            arm.pre_write_replies = {
                fact_index: arm.replies.pop((fact_index, _PRE_WRITE_LAG))
                for fact_index in write_step_by_fact
            }
        return {}

    @override
    def record_measurement_point(
        self,
        step: int,
        stream_state: StreamState,
        arm: ExperimentArm,
        pool: Pool,
        unpurged_fraction: float = 1,
    ) -> MeasurementPoint:
        stream = stream_state.stream
        for fact_index in self._select_probes(stream, step):
            write_step = stream.write_step_by_fact[fact_index]
            if write_step <= step:
                arm.row_survival[fact_index, step - write_step] = stream_state.measure_row_survival(
                    pool, self.min_layer_count, stream.get_write_indices(write_step)
                )
        return MeasurementPoint(step, stream, arm, pool.snapshot)

    def _select_probes(self, stream: Stream, step: int) -> dict[int, Probe]:
        """Return the probes of the facts whose lag at `step` is a measured lag."""
        return {
            fact_index: stream.probes[fact_index]
            for fact_index, write_step in stream.write_step_by_fact.items()
            if step - write_step in self._lags
        }
