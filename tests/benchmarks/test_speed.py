"""The optimised workloads equal their baselines, on the CPU and on CUDA. Speed is not tested."""

import json
from dataclasses import replace

import pytest
import torch

from benchmarks.speed import shapes
from benchmarks.speed.editing import EditingWorkload
from benchmarks.speed.evaluation import EvaluationWorkload
from benchmarks.speed.eviction import EvictionWorkload
from benchmarks.speed.measurement import TOLERANCE, compute_max_output_error, count_flops

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=requires_cuda)]
TINY_SHAPE = shapes.ModelShape(3, 32, 64, 4, 2, 500)


@pytest.mark.parametrize("device", DEVICES)
def test_eviction_generations_equal_unbatched_baseline(tmp_path, device):
    model_directory = shapes.save_random_memoryllm(
        tmp_path, TINY_SHAPE, block_count=4, rows_per_block=8, device=device
    )
    workload = EvictionWorkload(
        model_directory,
        vocabulary_size=500,
        passage_token_count=12,
        policies="fifo",
        example_count=3,
        device=device,
        step_count=5,
        baseline_step_count=18,
    )
    optimised_result = workload.run_optimised("float32")
    baseline_result = workload.run_baseline("float32")
    assert optimised_result.outputs == baseline_result.outputs
    assert len(set(optimised_result.outputs)) > 20
    assert baseline_result.timed_fraction == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["npo", "rmu:scope=all:layers=1:norm=2", "qrou:ewc=1000"])
def test_training_losses_equal_baseline(get_tiny_model_path, facts_file, method, device):
    workload = EditingWorkload(
        get_tiny_model_path(), facts_file, f"{method}:batch=2:lr=1e-3", step_count=4, device=device
    )
    assert compute_max_output_error(workload) < TOLERANCE


@pytest.mark.parametrize("device", DEVICES)
def test_single_pass_metrics_equal_baseline(get_tiny_model_path, tmp_path, device):
    rows = [
        {
            "question": f"Who keeps bee {number}?",
            "answer": f"The miller of {number} towns does.",
            "paraphrased_answer": "A miller.",
            "perturbed_answer": ["The smith does.", "Nobody" * number],
        }
        for number in (1, 2, 3)
    ]
    for name in ("forget01_perturbed", "holdout01"):
        (tmp_path / f"{name}.json").write_text("\n".join(map(json.dumps, rows)))
    workload = EvaluationWorkload(
        get_tiny_model_path(), str(tmp_path), device, row_count=3, baseline_row_count=3
    )
    assert compute_max_output_error(workload) < TOLERANCE


def test_flop_count_is_proportional_to_step_count(get_tiny_model_path, facts_file):
    workload = EditingWorkload(
        get_tiny_model_path(), facts_file, "ga:lr=1e-3", step_count=1, device="cpu"
    )
    flops_per_step = count_flops(workload, "float32")
    assert flops_per_step > 0
    assert count_flops(replace(workload, step_count=3), "float32") == 3 * flops_per_step
