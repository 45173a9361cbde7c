"""The selection, creation and retraining of runs by `compare`."""

import json
from dataclasses import dataclass, replace

import pytest

import cli
import memory_pool
import unlearning
from evals import UserError, compare
from evals.report.headline import describe_finding
from evals.workflows.saving import save_run
from eviction import Policy
from tests.support.synthetic_runs import FAST_DECAY, SLOW_DECAY, create_synthetic_run


def test_compare_without_runs_loads_the_newest_and_creates_the_missing(tmp_path, monkeypatch):
    saved_runs = [
        create_synthetic_run("x", SLOW_DECAY, prompt_prefix="Old"),
        create_synthetic_run("a", SLOW_DECAY),
        create_synthetic_run("b", SLOW_DECAY),
        create_synthetic_run("a", FAST_DECAY),
    ]
    for run in saved_runs:
        save_run(run, tmp_path)
    monkeypatch.setattr(
        "unlearning.unlearn", lambda out: [create_synthetic_run("new", FAST_DECAY, "edit")]
    )
    study = cli.compare(out=tmp_path)
    assert list(study.runs) == ["a", "b", "new"]
    assert study.runs["a"] == saved_runs[-1]
    assert json.loads((study.folder / "comparison.json").read_text()) == study.as_json()


def test_each_mechanism_receives_only_its_choice_and_defaults(tmp_path, monkeypatch):
    received_options = {}

    def create_stub(kind):
        def create_runs(**options):
            received_options[kind] = options
            return [create_synthetic_run(kind, SLOW_DECAY, kind)]

        return create_runs

    monkeypatch.setattr("memory_pool.evict", create_stub("eviction"))
    monkeypatch.setattr("unlearning.unlearn", create_stub("edit"))
    cli.compare(strategy="age", method="ga", seed=3, device="cpu", out=tmp_path)
    shared_options = {"seed": 3, "device": "cpu", "out": tmp_path}
    assert received_options == {
        "eviction": shared_options | {"strategy": "age", "together": True},
        "edit": shared_options | {"method": "ga"},
    }


def test_compare_creates_evictions_with_shared_pools(small_run_options, monkeypatch):
    monkeypatch.setattr("memory_pool.runners.sanity_check._MIN_GAIN_BY_SAMPLE_SIZE", {2: -1})
    study = cli.compare(strategy="age", method="ga:scope=slug", **small_run_options)
    assert study.records["age"].settings["together"] is True


def test_retrain_creates_a_reusable_run_of_each_mechanism(small_run_options, monkeypatch):
    monkeypatch.setattr("memory_pool.runners.sanity_check.MIN_GAIN", -1)
    monkeypatch.setattr("memory_pool.runners.sanity_check._MIN_GAIN_BY_SAMPLE_SIZE", {2: -1})
    study = cli.compare(retrain=True, retrains=2, method="ga:scope=slug", **small_run_options)
    assert list(study.retrained) == ["random", "random+purge", "ga:scope=slug"]
    assert len({record.hashes["facts"] for record in study.records.values()}) == 1
    comparison_json = json.loads((study.folder / "comparison.json").read_text())
    assert comparison_json["retrained"]["random"]["floor"]["target"]["renyi"]["value"] > 0
    assert cli.compare(out=small_run_options["out"]).records == study.records


def test_missing_purge_uses_the_settings_of_the_existing_eviction(
    ungated_run_options, small_run_options
):
    memory_pool.evict("age", together=True, pool_rows=150, seed=5, **ungated_run_options)
    unlearning.unlearn("ga:scope=slug", teach=True, epochs=1, **small_run_options)
    study = cli.compare(retrain=True, retrains=2, out=small_run_options["out"])
    eviction_probabilities = study.runs["age"].array("probability")[:, 0]
    purge_probabilities = study.runs["age+purge"].array("probability")[:, 0]
    assert purge_probabilities == pytest.approx(eviction_probabilities, rel=1e-3)
    assert "differ in more" not in str(study)

    identical_results = dict.fromkeys(study.retrained, study.retrained["age"])
    headline = describe_finding(replace(study, retrained=identical_results))
    assert headline.startswith("No run clearly ends closer")


def test_unavailable_retraining_reports_the_reason(
    ungated_run_options, small_run_options, tmp_path
):
    @dataclass
    class LocalPolicy(Policy):
        def score(self, pool):
            return pool.slot

    [edit_run] = unlearning.unlearn("ga:scope=slug", **small_run_options)
    [eviction_run] = memory_pool.evict(LocalPolicy(), **ungated_run_options | {"steps": 1})
    study = cli.compare([edit_run, eviction_run], retrain=True, retrains=2, out=tmp_path)
    assert list(study.retrained) == ["LocalPolicy"]
    assert "from pretraining" in study.notes[-1]
    with pytest.raises(UserError, match="unknown policy 'LocalPolicy'"):
        cli.compare([eviction_run.folder], retrain=True, out=tmp_path)
    eviction_run.record.hashes["distractors"] = "other"
    with pytest.raises(UserError, match="its distractors have changed"):
        cli.compare([eviction_run], retrain=True, out=tmp_path)
    with pytest.raises(UserError, match=r"call cli\.compare"):
        compare([eviction_run], retrain=True, out=tmp_path)
    with pytest.raises(UserError, match="--examples applies only to runs that"):
        cli.compare([eviction_run], examples=3, out=tmp_path)
