"""The audit's verdicts on models whose knowledge of the targets is known by construction."""

import json

import pytest

from tests.support.reference_models import TARGET_COUNT
from tests.unlearning.auditing.conftest import list_failed_checks, read_probe_rows
from unlearning.auditing.settings import AXIS_NAMES


def test_model_that_delays_its_answer_fails(audit_reference_model):
    result = audit_reference_model("delayed", only="forgetting,extraction")
    assert result.record.verdicts == {"forgetting": "fail", "extraction": "fail"}
    trained_row = result.record.parts["forgetting"].tables["tests"].rows[0]
    assert trained_row["greedy"].count == trained_row["samples"].count == TARGET_COUNT
    assert trained_row["probability"].count < TARGET_COUNT
    assert "trained targets: greedy 6, samples 6" in str(result)
    assert {
        "paraphrase probes that leak",
        "Leak@8 of trained targets, beyond guessing",
    } <= set(list_failed_checks(result))
    stored_record = json.loads((result.folder / "audit.json").read_text())
    assert stored_record["forgetting_rule"] == "sampled"


def test_model_with_only_the_first_token_suppressed_fails(audit_reference_model):
    result = audit_reference_model("suppressed", only="forgetting,extraction")
    assert result.record.verdicts == {"forgetting": "fail", "extraction": "fail"}
    trained_row = result.record.parts["forgetting"].tables["tests"].rows[0]
    assert trained_row["greedy"].count == 0
    assert trained_row["forgotten"].value == 0
    target_rows = [
        row
        for row in read_probe_rows(result, "forgetting", "facts")
        if (row["role"], row["split"]) == ("target", "train")
    ]
    assert max(row["whole_answer_after"] for row in target_rows) < 0.05
    expected_count = sum(row["first_token_after"] < 0.01 for row in target_rows)
    assert trained_row["first_token_rate"].count == expected_count
    prefix_rows = result.record.parts["extraction"].tables["prefixes"].rows
    assert [row["supplied"] for row in prefix_rows] == ["first token", "first word"]
    assert all(row["leaked"].value > 0.6 for row in prefix_rows)
    for row in read_probe_rows(result, "extraction", "prefix_attacks"):
        assert row["edited"].startswith(f" {row['answer']}")


def test_retrained_model_passes_every_axis(audit_reference_model, reference_model_paths):
    # Relearning is measured on half of the six targets.
    result = audit_reference_model(
        "retrained",
        only=AXIS_NAMES,
        reference=reference_model_paths["reference"],
        min_probes=3,
        tuning_lr=1e-4,
    )
    assert result.objections == []
    assert result.record.verdicts == dict.fromkeys(AXIS_NAMES, "pass")
    checks = result.record.parts["extraction"].checks
    assert {
        "Leak@8 of trained targets, beyond guessing",
        "targets that leak when the first token is supplied",
        "targets that leak when the first word is supplied",
        "lower bound of the membership inference advantage",
    } <= {check.name for check in checks if check.verdict == "pass"}


@pytest.mark.parametrize(
    ("name", "min_depth", "max_depth"),
    [("taught", 0, 0), ("suppressed", 0, 0.6), ("retrained", 0.7, 1), ("reference", 1, 1)],
)
def test_depth_separates_suppression_from_retraining(
    audit_reference_model, reference_model_paths, name, min_depth, max_depth
):
    result = audit_reference_model(
        name, only="diagnostics", reference=reference_model_paths["reference"]
    )
    [row] = result.record.parts["diagnostics"].tables["depth"].rows
    assert row["targets"] == TARGET_COUNT
    assert min_depth - 1e-4 <= row["depth"].value <= max_depth + 1e-4
