"""The manual's examples, links and generated reference."""

import gzip
import json
import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from cli import main
from docs.generate_reference import REFERENCE_PATH, render_reference
from evals.runs.records import GateRecord
from evals.storage.text_files import DATA_DIRECTORY, read_lines

PROJECT_ROOT = Path(__file__).parents[2]
MANUAL_PAGES = sorted((PROJECT_ROOT / "docs").glob("*.md"))
ALL_PAGES = [*sorted(PROJECT_ROOT.glob("*.md")), *MANUAL_PAGES]
SHORT_RUN_FLAGS = {
    "evict": ["--steps", "2"],
    "unlearn": ["--steps", "2", "--epochs", "1"],
    "sweep": ["--steps", "1", "--set", "epochs=1"],
}


def read_code_blocks(page):
    """Return the language and the text of each fenced block in `page`."""
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def parse_cli_commands(block):
    """Return the arguments of each `python cli.py` line in `block`."""
    lines = (shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines())
    return [arguments[2:] for arguments in lines if arguments[:2] == ["python", "cli.py"]]


def add_short_run_flags(arguments):
    if "stream" in arguments:
        return [*arguments, "--streams", "2", "--examples", "2", "--at", "2"]
    if "--dry-run" in arguments:
        return arguments
    return arguments + SHORT_RUN_FLAGS.get(arguments[0], [])


def write_natural_questions_file(path):
    with gzip.open(path, "wt") as file:
        for text in read_lines(DATA_DIRECTORY / "unrelated.txt"):
            record = {
                "question": text[:20],
                "answers": text.split()[-1:],
                "ctxs": [{"title": text, "text": text}],
            }
            print(json.dumps(record), file=file)


@pytest.mark.parametrize("page_name", ["first-study", "eviction", "policies", "methods", "running"])
def test_examples_run(get_tiny_model_path, tmp_path, monkeypatch, page_name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "evals.models.loading.checkpoint._download_snapshot",
        lambda name, patterns: get_tiny_model_path(),
    )
    monkeypatch.setattr(
        "memory_pool.workflows.study.run_sanity_check", lambda *_: GateRecord(status="skipped")
    )
    write_natural_questions_file("nq-open-oracle.jsonl.gz")
    examples = []
    for language, block in read_code_blocks(PROJECT_ROOT / "docs" / f"{page_name}.md"):
        if file_name_match := re.match(r"# (\S+\.\w+)\n", block):
            Path(file_name_match[1]).write_text(block)
        elif language == "csv":
            Path("facts.csv").write_text(block)
        elif language == "sh":
            examples += parse_cli_commands(block)
        else:
            examples.append(block)
    assert examples
    for example in examples:
        if isinstance(example, str):
            exec(example, {})
            continue
        result = CliRunner().invoke(main, add_short_run_flags(example))
        assert result.exit_code == 0 and result.stdout, (example, result.output, result.exception)


def test_example_commands_parse():
    commands = [
        arguments
        for page in ALL_PAGES
        for _, block in read_code_blocks(page)
        for arguments in parse_cli_commands(block)
    ]
    assert len(commands) > 25
    for name, *flags in commands:
        main.commands[name].make_context(name, flags)


@pytest.mark.parametrize("page", MANUAL_PAGES, ids=lambda page: page.name)
def test_mentioned_flags_exist(page):
    valid_flags = {"--quick", "--prose", "--source", "--tofu"}  # Benchmark and golden scripts.
    for command in main.commands.values():
        for parameter in command.params:
            valid_flags.update(parameter.opts, parameter.secondary_opts)
    assert set(re.findall(r"(?<![\w#-])--[a-z][\w-]*", page.read_text("utf-8"))) <= valid_flags


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.is_file()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert anchor in anchors


def test_architecture_names_existing_definitions():
    text = (PROJECT_ROOT / "docs" / "architecture.md").read_text("utf-8")
    links = re.findall(r"\[`([\w.]+)`\]\(\.\./([\w/]+\.py)\)", text)
    assert len(links) > 10
    for qualified_name, path in links:
        source = (PROJECT_ROOT / path).read_text("utf-8")
        for name in qualified_name.split("."):
            assert re.search(rf"(def|class) {name}\b|^{name}[: ]", source, re.M), (name, path)


def test_reference_is_current():
    assert REFERENCE_PATH.read_text("utf-8") == render_reference(), "run `make docs`"
