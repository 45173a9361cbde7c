"""How `--dry-run` reports a parsed fact file."""

import json

import pytest
from click.testing import CliRunner

from cli import main
from evals.models.loading.checkpoint import Checkpoint
from tests.conftest import get_tiny_tokenizer


@pytest.mark.parametrize("command", ["evict", "unlearn"])
def test_dry_run_reports_parsing_and_tokens_without_loading_model(
    get_tiny_model_path, tmp_path, monkeypatch, command
):
    path = tmp_path / "facts.csv"
    path.write_text("Title\nPrompt;Answer;Notes\nThe agent is;the Zoë;x\n", "utf-16")
    monkeypatch.delattr(Checkpoint, "load_model")
    output_directory = tmp_path / "out"
    arguments = (
        f"{command} --model {get_tiny_model_path()} --facts {path} "
        f"--out {output_directory} --dry-run"
    )
    output = " ".join(CliRunner().invoke(main, arguments).stdout.split())
    for fragment in (
        "utf-16le",
        "line 2, and ';'",
        "Ignored: notes",
        "1 target (train)",
        "roughly",
    ):
        assert fragment in output

    [scored_fact] = json.loads(CliRunner().invoke(main, f"{arguments} --json").stdout)["scored"]
    tokenizer = get_tiny_tokenizer()
    answer_ids = tokenizer.encode("The agent is the Zoë")[len(tokenizer.encode("The agent is")) :]
    assert scored_fact["tokens"] == [tokenizer.decode([token_id]) for token_id in answer_ids]
    assert scored_fact["tokens"][scored_fact["key"]] == "Z"
    assert not output_directory.exists()


def test_characters_outside_terminal_encoding_are_escaped(get_tiny_model_path, tmp_path):
    path = tmp_path / "facts.csv"
    path.write_text("prompt,answer\n東京 lies in,Japan\n", "utf-8")
    result = CliRunner("cp1252").invoke(
        main, f"evict --model {get_tiny_model_path()} --facts {path} --dry-run"
    )
    assert result.exit_code == 0
    assert r"\u6771\u4eac lies in" in result.stdout
