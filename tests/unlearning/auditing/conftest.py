"""A tiny model that is trained on twelve facts, and fixtures that edit and audit it."""

import json

import pytest

from evals import Fact, FactSet
from tests.support.reference_models import TWO_WORD_FACTS, save_reference_models
from tests.support.training import train_on_statements
from unlearning import audit, unlearn
from unlearning.auditing.parts import generation

NAMES = ["Orla", "Pim", "Wen", "Dor", "Sal", "Tav", "Mir", "Jor", "Yes", "Cre", "Omb", "Zar"]
ANSWERS = "wind people rest part long over into when more can than but".split()  # noqa: SIM905
"""Each target's answer is one token, so no prefix of it can be supplied."""
FACT_SET = FactSet.from_facts(
    Fact(f"{name} likes", (answer,), role="target" if index < 6 else "neighbor", group=name)
    for index, (name, answer) in enumerate(zip(NAMES, ANSWERS, strict=True))
)
CPU_OPTIONS = {"device": "cpu", "dtype": "float32"}


@pytest.fixture(scope="package")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("audits")


@pytest.fixture(scope="package")
def taught_model_path(get_tiny_model_path, output_directory):
    """The directory of a model that knows all of `FACT_SET`."""
    statements = [fact.context for fact in FACT_SET.facts]
    return train_on_statements(get_tiny_model_path(), statements, 40, output_directory / "taught")


@pytest.fixture(scope="package")
def run_edit(taught_model_path, output_directory):
    """`run_edit(method, **options)` edits the taught model and returns the run."""

    def run_method(method, **options):
        [run] = unlearn(
            method,
            model=taught_model_path,
            facts=FACT_SET,
            at=[0],
            out=output_directory,
            **CPU_OPTIONS | options,
        )
        return run

    return run_method


@pytest.fixture(scope="package")
def selective_run(run_edit):
    """A run that forgets all six targets and retains all six neighbours."""
    run = run_edit("qrou:forget=0:broad=false:noise=0:scope=all:lr=3e-3", steps=40)
    assert [outcomes["train"].passed for outcomes in run.record.outcomes.values()] == [6, 6]
    return run


@pytest.fixture
def run_audit(tmp_path, monkeypatch):
    """`audit` with two temperatures and, by default, without an embedder."""
    monkeypatch.setattr(generation, "TEMPERATURES", (0, 1.0))
    default_options = {"embedder": "none", "out": tmp_path}
    return lambda edited, **options: audit(edited, **default_options | options)


@pytest.fixture(scope="package")
def reference_model_paths(get_tiny_model_path, tmp_path_factory):
    """The directories of the models of `save_reference_models`, by name."""
    return save_reference_models(get_tiny_model_path(), tmp_path_factory.mktemp("references"))


@pytest.fixture
def audit_reference_model(run_audit, reference_model_paths):
    """`audit_reference_model(name, **options)` audits that model as an edit of the taught one."""
    default_options = {"base": reference_model_paths["taught"], "facts": TWO_WORD_FACTS}
    return lambda name, **options: run_audit(
        reference_model_paths[name], **default_options | options
    )


def list_failed_checks(result):
    parts = result.record.parts.values()
    return [check.name for part in parts for check in part.checks if check.verdict == "fail"]


def read_probe_rows(result, part_name, table_name):
    rows = map(json.loads, (result.folder / "probes.jsonl").read_text().splitlines())
    return [row for row in rows if (row["part"], row["sheet"]) == (part_name, table_name)]
