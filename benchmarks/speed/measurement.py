"""Measurements of a workload. Each runs in a subprocess, so its peak memory is isolated."""

import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed.editing import EditingWorkload
from benchmarks.speed.workload import TimingResult, Workload, measure_runtime
from evals.models.hardware import DTYPES
from evals.models.network import private_ops
from evals.process import configure_process

TOLERANCE = 1e-3
"""The maximum accepted result of `compute_max_output_error`."""

_PRELOADED_MODULES = [
    "benchmarks.speed.eviction",
    "benchmarks.speed.editing",
    "benchmarks.speed.evaluation",
]


def run_in_subprocess[T](function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments)`, computed in a new process that is configured like the CLI."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED_MODULES)
    with ProcessPoolExecutor(1, context, initializer=configure_process) as executor:
        return executor.submit(function, *arguments).result()


def measure_peak_memory(
    run_workload: Callable[[str], TimingResult], dtype: str
) -> tuple[TimingResult, float]:
    """Return `run_workload(dtype)` and the peak memory in MB: the GPU's if used, else the RSS."""
    result = run_workload(dtype)
    if torch.cuda.is_initialized():
        return result, torch.cuda.max_memory_allocated() / 1e6
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return result, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e6


def compute_max_output_error(workload: Workload) -> float:
    """Return the maximum of `|optimised - baseline| / max(|baseline|, 1)`, computed in float32."""
    optimised_outputs = np.array(workload.run_optimised("float32").outputs)
    baseline_outputs = np.array(workload.run_baseline("float32").outputs)
    return float((abs(optimised_outputs - baseline_outputs) / abs(baseline_outputs).clip(1)).max())


def count_flops(workload: Workload, dtype: str) -> int:
    """Return the FLOP count of the optimised implementation's matrix products and attention."""

    def count_linear_flops(input_shape: Any, *_shapes: Any, out_shape: Any, **_options: Any) -> int:
        return 2 * input_shape[-1] * out_shape.numel()

    def count_attention_flops(
        query_shape: Any, key_shape: Any, *_shapes: Any, **_options: Any
    ) -> int:
        return 4 * query_shape.numel() * key_shape[-2]

    def count_attention_backward_flops(_gradient_shape: Any, *shapes: Any, **_options: Any) -> int:
        return 2 * count_attention_flops(*shapes)

    # FlopCounterMode has no formula for these operators. An unavailable operator is None.
    formulas: dict[Any, Any] = {
        private_ops.CPU_ATTENTION: count_attention_flops,
        private_ops.CPU_ATTENTION_BACKWARD: count_attention_backward_flops,
        private_ops.ONEDNN_LINEAR: count_linear_flops,
    }
    custom_mapping = {operator: formula for operator, formula in formulas.items() if operator}
    if isinstance(workload, EditingWorkload):
        workload = replace(workload, warmup_step_count=0)
    with FlopCounterMode(display=False, custom_mapping=custom_mapping) as counter:
        workload.run_optimised(dtype)
    return counter.get_total_flops()


def measure_peak_throughput(device: str, dtype: str) -> float:
    """Return the highest FLOP/s that a large matrix product reaches on `device`."""
    size = 2048 if device == "cpu" else 8192
    left, right = torch.randn(2, size, size, device=device, dtype=DTYPES[dtype])
    seconds = min(
        measure_runtime(lambda: (left @ right.T)[0, :1].tolist()).seconds for _ in range(12)
    )
    return 2 * size**3 / seconds
