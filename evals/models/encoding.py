"""Tokenisation of facts and texts into spans and probes, which mark the tokens to score."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from evals.errors import UserError
from evals.facts.table import QUESTION_TEMPLATE, Fact, join_prompt_and_answer
from evals.models.chat import ChatTemplate
from evals.models.chat import Messages as Messages
from evals.text.matching import WHOLE_WORDS
from evals.text.phrases import CharacterRange, find_fact_phrases, find_new_words

type TokenIds = tuple[int, ...]

DEFAULT_MAX_NEW_TOKENS = 10


@dataclass(frozen=True)
class Span:
    """A token sequence. The tokens from index `start` onwards are scored."""

    ids: TokenIds
    start: int
    fact_positions: TokenIds = ()
    """The indices of the tokens that state a fact, excluding "The" and words of the prompt."""
    selected_positions: TokenIds = ()
    """If not empty, the indices of the tokens to score, instead of all from `start` onwards."""
    phrase_starts: TokenIds = ()
    """The fact positions at which the answer's phrases begin, with the main phrase first."""

    @property
    def key_position(self) -> int:
        """The index of the first token that states the fact."""
        return (*self.phrase_starts, *self.fact_positions, self.start)[0]

    @property
    def scored_positions(self) -> Sequence[int]:
        return self.selected_positions or range(self.start, len(self.ids))

    @property
    def scored_ids(self) -> TokenIds:
        return tuple(self.ids[position] for position in self.scored_positions)

    def select_positions(self, positions: Sequence[int]) -> Span:
        """Return a span that scores only the ascending `positions` and ends at the last one."""
        ids = self.ids[: positions[-1] + 1]
        fact_positions = tuple(position for position in self.fact_positions if position < len(ids))
        phrase_starts = tuple(position for position in self.phrase_starts if position < len(ids))
        return Span(ids, positions[0], fact_positions, tuple(positions), phrase_starts)


@dataclass(frozen=True)
class Probe:
    """A prompt to continue greedily, with a span and a text for each accepted answer."""

    prompt_ids: TokenIds
    spans: tuple[Span, ...] = ()
    answers: tuple[str, ...] = ()
    max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS
    match_rule: str = WHOLE_WORDS
    """The key in `MATCH_RULES` of the rule that matches the continuation against `answers`."""
    stop_text: str = ""
    """If not empty, generation stops once the continuation contains this text."""
    stores_prediction: bool = False
    """Whether the reply stores the full log-probability vector at the key position."""

    @property
    def sequences(self) -> list[TokenIds]:
        """The prompt, followed by the token ids of each span."""
        return [self.prompt_ids, *(span.ids for span in self.spans)]

    @property
    def max_length(self) -> int:
        """The maximum sequence length that scoring or generation can reach."""
        return max(len(self.prompt_ids) + self.max_new_tokens, *map(len, self.sequences))


