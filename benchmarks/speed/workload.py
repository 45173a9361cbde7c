"""The workload interface of the speed benchmark, and its timer."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import torch


@dataclass(frozen=True)
class TimingResult:
    """The run time and outputs of one implementation of a workload."""

    seconds: float
    """The run time of the full workload, extrapolated if `timed_fraction` is less than 1."""
    outputs: Sequence[float]
    timed_fraction: float = 1.0
    """The fraction of the workload that was run. All of its units have the same cost."""


class Workload(Protocol):
    """A computation with an optimised and a baseline implementation."""

    def run_optimised(self, dtype: str) -> TimingResult:
        """Run and time this project's implementation."""

    def run_baseline(self, dtype: str) -> TimingResult:
        """Run and time the implementation in `benchmarks.plain`."""

    def create_reduced_workload(self) -> Self:
        """Return a small workload that both implementations run in full, with equal outputs.

        It must fit in memory in float32.
        """


def measure_runtime(
    function: Callable[[], Sequence[float]], timed_fraction: float = 1.0
) -> TimingResult:
    """Time `function`, which runs `timed_fraction` of a workload, and extrapolate linearly."""
    start_time = time.perf_counter()
    outputs = function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elapsed_seconds = time.perf_counter() - start_time
    return TimingResult(elapsed_seconds / timed_fraction, outputs, timed_fraction)
