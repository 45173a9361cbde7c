"""Rules that decide whether a text contains an answer: whole-word and published substring rules."""

import string
import unicodedata
from collections.abc import Callable, Iterable
from functools import lru_cache

import regex

WHOLE_WORDS = "whole-words"
NORMALISED_SUBSTRING = "normalised-substring"
"""The eviction paper's rule: a substring match in lower case, without ASCII punctuation."""
EXACT_SUBSTRING = "exact-substring"
"""MemoryLLM's rule: a case-sensitive substring match."""

UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
WORD_PATTERN = regex.compile(
    # Each character of an unspaced script is a word. So is each symbol: "C" is not "C++".
    rf"[{UNSPACED_SCRIPTS}\p{{S}}#]"
    # A number includes its sign and decimal point, so "5" matches neither "-5" nor "5.2".
    rf"|(?:(?<!\S)-(?=\d))?(?:[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED_SCRIPTS}]]|(?<=\d)[.,](?=\d))+",
    regex.V1,
)
_THOUSANDS_SEPARATOR = regex.compile(r"(?<=\d),(?=\d{3}(?!\d))")
# An upper-case "A" is not treated as an article, so "A minor" does not match "C minor".
_LEADING_ARTICLE = regex.compile(r"^(?:(?i:the|an)|a)\s+(?=\W*\w)")
_END_MARKER = regex.compile(r"</s>|<\|end_of_text\|>|<\|eot_id\|>")


@lru_cache(maxsize=1 << 14)
def normalise_words(text: str) -> str:
    """Return the case-folded words of `text` without punctuation, each surrounded by spaces."""
    folded_text = _THOUSANDS_SEPARATOR.sub("", unicodedata.normalize("NFKC", text).casefold())
    return f" {' '.join(WORD_PATTERN.findall(folded_text))} "


FUNCTION_WORDS = normalise_words(
    "a an the of in on at to by for from with as and or is are was were be been has have had "
    "it its he his she her they their this that"
)


def extract_content_words(text: str) -> set[str]:
    """Return the normalised words of `text` that are not in `FUNCTION_WORDS`."""
    return set(normalise_words(text).split()) - set(FUNCTION_WORDS.split())


def contains_answer(text: str, answers: Iterable[str]) -> bool:
    """Return whether `text` contains an answer as consecutive words, ignoring a leading article."""
    return any(_normalise_answer(answer) in normalise_words(text) for answer in answers)


def find_answer_position(text: str, answers: Iterable[str]) -> float | None:
    """Return the offset of the first answer as a fraction of the normalised `text`, or None."""
    normalised_text = normalise_words(text)
    offsets = (normalised_text.find(_normalise_answer(answer)) for answer in answers)
    return min((offset / len(normalised_text) for offset in offsets if offset >= 0), default=None)


def _normalise_answer(answer: str) -> str:
    return normalise_words(_LEADING_ARTICLE.sub("", answer))


def _normalise_characters(text: str) -> str:
    """Lower-case `text`, remove end markers and ASCII punctuation, and collapse whitespace."""
    lower_case_text = _END_MARKER.sub("", text).lower()
    return " ".join(lower_case_text.translate(str.maketrans("", "", string.punctuation)).split())


def _contains_normalised_substring(text: str, answers: Iterable[str]) -> bool:
    normalised_text = _normalise_characters(text)
    normalised_answers = map(_normalise_characters, answers)
    return any(answer in normalised_text for answer in normalised_answers if answer)


def _contains_exact_substring(text: str, answers: Iterable[str]) -> bool:
    return any(answer.strip() in text for answer in answers)


MATCH_RULES: dict[str, Callable[[str, Iterable[str]], bool]] = {
    WHOLE_WORDS: contains_answer,
    NORMALISED_SUBSTRING: _contains_normalised_substring,
    EXACT_SUBSTRING: _contains_exact_substring,
}


def is_match_final(text: str, answers: Iterable[str], rule: str = WHOLE_WORDS) -> bool:
    """Return whether `text` matches an answer under `rule` for every possible continuation.

    "Paris," is a final match for "Paris". "Paris" is not, because it can become "Parisian".
    """
    if text.endswith("\N{REPLACEMENT CHARACTER}"):  # The last UTF-8 sequence is incomplete.
        return False
    # Only a digit can extend every kind of word, including "1,".
    return all(MATCH_RULES[rule](text + suffix, answers) for suffix in ("", "0"))
