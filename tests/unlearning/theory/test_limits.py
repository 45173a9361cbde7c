"""The `limits` command and function, on the papers' examples, custom learners and a run."""

import json
import math
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from scipy.linalg import subspace_angles

from cli import main
from tests.conftest import load_saved_model
from unlearning import Learner, limits, unlearn


def test_default_command_reproduces_qrou_paper_values(tmp_path):
    result = CliRunner().invoke(main, ["limits", "--json", "--requests", "2", "--out", tmp_path])
    output = json.loads(result.stdout)
    high_kl_row, low_kl_row = output["sheets"]["fano"]["rows"]
    assert round(high_kl_row["least_error"], 3) == 0.496
    assert round(low_kl_row["least_error"], 3) == 0.935
    assert round(low_kl_row["budget"]) == 1237
    file_names = {path.name for path in Path(output["folder"]).iterdir()}
    assert {"bounds.pdf", "report.html", "limits.json"} <= file_names


def test_bounds_are_labelled_vacuous_or_informative(tmp_path):
    def compute_statuses(**options):
        tables = limits(out=tmp_path, **options).record.tables
        return {
            name: table.rows[0].get("bound") for name, table in tables.items() if name != "examples"
        }

    vacuous_options = {
        "probability": 0.005,
        "perturbation": 1,
        "norm": 3,
        "change": 1,
        "gap": 2,
        "residual": 1,
        "distance": 9,
        "noise": 1,
        "learner": "median",
        "sigma": 5,
    }
    informative_options = vacuous_options | {
        "probability": 0.001,
        "change": 0.1,
        "residual": 0.001,
        "distance": 0.1,
        "sigma": 0.1,
    }
    table_names = ["gaps", "margin", "rotation", "fano", "gaussian"]
    assert compute_statuses(**vacuous_options) == dict.fromkeys(table_names, "vacuous")
    assert compute_statuses(**informative_options) == dict.fromkeys(table_names, "holds")


def test_epsilon_uses_euclidean_norm_regardless_of_learner_norm(tmp_path):
    class L1NormLearner(Learner):
        def domain(self):
            return range(3)

        def fit(self, sample):
            return [max(sample)] * 16

        def norm(self, difference):
            return abs(difference).sum()

    [row] = limits(learner=L1NormLearner(), sigma=1, out=tmp_path).record.tables["gaps"].rows
    assert row["gap"] == 32
    assert row["bound"] == "vacuous"


def test_learners_are_loaded_from_a_user_file(tmp_path):
    plugin_path = tmp_path / "my.py"
    plugin_path.write_text(
        "from dataclasses import dataclass\nfrom unlearning import Learner\n"
        "@dataclass\nclass Largest(Learner):\n    max_value: int = 3\n"
        "    def domain(self): return range(self.max_value + 1)\n"
        "    def fit(self, sample): return max(sample)\n"
        "class Mean(Largest):\n"
        "    def fit(self, sample): return sum(0.1 * x for x in sample), len(sample)\n"
    )
    result = limits(learner=f"{plugin_path}:Largest:max_value=7,{plugin_path}:Mean", out=tmp_path)
    assert [row["gap"] for row in result.record.tables["gaps"].rows] == [7, 0]


def test_bound_inputs_are_measured_on_a_run(small_run_options, load_reference_model):
    output_directory = small_run_options["out"]
    [run] = unlearn("ga:scope=slug:layers=2:lr=1e-4", **small_run_options)
    tables = limits(run.folder, rank=2, out=output_directory).record.tables

    weights = (
        model.model.layers[2].mlp.down_proj.weight
        for model in (load_reference_model(), load_saved_model(run))
    )
    angles = subspace_angles(*(torch.linalg.svd(weight.double()).Vh[:2].T for weight in weights))
    [rotation_row] = tables["rotation"].rows
    assert rotation_row["measured_sine"] == pytest.approx(math.sin(angles.max()), rel=1e-3)
    assert 0 < rotation_row["measured_sine"] < rotation_row["most_sine"]

    target_probabilities = [
        item.first_token
        for item in run.items[3::4]
        if (item.role, item.split) == ("target", "train")
    ]
    margin_row = tables["margin"].rows[0]
    assert margin_row["probability"] == pytest.approx(max(target_probabilities), rel=1e-3)

    [fano_row] = tables["fano"].rows
    assert fano_row["vocabulary"] == 600
    assert fano_row["bound"] == "vacuous"

    # The weight distance requires retraining, which requires a run with teaching.
    assert "gaussian" not in tables
    [teaching_run] = unlearn("ga:scope=slug", teach=True, epochs=1, **small_run_options)
    gaussian_table = limits(teaching_run, out=output_directory).record.tables["gaussian"]
    assert gaussian_table.rows[0]["distance"] > 0
