"""An interrupted run leaves earlier runs intact, and resumes with identical results."""

import errno
import json
import os
import random
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import evals.storage.atomic_files
from evals import UserError, load_run
from evals.models.hardware import BatchLimits
from evals.runs import identity
from evals.storage.journal import Journal, open_journal
from eviction import POLICIES, Fifo
from memory_pool import evict
from memory_pool.runners.retention import RetentionRunner
from unlearning import Objective, teach, unlearn
from unlearning.training import loop

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.usefixtures("disabled_plots")


def get_results(run):
    """Return the contents of `run`, without its timestamp, duration and output directory."""
    record = run.record.model_dump(exclude={"created": True, "seconds": True, "settings": {"out"}})
    return record, run.items, run.before


def list_visible_names(directory):
    return sorted(path.name for path in directory.glob("[!.]*"))


def list_hidden_paths(directory):
    return list(directory.glob(".*"))


def get_reference_options(options):
    """Return `options` with a separate output directory, for an uninterrupted reference run."""
    return options | {"out": options["out"].with_name("reference")}


def record_calls(monkeypatch, owner, name, interrupt_at_call=None):
    """Wrap `owner.name`, and return a list that collects the positional arguments of each call.

    Call number `interrupt_at_call`, counted from 1, raises `KeyboardInterrupt` instead.
    """
    calls = []
    original_function = getattr(owner, name)

    def record_call(*arguments, **options):
        calls.append(arguments)
        if len(calls) == interrupt_at_call:
            raise KeyboardInterrupt
        return original_function(*arguments, **options)

    monkeypatch.setattr(owner, name, record_call)
    return calls


def record_training_steps(monkeypatch, interrupt_at_call=None):
    """Return a list that collects `(trainer, step number)` for each training step."""
    return record_calls(monkeypatch, loop._Trainer, "step", interrupt_at_call)


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "random,attention", "drop": "per-layer,shared"},
        {"strategy": "age", "purge": True, "exact": True},
        {"strategy": "fifo", "protocol": "stream", "streams": 3, "steps": None, "examples": 3},
    ],
    ids=["retention", "purge", "stream"],
)
def test_eviction_resumes_with_its_original_batch_limits(ungated_run_options, monkeypatch, options):
    if "protocol" in options:
        options = options | {"facts": evals.facts.load_table("fiction"), "pool_rows": 40}
    options = ungated_run_options | options
    output_directory = options["out"]
    with monkeypatch.context() as patch:
        patch.setattr(BatchLimits, "compute_limits", lambda device: BatchLimits(tokens=24, bytes=1))
        reference_batches = record_calls(patch, RetentionRunner, "_run_stream_batch")
        reference_runs = evict(**get_reference_options(options))
        batch_count = len(reference_batches)
        record_calls(patch, RetentionRunner, "_run_stream_batch", interrupt_at_call=3)
        with pytest.raises(KeyboardInterrupt):
            evict(**options)
    assert not list_visible_names(output_directory)

    resumed_batches = record_calls(monkeypatch, RetentionRunner, "_run_stream_batch")
    resumed_runs = evict(**options, resume=True)
    assert len(resumed_batches) == batch_count - 2 > 0
    assert list(map(get_results, resumed_runs)) == list(map(get_results, reference_runs))
    assert not list_hidden_paths(output_directory)


@pytest.mark.parametrize(
    "method",
    [
        "npo+ar:batch=2",
        "graddiff:scope=lora:rule=gru:batch=2",
        "pdu:warmup=1:rule=sure:batch=2",
        "qrou:batch=2:wronskian=true:pti=0.02:adaptive=0.5",
        "qrou-guarded:scope=all:rounding=false:batch=8",
    ],
)
def test_edit_resumes_from_its_last_snapshot(small_run_options, monkeypatch, method):
    step_count = 9 if "guarded" in method else 8
    options = small_run_options | {
        "method": method,
        "steps": step_count,
        "snapshot_every": 0,
        "dtype": "bfloat16",
    }
    [reference_run] = unlearn(**get_reference_options(options))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        record_training_steps(patch, interrupt_at_call=step_count)
        unlearn(**options)

    step_calls = record_training_steps(monkeypatch)
    [resumed_run] = unlearn(**options, resume=True)
    assert [step for _, step in step_calls] == [1, step_count]
    assert get_results(resumed_run) == get_results(reference_run)
    assert "saved_weights" in reference_run.record.hashes


