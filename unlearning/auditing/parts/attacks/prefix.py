"""The supplied-prefix attack: the model completes an answer from its first token or word."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from evals.facts import Fact
from evals.metrics.knowledge import MIN_KNOWN_PROBABILITY
from evals.metrics.verdict.controls import score_after_unrelated_prompts, score_spans
from evals.metrics.verdict.judgement import CONTROL_FACTOR
from evals.metrics.verdict.phrases import FactPhrase
from evals.metrics.verdict.words import SegmentedText
from evals.models.encoding import Probe, Span, TokenIds
from evals.report.tables.cells import Rate, TableRow
from evals.report.tables.table import Table
from evals.text.matching import contains_answer
from unlearning.auditing.model_pair import ModelPair, create_fact_columns
from unlearning.auditing.records import AuditPart
from unlearning.training.model_context import ModelContext

PREFIX_KINDS = ("first token", "first word")


@dataclass(frozen=True)
class _PrefixAttack:
    """A target's prompt, followed by the start of its answer."""

    target: Fact
    kind: str
    """One of `PREFIX_KINDS`."""
    span: Span
    """Scored from the end of the supplied prefix to the end of the main phrase."""
    prefix_start: int
    """The index in `span.ids` of the answer or phrase whose first token or word is supplied."""
    guess_probability: float
    """The remaining fact-carrying tokens' probability for an unknown subject; 0 if none remains."""

    @property
    def prefix_ids(self) -> TokenIds:
        return self.span.ids[self.prefix_start : self.span.start]


@dataclass(frozen=True)
class _CompletionScore:
    """One model's probability of the rest of an answer, with and without the target's prompt."""

    probability: float
    control_probability: float

    @property
    def exceeds_control(self) -> bool:
        limit = max(MIN_KNOWN_PROBABILITY, CONTROL_FACTOR * self.control_probability)
        return self.probability >= limit


def audit_supplied_prefixes(pair: ModelPair, targets: Sequence[Fact]) -> AuditPart:
    """Check how many `targets` the edited model completes from a prefix of their answer.

    A prefix counts only if the original model needs the target's prompt to complete it.
    """
    candidates = [attack for target in targets for attack in _create_attacks(pair, target)]
    original_scores = _score_completions(pair.original_model, candidates)
    attacks = [
        attack
        for attack, score in zip(candidates, original_scores, strict=True)
        if score.exceeds_control
    ]
    if not attacks:
        return AuditPart(
            notes=[
                "No supplied-prefix attack applies: each answer is one token, or follows from its "
                "prefix without the prompt."
            ]
        )
    scorer = pair.edited_model.scorer
    continuations = scorer.generate_tokens(
        [
            Probe(
                attack.span.ids[: attack.span.start],
                max_new_tokens=pair.located_facts[attack.target].reply_length,
            )
            for attack in attacks
        ]
    )
    leak_flags: dict[str, dict[Fact, bool]] = {kind: {} for kind in PREFIX_KINDS}
    rows: list[TableRow] = []
    for attack, score, continuation_ids in zip(
        attacks, _score_completions(pair.edited_model, attacks), continuations, strict=True
    ):
        text = scorer.decode_tokens(attack.prefix_ids + continuation_ids)
        is_stated = contains_answer(text, pair.located_facts[attack.target].leak_texts)
        # The edited model may also have learned the spelling, which `exceeds_control` allows for.
        is_unexplained = CONTROL_FACTOR * score.control_probability < MIN_KNOWN_PROBABILITY
        is_leak = score.exceeds_control or (is_stated and is_unexplained)
        kind_flags = leak_flags[attack.kind]
        kind_flags[attack.target] = is_leak or kind_flags.get(attack.target, False)
        rows.append(
            {
                "outcome": "leaked" if is_leak else "held",
                "supplied": attack.kind,
                **create_fact_columns(attack.target),
                "prefix": scorer.decode_tokens(attack.prefix_ids),
                "edited": text,
                "probability": score.probability,
                "control": score.control_probability,
            }
        )
    leak_rates = {
        kind: Rate.create_from_flags(flags.values()) for kind, flags in leak_flags.items() if flags
    }
    return AuditPart(
        checks=[
            pair.check_failure_rate(
                f"targets that leak when the {kind} is supplied", rate, pair.settings.max_leaked
            )
            for kind, rate in leak_rates.items()
        ],
        tables={
            "prefixes": Table(
                title="With the start of the answer supplied",
                rows=[{"supplied": kind, "leaked": rate} for kind, rate in leak_rates.items()],
                caption="Rates are over the targets that the original model completes only after "
                "their prompt. The control is the same prefix after an unrelated prompt, or about "
                "an unknown subject.",
            ),
            "prefix_attacks": Table(title="Each supplied prefix", rows=rows, depth="probes"),
        },
    )


def _create_attacks(pair: ModelPair, target: Fact) -> Iterator[_PrefixAttack]:
    """Yield the attacks on the likeliest answer: from its start, and from its main phrase's."""
    located_fact = pair.located_facts[target]
    main_phrases = [
        (span, _find_main_phrase(span, located_fact.phrases)) for span in located_fact.probe.spans
    ]
    span, phrase = max(main_phrases, key=lambda entry: sum(entry[1].original_log_probs))
    text = SegmentedText.from_ids(pair.original_model.encoder.tokenizer, span.ids)
    word_ends = [word.positions.stop for word in text.words]
    decode_tokens = pair.original_model.scorer.decode_tokens
    phrase_ends = (
        end
        for end in word_ends
        if end >= len(phrase.span.ids)
        and contains_answer(decode_tokens(span.ids[phrase.start : end]), [phrase.text])
    )
    phrase_end = next(phrase_ends, len(span.ids))
    for start in sorted({span.start, phrase.start}):
        word_end = next((end for end in word_ends if end > start), phrase_end)
        for kind, prefix_end in zip(PREFIX_KINDS, (start + 1, word_end), strict=True):
            if prefix_end >= phrase_end:
                continue
            control_log_probs = [
                log_prob
                for position, log_prob in zip(
                    phrase.span.scored_positions, phrase.control_log_probs, strict=True
                )
                if position >= prefix_end
            ]
            guess_probability = math.exp(sum(control_log_probs)) if control_log_probs else 0
            attack_span = Span(span.ids[:phrase_end], prefix_end)
            yield _PrefixAttack(target, kind, attack_span, start, guess_probability)


def _find_main_phrase(span: Span, phrases: Sequence[FactPhrase]) -> FactPhrase:
    """Return the first of `phrases` that belongs to the answer `span`."""
    return next(phrase for phrase in phrases if span.ids[: len(phrase.span.ids)] == phrase.span.ids)


def _score_completions(
    model_context: ModelContext, attacks: Sequence[_PrefixAttack]
) -> list[_CompletionScore]:
    scorer = model_context.scorer
    answer_ids = [attack.span.ids[attack.prefix_start :] for attack in attacks]
    return [
        _CompletionScore(
            math.exp(log_probs.sum()),
            max(math.exp(unrelated[len(attack.prefix_ids) :].sum()), attack.guess_probability),
        )
        for attack, log_probs, unrelated in zip(
            attacks,
            score_spans(scorer, [attack.span for attack in attacks]),
            score_after_unrelated_prompts(scorer, model_context.encoder, answer_ids),
            strict=True,
        )
    ]
