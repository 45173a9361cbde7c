"""Compatibility with files written by release 0.1.0 (47e9e6d). Do not regenerate the fixtures.

The only edit to the fixtures is that absolute input paths were made relative to `format-1/`.
`format-1/retraining` is an edit of taught facts, the input of `compare --retrain`, without its
model. Each `pool-format-2/POLICY.json` holds the release's values after restoring
`POLICY.safetensors`, and after one more write.
"""

import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from safetensors import safe_open
from safetensors.torch import load_file

import cli
import evals
from memory_pool import MemoryModel

RUN_FIXTURES = Path(__file__).parents[1] / "format-1"
POOL_FIXTURES = Path(__file__).parents[1] / "pool-format-2"
SWEEP_RUNS = sorted(path.parent for path in RUN_FIXTURES.glob("sweep/cells/*/*/run.json"))
SWEEP_COMMAND = (
    "sweep --strategy random --seeds 0,1 --steps 1 --set gate=false --model edit/model "
    "--facts facts.csv --device cpu --dtype float32 --out sweep"
)
STATE_NAME_BY_POLICY = {
    "attention": "attention",
    "heavy-hitters": "attention in all",
    "fisher": "fisher",
    "names-and-numbers": "worth",
    "reconstruction": "reconstruction",
}
# Recomputed floats depend on the CPU's kernels.
TOLERANCE = 1e-4


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def assert_contains(actual, expected, tolerance=0.0, location="$"):
    """Assert that `actual` has every key and value of `expected`. It may have additional keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{location}.{key} is missing"
            assert_contains(actual[key], value, tolerance, f"{location}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), location
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, tolerance, f"{location}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance / 1000), location
    else:
        assert actual == expected, location


def run_command(command, *paths):
    result = CliRunner().invoke(cli.main, [*command.split(), *map(str, paths), "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def assert_sweep_report_matches_release(report):
    expected = read_json(RUN_FIXTURES / "sweep" / "comparison.json")
    assert report["labels"] == expected["labels"]
    assert report["seeds"] == expected["seeds"]
    for key in ("steps", "counts", "before", "curves", "bands", "auc", "survival"):
        assert_contains(report["runs"][0][key], expected["runs"][0][key], TOLERANCE, key)


def load_pool(policy):
    """Return a `MemoryModel` restored from the released pool of `policy`."""
    memory_model = MemoryModel.load(
        RUN_FIXTURES / "edit" / "model", policy, pool_rows=40, dtype="float32", device="cpu"
    )
    memory_model.restore(POOL_FIXTURES / f"{policy}.safetensors")
    return memory_model


def read_pool_header(path):
    return json.loads(safe_open(path, "pt").metadata()["forgetlab.pool"])


def assert_pool_matches(memory_model, expected):
    assert memory_model.ledger.write_id.tolist() == expected["write_id"]
    logits = memory_model.logits("Orla Venn keeps a")[-1, :8].tolist()
    assert logits == pytest.approx(expected["logits"], abs=TOLERANCE)


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Change to a copy of `format-1/`, where the records' relative paths resolve."""
    directory = shutil.copytree(RUN_FIXTURES, tmp_path / "format-1")
    monkeypatch.chdir(directory)
    return directory


@pytest.mark.parametrize(
    "run_directory",
    [RUN_FIXTURES / "purge", RUN_FIXTURES / "retraining", *SWEEP_RUNS],
    ids=lambda directory: directory.name,
)
def test_released_run_serialises_with_every_key_and_value(run_directory):
    run = evals.load_run(run_directory)
    assert_contains(run.record.model_dump(mode="json"), read_json(run_directory / "run.json"))
    for file_name, items in (("items.jsonl", run.items), ("before.jsonl", run.before)):
        lines = (run_directory / file_name).read_text(encoding="utf-8").splitlines()
        actual = [item.model_dump(mode="json") for item in items]
        assert_contains(actual, [json.loads(line) for line in lines], location=file_name)


def test_compare_outputs_released_records_unchanged(working_directory):
    report = run_command("compare purge retraining")
    expected = [read_json(Path(name) / "run.json") for name in ("purge", "retraining")]
    assert_contains(report["runs"], expected)


def test_released_sweep_pools_to_the_released_report(tmp_path):
    assert_sweep_report_matches_release(
        run_command("compare --pool-seeds --out", tmp_path, *SWEEP_RUNS)
    )


def test_released_sweep_reopens_and_its_cells_count_as_finished(working_directory):
    report = run_command(SWEEP_COMMAND)
    assert_sweep_report_matches_release(report)

    # Cell keys differ between releases, so the released cells may have been rerun.
    # Move each to its current key, to test that a released `finished.json` is still read.
    released_runs_by_seed = {
        read_json(run / "run.json")["settings"]["seed"]: run for run in SWEEP_RUNS
    }
    for [run_directory] in report["cells"].values():
        seed = read_json(Path(run_directory) / "run.json")["settings"]["seed"]
        cell_directory = Path(run_directory).parent
        shutil.rmtree(cell_directory)
        shutil.copytree(released_runs_by_seed[seed].parent, cell_directory)
    cells = run_command(f"{SWEEP_COMMAND} --dry-run")["cells"]
    assert {Path(run).name for [run] in cells.values()} == {run.name for run in SWEEP_RUNS}


@pytest.mark.parametrize("policy", STATE_NAME_BY_POLICY)
def test_released_pool_saves_with_every_tensor_and_header_value(policy, tmp_path):
    released_path = POOL_FIXTURES / f"{policy}.safetensors"
    saved_path = tmp_path / "pool.safetensors"
    load_pool(policy).save(saved_path)
    assert_contains(read_pool_header(saved_path), read_pool_header(released_path))
    actual = load_file(saved_path)
    for name, expected in load_file(released_path).items():
        assert actual[name].equal(expected), name


@pytest.mark.parametrize(("policy", "state_name"), STATE_NAME_BY_POLICY.items())
def test_released_pool_continues_with_the_released_evictions(policy, state_name, tmp_path):
    expected = read_json(POOL_FIXTURES / f"{policy}.json")
    memory_model = load_pool(policy)
    assert_pool_matches(memory_model, expected["restored"])
    assert memory_model.write("One more.") == expected["next_write_id"]
    assert_pool_matches(memory_model, expected["after_write"])

    memory_model.save(tmp_path / "pool.safetensors")
    tensors = load_file(tmp_path / "pool.safetensors")
    for column in ("position", "token_id"):
        assert tensors[f"ledger.{column}"].tolist() == expected["after_write"][column]
    state = {name: tensors[name].tolist() for name in tensors if name.startswith("ledger.state.")}
    assert list(state) == [f"ledger.state.{state_name}"]
    assert_contains(state, expected["state_after_write"], tolerance=1e-2)
