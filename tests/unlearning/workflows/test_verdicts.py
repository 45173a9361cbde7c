"""The status of an edit, and the verdicts in its record, output and report."""

import json

import pytest
from click.testing import CliRunner

import cli
from evals import Fact, FactSet, Study, load_run
from evals.facts import write_table
from tests.unlearning.workflows.conftest import PARAPHRASE, TARGET, ReplaceWords
from unlearning import compute_run_keys, preview, unlearn

INEFFECTIVE_METHOD = "ga:lr=1e-6"
INCOMPLETE_SENTENCE = "Incomplete: 1 of 1 trained targets remain (failed: greedy 1, probability 1)."


@pytest.fixture
def run_options(taught_run_options):
    return taught_run_options | {"generate_probes": False}


def test_forgotten_target_is_sampled_and_gives_the_status_ok(run_options):
    [run] = unlearn(ReplaceWords(), **run_options)
    loaded_run = load_run(run.folder)
    verdict = loaded_run.items[-1].verdict
    assert (verdict.phrases, verdict.failed_tests, verdict.sample_leaks) == (["wind"], [], 0)
    assert (loaded_run.record.status, loaded_run.record.forgetting_rule) == ("ok", "sampled")
    assert loaded_run.record.first_token_outcomes["train"].passed == 1
    assert ">0 of 64<" in (run.folder / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(("flags", "exit_code"), [([], 0), (["--strict"], 1)])
def test_incomplete_edit_is_saved_and_reported_in_the_first_line(
    run_options, tmp_path, flags, exit_code
):
    write_table([TARGET], tmp_path / "facts.jsonl")
    arguments = ["unlearn", "--method", INEFFECTIVE_METHOD, "--no-generate-probes", "--steps", "1"]
    arguments += ["--model", run_options["model"], "--facts", tmp_path / "facts.jsonl"]
    result = CliRunner().invoke(cli.main, [*arguments, "--out", run_options["out"], *flags])
    assert result.exit_code == exit_code
    assert result.stdout.startswith(INCOMPLETE_SENTENCE)
    [run_directory] = run_options["out"].iterdir()
    record_text = (run_directory / "run.json").read_text(encoding="utf-8")
    assert json.loads(record_text)["status"] == "incomplete"
    assert "strict" not in json.loads(record_text)["settings"]
    assert "Orla" not in record_text
    assert (run_directory / "model" / "config.json").is_file()
    html = (run_directory / "report.html").read_text(encoding="utf-8")
    assert f'<p class="finding">{INCOMPLETE_SENTENCE}' in html
    assert "<td>Orla likes</td><td>wind</td><td>greedy, probability</td><td>wind.</td>" in html


def test_strict_is_not_part_of_the_run_key(run_options):
    expected_keys = compute_run_keys("ga", **run_options)
    assert compute_run_keys("ga", **run_options, strict=True) == expected_keys
    assert compute_run_keys("ga", **run_options, max_unseen=1) != expected_keys


def test_remaining_earlier_target_makes_an_edit_incomplete(run_options, tmp_path):
    write_table([Fact("Pim likes", ("people",))], tmp_path / "earlier.jsonl")
    [run] = unlearn(ReplaceWords(), **run_options, earlier=tmp_path / "earlier.jsonl")
    [item] = load_run(run.folder).extra_items
    assert (item.kind, item.prompt, item.reply_after) == ("earlier", "Pim likes", " people.")
    assert str(Study.create_from_runs([run])).startswith("Incomplete: 1 of 1 earlier targets")


def test_unseen_targets_beyond_max_unseen_are_reported_as_skipped(run_options):
    unseen_targets = [Fact(prompt, ("wind",), split="test") for prompt in (PARAPHRASE, "Sal likes")]
    facts = FactSet.from_facts([TARGET, *unseen_targets])
    [run] = unlearn(ReplaceWords(), **run_options | {"facts": facts}, max_unseen=1)
    outcome = run.record.get_outcome("target", "test")
    assert (outcome.facts, outcome.known, outcome.passed, outcome.skipped) == (2, 1, 1, 1)
    assert run.record.first_token_outcomes["test"].known == 2
    assert "--max-unseen skipped 1 known unseen target." in str(Study.create_from_runs([run]))


def test_incomplete_sweep_cell_is_finished_and_is_no_failure(run_options, tmp_path):
    write_table([TARGET], tmp_path / "facts.jsonl")
    output_directory = run_options.pop("out")
    grid = run_options | {"facts": tmp_path / "facts.jsonl", "method": INEFFECTIVE_METHOD}
    sweep = cli.sweep(grid | {"seeds": [0, 1], "steps": 1}, out=output_directory)
    assert sweep.as_json()["incomplete"] == list(sweep.runs)
    assert not sweep.failures
    assert str(sweep).startswith("Incomplete: 2 of 2 trained targets remain (failed: greedy 2")
    listing = cli.sweep(grid | {"seeds": [0], "steps": 1}, out=output_directory, dry_run=True)
    assert "finished, incomplete" in str(listing)


def test_dry_run_names_the_heuristic_and_includes_sampling_in_its_time(run_options, monkeypatch):
    monkeypatch.setattr("evals.models.loading.memory_requirements.DeviceConfig.flops_per_second", 1)
    facts = FactSet.from_facts([TARGET, Fact(PARAPHRASE, ("wind",), split="test")])
    unsampled, sampled = (
        preview("ga", **run_options | {"facts": facts}, max_unseen=count) for count in (0, 1)
    )
    assert "text heuristic" in " ".join(sampled.reading)
    minimum_flops_per_token = 2 * 50_000  # The tiny model has more parameters than that.
    assert sampled.seconds - unsampled.seconds > 64 * 32 * minimum_flops_per_token
