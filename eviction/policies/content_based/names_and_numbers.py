"""The `names-and-numbers` policy and its spelling-based token importance."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor

from evals.config.registry import require_condition
from evals.text.matching import FUNCTION_WORDS, WORD_PATTERN, normalise_words
from eviction.policy import Policy
from eviction.view import PoolView

_CONNECTOR_IMPORTANCE = 0.8
"""The importance of a token between two names."""
_REPEATED_NAME_IMPORTANCE = 0.5
_CONTENT_WORD_IMPORTANCE = 0.4
_MAX_CONNECTOR_TOKENS = 2
_UNSCORED = -1
"""The state of a row whose importance has not been computed."""


@dataclass
class NamesAndNumbers(Policy):
    """Reduce each passage to its names and numbers as it ages, and then evict it.

    Names and numbers are a third of the tokens in prose and contain most answers. Their rows
    encode the context that they attended to, so they remain retrievable after it is evicted.
    """

    lasts: float = 4.0
    """The age that lowers a score by 1 (from a name to a function word), in pool capacities."""
    tokens: float = 400.0
    """The position in the passage that lowers a score by 1, in tokens."""

    def __post_init__(self) -> None:
        require_condition(
            0 < self.lasts < 1e9,
            f"names-and-numbers:lasts must be greater than 0 and less than 1e9, not {self.lasts}",
        )
        require_condition(
            self.tokens > 0, f"names-and-numbers:tokens must be greater than 0, not {self.tokens}"
        )

    def score(self, pool: PoolView) -> Tensor:
        importance = pool.state("worth", new_rows=_UNSCORED)
        importance.masked_fill_((pool.write_id < 0) | (pool.token_id < 0), 0)
        # A write is scored before its first eviction, while each token still has its context.
        for write_id in pool.write_id[importance == _UNSCORED].unique().tolist():
            write_mask = (pool.write_id == write_id) & (importance == _UNSCORED)
            positions, token_indices = pool.position[write_mask].unique(return_inverse=True)
            token_ids = positions.scatter(0, token_indices, pool.token_id[write_mask])
            token_importance = compute_token_importance(pool.spelled(token_ids))
            importance[write_mask] = importance.new_tensor(token_importance)[token_indices]
        return importance - pool.position / self.tokens - pool.age / (self.lasts * pool.capacity)


def compute_token_importance(tokens: Sequence[str]) -> list[float]:
    """Return an importance in [0, 1] for each of the decoded `tokens` of one passage."""
    text = "".join(tokens)
    offsets = [0, *accumulate(map(len, tokens))]
    importance = [0.0] * len(tokens)
    seen_words: set[str] = set()
    for match in WORD_PATTERN.finditer(text):
        word = match[0]
        # A word includes its leading space, and tokens that encode only part of its first letter.
        has_leading_space = text[match.start() - 1 : match.start()] == " "
        start_offset = match.start() - 1 if has_leading_space else match.start()
        start_index = bisect_left(offsets, offsets[bisect_right(offsets, start_offset) - 1])
        end_index = bisect_right(offsets, match.end() - 1)
        word_importance = _compute_word_importance(word, is_repeated=word in seen_words)
        for index in range(start_index, end_index):
            importance[index] = max(importance[index], word_importance)
        seen_words.add(word)

    is_name = [value > _CONTENT_WORD_IMPORTANCE for value in importance]
    for index, token in enumerate(tokens[1:], 1):
        # Examples of connectors are "of" in "Bank of England" and the comma in a date.
        precedes_name = any(is_name[index + 1 : index + 1 + _MAX_CONNECTOR_TOKENS])
        is_connector = is_name[index - 1] and not is_name[index] and precedes_name
        if is_connector and token.strip(" ") not in ".\n":
            importance[index] = _CONNECTOR_IMPORTANCE
    return importance


def _compute_word_importance(word: str, is_repeated: bool) -> float:
    if normalise_words(word) in FUNCTION_WORDS:
        return 0
    if word[0].isupper() or any(map(str.isdigit, word)):
        return _REPEATED_NAME_IMPORTANCE if is_repeated else 1
    return _CONTENT_WORD_IMPORTANCE
