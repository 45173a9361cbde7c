"""Loading a model prints nothing, and restores the libraries' settings."""

import logging

import torch
import transformers
from huggingface_hub.utils import are_progress_bars_disabled

from evals.models.loading.checkpoint import Checkpoint


def test_loading_prints_nothing_and_restores_library_settings(get_tiny_model_path, capfd, caplog):
    model_directory = get_tiny_model_path()
    caplog.set_level(logging.INFO, "transformers")
    were_bars_disabled = are_progress_bars_disabled()
    capfd.readouterr()
    checkpoint = Checkpoint.from_name(model_directory)
    checkpoint.load_model(torch.float32)
    assert checkpoint.tokenizer
    assert capfd.readouterr().err == ""
    assert not caplog.records
    assert transformers.logging.get_verbosity() == logging.INFO
    assert transformers.logging.set_tqdm_hook(None) is None
    assert are_progress_bars_disabled() == were_bars_disabled