class Encoder:
    """Tokenises text in the model's training format, with its BOS token and chat template.

    Args:
        tokenizer: A Hugging Face fast tokenizer.
        add_bos: If False, omit the BOS token, as required for text that follows a memory pool.
        system_prompt: Replaces the chat template's default system prompt. It is ignored if the
            template rejects system messages.
    """

    def __init__(self, tokenizer: Any, *, add_bos: bool = True, system_prompt: str = "") -> None:
        self.tokenizer = tokenizer
        self._chat_template = ChatTemplate(tokenizer, add_bos=add_bos)
        uses_bos = tokenizer("a").input_ids[0] == tokenizer.bos_token_id
        self._bos_ids: TokenIds = (tokenizer.bos_token_id,) if add_bos and uses_bos else ()
        self._system_messages: Messages = []
        system_message = {"role": "system", "content": system_prompt}
        if system_prompt and self._chat_template.accepts_message(system_message):
            self._system_messages = [system_message]

    def tokenise_text(self, text: str) -> TokenIds:
        """Return the token ids of `text` without adding special tokens."""
        return tuple(self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def encode_passage(self, text: str) -> Span:
        """Return a span of `text` that scores every token except the first."""
        return Span(self._bos_ids + self.tokenise_text(text), start=1)

    def encode_passage_chunks(
        self, text: str, max_scored_tokens: int, fact_ranges: Iterable[CharacterRange] = ()
    ) -> list[Span]:
        """Split `text` into spans that each score at most `max_scored_tokens` tokens.

        `fact_ranges` are character ranges of `text`; their tokens become the `fact_positions`.
        """
        ids, get_token_index = self._tokenise_with_offsets(text, self._bos_ids)
        fact_positions = _find_token_positions(fact_ranges, get_token_index)
        spans = []
        for offset in range(0, len(ids) - 1, max_scored_tokens):
            last_position = offset + max_scored_tokens
            chunk_positions = tuple(
                position - offset
                for position in fact_positions
                if offset < position <= last_position
            )
            spans.append(Span(ids[offset : last_position + 1], 1, chunk_positions))
        return spans

    def encode_fact(self, fact: Fact) -> Probe:
        """Return the probe of `fact`: a question or a completion, depending on `is_question`."""
        if fact.is_question:
            return self.encode_question(fact.prompt, fact.answers)
        return self.encode_completion(fact.prompt, fact.answers)

    def encode_question(self, text: str, answers: tuple[str, ...] = ()) -> Probe:
        """Return a probe of `text` in the chat template, or else in `QUESTION_TEMPLATE`."""
        if not self.tokenizer.chat_template:
            return self.encode_completion(QUESTION_TEMPLATE.format(text), answers)
        return self.encode_chat_reply([{"role": "user", "content": text}], "", answers)

    def encode_completion(self, prompt: str, answers: tuple[str, ...] = ()) -> Probe:
        """Return a probe that continues `prompt` without a template."""
        return self._create_probe("", prompt, self._bos_ids, prompt, answers)

    def encode_chat_reply(
        self, messages: Messages, reply_prefix: str, answers: tuple[str, ...] = ()
    ) -> Probe:
        """Return a probe of the assistant turn after `messages`, prefilled with `reply_prefix`.

        The prefix and the answers follow any reasoning block, which is empty.
        """
        query_text = f"{messages[-1]['content']} {reply_prefix}"
        system_messages = [] if messages[0]["role"] == "system" else self._system_messages
        chat_text = self._chat_template.render_reply_prompt([*system_messages, *messages])
        return self._create_probe(chat_text, reply_prefix, (), query_text, answers)

    def append_end_token(self, span: Span) -> Span:
        """Return `span` followed by the model's end-of-turn or end-of-text token."""
        return replace(span, ids=span.ids + self._end_ids)

    @cached_property
    def _end_ids(self) -> TokenIds:
        """The first control token after a reply in the chat template, else any EOS token."""
        if self.tokenizer.chat_template:
            added_tokens = self.tokenizer.added_tokens_decoder
            for token_id in self.tokenise_text(self._chat_template.render_reply_suffix()):
                if token_id in added_tokens and added_tokens[token_id].content.strip():
                    return (token_id,)
        return () if self.tokenizer.eos_token_id is None else (self.tokenizer.eos_token_id,)

    def encode_conversation(self, messages: Messages) -> Span:
        """Return a span of `messages` that is scored from the assistant's first answer onwards."""
        text, answer_offset = self._chat_template.render_conversation(messages)
        ids, get_token_index = self._tokenise_with_offsets(text, ())
        return Span(ids, start=get_token_index(answer_offset))

    def _create_probe(
        self,
        chat_text: str,
        prefix: str,
        bos_ids: TokenIds,
        query_text: str,
        answers: tuple[str, ...],
    ) -> Probe:
        """Return a probe of the rendered `chat_text`, if any, followed by the plain text `prefix`.

        Answer words that occur in `query_text` are not fact positions.
        """
        prefix = prefix.rstrip(" ")
        # A trailing space belongs to the answer's first token.
        prompt = (chat_text + prefix).rstrip(" ")

        def create_span(answer: str) -> Span:
            text = chat_text + (join_prompt_and_answer(prefix, answer) if prefix else answer)
            return self._create_span(prompt, text, bos_ids, query_text, answer)

        spans = tuple(map(create_span, answers))
        # Allow enough tokens for the longest answer after a short preamble.
        max_new_tokens = max(
            [DEFAULT_MAX_NEW_TOKENS, *(4 + len(span.scored_ids) for span in spans)]
        )
        return Probe(bos_ids + self.tokenise_text(prompt), spans, answers, max_new_tokens)

    def _create_span(
        self, prompt: str, full_text: str, bos_ids: TokenIds, query_text: str, answer: str
    ) -> Span:
        """Tokenise `full_text`, which starts with `prompt` and ends with `answer`, as one text.

        The answer's tokens depend on the preceding text.
        """
        ids, get_token_index = self._tokenise_with_offsets(full_text, bos_ids)
        answer_offset = len(full_text) - len(answer)
        fact_ranges = [
            (answer_offset + start, answer_offset + end)
            for start, end in find_new_words(query_text, answer)
        ]
        phrase_starts = tuple(
            get_token_index(answer_offset + start)
            for start, _ in find_fact_phrases(query_text, answer)
        )
        span = Span(
            ids,
            start=get_token_index(len(prompt)),
            fact_positions=_find_token_positions(fact_ranges, get_token_index),
            phrase_starts=phrase_starts,
        )
        if not 0 < span.start <= span.key_position < len(ids):
            raise UserError(
                f"'{prompt}' and its answer '{answer}' do not split into separate tokens; "
                "use a longer prompt"
            )
        return span

    def _tokenise_with_offsets(
        self, text: str, bos_ids: TokenIds
    ) -> tuple[TokenIds, Callable[[int], int]]:
        """Return the token ids and a function from a character offset to its first token index."""
        encoding = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        end_offsets = [end for _, end in encoding.offset_mapping]
        ids = bos_ids + tuple(encoding.input_ids)
        return ids, lambda offset: len(bos_ids) + bisect_right(end_offsets, offset)


def _find_token_positions(
    character_ranges: Iterable[CharacterRange], get_token_index: Callable[[int], int]
) -> TokenIds:
    """Return the sorted indices of the tokens that overlap any of `character_ranges`."""
    positions: set[int] = set()
    for start, end in character_ranges:
        positions.update(range(get_token_index(start), get_token_index(end - 1) + 1))
    return tuple(sorted(positions))
