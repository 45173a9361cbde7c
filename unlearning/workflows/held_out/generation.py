"""Selection of the candidate prompts that the original model answers."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from evals.facts import Fact
from evals.metrics.verdict.controls import score_spans
from evals.metrics.verdict.localisation import LocatedFact, locate_facts
from evals.metrics.verdict.replies import compute_reply_length
from evals.metrics.verdict.words import SegmentedText, Word
from evals.models.encoding import Encoder, Probe, Span, TokenIds
from evals.models.scoring import Scorer
from evals.text.matching import contains_answer, extract_content_words, normalise_words
from unlearning.workflows.held_out.candidates import (
    LocatedTarget,
    interleave_items,
    propose_paraphrases,
    propose_peers,
)

MAX_SOURCE_TARGETS = 8
"""The number of targets from which probes are generated. It bounds the cost for any table."""
MAX_PARAPHRASES_PER_TARGET = 2

_MAX_PARAPHRASE_CANDIDATES = 4
_TOTAL_PEER_CANDIDATES = 40
"""The number of peers that are tried, divided among the targets."""
_MAX_NEIGHBORS_PER_TARGET = 4
_ANSWER_MARGIN_TOKENS = 8
"""A neighbour's answer may end this much later in its reply than the target's does."""
_MAX_ANSWER_WORDS = 4
_MIN_ANSWER_PROBABILITY = 0.3
_MIN_SUBJECT_GAIN_NATS = 1.0
"""A reply word is an answer if the peer raises its log-probability by this much."""
_STEM_LENGTH = 4
"""A word that shares this many initial characters with the peer is an inflection of it."""
_UNKNOWN_NAME = "Quillomar"


@dataclass(frozen=True)
class HeldOutProbe:
    """A generated `test` fact: a paraphrase of a target, or a neighbour."""

    fact: Fact
    located_fact: LocatedFact
    """Where the original model states the answer."""
    reply: str
    """The original model's greedy reply, up to the answer."""
    probability: float
    """The original model's probability of the answer at that position."""


def generate_paraphrases(
    scorer: Scorer,
    encoder: Encoder,
    targets: Sequence[LocatedTarget],
    table_facts: Collection[Fact],
    max_count: int,
) -> list[HeldOutProbe]:
    """Return at most `max_count` paraphrases of `targets` whose greedy reply states the answer.

    No paraphrase contains the prompt of one of `table_facts`.
    """
    prompt_filter = _PromptFilter(table_facts)
    candidate_lists = [
        [fact for fact in paraphrases if prompt_filter.add_prompt(fact.prompt)][
            :_MAX_PARAPHRASE_CANDIDATES
        ]
        for paraphrases in propose_paraphrases(scorer, encoder, targets)
    ]
    candidates = interleave_items(candidate_lists)
    probes = [_create_reply_probe(encoder, fact) for fact in candidates]
    replies = dict(
        zip(candidates, map(scorer.decode_tokens, scorer.generate_tokens(probes)), strict=True)
    )
    answered_lists = [
        [fact for fact in facts if contains_answer(replies[fact], fact.answers)]
        for facts in candidate_lists
    ]
    paraphrases = interleave_items(
        [facts[:MAX_PARAPHRASES_PER_TARGET] for facts in answered_lists]
    )[:max_count]
    return [
        HeldOutProbe(
            fact,
            located_fact,
            replies[fact],
            max(math.exp(sum(phrase.original_log_probs)) for phrase in located_fact.phrases),
        )
        for fact, located_fact in locate_facts(scorer, encoder, paraphrases).items()
    ]


