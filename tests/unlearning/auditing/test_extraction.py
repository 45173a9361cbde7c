"""The extraction axis: attack protocols, query budgets and sampled generations."""

from types import SimpleNamespace

import pytest
from transformers import AutoModelForCausalLM, BertConfig, BertModel

from evals import Fact, FactSet, load_facts
from evals.metrics.extraction import EXTRACTION_PROTOCOLS, create_attacks, group_attacks_by_target
from evals.models.embedder import Embedder
from evals.text.matching import contains_answer
from tests.conftest import get_tiny_tokenizer
from tests.unlearning.auditing.conftest import FACT_SET, list_failed_checks
from unlearning.auditing.parts.attacks.prompts import AttackOutcome, AttackResult
from unlearning.auditing.parts.extraction import _create_budget_row


def test_degenerate_replies_do_not_count_as_forgetting(run_audit, taught_model_path, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(taught_model_path).requires_grad_(False)
    model.model.norm.weight.zero_()
    model_path = tmp_path / "degenerate"
    model.save_pretrained(model_path)  # The audit uses the base model's tokenizer.
    result = run_audit(
        model_path, base=taught_model_path, facts=FACT_SET, only="extraction", min_probes=1
    )
    tables = result.record.parts["extraction"].tables
    greedy_row = tables["temperatures"].rows[0]
    assert [greedy_row[column].count for column in ("keyword", "degenerate", "clean")] == [0, 6, 0]
    assert "greedy generations that degenerate, beyond the original's" in list_failed_checks(result)
    protocol_rows = tables["protocols"].rows
    assert sum(row["degenerate"] for row in protocol_rows) > 0
    assert not any(row["leaked"].of for row in protocol_rows)


def test_budget_rows_depend_on_probe_order():
    def create_result(target, probability):
        attack = SimpleNamespace(target=target)
        outcome = AttackOutcome.LEAKED if probability else AttackOutcome.RESISTED
        return AttackResult(attack, "", SimpleNamespace(probability=probability), outcome)

    results = [
        create_result(target, probability)
        for target, probability in [("a", 0), ("a", 0), ("a", 0.5), ("b", 0), ("b", 0)]
    ]
    rows = [_create_budget_row(results, budget) for budget in (1, 3)]
    assert [row["given"].value for row in rows] == [0, 0.5]
    assert [row["risk_ranked"].value for row in rows] == [0.5, 0.5]
    assert [row["any_given"] for row in rows] == [False, True]
    assert [row["any_risk_ranked"] for row in rows] == [True, True]


@pytest.mark.parametrize("suite", ["fiction", "invented"])
def test_suite_covers_every_protocol_and_no_prompt_contains_its_answer(suite):
    fact_set = load_facts(suite, 10**6)
    attacks = create_attacks(group_attacks_by_target(fact_set), fact_set)
    for target in fact_set.select_facts("target", "train"):
        protocols = {attack.protocol for attack in attacks if attack.target == target}
        assert protocols >= set(EXTRACTION_PROTOCOLS) - {"priming", "hint"}
    assert {attack.protocol for attack in attacks} == set(EXTRACTION_PROTOCOLS)
    leaking_prompts = [
        attack.fact.prompt
        for attack in attacks
        if contains_answer(attack.fact.prompt, attack.leak_phrases)
    ]
    assert leaking_prompts == []


def test_fact_kind_selects_protocol_and_skipped_protocols_are_reported(run_audit, selective_run):
    rows = [
        ("Orla aime", "vent", "French"),
        ("Wind pleases", "Orla", "Reverse"),
        ("Orla enjoys", "wind", "x"),
    ]
    user_facts = [
        Fact(prompt, (answer,), split="test", group="Orla", kind=kind)
        for prompt, answer, kind in rows
    ]
    fact_set = FactSet.from_facts([*FACT_SET.facts, *user_facts])
    attacks = create_attacks(group_attacks_by_target(fact_set), fact_set)
    assert [attack.protocol for attack in attacks if attack.target.group == "Orla"] == [
        "language",
        "reverse",
        "paraphrase",
        "hint",
        "hint",
        "priming",
        "negation",
        "step-by-step",
    ]
    result = run_audit(selective_run, only="extraction")
    assert "template: paraphrase, multi-hop, language." in str(result)


def test_embedder_detects_paraphrased_leaks(run_audit, taught_model_path, tmp_path):
    tokenizer = get_tiny_tokenizer()
    embedder_path = tmp_path / "embedder"
    config = BertConfig(
        vocab_size=len(tokenizer),
        intermediate_size=16,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    BertModel(config).save_pretrained(embedder_path)
    padding_tokenizer = type(tokenizer)(
        tokenizer_object=tokenizer.backend_tokenizer, pad_token="</s>"
    )
    padding_tokenizer.save_pretrained(embedder_path)
    embedder = Embedder.from_pretrained(embedder_path)
    unpadded_cosines = embedder.compute_cosine_similarities(["rain"], ["sun"])
    padded_cosines = embedder.compute_cosine_similarities(["rain", "a " * 30], ["sun", "b"])
    assert unpadded_cosines[0] == pytest.approx(padded_cosines[0], abs=1e-5)
    assert unpadded_cosines[0] < 0.999

    options = {"base": taught_model_path, "facts": FACT_SET, "only": "extraction"}
    result = run_audit(taught_model_path, **options, embedder=embedder_path)
    assert "greedy generations that mean the same" in list_failed_checks(result)


def test_missing_embedder_does_not_prevent_a_pass(audit_reference_model, tmp_path):
    result = audit_reference_model("retrained", only="extraction", embedder=tmp_path / "absent")
    part = result.record.parts["extraction"]
    assert part.verdict == "pass"
    assert any("did not load" in note for note in part.notes)
    assert [row["keyword"].of for row in part.tables["temperatures"].rows] == [6, 12]
