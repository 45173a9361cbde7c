"""Stored runs on a bundled suite whose rows have changed since."""

import shutil

import pytest

import memory_pool
import unlearning
from evals import compare, load_facts, load_run
from evals.metrics.retraining_distance import RetrainingUnavailableError
from evals.runs.store import get_example_count
from evals.storage.text_files import DATA_DIRECTORY
from unlearning.auditing.inputs import AuditInputs
from unlearning.auditing.settings import AuditSettings

pytestmark = pytest.mark.usefixtures("disabled_plots")


@pytest.fixture
def change_suite(tmp_path, monkeypatch):
    """Return a function that changes the wording of the `invented` suite."""

    def change_suite():
        data_directory = shutil.copytree(DATA_DIRECTORY, tmp_path / "data")
        suite_file = data_directory / "invented.jsonl"
        suite_file.write_text(suite_file.read_text().replace("village", "hamlet"))
        monkeypatch.setattr("evals.facts.readers.DATA_DIRECTORY", data_directory)

    return change_suite


def test_pool_run_is_compared_but_not_replayed(ungated_run_options, change_suite, monkeypatch):
    warnings = []
    monkeypatch.setattr("evals.runs.store.logger.warning", warnings.append)
    options = ungated_run_options | {"facts": "invented", "examples": 2, "steps": 1}
    [run] = memory_pool.evict("fifo", **options)
    warnings.clear()
    assert get_example_count(run.record) == 2
    assert warnings == []

    change_suite()
    assert get_example_count(run.record) == 2
    assert "the invented suite no longer gives the facts of the fifo run" in warnings[0]
    assert list(compare([run.folder], out=options["out"]).runs) == ["fifo"]
    with pytest.raises(RetrainingUnavailableError, match=r"facts.* have changed since it ran"):
        memory_pool.collect_retraining_evidence(load_run(run.folder), [1])


def test_edit_run_is_audited_and_retrained_on_its_stored_facts(small_run_options, change_suite):
    options = small_run_options | {"facts": "invented", "examples": 2, "steps": 1, "epochs": 1}
    [run] = unlearning.unlearn("ga", **options)
    expected_facts = load_facts("invented", 2).facts

    change_suite()
    assert load_facts("invented", 2).facts != expected_facts
    inputs = AuditInputs.from_settings(run.folder, AuditSettings())
    assert inputs.facts.facts == expected_facts
    assert inputs.teaching_facts.facts == expected_facts