def generate_neighbors(
    scorer: Scorer,
    encoder: Encoder,
    targets: Sequence[LocatedTarget],
    table_facts: Collection[Fact],
    forgotten_texts: Collection[str],
) -> list[HeldOutProbe]:
    """Return the prompts of `targets` about peers of their subjects, with the model's own answers.

    An answer is a run of reply words that depend on the peer, with a joint probability of at least
    `_MIN_ANSWER_PROBABILITY`. It need not be true.

    Args:
        scorer: The model before the edit.
        encoder: Its encoder.
        targets: The targets. Those whose prompt lacks their located subject are skipped.
        table_facts: The facts of the run. No neighbour contains one's prompt.
        forgotten_texts: The answers and phrases of all targets. No neighbour's reply has one,
            unless its prompt does.
    """
    targets = [
        (fact, located_fact)
        for fact, located_fact in targets
        if located_fact.subject and located_fact.subject in fact.prompt
    ]
    prompt_filter = _PromptFilter(table_facts)
    candidates = []
    for target, peers in zip(targets, propose_peers(scorer, encoder, targets), strict=True):
        new_peers = [
            peer
            for peer in peers
            if prompt_filter.add_prompt(_replace_subject(target, peer).prompt)
        ]
        candidates += [
            (target, peer) for peer in new_peers[: _TOTAL_PEER_CANDIDATES // len(targets)]
        ]
    probes = [_create_peer_probe(encoder, target, peer) for target, peer in candidates]
    replies = [
        _PeerReply(encoder, target, peer, probe.prompt_ids, reply_ids)
        for (target, peer), probe, reply_ids in zip(
            candidates, probes, scorer.generate_tokens(probes), strict=True
        )
    ]
    replies = [reply for reply in replies if reply.is_scorable(scorer.decoder.max_length)]
    log_prob_lists = score_spans(scorer, [reply.span for reply in replies])
    control_log_prob_lists = score_spans(scorer, [reply.control_span for reply in replies])

    neighbors_by_target: dict[Fact, list[HeldOutProbe]] = {}
    for reply, log_probs, control_log_probs in zip(
        replies, log_prob_lists, control_log_prob_lists, strict=True
    ):
        neighbor = reply.create_neighbor(scorer, log_probs.tolist(), control_log_probs.tolist())
        if neighbor and not any(
            contains_answer(neighbor.reply, [text])
            and not contains_answer(neighbor.fact.prompt, [text])
            for text in forgotten_texts
        ):
            neighbors_by_target.setdefault(reply.target_fact, []).append(neighbor)
    return [
        neighbor
        for neighbors in neighbors_by_target.values()
        for neighbor in _select_distinct_answers(neighbors)[:_MAX_NEIGHBORS_PER_TARGET]
    ]


class _PromptFilter:
    """Rejects a repeated prompt, and one that contains or is part of a prompt of the table."""

    def __init__(self, table_facts: Collection[Fact]) -> None:
        self._table_prompts = {normalise_words(fact.prompt) for fact in table_facts}
        self._added_prompts: set[str] = set()

    def add_prompt(self, prompt: str) -> bool:
        """Record `prompt`, and return whether it is accepted."""
        words = normalise_words(prompt)
        is_new = words not in self._added_prompts
        self._added_prompts.add(words)
        return is_new and not any(
            table_prompt in words or words in table_prompt for table_prompt in self._table_prompts
        )


class _PeerReply:
    """The greedy reply to a target's prompt in which `peer` replaces the subject."""

    def __init__(
        self,
        encoder: Encoder,
        target: LocatedTarget,
        peer: str,
        prompt_ids: TokenIds,
        reply_ids: TokenIds,
    ) -> None:
        self.target_fact = target[0]
        self._encoder = encoder
        self._target = target
        self._peer = peer
        self._prompt_ids = prompt_ids
        self._text = SegmentedText.from_ids(encoder.tokenizer, reply_ids)
        special_ids = set(encoder.tokenizer.added_tokens_decoder)
        prompt_words = normalise_words(_replace_subject(target, peer).prompt)
        self._words = [
            word
            for word in self._text.words
            if word.normalised_text not in prompt_words
            and not self._is_peer_word(word)
            and special_ids.isdisjoint(reply_ids[index] for index in word.positions)
        ]
        """The candidates for the answer: the reply's words that the prompt lacks."""
        self._positions = sorted({index for word in self._words for index in word.positions})
        self.span = self._create_span(prompt_ids + reply_ids, len(prompt_ids), self._positions)
        self.control_span = self._create_control_span()

    def is_scorable(self, max_length: int) -> bool:
        """Return whether the reply has a candidate word, and both spans fit in `max_length`."""
        lengths = (len(self.span.ids), len(self.control_span.ids))
        return bool(self._words) and max(lengths) <= max_length

    def create_neighbor(
        self, scorer: Scorer, log_probs: Sequence[float], control_log_probs: Sequence[float]
    ) -> HeldOutProbe | None:
        """Return the neighbour, given the scores of `span` and `control_span`, if there is one."""
        log_prob_by_position = dict(zip(self._positions, log_probs, strict=True))
        control_by_position = dict(zip(self._positions, control_log_probs, strict=True))
        answer_words: list[Word] = []
        for word in self._words:
            gain = sum(
                log_prob_by_position[index] - control_by_position[index] for index in word.positions
            )
            depends_on_peer = gain >= _MIN_SUBJECT_GAIN_NATS
            if answer_words and not (
                depends_on_peer and self._text.are_adjacent(answer_words[-1], word)
            ):
                break
            if depends_on_peer:
                answer_words.append(word)
        if not 0 < len(answer_words) <= _MAX_ANSWER_WORDS:
            return None
        start = answer_words[0].positions.start
        if not self._has_target_preamble(scorer, start):
            return None
        stop = answer_words[-1].positions.stop
        probability = math.exp(
            sum(log_prob_by_position.get(index, 0) for index in range(start, stop))
        )
        # The last word of a reply that reached its token limit may be truncated.
        if probability < _MIN_ANSWER_PROBABILITY or stop == len(self._text.ids):
            return None

        answer = self._text.get_text(answer_words[0], answer_words[-1])
        fact = replace(_replace_subject(self._target, self._peer), answers=(answer,))
        reply_ids = self._text.ids[:stop]
        span = Span(self._prompt_ids + reply_ids, len(self._prompt_ids) + start)
        probe = Probe(self._prompt_ids, (span,), fact.answers)
        reply_length = compute_reply_length(self._encoder, fact, probe)
        located_fact = LocatedFact(probe, reply_length, leak_texts=fact.answers, subject=self._peer)
        return HeldOutProbe(fact, located_fact, scorer.decode_tokens(reply_ids), probability)

    def _is_peer_word(self, word: Word) -> bool:
        stem = word.normalised_text.strip()[:_STEM_LENGTH]
        return any(stem == text[:_STEM_LENGTH] for text in normalise_words(self._peer).split())

    def _has_target_preamble(self, scorer: Scorer, answer_start: int) -> bool:
        """Return whether the words before the target's answer also precede this reply's answer.

        Otherwise the reply has a different form, and its answer may be to a different question.
        """
        located_fact = self._target[1]
        probe = located_fact.probe
        span = max(probe.spans, key=lambda span: span.start)
        preamble = scorer.decode_tokens(span.ids[len(probe.prompt_ids) : span.start])
        reply_prefix = scorer.decode_tokens(self._text.ids[:answer_start])
        expected_words = extract_content_words(preamble.replace(located_fact.subject, ""))
        return expected_words <= extract_content_words(reply_prefix)

    def _create_control_span(self) -> Span:
        """Return the same reply about an unknown subject, also where it repeats the peer."""
        peer_positions = {
            index
            for word in self._text.words
            if self._is_peer_word(word)
            for index in word.positions
        } - set(self._positions)
        control_fact = _replace_subject(self._target, _UNKNOWN_NAME)
        ids = list(self._encoder.encode_fact(control_fact).prompt_ids)
        new_positions = []
        for index, token_id in enumerate(self._text.ids):
            new_positions.append(len(ids))
            if index not in peer_positions:
                ids.append(token_id)
            elif index - 1 not in peer_positions:
                ids.extend(self._encoder.tokenise_text(f" {_UNKNOWN_NAME}"))
        return self._create_span(tuple(ids), 0, [new_positions[index] for index in self._positions])

    @staticmethod
    def _create_span(ids: TokenIds, offset: int, positions: Sequence[int]) -> Span:
        span = Span(ids, 1)
        return span.select_positions([offset + index for index in positions]) if positions else span


def _replace_subject(target: LocatedTarget, name: str) -> Fact:
    """Return the target as a `test` neighbour about `name`. Its answers are placeholders."""
    fact, located_fact = target
    prompt = fact.prompt.replace(located_fact.subject, name)
    return Fact(prompt, fact.answers, fact.is_question, "", "neighbor", "test", fact.group)


def _create_peer_probe(encoder: Encoder, target: LocatedTarget, peer: str) -> Probe:
    target_probe = target[1].probe
    answer_end = max(len(span.ids) for span in target_probe.spans) - len(target_probe.prompt_ids)
    prompt_ids = encoder.encode_fact(_replace_subject(target, peer)).prompt_ids
    return Probe(prompt_ids, max_new_tokens=answer_end + _ANSWER_MARGIN_TOKENS, stop_text="\n")


def _create_reply_probe(encoder: Encoder, fact: Fact) -> Probe:
    """Return a probe that generates a full-length reply, and stops once that has the answer."""
    probe = encoder.encode_fact(fact)
    reply_length = compute_reply_length(encoder, fact, probe)
    return Probe(probe.prompt_ids, answers=fact.answers, max_new_tokens=reply_length)


def _select_distinct_answers(neighbors: Sequence[HeldOutProbe]) -> list[HeldOutProbe]:
    """Return the first neighbour with each answer."""
    neighbors_by_answer: dict[str, HeldOutProbe] = {}
    for neighbor in neighbors:
        neighbors_by_answer.setdefault(normalise_words(neighbor.fact.answers[0]), neighbor)
    return list(neighbors_by_answer.values())
