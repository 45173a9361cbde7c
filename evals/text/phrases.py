"""Heuristics that find the phrases of an answer that state its fact."""

import regex

from evals.text.discourse import NAME_ABBREVIATION, is_sentence_start, mask_discourse_words
from evals.text.matching import FUNCTION_WORDS, WORD_PATTERN, normalise_words

type CharacterRange = tuple[int, int]
"""The start offset and the exclusive end offset of a substring."""

_MAX_SHORT_ANSWER_WORDS = 5
_MAX_PHRASES = 4
_CLAUSE_PATTERN = regex.compile(r"^(?:He|She|It|They) \p{Ll}| \p{Ll}.*[.!]$| (?:is|are|was|were) ")
"""Matches a leading pronoun, a lower-case word before final punctuation, or a copula."""
_PERIOD_AFTER_INITIAL = regex.compile(rf"(?<={NAME_ABBREVIATION})\. ?")
_NAME_PATTERN = regex.compile(
    r"\p{Lu}[\p{L}\d-]*(?: (?:(?:of|the|de|da|van|von) ){0,2}\p{Lu}[\p{L}\d-]*)*"
)
_LEADING_FUNCTION_WORDS = regex.compile(
    r"^(?:(?:[Tt]he|An?|In|On|At|As|If|It|Is|Did|Does|What|Who|Which|Where|When|Why|How)\b ?)+"
)
_CASED_WORD = regex.compile(r"[\p{L}\p{M}\d]+")
_NAME_EVIDENCE = regex.compile(
    r"[\p{L}\p{M}]+[\p{Lu}\d]"  # "NASA", "McCoy" or "B12".
    rf"|{NAME_ABBREVIATION}\."
    r"|[\p{L}\p{M}]+(?:-| (?:(?:de|da|van|von) )?)\p{Lu}[\p{L}.]"  # A further capitalised word.
    r"|[\p{L}\p{M}]+(?:['\p{Pf}]s\b|[\"\p{Pf}](?!\w))"  # A possessive or a quoted title.
)
"""Matches at a capitalised word that is a name even at the start of a sentence."""
_SUBJECT_QUESTION = regex.compile(r"\bWho (\w+)[^.?]*\?\s*$")


def find_new_words(context: str, text: str) -> list[CharacterRange]:
    """Return the ranges of the content words of `text` that do not occur in `context`.

    Discourse words are included only if there is no other, as in "Yes, it is". If there is no new
    word at all, return the ranges of all words.
    """
    words = list(WORD_PATTERN.finditer(text))
    excluded_words = FUNCTION_WORDS + normalise_words(context)
    new_words = [
        word
        for word in words
        if word[0][-1].isalnum() and normalise_words(word[0]) not in excluded_words
    ]
    masked_text = mask_discourse_words(text, is_prose=is_sentence(text))
    fact_words = [word for word in new_words if not masked_text[word.start()].isspace()]
    return [word.span() for word in fact_words or new_words or words]


def is_name_or_number(text: str, start: int) -> bool:
    """Return whether the word at offset `start` begins with a digit or is capitalised as a name.

    The first word of a sentence is capitalised in any case. It is a name only if it matches
    `_NAME_EVIDENCE`, or is also capitalised inside a sentence of `text`.
    """
    if not text[start].isupper():
        return text[start].isdigit()
    if not is_sentence_start(text, start) or _NAME_EVIDENCE.match(text, start):
        return True
    word = _CASED_WORD.match(text, start)
    return word is not None and any(
        other[0] == word[0] and not is_sentence_start(text, other.start())
        for other in _CASED_WORD.finditer(text)
    )


def extract_names(text: str) -> list[str]:
    """Return the candidate names of `text`: its capitalised word sequences.

    Discourse words and leading function words are removed. Any other first word of a sentence
    remains a candidate, because a prompt typically begins with its subject.
    """
    matches = _NAME_PATTERN.findall(mask_discourse_words(text))
    names = (_LEADING_FUNCTION_WORDS.sub("", match) for match in matches)
    return [name for name in names if name]


def find_longest_name(text: str) -> str:
    """Return the longest candidate name in `text`, or an empty string if it has none."""
    return max(extract_names(text), key=len, default="")


def is_sentence(answer: str) -> bool:
    """Return whether `answer` is a sentence, in which only some phrases state the fact."""
    word_count = len(answer.split())
    if word_count > _MAX_SHORT_ANSWER_WORDS:
        return True
    return word_count > 2 and bool(_CLAUSE_PATTERN.search(answer))


def find_fact_phrases(prompt: str, answer: str) -> list[CharacterRange]:
    """Return the ranges of the phrases of `answer` that state the fact, main phrase first.

    A phrase is a sequence of adjacent new words. For a short answer, only the first is returned.
    In a sentence, the main phrase is the first name or number ("It was written by Tolkien") or, if
    there is none, the last phrase ("She keeps bees"). The sentence's first phrase follows, and then
    the remaining names or, if there are none, the remaining phrases from last to first.
    """
    words = find_new_words(prompt, answer)
    name_offsets = {start for start, _ in words if is_name_or_number(answer, start)}
    if _is_first_word_name(prompt, answer):
        name_offsets.add(0)
    phrases = _merge_adjacent_words(answer, words, name_offsets)
    if not is_sentence(answer):
        return phrases[:1]
    name_phrases = [phrase for phrase in phrases if phrase[0] in name_offsets]
    ranked_phrases = name_phrases or phrases[::-1]
    unique_phrases = dict.fromkeys([*ranked_phrases[:1], *phrases[:1], *ranked_phrases])
    return list(unique_phrases)[:_MAX_PHRASES]


def extract_main_phrases(prompt: str, answers: tuple[str, ...]) -> tuple[str, ...]:
    """Return `answers` with each sentence replaced by its main phrase, without initials."""

    def extract_main_phrase(answer: str) -> str:
        start, end = find_fact_phrases(prompt, answer)[0]
        return str(_PERIOD_AFTER_INITIAL.split(answer[start:end])[-1])

    return tuple(
        extract_main_phrase(answer) if is_sentence(answer) else answer for answer in answers
    )


def _is_first_word_name(prompt: str, answer: str) -> bool:
    """Return whether `prompt` shows that the capitalised first word of `answer` is a name.

    Either `answer` continues a sentence ("It was written by"), or its first word replaces the
    pronoun of a question ("Who wrote it?", "Tolkien wrote the book").
    """
    if not answer[:1].isupper():
        return False
    if question := _SUBJECT_QUESTION.search(prompt):
        return answer.split()[1:2] in ([question[1]], ["is"], ["was"])
    return any(f" {word} " in FUNCTION_WORDS for word in prompt.split()[-1:])


def _merge_adjacent_words(
    text: str, words: list[CharacterRange], name_offsets: set[int]
) -> list[CharacterRange]:
    """Merge `words` that are separated only by whitespace or the period after an initial.

    A name or a number, which starts at one of `name_offsets`, is never merged with another word.
    """
    phrases: list[CharacterRange] = []
    for start, end in words:
        if phrases:
            previous_start, previous_end = phrases[-1]
            is_same_kind = (start in name_offsets) == (previous_start in name_offsets)
            if is_same_kind and (
                text[previous_end:start].isspace()
                or _PERIOD_AFTER_INITIAL.fullmatch(text, previous_end, start)
            ):
                phrases[-1] = (previous_start, end)
                continue
        phrases.append((start, end))
    return phrases
