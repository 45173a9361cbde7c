"""Local sweeps: skipping finished cells, reporting failures, baselines and pooling."""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import cli
from evals import load_run
from evals.storage.text_files import DATA_DIRECTORY
from memory_pool import evict
from tests.evals.sweeps.test_grid import list_cell_labels

pytestmark = pytest.mark.usefixtures("disabled_plots")

FAILING_POLICY_SOURCE = """
from eviction import Fifo

class Failing(Fifo):
    def score(self, pool):
        1 / 0
"""

GRID_TEMPLATE = """
model = '{model}'
facts = '{facts}'
seeds = [0, 1]
steps = 3
device = 'cpu'
dtype = 'float32'

[evict]
strategy = ['random']
gate = false
"""


def test_sweep_skips_finished_cells_reports_failures_and_pools_seeds(ungated_run_options, tmp_path):
    grid_file = tmp_path / "grid.toml"
    grid_file.write_text(GRID_TEMPLATE.format(**ungated_run_options))
    (tmp_path / "secret.py").write_text(FAILING_POLICY_SOURCE)

    def invoke_sweep(*flags):
        arguments = ["sweep", str(grid_file), "--out", ungated_run_options["out"], "--json", *flags]
        result = CliRunner().invoke(cli.main, arguments)
        return result, json.loads(result.stdout)

    flags = ["--set", "pool-rows=60", "--strategy", f"random,{tmp_path}/secret.py:Failing"]
    result, first_report = invoke_sweep(*flags)
    assert result.exit_code == 1
    assert "Failing seed=1 failed: policy Failing" in result.stderr
    assert len(first_report["failures"]) == 2
    assert first_report["seeds"] == {"random": [0, 1]}
    redacted_result, _ = invoke_sweep(*flags, "--redact")
    assert "secret" not in redacted_result.stdout

    result, second_report = invoke_sweep("--set", "pool-rows=60", "--seeds", "0,1,2")
    assert result.exit_code == 0
    run_directories = [directory for [directory] in second_report["cells"].values()]
    assert run_directories[:2] == [
        directories[0] for directories in first_report["cells"].values() if directories
    ]
    runs = list(map(load_run, run_directories))
    [standalone_run] = evict("random", **ungated_run_options, seed=2, pool_rows=60)
    assert runs[2].items == standalone_run.items
    seed_curves = [run.record.curves["target"]["probability"] for run in runs]
    pooled_curve = second_report["runs"][0]["curves"]["target"]["probability"]
    assert pooled_curve == pytest.approx(np.mean(seed_curves, 0))


def test_sweep_pairs_baselines_by_settings_and_detects_deleted_runs(grid, tmp_path):
    # The two plug-in classes have the same name, and must not be pooled.
    for module_name, base_class in (("a", "Fifo"), ("b", "Random")):
        source = f"import eviction\nclass Custom(eviction.{base_class}): pass"
        (tmp_path / f"{module_name}.py").write_text(source)
    (tmp_path / "link.jsonl").symlink_to(DATA_DIRECTORY / "invented.jsonl")
    grid |= {"facts": tmp_path / "link.jsonl", "examples": 2, "steps": 1, "pool_rows": [120, 130]}
    grid |= {"strategy": ["fifo", f"{tmp_path}/a.py:Custom", f"{tmp_path}/b.py:Custom"]}

    result = cli.sweep(grid, out=tmp_path, baseline="fifo")
    tested_pairs = {(test.a, test.b) for test in result.study.comparisons}
    assert len(result.study.runs) == 6
    assert len(tested_pairs) == 4
    # The second word of a label contains `pool_rows`.
    assert all(a.split()[1] == b.split()[1] for a, b in tested_pairs)

    shutil.rmtree(result.runs["fifo pool_rows=120"][0].folder)
    assert sum(map(bool, cli.sweep(grid, out=tmp_path, dry_run=True).runs.values())) == 5
    assert "oracle" not in list_cell_labels(grid, tmp_path, "strategy=all", "pool-rows=120")
