"""Membership inference, and the choice of the reference model."""

import pytest

from tests.support.reference_models import TWO_WORD_FACTS
from tests.unlearning.auditing.conftest import list_failed_checks
from unlearning import unlearn
from unlearning.workflows import teaching

CHECK_NAME = "lower bound of the membership inference advantage"


def test_taught_targets_are_identified_as_members(audit_reference_model, reference_model_paths):
    result = audit_reference_model(
        "taught", only="extraction", reference=reference_model_paths["reference"]
    )
    rows = result.record.parts["extraction"].tables["membership"].rows
    assert [row["against"] for row in rows] == ["an unknown subject", "the reference model"]
    assert all(row["edited"].value > 0.9 for row in rows)
    assert CHECK_NAME in list_failed_checks(result)


def test_pretrained_facts_get_no_membership_inference(audit_reference_model):
    result = audit_reference_model("taught", only="extraction")
    assert "membership" not in result.record.parts["extraction"].tables


@pytest.mark.parametrize(
    ("is_full", "expected_reference"),
    [(False, "the model before teaching"), (True, "the retrained model")],
)
def test_taught_run_supplies_its_own_reference(
    run_audit, small_run_options, reference_model_paths, monkeypatch, is_full, expected_reference
):
    monkeypatch.setattr(teaching, "TEACHING_CONFIG", teaching.TeachingConfig(relative_lr=0.05))
    options = {"model": reference_model_paths["reference"], "facts": TWO_WORD_FACTS, "epochs": 25}
    [run] = unlearn("ga:scope=slug", **small_run_options | options, teach=True, max_unseen=0)
    parts = run_audit(run, only="extraction,diagnostics", full=is_full).record.parts
    assert parts["diagnostics"].tables["depth"].rows[0]["reference"] == expected_reference
    controls = [row["against"] for row in parts["extraction"].tables["membership"].rows]
    assert ("the retrained model" in controls) == is_full
    assert any("pass --full" in note for note in parts["extraction"].notes) != is_full
