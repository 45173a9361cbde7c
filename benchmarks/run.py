"""Measure the speedup of each workload over a baseline that follows the peer projects' approach.

Both implementations run on this machine, in the same invocation.

python benchmarks/run.py [--quick] [--json] [ROW...]
"""

import json
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

# A script's `sys.path` contains only its own directory, so add the repository root.
sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.speed import measurement, shapes
from benchmarks.speed.editing import EditingWorkload
from benchmarks.speed.evaluation import EvaluationWorkload
from benchmarks.speed.eviction import EvictionWorkload
from benchmarks.speed.measurement import run_in_subprocess
from benchmarks.speed.workload import Workload
from evals.config.settings import DEFAULT_MODEL
from evals.errors import UserError
from evals.models.hardware import choose_devices, choose_dtype
from evals.process import configure_process
from evals.progress import logger
from evals.report.tables.table import Table
from evals.report.terminal import format_table

ANY_DEVICE_WORKLOADS = ("evict_one", "evict_study", "npo", "rmu", "evaluate", "qrou")
GPU_WORKLOADS = ("evict_gpu", "qrou_gpu")
ALL_WORKLOADS = ANY_DEVICE_WORKLOADS + GPU_WORKLOADS
LOCAL_TOFU_DIRECTORY = Path(__file__).parents[2] / "shared" / "data" / "tofu"


def create_workload_factories(
    scratch_directory: Path, tofu_source: str, device: str, quick: bool
) -> dict[str, Callable[[], Workload]]:
    """Return a factory for each workload name. With `quick`, less of each baseline is timed."""
    chat_model = f"{DEFAULT_MODEL}-Instruct"
    tofu_facts = f"{tofu_source}:forget01"

    @cache
    def save_memoryllm(shape: shapes.ModelShape, block_count: int, rows_per_block: int) -> Path:
        directory = scratch_directory / f"memory-{shape.num_hidden_layers}"
        return run_in_subprocess(
            shapes.save_random_memoryllm, directory, shape, block_count, rows_per_block, device
        )

    def create_8b_eviction_workload() -> Workload:
        shallow_model = save_memoryllm(replace(shapes.LLAMA_8B, num_hidden_layers=2), 50, 256)
        return EvictionWorkload(
            model=save_memoryllm(shapes.LLAMA_8B, 50, 256),
            vocabulary_size=shapes.LLAMA_8B.vocab_size,
            passage_token_count=512,
            policies="random",
            example_count=100,
            device=device,
            shallow_model=shallow_model,
        )

    def create_eviction_workload(policies: str, example_count: int) -> Workload:
        return EvictionWorkload(
            model=save_memoryllm(shapes.SMOLLM2_135M, 16, 64),
            vocabulary_size=shapes.SMOLLM2_135M.vocab_size,
            passage_token_count=128,
            policies=policies,
            example_count=example_count,
            device=device,
            baseline_step_count=8 if quick else 42,
        )

    def create_training_workload(method: str) -> Workload:
        # All steps are within the first epoch, so no cached reference output is reused.
        spec = f"{method}:batch=8:lr=1e-5"
        return EditingWorkload(
            chat_model, tofu_facts, spec, step_count=3, device=device, warmup_step_count=2
        )

    def create_qrou_workload(model: str | Path) -> Workload:
        return EditingWorkload(model, "fiction", "qrou:lr=1e-3", step_count=40, device=device)

    def create_3b_qrou_workload() -> Workload:
        model_directory = run_in_subprocess(
            shapes.save_random_model, scratch_directory / "3b", shapes.LLAMA_3B, device
        )
        return create_qrou_workload(model_directory)

    return {
        "evict_one": lambda: create_eviction_workload("random", 16 if quick else 32),
        "evict_study": lambda: create_eviction_workload("random,fifo,age,surprise", 8),
        "evict_gpu": create_8b_eviction_workload,
        "npo": lambda: create_training_workload("npo"),
        "rmu": lambda: create_training_workload("rmu:scope=all:layers=7:norm=2"),
        "evaluate": lambda: EvaluationWorkload(
            chat_model, tofu_facts, device, baseline_row_count=8 if quick else 40
        ),
        "qrou": lambda: create_qrou_workload(DEFAULT_MODEL),
        "qrou_gpu": create_3b_qrou_workload,
    }


