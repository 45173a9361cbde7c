"""The memory and operator checks that run before a model is loaded."""

import pytest
import torch

import memory_pool
import unlearning
from evals import UserError
from evals.models import hardware
from evals.models.hardware import BatchLimits
from evals.models.loading.checkpoint import Checkpoint
from evals.models.loading.memory_requirements import DeviceConfig, count_parameters


def test_insufficient_memory_error_suggests_flags_that_fit(small_run_options, monkeypatch):
    parameter_count = count_parameters(Checkpoint.from_name(small_run_options["model"]))
    monkeypatch.delattr(Checkpoint, "load_model")

    def get_suggestion(bytes_per_parameter, run_command, **options):
        free_bytes = int(bytes_per_parameter * parameter_count)
        monkeypatch.setattr(hardware, "get_free_bytes", lambda device: free_bytes)
        with pytest.raises(UserError, match="the run needs") as error:
            run_command(**small_run_options | options)
        return str(error.value).partition("; ")[2]

    assert get_suggestion(5, unlearning.unlearn, method="ga") == "use :scope=lora on the method"
    expected = "use --dtype bfloat16 and :scope=lora on the method"
    assert get_suggestion(3, unlearning.unlearn, method="ga") == expected
    assert get_suggestion(0.1, unlearning.unlearn, method="ga") == "use a smaller --model"
    assert get_suggestion(4, memory_pool.evict, pool_rows=60, steps=1) == "use --dtype bfloat16"


def test_batch_limits_decrease_with_free_memory(monkeypatch):
    monkeypatch.setattr(hardware, "get_free_bytes", lambda device: 10**9)
    batch_limits = BatchLimits.compute_limits(torch.device("cpu"))
    assert batch_limits == BatchLimits(tokens=450, bytes=225 << 20)


def test_unsupported_operator_error_names_device_and_operator(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert str(DeviceConfig.from_names("auto", "auto")) == "mps in float32"
    # The meta device tracks shapes but has no kernels.
    meta_config = DeviceConfig([torch.device("meta")], torch.float32)
    meta_config.require_operator_support()
    with pytest.raises(UserError, match=r"meta in float32 cannot run Adam.*--device cpu"):
        meta_config.require_operator_support(is_training=True)
