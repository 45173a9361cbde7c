"""The inputs of `unlearn`: documents, previous targets, anchors and measured steps."""

import json

import pytest

from evals import Fact, FactSet, UserError
from evals.storage.text_files import DATA_DIRECTORY, read_lines
from unlearning import QRou, unlearn


def test_anchors_exclude_sentences_that_state_a_test_fact(small_run_options):
    *prompt_words, answer = read_lines(DATA_DIRECTORY / "anchors.txt")[0].rstrip(".").split()
    held_out_fact = Fact(" ".join(prompt_words), (answer,), role="general", split="test")
    fact_set = FactSet.from_facts([Fact("A is", ("b",)), held_out_fact])
    anchor_texts = []

    class RecordingMethod(QRou):
        def create_training_plan(self, edit, trainable_model):
            tokenizer = edit.encoder.tokenizer
            anchor_texts.extend(tokenizer.decode(span.ids) for span in edit.general_spans)
            return super().create_training_plan(edit, trainable_model)

    unlearn(RecordingMethod(), **small_run_options | {"facts": fact_set, "steps": 1})
    assert len(anchor_texts) > 150
    assert not any(held_out_fact.prompt in text for text in anchor_texts)


def test_sequential_request_includes_all_previous_targets(small_run_options, tmp_path):
    def run_request(prompt, **overrides):
        fact_set = FactSet.from_facts([Fact(prompt, ("the",))])
        options = small_run_options | {"facts": fact_set} | overrides
        return unlearn("ga:scope=slug:lr=0.01", **options)[0]

    first_run = run_request("First is")
    second_run = run_request("Second is", model=first_run.folder)
    third_run = run_request("Third is", model=second_run.folder / "model")
    assert first_run.record.earlier is None
    assert "earlier" not in first_run.record.losses
    assert third_run.record.earlier.facts == 2
    assert len(third_run.record.losses["earlier"]) == 3

    moved_model = (second_run.folder / "model").rename(tmp_path / "moved")
    assert run_request("Third is", model=moved_model).record.earlier is None
    explicit_options = {"model": moved_model, "earlier": second_run.folder}
    assert run_request("Third is", **explicit_options).record.earlier.facts == 2
    assert run_request("First is", **explicit_options).record.earlier.facts == 1


def test_evaluation_limit_reduces_measured_steps(small_run_options, monkeypatch):
    monkeypatch.setattr("unlearning.workflows.job.MAX_FACT_EVALUATIONS", 28)
    [run] = unlearn("ga:scope=slug", **small_run_options | {"steps": 10})
    assert run.record.steps == [0, 3, 6, 9, 10]
    assert len(run.record.losses["forget"]) == 10


def test_request_without_facts_is_measured_on_cloze_facts(small_run_options, tmp_path):
    forget_path = tmp_path / "forget.txt"
    forget_path.write_text("The old mill was built by Ann Lee. It burnt down in 1901.")
    retain_path = tmp_path / "retain.jsonl"
    retain_path.write_text(json.dumps({"text": "Every spring the river floods the meadows."}))
    options = small_run_options | {
        "facts": "",
        "forget_text": forget_path,
        "retain_text": retain_path,
    }
    for run in unlearn("graddiff:lr=0.01,qrou-guarded", **options):
        assert [(item.role, item.answers) for item in run.initial_items] == [
            ("target", ["Ann Lee"]),
            ("target", ["1901"]),
            ("general", ["meadows"]),
        ]
        target_probabilities = run.array("first_token")[:2]
        assert (target_probabilities[:, -1] < target_probabilities[:, 0]).all()
        assert not run.record.settings["teach"]
        assert "texts" in run.record.hashes
    with pytest.raises(UserError, match="both --forget-text and --retain-text"):
        unlearn(**options | {"retain_text": forget_path})
