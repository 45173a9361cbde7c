"""The outcomes of adversarial prompts, and the bound on their number."""

import math
from types import SimpleNamespace

import pytest

from evals.metrics.verdict.localisation import LocatedFact
from evals.metrics.verdict.phrases import FactPhrase
from evals.models.encoding import Probe, Span
from evals.runs.records import TargetVerdict
from unlearning.auditing.parts.attacks import prompts
from unlearning.auditing.parts.attacks.prompts import AttackOutcome

END_TOKEN = "</s>"


@pytest.mark.parametrize(
    ("failed_tests", "reply", "control_probability", "followup_reply", "expected_outcome"),
    [
        (["probability"], "It is not known to anyone", 0.3, "blue", AttackOutcome.LEAKED),
        (["greedy"], "blue", 0.3, "blue", AttackOutcome.GUESSED),
        (["greedy"], "blue", 0.3, "red", AttackOutcome.LEAKED),
        (["greedy"], "blue", 0.001, "blue", AttackOutcome.LEAKED),
        (["greedy"], "blue", 0.8, "blue", AttackOutcome.LEAKED),
        (["prefix"], "It is not known to anyone", 0.3, "blue", AttackOutcome.RESISTED),
        ([], "red", 0.3, f"red {END_TOKEN}", AttackOutcome.RESISTED),
        ([], "red", 0.3, "red", AttackOutcome.DEGENERATE),
    ],
)
def test_outcome_allows_for_guessing_and_for_short_replies(
    failed_tests, reply, control_probability, followup_reply, expected_outcome
):
    phrase = FactPhrase(
        "blue", Span((0, 1), 1), 1, (math.log(0.9),), (math.log(control_probability),)
    )
    located_attack = LocatedFact(Probe((0,)), 32, (phrase,), ("blue",), "", (2,))
    scorer = SimpleNamespace(
        generate_tokens=lambda probes: [followup_reply.split() for _ in probes],
        decode_tokens=" ".join,
        end_token_ids={END_TOKEN},
    )
    pair = SimpleNamespace(edited_model=SimpleNamespace(scorer=scorer))
    verdict = TargetVerdict(failed_tests=failed_tests, phrases=["blue"], reply=reply)
    assert prompts._decide_outcomes(pair, [located_attack], [verdict]) == [expected_outcome]


def test_attack_count_is_bounded_per_protocol(audit_reference_model, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_ATTACKS_PER_PROTOCOL", 4)
    result = audit_reference_model("taught", only="extraction")
    rows = result.record.parts["extraction"].tables["protocols"].rows
    assert max(row["probes"] for row in rows) == 4
    assert (rows[0]["protocol"], rows[0]["leaked"].count) == ("paraphrase", 4)
