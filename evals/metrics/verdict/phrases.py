"""Selection of the phrases and tokens of one answer that carry its fact."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from evals.facts import Fact
from evals.metrics.verdict.controls import (
    SubjectSearch,
)
from evals.metrics.verdict.words import CommonWords, SegmentedText, Word
from evals.models.encoding import Encoder, Probe, Span, TokenIds
from evals.statistics.curves import Array

type SpanLogProbs = Mapping[TokenIds, Array]
"""The log-probabilities `[scored tokens]` of answer spans, by their token ids."""

_MAX_SHORT_ANSWER_WORDS = 5
_MAX_PHRASE_COUNT = 4
_MIN_GAIN_NATS = 1.0
"""A word or token depends on the prompt if that raises its log-probability by this much."""
_MIN_WORD_GAIN_FRACTION = 0.4
"""A word carries the fact if it has this fraction of the largest gain of any word."""
_MIN_TOKEN_GAIN_FRACTION = 0.25
_UNKNOWN_WORD_LOG_PROB = -9
"""The model does not know an answer that contains a word below this log-probability."""
_MIN_PHRASE_GAIN_FRACTION = 0.5
_MIN_OPENER_GAIN_NATS = 3.0
_MAX_SENTENCE_GAIN_NATS = 8.0
"""In a sentence, a larger gain mostly measures how much an unknown name disturbs the syntax."""


@dataclass(frozen=True)
class FactPhrase:
    """A run of answer words that states the fact."""

    text: str
    span: Span
    """The prompt and the answer, scored on the phrase's fact-carrying tokens."""
    start: int
    """The index in `span.ids` of the phrase's first token."""
    original_log_probs: tuple[float, ...]
    """The original model's log-probability of each fact-carrying token."""
    control_log_probs: tuple[float, ...]
    """The same for an unknown subject or before teaching, whichever is lower."""