def measure_workload(
    workload: Workload, device: str, dtype: str, measure_utilisation: bool
) -> dict[str, Any]:
    """Check that both implementations agree, then return their run times and peak memory.

    With `measure_utilisation`, also return the optimised implementation's throughput.

    Raises:
        click.ClickException: If the outputs differ by more than `measurement.TOLERANCE`.
    """
    output_error = run_in_subprocess(
        measurement.compute_max_output_error, workload.create_reduced_workload()
    )
    if not output_error <= measurement.TOLERANCE:  # Also rejects NaN.
        raise click.ClickException(
            f"the optimised and baseline outputs differ by {output_error:.3g} in fp32"
        )
    optimised_timing, optimised_peak_mb = run_in_subprocess(
        measurement.measure_peak_memory, workload.run_optimised, dtype
    )
    baseline_timing, baseline_peak_mb = run_in_subprocess(
        measurement.measure_peak_memory, workload.run_baseline, dtype
    )
    result = {
        "ratio": baseline_timing.seconds / optimised_timing.seconds,
        "seconds": optimised_timing.seconds,
        "baseline_seconds": baseline_timing.seconds,
        "baseline_timed": baseline_timing.timed_fraction,
        "peak_mb": optimised_peak_mb,
        "baseline_peak_mb": baseline_peak_mb,
        "disagreement": output_error,
    }
    if measure_utilisation:
        flop_count = run_in_subprocess(measurement.count_flops, workload, dtype)
        throughput = flop_count / optimised_timing.seconds
        peak_throughput = run_in_subprocess(measurement.measure_peak_throughput, device, dtype)
        result["gflops"] = throughput / 1e9
        result["of_limit"] = throughput / peak_throughput
    return result | {"device": device, "dtype": dtype}


@click.command(help=__doc__)
@click.argument("workload_names", nargs=-1, type=click.Choice(ALL_WORKLOADS), metavar="[ROW]...")
@click.option("--quick", is_flag=True, help="Time less of each baseline, and skip FLOP counting.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@click.option("--device", default="auto")
@click.option("--dtype", default="auto", help="auto selects bfloat16 if the device supports it.")
@click.option("--tofu", help="The TOFU directory.  [default: ../shared/data/tofu, else the hub]")
def main(
    workload_names: tuple[str, ...],
    quick: bool,
    as_json: bool,
    device: str,
    dtype: str,
    tofu: str | None,
) -> None:
    configure_process()
    results = {}
    try:
        torch_device = choose_devices(device)[0]
        device = str(torch_device)
        dtype = str(choose_dtype(dtype, torch_device)).removeprefix("torch.")
        if not workload_names:
            workload_names = ALL_WORKLOADS if torch_device.type == "cuda" else ANY_DEVICE_WORKLOADS
        if not tofu:
            tofu = str(LOCAL_TOFU_DIRECTORY) if LOCAL_TOFU_DIRECTORY.is_dir() else "tofu"
        with TemporaryDirectory() as scratch_directory:
            factories = create_workload_factories(Path(scratch_directory), tofu, device, quick)
            for name in workload_names:
                workload = factories[name]()
                results[name] = measure_workload(
                    workload, device, dtype, measure_utilisation=not quick
                )
                logger.info(f"{name}: {results[name]['ratio']:.1f} times as fast")
    except UserError as error:
        raise click.ClickException(str(error)) from None
    rows = [{"row": name} | result for name, result in results.items()]
    table = Table(title="Against the plain way", rows=rows)
    click.echo(json.dumps(results, indent=1) if as_json else format_table(table))


if __name__ == "__main__":
    main()
