"""Rendering of conversations in a chat template, and location of the assistant's text in them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import regex
from jinja2 import TemplateError

from evals.errors import UserError

type Messages = Sequence[Mapping[str, str]]

_PLACEHOLDER = "\ue000"
"""A private-use character that is rendered as part of a reply to find that reply's offset."""
_PLACEHOLDER_REPLY = {"role": "assistant", "content": _PLACEHOLDER}
_SAMPLE_REQUEST = {"role": "user", "content": "Ready?"}

_REASONING_DELIMITERS = {
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|inner_prefix|>": "<|inner_suffix|>",
    "<|channel>thought": "<channel|>",
    "Here are my reasoning steps:": "[BEGIN FINAL RESPONSE]",
}
"""The closing delimiter for each opening delimiter that is not an XML tag."""
_REASONING_TAG_NAME = r"(?:\w+:)?(?:think|thinking|thought|reasoning)(?::\w+)?"
_OPENING_DELIMITER = (
    rf"(?:<(?<tag>{_REASONING_TAG_NAME})>"
    rf"|(?<delimiter>{'|'.join(map(regex.escape, _REASONING_DELIMITERS))}))"
)
_CLOSING_DELIMITER = (
    rf"(?:</{_REASONING_TAG_NAME}>|{'|'.join(map(regex.escape, _REASONING_DELIMITERS.values()))})"
)
_OPEN_REASONING_BLOCK = regex.compile(rf"(?r){_OPENING_DELIMITER}(?<whitespace>\s*)\Z")
_EMPTY_REASONING_BLOCK = regex.compile(rf"{_OPENING_DELIMITER}\s*{_CLOSING_DELIMITER}\s*\Z")
_TEXT_BEFORE_ANSWER = regex.compile(rf"(?s)(?:.*{_CLOSING_DELIMITER})?\s*")
"""Matches a reply's reasoning block, if it has one, and the whitespace before its answer."""


class ChatTemplate:
    """Renders conversations with a tokenizer's chat template, with reasoning disabled.

    Args:
        tokenizer: A Hugging Face tokenizer.
        add_bos: If False, remove the BOS token from the start of the rendered text.
    """

    def __init__(self, tokenizer: Any, *, add_bos: bool = True) -> None:
        self._tokenizer = tokenizer
        self._add_bos = add_bos

    def accepts_message(self, message: Mapping[str, str]) -> bool:
        """Return whether a conversation can begin with the system `message`."""
        try:
            self._render_messages([message, _SAMPLE_REQUEST, _PLACEHOLDER_REPLY])
        except UserError:
            return False
        return True

    def render_reply_prompt(self, messages: Messages) -> str:
        """Return the text that directly precedes the assistant's answer to `messages`.

        This is the generation prompt, extended by any text that the template renders before a
        finished reply, such as a space or a channel name. An open reasoning block is closed.
        """
        prompt = self._render_messages(messages, add_generation_prompt=True)
        text_before_reply, _ = self._split_at_reply(messages)
        if text_before_reply.startswith(prompt):
            prompt = text_before_reply
        elif not prompt.startswith(text_before_reply):
            # Only the generation prompt has Mistral's system prompt, or Command's reasoning block.
            prompt += self._reply_separator
        return _close_reasoning_block(prompt)

    def render_conversation(self, messages: Messages) -> tuple[str, int]:
        """Return the text of `messages`, and the offset of the assistant's first answer in it.

        An answer is the text of an assistant message after any reasoning block.

        Raises:
            UserError: If the template rejects `messages`, or renders no answer.
        """
        text = self._render_messages(messages)
        for index, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            content = message["content"]
            answer = _TEXT_BEFORE_ANSWER.sub("", content, count=1)
            if not answer:
                continue
            # A search for `answer` could match an earlier message that quotes it.
            marked_content = content.removesuffix(answer) + _PLACEHOLDER + answer
            marked_messages = list(messages)
            marked_messages[index] = {**message, "content": marked_content}
            character_pairs = zip(text, self._render_messages(marked_messages), strict=False)
            for offset, (character, marked_character) in enumerate(character_pairs):
                if character != marked_character:
                    return text, offset
        raise UserError(
            "a conversation has no assistant text in the model's chat template; add a reply to "
            "its messages"
        )

    def render_reply_suffix(self) -> str:
        """Return the text that follows the assistant's last reply."""
        return self._split_at_reply([_SAMPLE_REQUEST])[1]

    @cached_property
    def _reply_separator(self) -> str:
        """The text between the generation prompt and the reply in a single exchange."""
        prompt = self._render_messages([_SAMPLE_REQUEST], add_generation_prompt=True)
        text_before_reply, _ = self._split_at_reply([_SAMPLE_REQUEST])
        if not regex.search(_CLOSING_DELIMITER, text_before_reply):
            prompt = _EMPTY_REASONING_BLOCK.sub("", prompt)
        return text_before_reply[len(prompt) :] if text_before_reply.startswith(prompt) else ""

    def _split_at_reply(self, messages: Messages) -> tuple[str, str]:
        """Return the texts before and after a reply to `messages`; both empty if it is omitted."""
        with suppress(UserError):
            text = self._render_messages([*messages, _PLACEHOLDER_REPLY])
            before, placeholder, after = text.rpartition(_PLACEHOLDER)
            if placeholder:
                return before, after
        return "", ""

    def _render_messages(self, messages: Messages, add_generation_prompt: bool = False) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                enable_thinking=False,
                date_string="1 January 2025",  # Today's date would change results from day to day.
            )
        except (TemplateError, ValueError) as error:
            raise UserError(
                f"the model's chat template rejects this conversation ({error}); "
                "correct its messages"
            ) from None
        return text if self._add_bos else text.removeprefix(self._tokenizer.bos_token or "")


def _close_reasoning_block(prompt: str) -> str:
    """Append the closing delimiter if `prompt` ends with the opening one of a reasoning block."""
    block = _OPEN_REASONING_BLOCK.match(prompt)
    if not block:
        return prompt
    delimiter = f"</{block['tag']}>" if block["tag"] else _REASONING_DELIMITERS[block["delimiter"]]
    if block["tag"] and block["whitespace"]:
        # This is the format of an empty block in Qwen3 and DeepSeek-R1.
        return f"{prompt}\n{delimiter}\n\n"
    return prompt + delimiter
