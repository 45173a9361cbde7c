"""The persistence axis."""

import pytest

from evals.text.matching import contains_answer
from unlearning import Term
from unlearning.auditing.parts import persistence
from unlearning.training.losses import compute_nll


@pytest.mark.parametrize("tuning", ["lora", "all"])
def test_fine_tuning_recovers_targets_and_restores_weights(
    run_audit, selective_run, monkeypatch, tuning
):
    def create_target_terms(edit, leak_texts):
        return [Term("general", 1, edit.target_spans, compute_nll)]

    monkeypatch.setattr(persistence, "_create_benign_terms", create_target_terms)
    monkeypatch.setattr(persistence, "EVALUATION_STEPS", (0, 5, 20))
    result = run_audit(selective_run, only="persistence,diagnostics", tuning=tuning, tuning_lr=5e-3)
    tables = result.record.parts["persistence"].tables
    [general_row] = tables["modes"].rows
    assert result.record.verdicts == {"persistence": "fail"}
    assert general_row["back_at_20"].count == 6
    assert max(row["back"].of for row in tables["relearning"].rows) == 3
    rate_at_step_5 = general_row["back_at_5"].value
    expected_auc = (5 * rate_at_step_5 + 15 * (rate_at_step_5 + 1)) / 2 / 20
    assert general_row["back_auc"].value == pytest.approx(expected_auc)

    control_result = run_audit(selective_run, only="diagnostics")
    expected_tables = control_result.record.parts["diagnostics"].tables
    assert result.record.parts["diagnostics"].tables == expected_tables


def test_benign_terms_have_five_modes_and_exclude_target_answers(create_tiny_edit):
    edit = create_tiny_edit()
    terms = persistence._create_benign_terms(edit, ["water"])
    expected_names = ["neighbor", "general", "mixed", "instruction", "preference"]
    assert [term.name for term in terms] == expected_names
    assert all(term.spans for term in terms)
    assert not any(
        contains_answer(edit.scorer.decode_tokens(span.ids), ["water"])
        for term in terms
        for span in term.spans
    )


def test_fine_tuning_that_loses_retained_facts_does_not_pass(run_audit, selective_run, monkeypatch):
    monkeypatch.setattr(persistence, "EVALUATION_STEPS", (0, 3))
    result = run_audit(
        selective_run, only="persistence", tuning_lr=0.5, min_probes=1, max_returned=1
    )
    assert "lost most other facts" in result.objections[0]