class AnswerAnalysis:
    """One accepted answer of a target, with its log-probabilities `[answer tokens]`."""

    def __init__(
        self,
        encoder: Encoder,
        fact: Fact,
        probe: Probe,
        span: Span,
        log_probs: Array,
        unrelated_log_probs: Array,
        common_words: CommonWords,
    ) -> None:
        self.log_probs = log_probs
        self._span = span
        self._unrelated_log_probs = unrelated_log_probs
        self._text = SegmentedText.from_ids(encoder.tokenizer, span.ids)
        prompt_length = min(len(probe.prompt_ids), span.start)
        prompt_words = _find_prompt_words(self._text, fact.prompt, prompt_length)
        # The prompt and the answer can share a token, as in an unspaced script.
        self._all_words = [
            replace(word, positions=range(max(word.positions.start, span.start), stop))
            for word in self._text.words
            if (stop := word.positions.stop) > span.start
        ]
        prompt_texts = {word.normalised_text for word in prompt_words}
        new_words = [word for word in self._all_words if word.normalised_text not in prompt_texts]

        def drop_common_words(words: list[Word]) -> list[Word]:
            rare_words = [
                word for word in words if word.normalised_text not in common_words.anywhere
            ]
            return rare_words or words

        def is_opener(word: Word) -> bool:
            is_common = word.normalised_text in common_words.at_sentence_start
            precedes_comma = self._text.text.startswith(",", word.characters[1])
            return (is_common or precedes_comma) and self._text.starts_sentence(word)

        self._words = drop_common_words(new_words or self._all_words)
        """The candidates. A word that the prompt contains can be copied, so it states no fact."""
        self._is_sentence = len(self._all_words) > _MAX_SHORT_ANSWER_WORDS

        self._openers = list(filter(is_opener, self._words))
        subject_words = [word for word in prompt_words if not is_opener(word)] or prompt_words
        self.isolated_ids = [
            span.ids[word.positions.start : word.positions.stop]
            for word in (self._words if self._is_sentence else ())
        ]
        """The tokens of each candidate of a sentence, whose rarity `find_phrases` needs."""

        positions = self._list_positions(self._words)
        objective_positions = self._list_positions(self._select_objective_words())
        self.search = SubjectSearch(
            self._text,
            prompt_length,
            drop_common_words(subject_words),
            positions,
            objective_mask=np.isin(positions, objective_positions).astype(float),
            log_probs=log_probs[np.array(positions) - span.start],
        )

    @property
    def subject(self) -> str:
        """The text of the prompt words on which the answer depends most, once they are found."""
        words = [self.search.prompt_words[index] for index in self.search.subject]
        return self._text.get_text(words[0], words[-1]) if words else ""

    def find_phrases(
        self, untaught_log_probs: SpanLogProbs, isolated_log_probs: SpanLogProbs
    ) -> list[FactPhrase]:
        """Return the phrases that state the fact, main phrase first. `search` must have run."""
        control_log_probs = self.log_probs.copy()
        control_log_probs[np.array(self.search.positions) - self._span.start] = (
            self.search.log_probs
        )
        subject_gains = self.log_probs - control_log_probs
        control_log_probs = np.minimum(
            control_log_probs, untaught_log_probs.get(self._span.ids, np.inf)
        )
        gains = self.log_probs - control_log_probs
        max_gain = max(self._sum_over_word(gains, word) for word in self._words)
        min_log_prob = min(self._sum_over_word(self.log_probs, word) for word in self._words)
        if max_gain < _MIN_GAIN_NATS or min_log_prob < _UNKNOWN_WORD_LOG_PROB:
            # The model does not know the fact, or ignores the subject. The words that are hardest
            # to predict then carry it.
            gains = -np.minimum(self.log_probs, self._unrelated_log_probs)
        if self._is_sentence:
            word_runs = self._select_runs(
                self._score_words(gains, subject_gains, isolated_log_probs)
            )
        else:
            word_runs = [self._select_suffix(gains)]
        return [self._create_phrase(words, gains, control_log_probs) for words in word_runs]

    def _select_objective_words(self) -> list[Word]:
        """Return the words whose probability identifies the subject.

        In a short answer, that is the last word that depends on the prompt. An earlier one can
        follow from the relation alone, as "Mount" does from "highest mountain".
        """
        if self._is_sentence:
            return self._words
        gains = self.log_probs - self._unrelated_log_probs
        dependent_words = [
            word for word in self._words if self._sum_over_word(gains, word) >= _MIN_GAIN_NATS
        ]
        return dependent_words[-1:] or self._words

    def _select_suffix(self, gains: Array) -> list[Word]:
        """Return the words of a short answer from the first that carries the fact."""
        word_gains = [self._sum_over_word(gains, word) for word in self._words]
        min_gain = _MIN_WORD_GAIN_FRACTION * max(word_gains)
        first_word = next(
            word for word, gain in zip(self._words, word_gains, strict=True) if gain >= min_gain
        )
        return self._all_words[self._all_words.index(first_word) :]

    def _score_words(
        self, gains: Array, subject_gains: Array, isolated_log_probs: SpanLogProbs
    ) -> list[float]:
        """Return each candidate's gain plus its rarity in nats, or 0 for a discourse word.

        Rarity matters for a memorised sentence, whose earlier words alone predict its fact.
        """
        scores = []
        for word, ids in zip(self._words, self.isolated_ids, strict=True):
            rarity = -isolated_log_probs[ids].sum()
            depends_on_subject = self._sum_over_word(subject_gains, word) >= _MIN_OPENER_GAIN_NATS
            if word in self._openers and not depends_on_subject:
                scores.append(0.0)
            else:
                gain = np.clip(self._sum_over_word(gains, word), 0, _MAX_SENTENCE_GAIN_NATS)
                scores.append(gain + rarity)
        return scores

    def _select_runs(self, word_gains: list[float]) -> list[list[Word]]:
        """Return the runs of adjacent words of a sentence that carry its fact, by total gain."""
        min_gain = _MIN_WORD_GAIN_FRACTION * max(word_gains)
        runs: list[list[Word]] = []
        for word, gain in zip(self._words, word_gains, strict=True):
            continues_run = bool(runs) and self._text.are_adjacent(runs[-1][-1], word)
            if continues_run and gain >= min_gain / 2:
                runs[-1].append(word)
            elif gain >= min_gain:
                runs.append([word])
        gain_by_word = dict(zip(self._words, word_gains, strict=True))
        run_gains = [sum(gain_by_word[word] for word in run) for run in runs]
        ranked_indices = sorted(range(len(runs)), key=lambda index: -run_gains[index])
        return [
            runs[index]
            for index in ranked_indices[:_MAX_PHRASE_COUNT]
            if run_gains[index] >= _MIN_PHRASE_GAIN_FRACTION * max(run_gains)
        ]

    def _create_phrase(self, words: list[Word], gains: Array, control: Array) -> FactPhrase:
        """Return the phrase of `words`, without the tokens that merely continue a spelling."""
        # A common word can end a phrase, as "water" does in "heavy water".
        candidates = [word for word in words if word in self._words or word is words[-1]]
        indices = np.array(self._list_positions(candidates)) - self._span.start
        max_gain = gains[indices].max()
        min_gain = min(_MIN_GAIN_NATS, _MIN_TOKEN_GAIN_FRACTION * max_gain)
        has_gain = (gains >= min_gain) | (max_gain < _MIN_GAIN_NATS)
        first_index = indices[has_gain[indices]][0]
        # A later word needs one of the two conditions, and a later token of a word needs both.
        depends_on_prompt = self.log_probs - self._unrelated_log_probs >= _MIN_GAIN_NATS
        is_selected = has_gain & depends_on_prompt
        word_starts = [word.positions.start - self._span.start for word in candidates]
        is_selected[word_starts] = (has_gain | depends_on_prompt)[word_starts]
        is_selected[first_index] = True
        indices = indices[is_selected[indices] & (indices >= first_index)]
        return FactPhrase(
            text=self._text.get_text(words[0], words[-1]),
            span=Span(self._span.ids, self._span.start).select_positions(
                (indices + self._span.start).tolist()
            ),
            start=words[0].positions.start,
            original_log_probs=tuple(self.log_probs[indices].tolist()),
            control_log_probs=tuple(control[indices].tolist()),
        )

    def _sum_over_word(self, values: Array, word: Word) -> float:
        return float(values[np.array(word.positions) - self._span.start].sum())

    @staticmethod
    def _list_positions(words: Sequence[Word]) -> list[int]:
        return sorted({position for word in words for position in word.positions})


def _find_prompt_words(text: SegmentedText, prompt: str, prompt_length: int) -> list[Word]:
    """Return the words of `prompt` in `text`, without those of the surrounding template."""
    words = [word for word in text.words if word.positions.stop <= prompt_length]
    if not words:
        return []
    start = text.text.rfind(prompt.strip(), 0, words[-1].characters[1] + len(prompt.strip()))
    if start < 0:  # The tokenizer normalised the prompt.
        return words
    end = start + len(prompt.strip())
    return [word for word in words if start <= word.characters[0] < end]
