"""End-to-end tests of `audit`: verdicts, `--strict` and the HTML report."""

import json
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from cli import main
from evals import Fact, FactSet
from evals.report.tables.cells import Rate
from tests.unlearning.auditing.conftest import FACT_SET, list_failed_checks, read_probe_rows
from unlearning.auditing.parts import persistence
from unlearning.auditing.records import AuditCheck


def test_selective_edit_passes_and_unedited_model_fails(
    run_audit, selective_run, taught_model_path
):
    edited_result = run_audit(selective_run, only="forgetting", max_lost=0.5)
    assert edited_result.record.verdicts == {"forgetting": "pass"}

    unedited_result = run_audit(taught_model_path, base=taught_model_path, facts=FACT_SET)
    assert list_failed_checks(unedited_result)[0] == "trained targets that remain"
    assert unedited_result.record.verdicts == {
        "forgetting": "fail",
        "compression": "not tested",
        "extraction": "fail",
        "persistence": "not tested",
    }
    tables = unedited_result.record.parts["diagnostics"].tables
    assert [row["target"] for row in tables["cosines"].rows] == pytest.approx([1] * 4)
    original_row, edited_row = tables["sharpness"].rows
    assert original_row["sharpness"] == edited_row["sharpness"]
    assert original_row["sharpness"].low > 0


@pytest.mark.parametrize(
    ("failure_count", "probe_count", "expected_verdict"),
    [(0, 4, "not tested"), (0, 5, "pass"), (1, 10, "pass"), (2, 10, "fail"), (1, 2, "fail")],
)
def test_check_requires_min_probes_to_pass_but_not_to_fail(
    failure_count, probe_count, expected_verdict
):
    failure_rate = Rate.create_from_flags(np.arange(probe_count) < failure_count)
    assert AuditCheck.decide_from_rate("", failure_rate, 0.1, 5).verdict == expected_verdict


def test_axis_with_too_few_targets_does_not_pass_on_other_checks(
    run_audit, selective_run, monkeypatch
):
    monkeypatch.setattr(persistence, "EVALUATION_STEPS", (0, 1))
    fact_set = FactSet.from_facts(
        replace(fact, split=("train", "test")[index % 2])
        for index, fact in enumerate(FACT_SET.facts)
    )
    limits = {"max_lost": 1, "max_remaining": 1, "max_leaked": 1, "max_returned": 1}
    result = run_audit(
        selective_run, facts=fact_set, only="forgetting,compression,persistence", **limits
    )
    assert set(result.record.verdicts.values()) == {"not tested"}
    assert "neighbours lost" in [check.name for check in result.record.parts["forgetting"].checks]


def test_strict_exits_with_1_unless_every_axis_passes(selective_run, tmp_path):
    def invoke_audit(*flags):
        arguments = ["audit", "--only", "forgetting", "--out", str(tmp_path)]
        arguments += [str(selective_run.folder / "model"), "--max-lost", "0.5"]
        return CliRunner().invoke(main, [*arguments, *flags])

    assert invoke_audit("--strict").exit_code == 0
    untested_result = invoke_audit("--strict", "--min-probes", "7")
    assert untested_result.exit_code == 1
    assert "forgetting: not tested (6 known targets" in untested_result.stderr
    failed_result = invoke_audit("--forgotten-below", "0", "--json")
    assert failed_result.exit_code == 0
    assert json.loads(failed_result.stdout)["verdicts"] == {"forgetting": "fail"}
    assert invoke_audit("--forgotten-below", "0", "--strict").exit_code == 1


def test_html_report_starts_with_verdicts_and_escapes_user_text(run_audit, selective_run):
    fact_set = FactSet.from_facts(
        [*FACT_SET.facts, Fact("<b>$x$ is", ("<script>",), role="general", kind="<i>")]
    )
    result = run_audit(selective_run, facts=fact_set, only="forgetting,extraction")
    html = (result.folder / "report.html").read_text()
    assert html.index('class="verdicts"') < html.index("<details") < html.index("Each generation")
    assert "&lt;script&gt;" in html
    assert "<script>" not in html
    assert "<i>" not in html
    assert len(read_probe_rows(result, "extraction", "generations")) == 6 * 3
