"""Imports leave the process unchanged, and `configure_process` changes it on request."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
CONFIGURED_VARIABLES = (
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY",
    "LRU_CACHE_CAPACITY",
    "TRANSFORMERS_VERBOSITY",
)


def run_python(*arguments, **variables):
    """Run Python with `CONFIGURED_VARIABLES` unset, except for those in `variables`."""
    environment = {
        name: value for name, value in os.environ.items() if name not in CONFIGURED_VARIABLES
    }
    process = subprocess.run(
        [sys.executable, *arguments],
        capture_output=True,
        text=True,
        cwd=ROOT,
        env=environment | variables,
    )
    assert process.returncode == 0, process.stderr
    return process


def test_importing_every_module_leaves_the_process_unchanged():
    result = json.loads(run_python("-m", "tests.support.import_driver").stdout)
    assert "evals.models.hardware" in result["modules"] and "cli" in result["modules"]
    assert result["after"] == result["before"]


def test_configure_process_keeps_set_variables_and_does_not_import_torch():
    script = (
        "import json, os, sys, evals\n"
        "evals.configure_process()\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()\n"
        f"print(json.dumps([os.environ[name] for name in {CONFIGURED_VARIABLES}]))"
    )
    process = run_python("-c", script, LRU_CACHE_CAPACITY="7")
    assert json.loads(process.stdout) == ["128", "7", "error"]


def test_progress_messages_are_visible_without_configure_process():
    process = run_python("-c", "from evals.progress import logger; logger.info('teaching')")
    assert process.stderr == "teaching\n"


def test_handler_that_is_added_after_the_import_replaces_the_default():
    script = (
        "import logging, sys\n"
        "from evals.progress import logger\n"
        "logging.getLogger('forgetlab').addHandler(logging.StreamHandler(sys.stdout))\n"
        "logger.info('teaching')"
    )
    process = run_python("-c", script)
    assert process.stdout == "teaching\n"
    assert process.stderr == ""
