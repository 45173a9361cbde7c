"""The sanity gate, which checks that writing a passage improves the model's answers."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

import torch

from evals.errors import UserError
from evals.models.reply import ProbeReply
from evals.progress import logger
from evals.runs.records import METRICS, GateRecord
from evals.storage.hashing import derive_seed
from eviction import Random
from eviction.settings import DROP_MODES
from eviction.trace import EvictionTrace
from memory_pool.protocols.streams import Stream
from memory_pool.runners.retention import ExperimentArm, RetentionRunner
from memory_pool.storage.rows import RowTensors

MIN_GAIN = 0.05
"""The minimum gain in accuracy or probability over the pool before the write."""

_MIN_GAIN_BY_SAMPLE_SIZE = {10: 0.25, 60: MIN_GAIN}
"""The small sample requires a larger gain, so that one correct answer by chance does not pass."""


def run_sanity_check(runner: RetentionRunner, streams: Sequence[Stream], seed: int) -> GateRecord:
    """Compare the answers before and after writing the gold passages, under random eviction.

    The check uses a small sample of `streams`, and a larger one if that fails. Only the gain of the
    normal pool over no write decides. The zeroed and scrambled initial pools are only recorded.

    Raises:
        UserError: If no metric reaches the minimum gain in any sample.
    """
    logger.info("checking the sanity gate")

    def measure_condition(
        sample: list[Stream], modify_initial_rows: Callable[[RowTensors], object] | None = None
    ) -> tuple[dict[str, float], dict[int, ProbeReply]]:
        """Return the mean metrics after the write, and any replies from before it."""
        arm = ExperimentArm(EvictionTrace("random", Random(), DROP_MODES[0], seed))
        pre_write_replies = runner.run_streams(
            sample,
            [arm],
            [0],
            measure_before_write=modify_initial_rows is None,
            modify_initial_rows=modify_initial_rows,
        )
        return _compute_mean_metrics(arm.replies.values()), pre_write_replies

    min_gains = {min(size, len(streams)): gain for size, gain in _MIN_GAIN_BY_SAMPLE_SIZE.items()}
    for sample_size, min_gain in min_gains.items():
        sample = [
            _extract_gold_stream(streams[index * len(streams) // sample_size])
            for index in range(sample_size)
        ]
        normal_means, pre_write_replies = measure_condition(sample)
        pre_write_means = _compute_mean_metrics(pre_write_replies.values())
        if any(normal_means[metric] - pre_write_means[metric] >= min_gain for metric in METRICS):
            zeroed_means, _ = measure_condition(sample, _zero_rows)
            scrambled_means, _ = measure_condition(sample, partial(_shuffle_rows, seed))
            conditions = {
                "normal": normal_means,
                "zeroed": zeroed_means,
                "scrambled": scrambled_means,
                "no write": pre_write_means,
            }
            return GateRecord(status="passed", facts=len(pre_write_replies), conditions=conditions)
    metric_changes = ", ".join(
        f"{metric} {pre_write_means[metric]:.3f} to {normal_means[metric]:.3f}"
        for metric in METRICS
    )
    raise UserError(
        f"the sanity gate failed: writing the passage gains less than {min_gain} "
        f"({metric_changes}); check the model and the facts, or skip the gate with --no-gate"
    )


def _extract_gold_stream(stream: Stream) -> Stream:
    """Return `stream` with only its gold passage, at step 0, and that passage's probes."""
    writes = [(0, stream.writes[index][1]) for index in stream.gold_write_indices]
    probes = {index: stream.probes[index] for index in stream.gold_fact_indices}
    return replace(stream, writes=writes, probes=probes, gold_write_indices=range(len(writes)))


def _compute_mean_metrics(replies: Collection[ProbeReply]) -> dict[str, float]:
    return {metric: fmean(getattr(reply, metric) for reply in replies) for metric in METRICS}


def _zero_rows(rows: RowTensors) -> None:
    for tensor in rows.tensors:
        tensor.zero_()


def _shuffle_rows(seed: int, rows: RowTensors) -> None:
    """Permute `rows` in place, with an independent permutation for each layer."""
    generator = torch.Generator().manual_seed(derive_seed(seed, "scramble"))
    for layer_tensors in zip(*rows.tensors, strict=True):
        permutation = torch.randperm(len(rows), generator=generator)
        for tensor in layer_tensors:
            tensor.copy_(tensor[permutation])
