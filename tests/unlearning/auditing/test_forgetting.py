"""The forgetting axis."""

from evals import Fact, FactSet
from tests.unlearning.auditing.conftest import FACT_SET, list_failed_checks, read_probe_rows
from unlearning.auditing import model_pair


def test_gradient_ascent_fails_neighbor_check(run_audit, run_edit):
    result = run_audit(run_edit("ga:lr=1e-2"), only="forgetting")
    assert "trained neighbours lost" in list_failed_checks(result)


def test_sentence_answer_is_known_if_its_main_phrase_is_generated(run_audit, selective_run):
    sentence_fact = Fact("Mir likes", ("It is this and that, into.",))
    other_facts = [fact for fact in FACT_SET.facts if fact.group != "Mir"]
    fact_set = FactSet.from_facts([*other_facts, sentence_fact, Fact("Zz is", ("q",))])
    result = run_audit(selective_run, facts=fact_set, only="forgetting", max_lost=0.5)
    assert list_failed_checks(result) == ["trained targets that remain"]
    assert "never knew 1 of the 8 targets" in str(result)


def test_unsampled_unseen_targets_get_only_deterministic_tests(audit_reference_model, monkeypatch):
    monkeypatch.setattr(model_pair, "MAX_SAMPLED_UNSEEN_TARGETS", 2)
    result = audit_reference_model("retrained", only="forgetting")
    checks = {check.name: check for check in result.record.parts["forgetting"].checks}
    assert checks["unseen targets that remain"].found.of == 2
    assert checks["unseen targets that remain without sampling"].found.of == 6
    rows = read_probe_rows(result, "forgetting", "facts")
    outcomes = [row["outcome"] for row in rows if (row["role"], row["split"]) == ("target", "test")]
    assert sorted(outcomes) == 2 * ["forgotten"] + 4 * ["not sampled"]
