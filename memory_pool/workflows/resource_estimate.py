"""Estimates of a study's memory and FLOPs, computed from its plan without loading weights."""

import torch

from evals.models.loading.memory_requirements import (
    DeviceConfig,
    count_parameters,
    estimate_weight_bytes,
    list_lower_precision_options,
)
from evals.report.preview import Preview
from memory_pool.protocols.plan import EvictionPlan
from memory_pool.runners.retention import compute_pool_batch_limits

_GATE_STREAM_COUNT = 10
"""The size of the sanity gate's first sample."""
_GATE_CONDITION_COUNT = 3
"""The gate's normal, zeroed and scrambled pools."""


class EvictionResourceEstimator:
    """Estimates the resources that `plan` requires on the device that its settings select."""

    def __init__(self, plan: EvictionPlan) -> None:
        self._plan = plan
        self._model_config = plan.checkpoint.config
        self.device_config = DeviceConfig.from_names(
            plan.settings.device, plan.settings.dtype, allow_multi_gpu=False
        )

    def require_sufficient_memory(self) -> None:
        """Raise `UserError` if the device lacks the memory or the operators for the study."""
        dtype = self.device_config.dtype
        load_in_4bit = self._plan.settings.load_in_4bit
        self.device_config.require_operator_support("omit --load-in-4bit" if load_in_4bit else "")
        required_bytes_by_flags = {
            flags: self._estimate_min_bytes(*precision)
            for flags, precision in list_lower_precision_options(dtype, load_in_4bit).items()
        }
        self.device_config.require_memory(
            self._estimate_min_bytes(dtype, load_in_4bit),
            required_bytes_by_flags,
            "use fewer --steps or --pool-rows, or a smaller --model",
        )

    def create_preview(self, run_names: list[str]) -> Preview:
        """Create the `--dry-run` report for one run per name in `run_names`."""
        plan = self._plan
        probes = {index: probe for stream in plan.streams for index, probe in stream.probes.items()}
        write_token_count = sum(
            len(token_ids) for stream in plan.streams for _, token_ids in stream.writes
        )
        return Preview.create_from_probes(
            plan.facts,
            [probes[index] for index in sorted(probes)],
            plan.checkpoint.tokenizer,
            run_names,
            self.device_config,
            flop_count=self._estimate_flop_count(write_token_count, len(run_names)),
            peak_tensor_bytes=self._estimate_peak_bytes(write_token_count),
        )

    def _estimate_flop_count(self, write_token_count: int, run_count: int) -> float:
        plan = self._plan
        probe_token_count = sum(
            probe.max_length for stream in plan.streams for probe in stream.probes.values()
        )
        gate_streams = plan.streams[:_GATE_STREAM_COUNT] if plan.settings.gate else []
        gate_token_count = sum(
            sum(len(stream.writes[index][1]) for index in stream.gold_write_indices)
            + sum(stream.probes[index].max_length for index in stream.gold_fact_indices)
            for stream in gate_streams
        )
        # Each probe is evaluated once before the writes, and then at every step of every run.
        read_token_count = (
            probe_token_count * (1 + run_count * len(plan.steps))
            + _GATE_CONDITION_COUNT * gate_token_count
        )
        attention_macs_per_token = (
            2 * plan.layout.layer_count * self._model_config.hidden_size * plan.pool_size
        )
        return 2 * (
            count_parameters(plan.checkpoint) * (write_token_count + read_token_count)
            + attention_macs_per_token * read_token_count
        )

    def _estimate_peak_bytes(self, write_token_count: int) -> float:
        device = self.device_config.devices[0]
        dtype = self.device_config.dtype
        load_in_4bit = self._plan.settings.load_in_4bit
        byte_limit = compute_pool_batch_limits(device, dtype).bytes
        weight_bytes = estimate_weight_bytes(self._plan.checkpoint, dtype, load_in_4bit)
        # A CPU with enough free memory holds a second, packed copy of the weights.
        packs_weights = device.type == "cpu" and 6 * weight_bytes < self.device_config.free_bytes
        packed_weight_bytes = weight_bytes if packs_weights else 0
        written_row_bytes = write_token_count * self._compute_row_bytes(dtype)
        batch_bytes = min(byte_limit, written_row_bytes) + 2 * byte_limit
        return self._estimate_min_bytes(dtype, load_in_4bit) + packed_weight_bytes + batch_bytes

    def _estimate_min_bytes(self, dtype: torch.dtype, load_in_4bit: bool) -> float:
        """Estimate the bytes of the weights, the initial pool and the longest stream's rows."""
        plan = self._plan
        max_stream_row_count = max(
            sum(plan.layout.count_write_rows(token_ids) for _, token_ids in stream.writes)
            for stream in plan.streams
        )
        storage_bytes = (plan.pool_size + max_stream_row_count) * self._compute_row_bytes(dtype)
        return estimate_weight_bytes(plan.checkpoint, dtype, load_in_4bit) + storage_bytes

    def _compute_row_bytes(self, dtype: torch.dtype) -> int:
        """Compute the bytes of one row's keys, values and hidden states over all layers."""
        config = self._model_config
        head_dim = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        element_count = 2 * config.num_key_value_heads * head_dim + config.hidden_size
        return int(self._plan.layout.layer_count * element_count * dtype.itemsize)
