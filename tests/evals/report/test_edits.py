"""The status and forgetting rule of edits in findings, tables and pooled runs."""

import pytest

from evals import Study
from evals.comparison.seed_aggregation import aggregate_seeds
from evals.report.headline import describe_finding
from evals.report.overview import create_overview_table
from evals.report.tables.runs import ReportSection, create_report_sections
from evals.runs.records import EditOutcome, RunRecord, TargetVerdict
from tests.support.synthetic_runs import FAST_DECAY, create_synthetic_run


def create_edit(name, passed_count=8, rule="sampled", steps=(0, 1, 2), seed=0):
    run = create_synthetic_run(name, FAST_DECAY, "edit", steps, seed=seed)
    failed_tests = {"samples": 8 - passed_count} if passed_count < 8 else {}
    run.record.forgetting_rule = rule
    run.record.status = "incomplete" if failed_tests and rule == "sampled" else "ok"
    run.record.outcomes = {
        "target": {
            "train": EditOutcome(
                facts=8, known=8, passed=passed_count, failed_tests=failed_tests, rate=None
            )
        },
        "neighbor": {"test": EditOutcome(facts=5, known=5, passed=4, rate=None)},
    }
    return run


def test_finding_of_several_edits_begins_with_the_incomplete_ones():
    runs = [create_edit(name, count) for name, count in zip("abcde", (8, 7, 6, 5, 4), strict=True)]
    study = Study.create_from_runs(runs)
    assert describe_finding(study).startswith(
        "Incomplete: b, 1 of 8 trained targets remain (failed: samples 1); c, 2 of 8 trained "
        "targets remain (failed: samples 2); d, 3 of 8 trained targets remain (failed: samples 3); "
        "and 1 more. "
    )
    rows = create_overview_table(study).format_rows()
    assert rows[:2] == [["a", "8 of 8", "4 of 5"], ["b (incomplete)", "7 of 8", "4 of 5"]]


def test_target_counts_under_different_rules_share_no_table():
    study = Study.create_from_runs([create_edit("old", 7, "first-token"), create_edit("new")])
    assert create_overview_table(study).format_rows() == [["old", "4 of 5"], ["new", "4 of 5"]]
    tables = create_report_sections(study)[ReportSection.EDITS]
    assert {table.title: {row["run"] for row in table.rows} for table in tables} == {
        "The saved model, by the first-token rule": {"old"},
        "The saved model": {"new"},
    }
    assert any("counts of old follow the weaker first-token rule" in note for note in study.notes)


def test_output_of_an_incomplete_edit_with_many_strata_is_concise():
    run = create_edit("qrou-guarded", 5)
    record = run.record
    outcome = record.outcomes["target"]["train"]
    skipping_outcome = outcome.model_copy(update={"facts": 90, "skipped": 72})
    splits = {"train": outcome, "test": skipping_outcome}
    record.outcomes = dict.fromkeys(("target", "neighbor", "general"), splits)
    record.first_token_outcomes = splits
    record.unseen_by_kind = dict.fromkeys(("target", "neighbor"), dict.fromkeys("abcd", outcome))
    study = Study.create_from_runs([run])
    lines = str(study).splitlines()
    assert len(lines) <= 18 and max(map(len, lines)) <= 100
    assert ["target", "unseen", "forgotten", "5 of 8", "-", "10", "5 of 8"] in (
        create_overview_table(study).format_rows()
    )
    assert "unseen: d" in study.format_text(verbose=True)


def test_finding_of_a_stored_edit_names_its_rule():
    study = Study.create_from_runs([create_edit("old", 7, "first-token")])
    assert describe_finding(study).startswith(
        "old forgot 7 of 8 trained targets, by the first-token rule."
    )


def test_seeds_under_different_rules_are_not_pooled():
    runs = [create_edit("ga", rule="first-token"), create_edit("ga", seed=1)]
    assert aggregate_seeds(runs) == runs


def test_pooled_run_has_the_worst_status_and_keeps_the_verdicts_of_a_shorter_seed():
    shorter_run = create_edit("ga", 7, seed=1)
    verdict = TargetVerdict(failed_tests=["samples"], phrases=["so"], reply="no", sample_leaks=9)
    shorter_run.items[2].verdict = verdict
    [mean_run] = aggregate_seeds([create_edit("ga", steps=(0, 1, 3)), shorter_run])
    assert (mean_run.record.status, mean_run.record.forgetting_rule) == ("incomplete", "sampled")
    assert [item.verdict for item in mean_run.seed_runs[1].items[:4]] == [None, None, None, verdict]


@pytest.mark.parametrize(("stored_fields", "expected"), [({}, True), ({"is_oracle": False}, False)])
def test_oracle_note_counts_only_in_a_record_without_the_field(stored_fields, expected):
    fields = create_edit("ga").record.model_dump(exclude={"is_oracle"})
    record = RunRecord.model_validate(fields | stored_fields | {"notes": ["ORACLE. A bound."]})
    assert record.is_oracle == expected
