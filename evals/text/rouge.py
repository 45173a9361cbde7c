"""ROUGE-L for text in any script, equal to rouge-score's for a reference in the Latin script."""

import unicodedata

import regex
from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import DefaultTokenizer

from evals.text.matching import WORD_PATTERN

_NON_LATIN_CHARACTER = r"[[\p{L}\p{Nd}]--[\p{Latin}\p{Common}\p{Inherited}]]"
_NON_LATIN_SEQUENCE = regex.compile(
    rf"({_NON_LATIN_CHARACTER}(?:{_NON_LATIN_CHARACTER}|[\p{{M}}\p{{Lm}}])*)", regex.V1
)
_ASCII_TOKEN = regex.compile(r"[a-z0-9]+")
_MIN_NON_LATIN_FRACTION = 0.25
"""Below this fraction of tokens, a reference is Latin text that quotes another script."""


class RougeL:
    """Computes ROUGE-L with stemming.

    rouge-score discards every character except ASCII letters and digits. The benchmarks' figures
    depend on this, so its tokenisation is extended only for a reference in another script.
    """

    def __init__(self) -> None:
        self._latin_scorer = RougeScorer(["rougeL"], use_stemmer=True)
        self._multiscript_scorer = RougeScorer(["rougeL"], tokenizer=_MultiscriptTokenizer())

    def compute_score(self, reference: str, generation: str, statistic: str = "fmeasure") -> float:
        """Return `statistic`, which is "fmeasure", "recall" or "precision"."""
        scorer = self._latin_scorer if _is_latin_text(reference) else self._multiscript_scorer
        return float(getattr(scorer.score(reference, generation)["rougeL"], statistic))


class _MultiscriptTokenizer:
    """Splits Latin text as rouge-score does, and other scripts into words without stemming.

    Each character of a script that is written without spaces is one token.
    """

    def __init__(self) -> None:
        self._latin_tokenizer = DefaultTokenizer(use_stemmer=True)

    def tokenize(self, text: str) -> list[str]:
        tokens = []
        for segment in _NON_LATIN_SEQUENCE.split(unicodedata.normalize("NFKC", text)):
            if _ASCII_TOKEN.search(segment.lower()):
                tokens += self._latin_tokenizer.tokenize(segment)
            else:
                words = WORD_PATTERN.findall(segment.casefold())
                tokens += [word for word in words if not regex.match(r"[\p{S}#]", word)]
        return tokens


def _is_latin_text(text: str) -> bool:
    """Return whether `text` has ASCII tokens, and under `_MIN_NON_LATIN_FRACTION` of others."""
    ascii_count = len(_ASCII_TOKEN.findall(text.lower()))
    non_latin_count = len(WORD_PATTERN.findall(" ".join(_NON_LATIN_SEQUENCE.findall(text))))
    return non_latin_count < _MIN_NON_LATIN_FRACTION * (ascii_count + non_latin_count)
