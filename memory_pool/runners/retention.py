"""Batched execution of the retention protocol.

A write's rows depend only on the previous write, so they are computed once for all policies. A
pool's state is then a tensor of addresses, and all reads are independent of each other.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from evals.models.encoding import Probe
from evals.models.hardware import BatchLimits, require_memory
from evals.models.network.attention import Workspace
from evals.models.packing import split_into_batches
from evals.models.reply import ProbeReply
from evals.progress import create_progress_bar
from evals.runs.records import SURVIVAL_MEASURES
from evals.storage.journal import Journal
from eviction.metrics.survival import compute_chance_survival, compute_row_survival
from eviction.trace import EvictionCounters, EvictionTrace
from memory_pool.backends.base import Backend, InitialPool, PoolLayout
from memory_pool.pool.state import (
    MAX_ANSWER_DISTANCE,
    Pool,
    PoolSnapshot,
    build_pool_prefix,
    write_to_pools,
)
from memory_pool.protocols.streams import Stream
from memory_pool.storage.rows import EncodedPassage, RowStore, RowTensors

_ADDRESS_BYTES = 8


@dataclass
class ExperimentArm:
    """One policy in one drop mode, and its measurements by fact index and step."""

    trace: EvictionTrace
    replies: dict[tuple[int, int], ProbeReply] = field(default_factory=dict)
    row_survival: dict[tuple[int, int | None], dict[str, Any]] = field(default_factory=dict)
    """The survival of the fact's passage, as the fields of an item."""
    probe_selector: Callable[[Stream, int], dict[int, Probe]] = lambda stream, step: stream.probes
    """Returns the probes to evaluate for a stream at a step, by fact index."""
    pre_write_replies: dict[int, ProbeReply] = field(default_factory=dict)
    """Each fact's reply before its passage was written. Empty unless it depends on the arm."""


class StreamState:
    """The state of a running stream: its pool in each arm and the addresses of its writes."""

    def __init__(self, stream: Stream, pools: list[Pool]) -> None:
        self.stream = stream
        self.pools = pools
        self.address_ranges: list[range] = []
        """For each write, the addresses of all its rows."""
        self._token_row_addresses: list[list[int]] = []
        """For each write, the addresses of the rows that have a source token."""
        self._survival_probabilities = np.empty(0)
        """For each write, the probability that a row has survived under random eviction."""

    def record_write(self, write: EncodedPassage, address: int) -> None:
        """Record the stream's next write, whose rows start at `address`."""
        surviving_fraction = 1 - len(write.rows) / self.pools[0].ledger.size
        self._survival_probabilities = np.append(
            self._survival_probabilities * surviving_fraction, 1
        )
        self._token_row_addresses.append(
            [address + offset for offset, token_id in enumerate(write.token_ids) if token_id >= 0]
        )
        self.address_ranges.append(range(address, address + len(write.rows)))

    def compute_answer_distance(self, write_index: int) -> Tensor:
        """Compute the distance from each token of a write to the nearest answer token.

        Returns:
            `[tokens]`, clamped to `MAX_ANSWER_DISTANCE`.
        """
        step, token_ids = self.stream.writes[write_index]
        answer_positions = [
            start + offset
            for answer_ids in self.stream.answer_ids_by_step(step)
            for start in range(len(token_ids))
            if token_ids[start : start + len(answer_ids)] == answer_ids
            for offset in range(len(answer_ids))
        ]
        answer_positions.append(-MAX_ANSWER_DISTANCE)  # A sentinel for a write without an answer.
        offsets = torch.arange(len(token_ids))[:, None] - torch.tensor(answer_positions)
        distances = offsets.abs().amin(1).clamp_max(MAX_ANSWER_DISTANCE)
        return distances.float().to(self.pools[0].ledger.address.device)

    def measure_row_survival(
        self, pool: Pool, min_layer_count: int, write_indices: range, unpurged_fraction: float = 1
    ) -> dict[str, dict[str, float]]:
        """Return the item fields `survival` and `survival_by_chance` of some writes' rows.

        Args:
            pool: The pool to measure.
            min_layer_count: The threshold of the measure "survives in at least k layers".
            write_indices: The writes to measure. An empty range yields no fields.
            unpurged_fraction: The fraction of their rows that no purge has deleted.
        """
        if not write_indices:
            return {}
        pool_addresses = pool.ledger.address
        addresses_by_write = self._token_row_addresses[write_indices.start : write_indices.stop]
        passage_addresses = pool_addresses.new_tensor(list(chain(*addresses_by_write)))
        survival = compute_row_survival(pool_addresses, passage_addresses, min_layer_count)
        chance_by_write = compute_chance_survival(
            unpurged_fraction * self._survival_probabilities[write_indices],
            len(pool_addresses),
            min_layer_count,
            pool.ledger.shared,
        )
        chance = np.average(chance_by_write, 0, weights=list(map(len, addresses_by_write)))
        return {
            "survival": dict(zip(SURVIVAL_MEASURES, survival.tolist(), strict=True)),
            "survival_by_chance": dict(zip(SURVIVAL_MEASURES, chance.tolist(), strict=True)),
        }


