"""Every release must load files of format 1 without loss. Do not regenerate `format-1/`."""

import json
from pathlib import Path

import pytest

import evals
from evals.benchmarks.logs import read_logs
from evals.facts import read_table
from memory_pool import MemoryModel
from unlearning import unlearn

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "format-1"


def read_json(path):
    return json.loads(path.read_text())


def contains_values(actual, expected):
    """Return whether `actual` equals `expected`, ignoring additional keys in its dictionaries."""
    if isinstance(expected, dict):
        return all(
            key in actual and contains_values(actual[key], value) for key, value in expected.items()
        )
    return actual == expected


@pytest.mark.parametrize("run_name", ["edit", "eviction", "simulation"])
def test_stored_run_loads_with_every_value(run_name):
    run_directory = FORMAT_1_DIRECTORY / run_name
    run = evals.load_run(run_directory)
    stored_record = read_json(run_directory / "run.json")
    assert stored_record.pop("format") == 1
    assert contains_values(run.record.model_dump(mode="json"), stored_record)
    for file_name, items in (("items.jsonl", run.items), ("before.jsonl", run.before)):
        lines = (run_directory / file_name).read_text().splitlines()
        for line, item in zip(lines, items, strict=True):
            assert contains_values(item.model_dump(mode="json"), json.loads(line))


def test_edit_of_a_stored_model_has_the_same_facts_hash_and_tracks_earlier_targets(
    small_run_options,
):
    stored_directory = FORMAT_1_DIRECTORY / "edit"
    options = small_run_options | {"model": stored_directory}
    [same_facts_run] = unlearn("ga:scope=slug", **options)
    expected_hash = evals.load_run(stored_directory).record.hashes["facts"]
    assert same_facts_run.record.hashes["facts"] == expected_hash

    other_fact_set = evals.FactSet.from_facts([evals.Fact("Bees make", ("honey",))])
    [other_facts_run] = unlearn("ga:scope=slug", **options | {"facts": other_fact_set})
    assert other_facts_run.record.earlier.facts == 3


def test_stored_pool_restores_its_logits_and_write_counter():
    memory_model = MemoryModel.load(
        FORMAT_1_DIRECTORY / "edit" / "model", "attention", dtype="float32", device="cpu"
    )
    memory_model.restore(FORMAT_1_DIRECTORY / "pool.safetensors")
    logits = memory_model.logits("Orla Venn keeps a")[-1, :8].tolist()
    assert logits == pytest.approx(read_json(FORMAT_1_DIRECTORY / "pool-logits.json"), abs=1e-4)
    assert memory_model.write("One more.") == 3


def test_stored_benchmark_log_loads_with_every_entry():
    audit_directory = FORMAT_1_DIRECTORY / "audit"
    stored_logs = read_json(audit_directory / "benchmarks.json")["logs"]["tofu"]
    for part, entries in read_logs(audit_directory)["tofu"].items():
        assert [entry.model_dump(exclude_none=True) for entry in entries] == stored_logs.pop(part)
    assert not stored_logs


def test_stored_facts_file_has_the_recorded_hash():
    audit_directory = FORMAT_1_DIRECTORY / "audit"
    fact_set = read_table(audit_directory / "facts.jsonl")
    assert fact_set.hash == read_json(audit_directory / "audit.json")["hashes"]["facts"]
