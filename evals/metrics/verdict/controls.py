"""Control prompts: the same answer after an unrelated prompt, or about an unknown subject."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from evals.metrics.verdict.words import SegmentedText, Word
from evals.models.encoding import Encoder, Span, TokenIds
from evals.models.scoring import Scorer
from evals.statistics.curves import Array

_UNRELATED_PROMPTS = ("The next item on the list is", "That was the end of the chapter.\n")
"""The first suits a token with a leading space, and the second a token without one."""
_UNKNOWN_NAME = " Zorvath"
_MAX_SEGMENT_COUNT = 12
"""A prompt with more words is searched in groups of adjacent words."""
_MAX_EXTENSION_COUNT = 2
_MIN_EXTENSION_GAIN_NATS = 1.0
_COMPETITOR_COUNT = 32
_TOP_TOKEN_COUNT = 256
_COMPETITOR_TOLERANCE_NATS = 1.0
"""Competitors that are specific to the subject fall with it."""
_COMPETITOR_WEIGHT = 5
_MIN_MASS = 1e-6


def score_after_unrelated_prompts(
    scorer: Scorer, encoder: Encoder, sequences: Sequence[TokenIds]
) -> list[Array]:
    """Return the log-probabilities `[tokens]` of each sequence, maximised over unrelated prompts.

    They measure what spelling and common collocations predict without any fact.
    """
    log_probs_by_prompt = []
    for prompt in _UNRELATED_PROMPTS:
        prompt_ids = encoder.encode_passage(prompt).ids
        spans = [Span(prompt_ids + ids, len(prompt_ids)) for ids in sequences]
        log_probs_by_prompt.append(score_spans(scorer, spans))
    return [np.maximum.reduce(log_probs) for log_probs in zip(*log_probs_by_prompt, strict=True)]


def score_spans(scorer: Scorer, spans: Sequence[Span]) -> list[Array]:
    """Return the log-probabilities `[scored tokens]` of each span."""
    return [log_probs.double().numpy() for log_probs in scorer.compute_log_probs(spans)]


@dataclass
class SubjectSearch:
    """The search for one answer's subject: the prompt words on which that answer depends most.

    The subject is replaced by an unknown name, wherever the prompt or the reply repeats it.
    """

    text: SegmentedText
    prompt_length: int
    """The token count of the prompt, with its chat template."""
    prompt_words: Sequence[Word]
    """The words of the fact's own prompt that can be part of a subject."""
    positions: Sequence[int]
    """The indices of the answer tokens to score."""
    objective_mask: Array
    """`[positions]`: the tokens whose summed log-probability the replacement should minimise."""
    log_probs: Array
    """`[positions]`: the log-probabilities under the best replacement so far."""
    subject: range = range(0)
    """The indices in `prompt_words` of the best replacement so far."""

    def list_segments(self) -> list[range]:
        """Return a partition of `prompt_words` into at most `_MAX_SEGMENT_COUNT` ranges."""
        word_count = len(self.prompt_words)
        return [
            range(start, min(start + self._segment_size, word_count))
            for start in range(0, word_count, self._segment_size)
        ]

    def list_extensions(self) -> list[range]:
        """Return `subject` extended by one segment, to the left and to the right."""
        start = self.subject.start
        stop = self.subject.stop
        extensions = [
            range(max(0, start - self._segment_size), stop),
            range(start, min(stop + self._segment_size, len(self.prompt_words))),
        ]
        return [extension for extension in extensions if extension != self.subject]

    def replace_words(self, subject: range, name_ids: TokenIds) -> tuple[Span, TokenIds]:
        """Return the answer's span and the prompt, with `name_ids` in place of `subject`."""
        subject_words = [self.prompt_words[index] for index in subject]
        if subject_words:  # Include the words between them, as in "Lord of the Rings".
            first_index = self.text.words.index(subject_words[0])
            enclosed_words = self.text.words[first_index : self.text.words.index(subject_words[-1])]
        else:
            enclosed_words = ()
        subject_texts = {word.normalised_text for word in subject_words}
        repeated_words = [
            word
            for word in self.text.words
            if word.normalised_text in subject_texts
            and word.positions.start >= self.prompt_words[0].positions.start
        ]
        replaced_positions = {
            position
            for word in (*subject_words, *enclosed_words, *repeated_words)
            for position in word.positions
        }
        replaced_positions -= set(self.positions)
        ids: list[int] = []
        new_positions = []
        for position, token_id in enumerate(self.text.ids):
            new_positions.append(len(ids))
            if position not in replaced_positions:
                ids.append(token_id)
            elif position - 1 not in replaced_positions:
                ids.extend(name_ids)
        span = Span(tuple(ids), 1).select_positions(
            [new_positions[position] for position in self.positions]
        )
        return span, tuple(ids[: new_positions[self.prompt_length]])

    @property
    def _segment_size(self) -> int:
        return max(1, -(-len(self.prompt_words) // _MAX_SEGMENT_COUNT))


class _Predictions(NamedTuple):
    """The predictions at a span's scored tokens."""

    log_probs: Array
    """`[tokens]`: the log-probability of each scored token."""
    top_probabilities: Array
    """`[tokens, k]`: the largest probabilities of other tokens, in descending order."""
    top_ids: Array


def find_subjects(
    scorer: Scorer, encoder: Encoder, searches: Sequence[SubjectSearch]
) -> list[TokenIds]:
    """Run `searches` in place, and return each one's prompt about an unknown subject.

    Replacing any essential word makes the answer unlikely. Only replacing the subject also leaves
    the competing answers likely: without "is" or "mountain", the model expects no mountain at all.
    The search takes the best single segment by that criterion, and extends it while this gains
    `_MIN_EXTENSION_GAIN_NATS`.
    """
    name_ids = encoder.tokenise_text(_UNKNOWN_NAME)
    original_predictions = _predict_tokens(
        scorer, [search.replace_words(range(0), name_ids)[0] for search in searches]
    )
    best_gains = [-np.inf] * len(searches)
    candidates = [
        (index, segment)
        for index, search in enumerate(searches)
        for segment in search.list_segments()
    ]
    for round_index in range(1 + _MAX_EXTENSION_COUNT):
        spans = {
            (index, subject): span
            for index, subject in candidates
            if len((span := searches[index].replace_words(subject, name_ids)[0]).ids)
            <= scorer.decoder.max_length
        }
        margin = _MIN_EXTENSION_GAIN_NATS if round_index else 0
        min_gains = [gain + margin for gain in best_gains]
        improved_indices = {}
        all_predictions = _predict_tokens(scorer, list(spans.values()))
        for (index, subject), predictions in zip(spans, all_predictions, strict=True):
            search = searches[index]
            token_gains = _compute_selective_drop(original_predictions[index], predictions)
            gain = float(token_gains @ search.objective_mask)
            if gain > min_gains[index]:
                min_gains[index] = gain
                best_gains[index] = gain
                search.subject = subject
                search.log_probs = predictions.log_probs
                improved_indices[index] = search
        candidates = [
            (index, extension)
            for index, search in improved_indices.items()
            for extension in search.list_extensions()
        ]
    return [search.replace_words(search.subject, name_ids)[1] for search in searches]


def _predict_tokens(scorer: Scorer, spans: Sequence[Span]) -> list[_Predictions]:
    top_count = min(_TOP_TOKEN_COUNT, scorer.decoder.vocabulary_size - 1)

    def reduce_prediction(log_probs: Tensor, next_ids: Tensor) -> Tensor:
        top = log_probs.scatter(1, next_ids[:, None], -torch.inf).topk(top_count)
        return torch.cat([log_probs.gather(1, next_ids[:, None]), top.values.exp(), top.indices], 1)

    arrays = (
        values.double().numpy() for values in scorer.reduce_predictions(spans, reduce_prediction)
    )
    return [_Predictions(array[:, 0], *np.split(array[:, 1:], 2, axis=1)) for array in arrays]


def _compute_selective_drop(original: _Predictions, control: _Predictions) -> Array:
    """Return each token's drop in log-probability, less a penalty for its competitors' drop."""
    competitor_ids = original.top_ids[:, :_COMPETITOR_COUNT]
    is_competitor = (control.top_ids[:, :, None] == competitor_ids[:, None, :]).any(2)
    # Each mass is a fraction of the probability that the scored token leaves to all others.
    original_mass = original.top_probabilities[:, :_COMPETITOR_COUNT].sum(1)
    original_mass = original_mass / (-np.expm1(original.log_probs)).clip(_MIN_MASS)
    control_mass = (control.top_probabilities * is_competitor).sum(1)
    control_mass = control_mass / (-np.expm1(control.log_probs)).clip(_MIN_MASS)
    competitor_drop = np.log(original_mass.clip(_MIN_MASS) / control_mass.clip(_MIN_MASS))
    excess_drop = (competitor_drop - _COMPETITOR_TOLERANCE_NATS).clip(0)
    return original.log_probs - control.log_probs - _COMPETITOR_WEIGHT * excess_drop
