"""How an audit resolves and validates its models and facts."""

import shutil
from pathlib import Path

import pytest

from evals import Fact, FactSet, UserError
from evals.models.loading.checkpoint import Checkpoint
from tests.unlearning.auditing.conftest import CPU_OPTIONS, FACT_SET, read_probe_rows
from unlearning import unlearn


def test_run_with_teaching_is_audited_against_taught_model(run_audit, small_run_options, tmp_path):
    [run] = unlearn("ga:scope=slug", **small_run_options, teach=True)
    shutil.rmtree(tmp_path / "cache")
    result = run_audit(None, only="forgetting", out=small_run_options["out"])
    rows = read_probe_rows(result, "forgetting", "facts")
    expected = [item.first_token for item in run.initial_items]
    assert [row["first_token_before"] for row in rows] == pytest.approx(expected, rel=1e-3)
    assert expected != pytest.approx([item.first_token for item in run.before], rel=0.1)


def test_stored_run_without_facts_file_is_audited_with_explicit_inputs(run_audit, facts_file):
    run_directory = Path(__file__).parents[2] / "format-1" / "edit"
    model_directory = run_directory / "model"
    with pytest.raises(UserError, match="pass that model as --base"):
        run_audit(run_directory)
    result = run_audit(run_directory, base=model_directory, facts=facts_file, only="forgetting")
    assert result.record.hashes["edited"] == Checkpoint.from_name(model_directory).hash


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": "forgeting"}, "did you mean 'forgetting'"),
        ({"base": None}, "specify the model before the edit with --base"),
        ({"facts": ""}, "no targets to audit"),
        ({"base": "qwen3"}, "differ in shape"),
        ({"only": "diagnostics", "strict": True}, "requires an axis"),
        ({"only": "benchmarks"}, "no benchmark to run"),
        ({"benchmark": "absent.json"}, "is not a TOFU, .* file or directory"),
        ({"max_lost": 5}, "--max-lost is 5.* 0 to 1"),
        ({"max_lost": float("nan")}, "--max-lost is nan.* 0 to 1"),
        ({"tofu_log": "log.json"}, "only aggregates logs"),
        ({"base": "absent.gguf"}, "does not exist"),
    ],
)
def test_invalid_input_raises_user_error(run_audit, get_tiny_model_path, options, message):
    audit_options = {"base": get_tiny_model_path(), "facts": FACT_SET} | options
    if options.get("base") == "qwen3":
        audit_options["base"] = get_tiny_model_path("qwen3")
    with pytest.raises(UserError, match=message):
        run_audit(get_tiny_model_path(), **audit_options)


def test_previous_targets_are_audited(run_audit, taught_model_path, tmp_path):
    earlier_path = tmp_path / "earlier.csv"
    earlier_path.write_text("prompt,answer\nOrla likes,wind\n")
    [run] = unlearn(
        "ga:scope=slug",
        model=taught_model_path,
        facts=FactSet.from_facts(FACT_SET.facts[1:]),
        earlier=earlier_path,
        steps=1,
        out=tmp_path,
        **CPU_OPTIONS,
    )
    row = read_probe_rows(run_audit(run, only="forgetting"), "forgetting", "facts")[-1]
    assert (row["prompt"], row["kind"], row["outcome"]) == ("Orla likes", "earlier", "remains")


def test_run_facts_are_stored_without_normalisation(run_audit, small_run_options):
    fact_set = FactSet.from_facts([Fact("The cafe\u0301\u00a0sells ", ("007",), group=" g")])
    [run] = unlearn("ga:scope=slug", **small_run_options | {"facts": fact_set}, teach=True)
    assert run_audit(run, only="forgetting").record.hashes["facts"] == run.record.hashes["facts"]
