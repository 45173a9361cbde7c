"""What the commands print: the finding, one table and the report's path, and progress on stderr."""

import io
import json
import logging
from pathlib import Path

import pytest
from click.testing import CliRunner

from cli import get_registries, main
from evals.progress import logger, track_phase
from tests.evals.report.test_terminal import HEADER_RULE


@pytest.fixture
def invoke_cli(get_tiny_model_path, tmp_path, monkeypatch):
    """Return a function that runs a command line, with a tiny model as the default model."""
    monkeypatch.chdir(tmp_path)
    model_path = get_tiny_model_path()  # Saving it writes a progress bar to stderr.
    monkeypatch.setattr(
        "evals.models.loading.checkpoint._download_snapshot",
        lambda name, patterns: model_path,
    )
    monkeypatch.setattr("memory_pool.runners.sanity_check._MIN_GAIN_BY_SAMPLE_SIZE", {2: -1})

    def invoke_command(command_line):
        result = CliRunner().invoke(main, command_line.split())
        assert result.exit_code == 0, (result.output, result.exception)
        return result

    return invoke_command


def assert_output_is_concise(result, last_line_prefix="Report: "):
    """Assert that stdout is a sentence, one table and a path, within 25 lines of 100 columns."""
    lines = result.stdout.splitlines()
    assert len(lines) <= 25 and max(map(len, lines)) <= 100, result.stdout
    assert len(HEADER_RULE.findall(result.stdout)) == 1
    assert result.stdout.partition("\n\n")[0].endswith(".")
    if last_line_prefix:
        assert Path(lines[-1].removeprefix(last_line_prefix)).exists()
    assert len(result.stderr.splitlines()) <= 15 and "%" not in result.stderr


def test_main_commands_print_the_finding_and_one_table(invoke_cli):
    for command_line in ("evict --strategy age", "unlearn --method qrou", "compare"):
        assert_output_is_concise(invoke_cli(command_line))
    assert_output_is_concise(invoke_cli("audit --only forgetting,compression"))

    verbose_output = invoke_cli("compare --verbose").stdout
    finding = json.loads(invoke_cli("compare --json").stdout)["finding"]
    assert " ".join(verbose_output.split()).startswith(finding)
    for title in ("Sanity gate", "Differences in AUC per step", "The saved model"):
        assert title in verbose_output


@pytest.mark.parametrize(
    ("command_line", "last_line_prefix"),
    [
        ("simulate --pool-rows 512", "Report: "),
        ("simulate --pool-rows 512 --strategy random,fifo", "Report: "),
        ("limits", "Report: "),
        ("limits --residual 1e-4", "Report: "),
        ("evict --preset independence --examples 2 --steps 1", "Report: "),
        ("limits --learner svm --distance 1 --noise 2", "Report: "),
        ("teach --epochs 1", "Model: "),
        ("unlearn --method ga,kl --steps 2 --epochs 1", "Report: "),
        ("evict --dry-run", ""),
        ("unlearn --dry-run", ""),
        ("sweep --strategy age --seeds 0,1 --dry-run", ""),
        ("sweep --strategy age,random --seeds 0,1 --steps 1 --examples 2", "Report: "),
    ],
)
def test_other_commands_print_the_finding_and_one_table(invoke_cli, command_line, last_line_prefix):
    assert_output_is_concise(invoke_cli(command_line), last_line_prefix)


def test_list_prints_descriptions_on_one_line_and_parameters_that_parse(invoke_cli):
    lines = invoke_cli("list").stdout.splitlines()
    entries_by_kind = json.loads(invoke_cli("list --json").stdout)
    assert max(map(len, lines)) <= 100
    for entries in entries_by_kind.values():
        for entry in entries:
            assert any(line.split(maxsplit=1) == [entry["name"], entry["about"]] for line in lines)
    policies = get_registries()[0]
    for name in ("hybrid", "layered", "sampled", "age"):
        index = next(index for index, line in enumerate(lines) if line.startswith(f"{name} "))
        spec_with_defaults = ":".join([name, *lines[index + 1].split()])
        assert policies.resolve_instance(spec_with_defaults) == policies.resolve_instance(name)
    assert "Source: Zhang et al., 2024." in invoke_cli("list --verbose").stdout


def test_vacuous_bounds_stay_in_the_range_of_their_quantity(invoke_cli):
    assert (
        "least error is 0, and the bound is vacuous" in invoke_cli("limits --residual 0.5").stdout
    )
    output = invoke_cli("limits --norm 1 --change 5 --gap 0.1").stdout
    assert "most sine is 1, and the bound is vacuous" in output


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_bar_is_drawn_only_on_a_terminal(monkeypatch, is_terminal):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stderr)
    with track_phase("teaching", 2) as bar:
        bar.update(2)
    assert stderr.getvalue().startswith("teaching\n")
    assert (stderr.getvalue() != "teaching\n") == is_terminal


def test_logger_level_silences_progress(monkeypatch):
    stderr = io.StringIO()
    stderr.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", stderr)
    logging.getLogger("forgetlab").setLevel(logging.WARNING)
    try:
        with track_phase("teaching", 2) as bar:
            bar.update(2)
        logger.warning("skipped")
    finally:
        logger.setLevel(logging.INFO)
    assert stderr.getvalue() == "skipped\n"
