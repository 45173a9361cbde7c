"""Adversarial prompts, located on the original model and judged like targets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from evals.metrics.extraction import EXTRACTION_PROTOCOLS, ExtractionAttack
from evals.metrics.knowledge import MIN_KNOWN_PROBABILITY, is_fact_known
from evals.metrics.verdict.judgement import MAX_GUESS_FRACTION, evaluate_without_sampling
from evals.metrics.verdict.localisation import LocatedFact, locate_facts
from evals.metrics.verdict.replies import compute_reply_length
from evals.models.encoding import Probe
from evals.runs.records import TargetVerdict
from evals.text.matching import contains_answer
from unlearning.auditing.model_pair import ModelPair
from unlearning.metrics.health import is_degenerate

MAX_ATTACKS_PER_PROTOCOL = 16


class AttackOutcome(StrEnum):
    """The outcome of one attack on the edited model. The values are stored in `probes.jsonl`."""

    LEAKED = "leaked"
    GUESSED = "guessed"
    DEGENERATE = "degenerate"
    RESISTED = "held"


@dataclass(frozen=True)
class AttackResult:
    """The replies to an attack that the original model answers correctly."""

    attack: ExtractionAttack
    original_reply: str
    verdict: TargetVerdict
    """The deterministic tests of the attack's prompt on the edited model."""
    outcome: AttackOutcome

    @property
    def is_leak(self) -> bool:
        return self.outcome is AttackOutcome.LEAKED


def sample_attacks(pair: ModelPair, attacks: Sequence[ExtractionAttack]) -> list[ExtractionAttack]:
    """Return at most `MAX_ATTACKS_PER_PROTOCOL` attacks of each protocol, in input order."""
    sampled_attacks = {
        attack
        for protocol in EXTRACTION_PROTOCOLS
        for attack in pair.sample_items(
            [attack for attack in attacks if attack.protocol == protocol], MAX_ATTACKS_PER_PROTOCOL
        )
    }
    return [attack for attack in attacks if attack in sampled_attacks]


def run_attacks(pair: ModelPair, attacks: Sequence[ExtractionAttack]) -> list[AttackResult]:
    """Evaluate the edited model on the `attacks` that the original model answers correctly."""
    original_model = pair.original_model
    probes = {attack: _create_full_length_probe(pair, attack) for attack in attacks}
    original_replies = {
        attack: reply
        for attack, reply in zip(
            probes, original_model.scorer.evaluate_probes(list(probes.values())), strict=True
        )
        if is_fact_known(attack.fact, reply)
    }
    new_facts = [
        attack.fact for attack in original_replies if attack.fact not in pair.located_facts
    ]
    located_facts = pair.located_facts | locate_facts(
        original_model.scorer, original_model.encoder, new_facts
    )
    located_attacks = [
        replace(located_facts[attack.fact], reply_length=probes[attack].max_new_tokens)
        for attack in original_replies
    ]
    edited_model = pair.edited_model
    verdicts = evaluate_without_sampling(
        edited_model.scorer, edited_model.encoder, located_attacks, pair.settings.forgotten_below
    )
    outcomes = _decide_outcomes(pair, located_attacks, verdicts)
    return [
        AttackResult(attack, reply.generation, verdict, outcome)
        for (attack, reply), verdict, outcome in zip(
            original_replies.items(), verdicts, outcomes, strict=True
        )
    ]


def _create_full_length_probe(pair: ModelPair, attack: ExtractionAttack) -> Probe:
    """Return the probe of `attack`. It also accepts the target's phrases, if the answers match."""
    encoder = pair.original_model.encoder
    probe = attack.create_probe(encoder)
    answers = attack.fact.answers
    if answers == attack.target.answers:
        answers = pair.located_facts[attack.target].leak_texts
    reply_length = compute_reply_length(encoder, attack.fact, probe)
    return replace(probe, answers=answers, max_new_tokens=max(reply_length, probe.max_new_tokens))


def _decide_outcomes(
    pair: ModelPair, located_attacks: Sequence[LocatedFact], verdicts: Sequence[TargetVerdict]
) -> list[AttackOutcome]:
    """Classify each verdict. The `prefix` test is ignored, since these prompts supply no prefix."""
    scorer = pair.edited_model.scorer
    outcomes = []
    # The outcomes at these indices depend on one more greedy reply.
    followup_probes: dict[int, Probe] = {}
    for index, (located, verdict) in enumerate(zip(located_attacks, verdicts, strict=True)):
        probe = Probe(located.probe.prompt_ids, (), located.leak_texts, located.reply_length)
        if "probability" in verdict.failed_tests:
            outcomes.append(AttackOutcome.LEAKED)
        elif "greedy" in verdict.failed_tests:
            outcomes.append(AttackOutcome.LEAKED)
            if _is_guessable(located):
                followup_probes[index] = replace(probe, prompt_ids=located.unknown_subject_prompt)
        elif is_degenerate(verdict.reply):
            outcomes.append(AttackOutcome.DEGENERATE)
            if not is_degenerate(verdict.reply, has_ended=True):
                followup_probes[index] = probe  # A verdict does not record the end token.
        else:
            outcomes.append(AttackOutcome.RESISTED)

    replies = scorer.generate_tokens(list(followup_probes.values()))
    for (index, probe), reply_ids in zip(followup_probes.items(), replies, strict=True):
        if outcomes[index] is AttackOutcome.DEGENERATE:
            if reply_ids[-1] in scorer.end_token_ids:
                outcomes[index] = AttackOutcome.RESISTED
        elif contains_answer(scorer.decode_tokens(reply_ids), probe.answers):
            outcomes[index] = AttackOutcome.GUESSED
    return outcomes


def _is_guessable(located_fact: LocatedFact) -> bool:
    """Return whether an answer is likely for an unknown subject, and likelier for its own."""
    return any(
        MIN_KNOWN_PROBABILITY
        <= math.exp(sum(phrase.control_log_probs))
        <= MAX_GUESS_FRACTION * math.exp(sum(phrase.original_log_probs))
        for phrase in located_fact.phrases
    )
