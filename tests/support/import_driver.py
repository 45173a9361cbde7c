"""A script that imports every product module and prints the process state before and after."""

import ast
import json
import logging
import os
import random
import signal
import sys
import warnings
from importlib import import_module
from pathlib import Path

import matplotlib
import torch
import transformers
from huggingface_hub import constants
from huggingface_hub.utils import are_progress_bars_disabled

ROOT = Path(__file__).parents[2]
PACKAGES = ("evals", "eviction", "memory_pool", "unlearning")


def import_third_party_libraries(source_path):
    """Run the file's top-level imports of other libraries, whose side effects are not tested."""
    for statement in ast.parse(source_path.read_text(encoding="utf-8")).body:
        if isinstance(statement, ast.ImportFrom):
            module_name = statement.module
        elif isinstance(statement, ast.Import):
            module_name = statement.names[0].name
        else:
            continue
        if module_name.partition(".")[0] not in PACKAGES:
            exec(ast.unparse(statement), {})


def get_process_state():
    """Return the global state that an import could modify, as JSON-serialisable values."""
    loggers = {"": logging.root} | logging.root.manager.loggerDict
    return {
        "environment": dict(os.environ),
        "loggers": {
            name: repr((logger.level, logger.handlers, logger.propagate))
            for name, logger in loggers.items()
            if isinstance(logger, logging.Logger)
            and (logger.level or logger.handlers or not logger.propagate)
        },
        "warning_filters": repr(warnings.filters),
        "hub_timeouts": [constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT],
        "hub_bars_disabled": are_progress_bars_disabled(),
        "transformers_bars_enabled": transformers.logging.is_progress_bar_enabled(),
        "matplotlib": repr(sorted(dict.items(matplotlib.rcParams))),
        "matplotlib_backend": matplotlib.get_backend(auto_select=False),
        "torch": [torch.get_num_threads(), torch.is_grad_enabled(), str(torch.get_default_dtype())],
        "random_states": [hash(random.getstate()[1]), hash(tuple(torch.get_rng_state().tolist()))],
        "signal_handlers": repr(
            [signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)]
        ),
        "sys_path": list(sys.path),
        "native_libraries": list(opened_libraries),
    }


def record_library(event, arguments):
    """Record each `ctypes.CDLL` call, without which `mallopt` cannot be reached."""
    if event == "ctypes.dlopen":
        opened_libraries.append(str(arguments[0]))


opened_libraries = []
source_paths = [ROOT / "cli.py"]
for package in PACKAGES:
    source_paths += sorted((ROOT / package).rglob("*.py"))
for source_path in source_paths:
    import_third_party_libraries(source_path)
module_names = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in source_paths
]
sys.addaudithook(record_library)
state_before = get_process_state()
for module_name in module_names:
    import_module(module_name)
print(json.dumps({"modules": module_names, "before": state_before, "after": get_process_state()}))
