"""Segmentation of a token sequence into words, for any tokenizer and script."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Self

import regex
import torch
from tokenizers.decoders import DecodeStream
from torch import Tensor

from evals.models.encoding import Encoder, Span, TokenIds
from evals.models.scoring import Scorer
from evals.storage.text_files import DATA_DIRECTORY, read_lines
from evals.text.matching import WORD_PATTERN, normalise_words
from evals.text.phrases import CharacterRange

_SENTENCE_START = regex.compile(r"(?r)(?:^|[\n\p{Sentence_Terminal}:])\W*\Z")
_PROSE_LINE_STRIDE = 8
_COMMON_POSITION_FRACTION = 0.05
_COMMON_PROBABILITY = 0.003
"""A token is common if it has this probability at `_COMMON_POSITION_FRACTION` of all positions."""
_OPENER_PROBABILITY = 5e-5
"""A token opens sentences if it has this probability after most of them."""


@dataclass(frozen=True)
class Word:
    """A word of a decoded token sequence."""

    normalised_text: str
    characters: CharacterRange
    positions: range
    """The indices of the tokens that overlap the word."""


@dataclass(frozen=True)
class SegmentedText:
    """A decoded token sequence and its words. In an unspaced script, each character is a word."""

    ids: TokenIds
    text: str
    words: tuple[Word, ...]

    @classmethod
    def from_ids(cls, tokenizer: Any, ids: TokenIds) -> Self:
        stream = DecodeStream(skip_special_tokens=False)
        pieces = [stream.step(tokenizer.backend_tokenizer, token_id) or "" for token_id in ids]
        end_offsets = list(accumulate(map(len, pieces)))
        text = "".join(pieces)
        words = []
        for match in WORD_PATTERN.finditer(text):
            first_position = bisect_right(end_offsets, match.start())
            # The leading bytes of a multi-byte character decode to nothing by themselves.
            while first_position and not pieces[first_position - 1]:
                first_position -= 1
            last_position = bisect_right(end_offsets, match.end() - 1)
            positions = range(first_position, last_position + 1)
            words.append(Word(normalise_words(match[0]), match.span(), positions))
        return cls(ids, text, tuple(words))

    def get_text(self, first_word: Word, last_word: Word) -> str:
        """Return the text from the start of `first_word` to the end of `last_word`."""
        return self.text[first_word.characters[0] : last_word.characters[1]]

    def starts_sentence(self, word: Word) -> bool:
        """Return whether `word` follows a line break or a sentence's final punctuation."""
        return bool(_SENTENCE_START.search(self.text, endpos=word.characters[0]))

    def are_adjacent(self, first_word: Word, second_word: Word) -> bool:
        """Return whether only spaces, a hyphen or an apostrophe separate the two words."""
        separator = self.text[first_word.characters[1] : second_word.characters[0]]
        return not separator.strip(" ") or separator in (
            "-",
            "'",
            "\N{RIGHT SINGLE QUOTATION MARK}",
        )


@dataclass(frozen=True)
class CommonWords:
    """The normalised words that a model expects in unrelated prose, and so carry no fact."""

    anywhere: frozenset[str]
    """Words such as articles and prepositions."""
    at_sentence_start: frozenset[str]
    """Words such as "However" and "Does"."""

    @classmethod
    def estimate_from_model(cls, scorer: Scorer, encoder: Encoder) -> Self:
        prose = " ".join(read_lines(DATA_DIRECTORY / "anchors.txt")[::_PROSE_LINE_STRIDE])
        ids = encoder.encode_passage(prose).ids[: scorer.decoder.max_length]
        [is_plausible] = scorer.reduce_predictions(
            [Span(ids, 1)],
            lambda log_probs, _: torch.stack(
                [log_probs.exp() > _COMMON_PROBABILITY, log_probs.exp() > _OPENER_PROBABILITY], 1
            ),
        )
        ends_sentence = [scorer.decode_tokens([token_id]).endswith(".") for token_id in ids[:-1]]

        def decode_words(masks: Tensor, min_fraction: float) -> frozenset[str]:
            token_ids = (masks.sum(0) > min_fraction * len(masks)).nonzero()[:, 0].tolist()
            return frozenset(normalise_words(scorer.decode_tokens([id_])) for id_ in token_ids)

        return cls(
            decode_words(is_plausible[:, 0], _COMMON_POSITION_FRACTION),
            decode_words(is_plausible[torch.tensor(ends_sentence), 1], 0.5),
        )