class MeasurementPoint(NamedTuple):
    """A snapshot of a pool at a step, whose probes are evaluated later."""

    step: int
    stream: Stream
    arm: ExperimentArm
    snapshot: PoolSnapshot


@dataclass
class _ArmBatchResult:
    """One arm's measurements for one batch of streams. The journal stores the field names."""

    replies: list[tuple[tuple[int, int], ProbeReply]]
    row_survival: list[tuple[tuple[int, int | None], dict[str, Any]]]
    counters: EvictionCounters


def compute_pool_batch_limits(device: torch.device, dtype: torch.dtype) -> BatchLimits:
    """Return the batch limits for the memory that is currently free on `device`.

    The byte limit is halved for float32 on a CPU, where the larger weights use the same memory.
    """
    batch_limits = BatchLimits.compute_limits(device)
    if device.type == "cpu" and dtype == torch.float32:
        return replace(batch_limits, bytes=-(-batch_limits.bytes // 2))
    return batch_limits


class RetentionRunner:
    """Writes streams to pools that all start as `initial_pool`, and evaluates their probes.

    Subclasses implement other protocols by overriding `collect_measurement_points` or
    `record_measurement_point`.
    """

    write_pass_count = 1
    """The number of times that each stream is written."""

    def __init__(
        self,
        backend: Backend,
        layout: PoolLayout,
        initial_pool: InitialPool,
        min_layer_count: int,
        journal: Journal | None = None,
    ) -> None:
        self.backend = backend
        self.layout = layout
        self.initial_pool = initial_pool
        self.min_layer_count = min_layer_count
        self.pool_size = len(initial_pool.token_ids)
        self._row_store = RowStore(backend.sink_rows, len(initial_pool.rows))
        self._workspace = Workspace()
        self._journal = journal or Journal()
        decoder = backend.decoder
        # The limits are journalled, so that a resumed run forms the same batches.
        decoder.batch_limits = self._journal.load_or_compute(
            "batching",
            BatchLimits,
            lambda: compute_pool_batch_limits(decoder.device, decoder.dtype),
        )

    def run_streams(
        self,
        streams: Sequence[Stream],
        arms: Sequence[ExperimentArm],
        measured_steps: Sequence[int],
        *,
        measure_before_write: bool = True,
        modify_initial_rows: Callable[[RowTensors], object] | None = None,
    ) -> dict[int, ProbeReply]:
        """Run every stream in every arm, and store the measurements in `arms`.

        Args:
            streams: The streams to write, each to a new pool.
            arms: The policies and drop modes to measure. They are updated in place.
            measured_steps: The steps after which the probes are evaluated.
            measure_before_write: Whether to evaluate the probes on the initial pool too.
            modify_initial_rows: A function that modifies the initial pool's rows in place.

        Returns:
            The replies of the initial pool by fact index. Empty unless `measure_before_write`.
        """
        probes = {index: probe for stream in streams for index, probe in stream.probes.items()}
        batches = list(split_into_batches(streams, self._compute_batch_fraction, 1))
        pre_write_token_count = (
            sum(probe.max_length for probe in probes.values()) if measure_before_write else 0
        )
        token_counts = [pre_write_token_count]
        token_counts += [self._count_batch_tokens(batch, arms, measured_steps) for batch in batches]
        cumulative_token_counts = accumulate(token_counts)
        snapshots_per_stream = len(arms) * len(measured_steps) + int(measure_before_write)
        self._allocate_row_store(batches, snapshots_per_stream)

        with create_progress_bar(sum(token_counts)) as self._progress_bar:
            pre_write_replies = {}
            if modify_initial_rows:
                modify_initial_rows(self._row_store.rows[: self.pool_size])
            if measure_before_write:
                evaluate_initial_pool = partial(
                    self._evaluate_probes,
                    list(probes.values()),
                    [self._create_pool(arms[0]).snapshot],
                    [0] * len(probes),
                )
                replies = self._journal.load_or_compute(
                    "before", list[ProbeReply], evaluate_initial_pool
                )
                pre_write_replies = dict(zip(probes, replies, strict=True))
            # A unit that is loaded from the journal reports no progress, so set the absolute value.
            self._progress_bar.update(next(cumulative_token_counts) - self._progress_bar.n)
            for batch_index, batch in enumerate(batches):
                results = self._journal.load_or_compute(
                    f"streams-{batch_index}",
                    list[_ArmBatchResult],
                    partial(self._run_stream_batch, batch, arms, measured_steps),
                )
                for arm, result in zip(arms, results, strict=True):
                    arm.replies.update(result.replies)
                    arm.row_survival.update(result.row_survival)
                    arm.trace.counters = result.counters
                self._progress_bar.update(next(cumulative_token_counts) - self._progress_bar.n)
        return pre_write_replies

    def collect_measurement_points(
        self, streams: list[Stream], arms: Sequence[ExperimentArm], measured_steps: Sequence[int]
    ) -> list[MeasurementPoint]:
        """Write a batch of streams, and return a snapshot of each pool at each measured step."""
        _, points = self.write_streams(streams, arms, set(measured_steps))
        return points

    @torch.no_grad()
    def write_streams(
        self, streams: list[Stream], arms: Sequence[ExperimentArm], measured_steps: Collection[int]
    ) -> tuple[list[StreamState], list[MeasurementPoint]]:
        """Write `streams` in lockstep to one new pool per stream and arm.

        Returns:
            The final state of each stream, and the measurement points at `measured_steps`.
        """
        stream_states = [
            StreamState(stream, [self._create_pool(arm, stream.seed_salt) for arm in arms])
            for stream in streams
        ]
        # A stream without a write at step 0 is measured there on the initial pool.
        points = [
            MeasurementPoint(0, state.stream, arm, pool.snapshot)
            for state in stream_states
            if 0 in measured_steps and all(step > 0 for step, _ in state.stream.writes)
            for arm, pool in zip(arms, state.pools, strict=True)
        ]
        for write_index in range(max(len(stream.writes) for stream in streams)):
            active_states = [
                state for state in stream_states if write_index < len(state.stream.writes)
            ]
            passages = [state.stream.writes[write_index][1] for state in active_states]
            writes = self.backend.encode_passages(
                passages, [state.pools[0].previous_rows for state in active_states]
            )
            writes = [
                replace(
                    write,
                    answer_distance=cache(partial(state.compute_answer_distance, write_index)),
                )
                for state, write in zip(active_states, writes, strict=True)
            ]
            addresses = [self._row_store.add_rows(write.rows) for write in writes]
            for state, write, address in zip(active_states, writes, addresses, strict=True):
                state.record_write(write, address)
            for arm_index, arm in enumerate(arms):
                pools = [state.pools[arm_index] for state in active_states]
                eviction_masks = write_to_pools(self.backend, pools, writes, addresses)
                for state, pool, mask in zip(active_states, pools, eviction_masks, strict=True):
                    step = state.stream.writes[write_index][0]
                    arm.trace.record_eviction(pool.ledger, mask, [step])
                    if step in measured_steps and state.stream.is_last_write_of_step(write_index):
                        points.append(self.record_measurement_point(step, state, arm, pool))
            self._progress_bar.update(sum(map(len, passages)))
        return stream_states, points

    def record_measurement_point(
        self,
        step: int,
        stream_state: StreamState,
        arm: ExperimentArm,
        pool: Pool,
        unpurged_fraction: float = 1,
    ) -> MeasurementPoint:
        """Record the gold passage's row survival in `arm`, and return a snapshot of `pool`."""
        stream = stream_state.stream
        survival = stream_state.measure_row_survival(
            pool, self.min_layer_count, stream.gold_write_indices, unpurged_fraction
        )
        arm.row_survival |= {(index, step): survival for index in stream.gold_fact_indices}
        return MeasurementPoint(step, stream, arm, pool.snapshot)

    def _allocate_row_store(self, batches: list[list[Stream]], snapshots_per_stream: int) -> None:
        """Allocate storage for the initial pool and the largest batch, and add the initial rows.

        Raises:
            UserError: If the rows and the snapshots do not fit in the device's free memory.
        """
        initial_rows = self.initial_pool.rows
        max_batch_row_count = max(sum(map(self._count_stream_rows, batch)) for batch in batches)
        capacity = len(initial_rows) + max_batch_row_count
        self._row_store.reset_storage(0)  # Release the old rows before measuring free memory.
        snapshot_count = snapshots_per_stream * max(map(len, batches))
        snapshot_bytes = self.layout.layer_count * self.pool_size * _ADDRESS_BYTES
        # Each snapshot is copied once when its prefix is built.
        required_bytes = capacity * self._row_store.row_bytes + 2 * snapshot_count * snapshot_bytes
        require_memory(
            self.backend.decoder.device,
            required_bytes,
            "an example's stream",
            "use fewer --steps or policies, or measure only --at some steps",
        )
        self._row_store.reset_storage(capacity)
        self._row_store.add_rows(initial_rows)

    def _run_stream_batch(
        self, streams: list[Stream], arms: Sequence[ExperimentArm], measured_steps: Sequence[int]
    ) -> list[_ArmBatchResult]:
        """Write and evaluate one batch of streams, and return each arm's new measurements."""
        batch_arms = [replace(arm, replies={}, row_survival={}) for arm in arms]
        self._row_store.truncate_rows(row_count=len(self.initial_pool.rows))
        self._evaluate_points(self.collect_measurement_points(streams, batch_arms, measured_steps))
        return [
            _ArmBatchResult(
                list(arm.replies.items()), list(arm.row_survival.items()), arm.trace.counters
            )
            for arm in batch_arms
        ]

    def _count_batch_tokens(
        self, streams: list[Stream], arms: Sequence[ExperimentArm], measured_steps: Sequence[int]
    ) -> int:
        """Count the written and probed tokens of a batch, which are the progress bar's unit."""
        write_token_count = sum(
            len(token_ids) for stream in streams for _, token_ids in stream.writes
        )
        probe_token_count = sum(
            probe.max_length
            for arm in arms
            for stream in streams
            for step in measured_steps
            for probe in arm.probe_selector(stream, step).values()
        )
        return self.write_pass_count * write_token_count + probe_token_count

    def _count_stream_rows(self, stream: Stream) -> int:
        return self.write_pass_count * sum(
            self.layout.count_write_rows(token_ids) for _, token_ids in stream.writes
        )

    def _compute_batch_fraction(self, stream: Stream) -> float:
        """Return the fraction of a batch that `stream` uses: by bytes or tokens, the larger."""
        batch_limits = self.backend.decoder.batch_limits
        max_write_length = max(
            (
                max(len(token_ids), self.layout.count_write_rows(token_ids))
                for _, token_ids in stream.writes
            ),
            default=0,
        )
        stream_bytes = self._count_stream_rows(stream) * self._row_store.row_bytes
        return max(stream_bytes / batch_limits.bytes, max_write_length / batch_limits.tokens)

    def _create_pool(self, arm: ExperimentArm, seed_salt: str = "") -> Pool:
        decoder = self.backend.decoder
        ledger = arm.trace.create_ledger(
            len(decoder.layers), self.pool_size, decoder.device, seed_salt
        )
        pool = Pool(ledger, self._row_store)
        pool.fill_initial_rows(self.initial_pool)
        return pool

    def _evaluate_points(self, points: list[MeasurementPoint]) -> None:
        """Evaluate the probes of all `points` together, and store each reply in its arm."""
        requests = [
            (point_index, fact_index, probe)
            for point_index, point in enumerate(points)
            for fact_index, probe in point.arm.probe_selector(point.stream, point.step).items()
        ]
        replies = self._evaluate_probes(
            [probe for _, _, probe in requests],
            [point.snapshot for point in points],
            [point_index for point_index, _, _ in requests],
        )
        for (point_index, fact_index, _), reply in zip(requests, replies, strict=True):
            point = points[point_index]
            point.arm.replies[fact_index, point.step] = reply

    def _evaluate_probes(
        self, probes: list[Probe], snapshots: list[PoolSnapshot], snapshot_indices: list[int]
    ) -> list[ProbeReply]:
        """Evaluate each `probes[i]` with `snapshots[snapshot_indices[i]]` as its prefix."""
        return self.backend.scorer.evaluate_probes(
            probes,
            build_pool_prefix(self._row_store, snapshots),
            snapshot_indices,
            lambda probe: self._progress_bar.update(probe.max_length),
            self._workspace,
        )