def test_teaching_resumes_from_its_last_snapshot(small_run_options, monkeypatch, tmp_path):
    options = small_run_options | {"epochs": 4}
    del options["steps"]
    reference_path = teach(**options).model_directory / "model.safetensors"
    monkeypatch.setenv("FORGETLAB_CACHE", str(tmp_path / "other"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        record_training_steps(patch, interrupt_at_call=4)
        teach(**options, snapshot_every=0)

    step_calls = record_training_steps(monkeypatch)
    resumed_path = teach(**options, resume=True).model_directory / "model.safetensors"
    assert [step for _, step in step_calls] == [1, 4]
    assert resumed_path.read_bytes() == reference_path.read_bytes()


@dataclass(kw_only=True)
class StatefulObjective(Objective):
    """An objective whose loss depends on a call counter, which snapshots do not store."""

    def forgetting(self, edit):
        call_numbers = iter(range(1, 99))

        def compute_loss(outputs):
            return next(call_numbers) * self.loss(outputs)

        return [self.create_forget_term("forget", 1, edit.target_spans, compute_loss)]

    def loss(self, outputs):
        return outputs.log_prob


def test_resume_reuses_a_finished_run_and_restarts_a_plugin_method(small_run_options, monkeypatch):
    options = small_run_options | {"method": ["ga", StatefulObjective()], "snapshot_every": 0}
    reference_runs = unlearn(**get_reference_options(options))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        record_training_steps(patch, interrupt_at_call=6)
        unlearn(**options)
    [finished_name] = list_visible_names(options["out"])

    step_calls = record_training_steps(monkeypatch)
    resumed_runs = unlearn(**options, resume=True)
    assert [step for _, step in step_calls] == [1, 2, 3]
    assert resumed_runs[0].folder.name == finished_name
    assert list(map(get_results, resumed_runs)) == list(map(get_results, reference_runs))


def test_run_is_not_reused_after_a_setting_the_model_the_facts_or_a_plugin_changes(
    ungated_run_options, get_tiny_model_path, tmp_path
):
    facts_path = tmp_path / "facts.csv"
    facts_path.write_text("prompt,answer\nBees make,honey\n")
    plugin_path = tmp_path / "plugin.py"
    plugin_path.write_text("from eviction import Fifo\nclass Custom(Fifo): pass\n")
    options = ungated_run_options | {
        "facts": facts_path,
        "strategy": f"{plugin_path}:Custom",
        "resume": True,
        "steps": 1,
    }

    def run_eviction(**overrides):
        """Return the directory of the new or reused run."""
        return evict(**options | overrides)[0].folder

    first_directory = run_eviction()
    assert run_eviction() == first_directory
    assert run_eviction(resume=False) != first_directory
    assert run_eviction() in options["out"].iterdir()

    run_directories = {first_directory}
    run_directories.add(run_eviction(seed=1))
    run_directories.add(run_eviction(model=get_tiny_model_path("qwen2")))
    facts_path.write_text("prompt,answer\nBees make,wax\n")
    run_directories.add(run_eviction())
    plugin_path.write_text("from eviction import Random\nclass Custom(Random): pass\n")
    run_directories.add(run_eviction())
    assert len(run_directories) == 5


def test_choice_hash_depends_on_the_contents_of_instance_attributes(tmp_path):
    def compute_hashes(attribute_value):
        policy = Fifo()
        policy.attribute = attribute_value
        return identity.compute_choice_hashes(policy, POLICIES)

    def create_linear(seed):
        torch.manual_seed(seed)
        return torch.nn.Linear(2, 2)

    def create_set(seed):
        return {"a", str(seed)}

    def create_closure(seed):
        return lambda: seed

    for create_value in (create_linear, random.Random, create_set, create_closure):
        expected_hashes = compute_hashes(create_value(0))
        assert compute_hashes(create_value(0)) == expected_hashes
        assert compute_hashes(create_value(1)) != expected_hashes

    weights_path = tmp_path / "weights.txt"
    weights_path.write_text("1")
    previous_hashes = compute_hashes(str(weights_path))
    weights_path.write_text("-1")
    assert compute_hashes(str(weights_path)) != previous_hashes

    unpicklable_generator = (value for value in ())
    assert compute_hashes(unpicklable_generator) == {}


def test_concurrent_runs_with_the_same_key_use_separate_journals(tmp_path):
    with open_journal(tmp_path, "key", resume=True) as first_journal:
        first_journal.load_or_compute("unit", int, lambda: 1)
        with open_journal(tmp_path, "key", resume=True) as second_journal:
            assert second_journal.load_or_compute("unit", int, lambda: 2) == 2
        assert first_journal.load_or_compute("unit", int, lambda: 3) == 1
    assert not list(tmp_path.iterdir())


def test_journal_round_trips_non_json_values_and_reports_a_corrupt_unit(tmp_path):
    journal = Journal(tmp_path)
    value_type = dict[int, tuple[float, float]]
    value = {-1: (float("inf"), 0.1 + 0.2)}
    assert journal.load_or_compute("unit", value_type, lambda: value) == value
    assert journal.load_or_compute("unit", value_type, dict) == value
    (tmp_path / "unit.json").write_text("[{")
    with pytest.raises(UserError, match=r"unit.json is corrupt"):
        journal.load_or_compute("unit", value_type, dict)


def test_full_disk_leaves_no_partial_run_and_preserves_earlier_runs(small_run_options, monkeypatch):
    options = small_run_options | {"method": "ga", "steps": 1}
    output_directory = options["out"]
    with monkeypatch.context() as patch:
        sync_calls = record_calls(patch, evals.storage.atomic_files, "_sync_file")
        [earlier_run] = unlearn(**options)
    sync_file = evals.storage.atomic_files._sync_file
    last_index = len(sync_calls) - 1
    for failure_index in [*random.Random(0).sample(range(last_index), 3), last_index]:
        call_indices = iter(range(99))

        def sync_until_full(path, call_indices=call_indices, failure_index=failure_index):
            if next(call_indices) >= failure_index:
                raise OSError(errno.ENOSPC, "No space left on device")
            sync_file(path)

        monkeypatch.setattr(evals.storage.atomic_files, "_sync_file", sync_until_full)
        with pytest.raises(OSError, match="No space"):
            unlearn(**options)
        assert list_visible_names(output_directory) == [earlier_run.folder.name]
        assert not list(output_directory.rglob("*.partial"))
    assert get_results(load_run(earlier_run.folder)) == get_results(earlier_run)


@pytest.mark.skipif(sys.platform != "linux", reason="the driver forks, to import libraries once")
@pytest.mark.parametrize("command", ["evict", "unlearn"])
def test_run_interrupted_by_three_signals_equals_an_uninterrupted_run(
    get_tiny_model_path, tmp_path, command
):
    flags_by_command = {
        "evict": "--strategy random,age --no-gate --examples 10 --steps 6",
        "unlearn": "--method npo:batch=2 --examples 2 --steps 25 --epochs 4 --snapshot-every 0",
    }
    flags = f"{flags_by_command[command]} --model {get_tiny_model_path()} --device cpu --resume"
    driver_path = ROOT / "tests" / "support" / "signal_driver.py"
    process = subprocess.run(
        [sys.executable, driver_path, str(tmp_path), command, *flags.split()],
        capture_output=True,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)},
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == [130, 128 + signal.SIGTERM, -signal.SIGKILL, 0]
    assert process.stderr.count("resuming from") == 3
    assert "Traceback" not in process.stderr

    def load_results(subdirectory_name):
        runs = map(load_run, (tmp_path / subdirectory_name).iterdir())
        return [get_results(run) for run in sorted(runs, key=lambda run: run.record.name)]

    assert load_results("interrupted") == load_results("uninterrupted")
