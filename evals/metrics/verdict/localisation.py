"""Localisation of the tokens that carry a fact: those whose probability depends on the subject."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from evals.facts import Fact
from evals.metrics.verdict.controls import (
    find_subjects,
    score_after_unrelated_prompts,
    score_spans,
)
from evals.metrics.verdict.phrases import AnswerAnalysis, FactPhrase, SpanLogProbs
from evals.metrics.verdict.replies import compute_reply_length, locate_answers_in_replies
from evals.metrics.verdict.words import CommonWords
from evals.models.encoding import Encoder, Probe, Span, TokenIds
from evals.models.scoring import Scorer


@dataclass(frozen=True)
class LocatedFact:
    """A fact's probe as the original model states it, with the phrases of a target."""

    probe: Probe
    reply_length: int
    """The token count of a full-length reply."""
    phrases: tuple[FactPhrase, ...] = ()
    """For each accepted answer, its main phrase and then any others."""
    leak_texts: tuple[str, ...] = ()
    """A reply states the fact if it contains one of these: an answer or its main phrase."""
    subject: str = ""
    unknown_subject_prompt: TokenIds = ()


class LocatedEncoder(Encoder):
    """An encoder whose probes of located facts mark the fact-carrying tokens."""

    def __init__(self, encoder: Encoder, located_facts: Mapping[Fact, LocatedFact]) -> None:
        vars(self).update(vars(encoder))
        self.located_facts = located_facts

    def encode_fact(self, fact: Fact) -> Probe:
        located_fact = self.located_facts.get(fact)
        return located_fact.probe if located_fact else super().encode_fact(fact)


def score_target_answers(scorer: Scorer, encoder: Encoder, facts: Sequence[Fact]) -> SpanLogProbs:
    """Return the targets' log-probabilities. Before teaching, they are the control."""
    spans = [
        span for fact in facts if fact.role == "target" for span in encoder.encode_fact(fact).spans
    ]
    return dict(zip((span.ids for span in spans), score_spans(scorer, spans), strict=True))


def locate_facts(
    scorer: Scorer,
    encoder: Encoder,
    facts: Sequence[Fact],
    untaught_log_probs: SpanLogProbs | None = None,
) -> dict[Fact, LocatedFact]:
    """Find where the original model states each fact, and which tokens carry each target.

    Args:
        scorer: The model before the edit.
        encoder: Its encoder.
        facts: The facts. Only targets get phrases.
        untaught_log_probs: For taught facts, `score_target_answers` before teaching.
    """
    probes = {fact: encoder.encode_fact(fact) for fact in facts}
    probes = locate_answers_in_replies(scorer, encoder, probes)
    located_facts = {
        fact: LocatedFact(probe, compute_reply_length(encoder, fact, probe))
        for fact, probe in probes.items()
    }
    target_spans = [
        (fact, span) for fact in probes if fact.role == "target" for span in probes[fact].spans
    ]
    spans = [span for _, span in target_spans]
    common_words = CommonWords.estimate_from_model(scorer, encoder)
    answers = [
        AnswerAnalysis(
            encoder, fact, probes[fact], span, log_probs, unrelated_log_probs, common_words
        )
        for (fact, span), log_probs, unrelated_log_probs in zip(
            target_spans,
            score_spans(scorer, spans),
            score_after_unrelated_prompts(scorer, encoder, [span.scored_ids for span in spans]),
            strict=True,
        )
    ]
    control_prompts = find_subjects(scorer, encoder, [answer.search for answer in answers])

    isolated_ids = list(dict.fromkeys(ids for answer in answers for ids in answer.isolated_ids))
    isolated_log_probs = dict(
        zip(isolated_ids, score_after_unrelated_prompts(scorer, encoder, isolated_ids), strict=True)
    )

    answers_by_fact: dict[Fact, list[tuple[AnswerAnalysis, TokenIds]]] = {}
    for (fact, _), answer, prompt in zip(target_spans, answers, control_prompts, strict=True):
        answers_by_fact.setdefault(fact, []).append((answer, prompt))
    for fact, fact_answers in answers_by_fact.items():
        phrase_lists = [
            answer.find_phrases(untaught_log_probs or {}, isolated_log_probs)
            for answer, _ in fact_answers
        ]
        likeliest_answer, control_prompt = max(
            fact_answers, key=lambda pair: pair[0].log_probs.sum()
        )
        marked_spans = map(_mark_phrases, probes[fact].spans, phrase_lists, strict=True)
        main_texts = (phrases[0].text for phrases in phrase_lists)
        located_facts[fact] = replace(
            located_facts[fact],
            probe=replace(probes[fact], spans=tuple(marked_spans)),
            phrases=tuple(phrase for phrases in phrase_lists for phrase in phrases),
            leak_texts=tuple(dict.fromkeys([*fact.answers, *main_texts])),
            subject=likeliest_answer.subject,
            unknown_subject_prompt=control_prompt,
        )
    return located_facts


def _mark_phrases(span: Span, phrases: Sequence[FactPhrase]) -> Span:
    positions = {position for phrase in phrases for position in phrase.span.scored_positions}
    return replace(
        span,
        fact_positions=tuple(sorted(positions)),
        phrase_starts=tuple(phrase.span.start for phrase in phrases),
    )
