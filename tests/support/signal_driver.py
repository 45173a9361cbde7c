"""A script that interrupts a CLI command with signals and resumes it.

Usage: `signal_driver.py OUTPUT_DIRECTORY COMMAND...`

It runs the command to completion in `OUTPUT_DIRECTORY/uninterrupted`, and then four times in
`OUTPUT_DIRECTORY/interrupted`. The first three of those receive SIGINT, SIGTERM and SIGKILL at
random times. It prints the four exit codes as JSON.
"""

import json
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

# The workflows are imported before forking, so that the child processes do not import them again.
import memory_pool.workflows.study  # noqa: F401
import unlearning.workflows.editing  # noqa: F401
from cli import main
from evals.models.hardware import BatchLimits
from evals.report import page

output_directory = Path(sys.argv[1])
cli_arguments = sys.argv[2:]
rng = random.Random(0)

# Small batches produce many journal units.
BatchLimits.compute_limits = lambda device: BatchLimits(tokens=256, bytes=300_000)
page.render_plots = lambda findings, formats: {}


def run_command(subdirectory_name):
    os.environ["FORGETLAB_CACHE"] = str(output_directory / f"cache-{subdirectory_name}")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stdout = sys.stderr  # The script's stdout is reserved for the exit codes.
    main([*cli_arguments, "--out", str(output_directory / subdirectory_name)])


def start_process(subdirectory_name):
    context = multiprocessing.get_context("fork")
    process = context.Process(target=run_command, args=[subdirectory_name])
    process.start()
    return process


def list_journal_files():
    """Return the name and inode of each journal file. The inode changes when a file is replaced."""
    return {
        (entry.name, entry.inode())
        for journal_directory in output_directory.glob("interrupted/.unfinished*")
        for entry in os.scandir(journal_directory)
        if entry.name.endswith(("json", "tensors"))
    }


def wait_for_journal_updates(process, update_count):
    """Block until the journal has changed `update_count` times, or `process` has exited."""
    previous_files = list_journal_files()
    for _ in range(update_count):
        while process.is_alive():
            current_files = list_journal_files()
            if current_files != previous_files:
                previous_files = current_files
                break
            time.sleep(0.001)


start_process("uninterrupted").join()
exit_codes = []
for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL, None):
    process = start_process("interrupted")
    if signal_number:
        # Counting journal updates instead of seconds makes the timing independent of CPU speed.
        wait_for_journal_updates(process, rng.randint(2, 3))
        time.sleep(rng.uniform(0, 0.02))
        os.kill(process.pid, signal_number)
    process.join()
    exit_codes.append(process.exitcode)
print(json.dumps(exit_codes))
