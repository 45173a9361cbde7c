"""End-to-end runs on a CUDA device."""

import pytest
import torch

import cli
from memory_pool import evict

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("policy", ["fifo", "attention", "surprise", "fisher"])
def test_retention_on_cuda_equals_cpu(ungated_run_options, policy):
    cpu_run = evict(policy, drop="shared", **ungated_run_options | {"device": "cpu"})[0]
    cuda_run = evict(policy, drop="shared", **ungated_run_options | {"device": "cuda"})[0]
    assert cuda_run.record.settings["device"].startswith("cuda")
    assert [reply.probability for reply in cuda_run.before] == pytest.approx(
        [reply.probability for reply in cpu_run.before], rel=1e-2
    )
    # Random values differ between devices, so only `fifo` retains exactly the same rows.
    if policy == "fifo":
        assert cuda_run.array("probability") == pytest.approx(
            cpu_run.array("probability"), rel=1e-2
        )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_compare_runs_all_three_mechanisms_on_cuda(small_run_options, monkeypatch, dtype):
    monkeypatch.setattr("memory_pool.runners.sanity_check._MIN_GAIN_BY_SAMPLE_SIZE", {2: -1})
    options = small_run_options | {"device": "cuda", "dtype": dtype}
    study = cli.compare(retrain=True, retrains=2, **options)
    assert len(study.retrained) == 3
    assert study.records["qrou-guarded"].weights_changed
