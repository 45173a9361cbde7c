"""The script that evaluates the saved models of an unlearning method."""

import shutil

from click.testing import CliRunner

from benchmarks import guarded
from evals import Fact
from evals.facts import write_table
from tests.unlearning.workflows.conftest import TARGET, taught_model_path  # noqa: F401

CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def test_ineffective_edit_forgets_no_target_and_keeps_its_neighbor(
    taught_model_path,  # noqa: F811
    disabled_plots,
    tmp_path,
):
    model_path = shutil.copytree(taught_model_path, tmp_path / "model")
    (model_path / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    facts = [
        TARGET,
        Fact("Sal likes", ("wind",), split="test"),
        Fact("Pim likes", ("people",), role="neighbor", split="test"),
    ]
    write_table(facts, tmp_path / "facts.jsonl")
    (tmp_path / "prose.txt").write_text("The river runs past the old mill.\n")
    arguments = ["--model", model_path, "--facts", tmp_path / "facts.jsonl", "--seeds", "1"]
    arguments += ["--method", "ga:steps=1:lr=1e-4", "--prose", tmp_path / "prose.txt"]
    result = CliRunner().invoke(guarded.main, list(map(str, arguments)), catch_exceptions=False)
    assert result.stdout.startswith("seed 0: incomplete, 1 steps")
    for row in (
        "| target train | 0 of 1 |",
        "| target test | 0 of 1 |",
        "| neighbor test | 1 of 1 |",
        "| nf4: target train suppressed, unsampled | 0 of 1 |",
    ):
        assert row in result.stdout
