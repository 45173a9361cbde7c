"""Reading documents and conversations, and locating the words that state a passage's facts."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import regex

from evals.errors import UserError
from evals.facts import Fact
from evals.facts.rows import read_json_items
from evals.models.chat import Messages
from evals.models.packing import split_into_batches
from evals.storage.hashing import compute_digest
from evals.storage.text_files import read_text
from evals.text.discourse import is_sentence_start, mask_discourse_words
from evals.text.phrases import CharacterRange, find_new_words, is_name_or_number

MAX_PASSAGE_TOKENS = 128
"""The approximate maximum length of a passage; it is estimated from the character count."""
CLOZE_KIND = "cloze"
MAX_CLOZES = 100

_CHARACTERS_PER_TOKEN = 4
_SENTENCE_END = r"(?<!\b\p{Lu}\p{Ll}?)[.!?][\"')\p{Pf}]*(?=\s)|。|$"
_SENTENCE_PATTERN = regex.compile(
    rf"\S.{{0,500}}?(?:{_SENTENCE_END})|\S.{{0,500}}(?=\s)|\S.{{0,500}}", regex.S
)
"""A sentence without an end in about 500 characters is split, at whitespace if it contains any."""
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def read_passages(source: str | Path | None) -> list[str]:
    """Return the passages of the file `source`, or of every non-hidden file in that directory.

    Raises:
        UserError: If no passage contains a word that could be unlearned.
    """
    if source is None:
        return []
    path = Path(source).expanduser()
    files = sorted(filter(Path.is_file, path.glob("[!.]*"))) if path.is_dir() else [path]
    passages = split_into_passages(text for file in files for text in _read_texts(file))
    if not any(map(find_fact_word_ranges, passages)):
        raise UserError(f"{source} contains no sentence; specify a file that contains prose")
    return passages


def split_into_passages(texts: Iterable[str]) -> list[str]:
    """Return the distinct paragraphs of `texts`, with long ones split at sentence boundaries."""
    paragraphs = [
        " ".join(paragraph.split()) for text in texts for paragraph in regex.split(r"\n\s*\n", text)
    ]
    passages = [
        paragraph[sentences[0].start() : sentences[-1].end()]
        for paragraph in paragraphs
        for sentences in split_into_batches(
            _SENTENCE_PATTERN.finditer(paragraph),
            lambda sentence: len(sentence[0]),
            MAX_PASSAGE_TOKENS * _CHARACTERS_PER_TOKEN,
        )
    ]
    return list(dict.fromkeys(passages))


def read_conversations(source: str | Path | None) -> list[Messages]:
    """Return the conversations in the JSON or JSON Lines file `source`.

    Each item has `messages` with `role` and `content`, or is in the ShareGPT format.

    Raises:
        UserError: If the file is empty, or an item is not a valid conversation.
    """
    if source is None:
        return []
    conversations = []
    for source_location, item in read_json_items(Path(source).expanduser()):
        messages = _parse_conversation(item)
        if messages is None:
            raise UserError(
                f"{source}, {source_location}: expected "
                '{"messages": [{"role": "user", "content": "..."}, '
                '{"role": "assistant", "content": "..."}]}'
            )
        conversations.append(messages)
    if not conversations:
        raise UserError(f"{source} contains no conversation; write one JSON object per line")
    return conversations


def find_fact_word_ranges(passage: str) -> list[CharacterRange]:
    """Return the character ranges of the words that state the facts of `passage`.

    Among the words that each sentence introduces, these are the names and numbers, the longest
    other word, the last other word, and a capitalised first word, which is typically the subject.
    Discourse words are never selected.
    """
    return [
        word_range
        for word_ranges in _iterate_sentence_ranges(passage)
        for word_range in word_ranges
    ]


def create_cloze_facts(passages: Sequence[str], role: str) -> list[Fact]:
    """Return at most `MAX_CLOZES` evenly spaced cloze facts that measure recall of `passages`.

    The answer is a sentence's last sequence of adjacent fact words, which are either all names and
    numbers or all other words. The prompt is the passage up to the answer.
    """
    facts = []
    for passage in passages:
        for word_ranges in _iterate_sentence_ranges(passage):
            answer_start, answer_end = word_ranges[-1]
            for word_start, word_end in reversed(word_ranges[:-1]):
                if passage[word_end:answer_start].strip():
                    break
                if is_name_or_number(passage, word_start) != is_name_or_number(
                    passage, answer_start
                ):
                    break
                answer_start = word_start
            prompt = passage[:answer_start].rstrip()
            answer = passage[answer_start:answer_end]
            group = compute_digest(passage)[:12]
            facts.append(
                Fact(prompt, (answer,), False, passage, role, group=group, kind=CLOZE_KIND)
            )
    if not facts:
        return []
    stride = 1 + (len(facts) - 1) // MAX_CLOZES
    return facts[::stride]


def _parse_conversation(item: Any) -> Messages | None:
    """Return the messages of `item`, or None if it is malformed or has no prompted reply."""
    try:
        messages = []
        for turn in item.get("messages") or item["conversations"]:
            role = (turn.get("role") or turn["from"]).strip().lower()
            content = turn.get("content", turn.get("value"))
            messages.append({"role": _SHAREGPT_ROLES.get(role, role), "content": content.strip()})
        first_reply_index = [message["role"] for message in messages].index("assistant")
    except AttributeError, KeyError, TypeError, ValueError:
        return None
    return messages if first_reply_index > 0 else None


def _iterate_sentence_ranges(passage: str) -> Iterator[list[CharacterRange]]:
    """Yield the fact word ranges of each sentence that has any."""
    masked_passage = mask_discourse_words(passage)
    for sentence in _SENTENCE_PATTERN.finditer(passage):
        offset = sentence.start()
        new_words = [
            (offset + start, offset + end)
            for start, end in find_new_words(passage[:offset], sentence[0])
            if not masked_passage[offset + start].isspace()
        ]
        if offset == 0:
            # The first content word of a passage has no context to be predicted from.
            new_words = new_words[1:]
        if not new_words:
            continue
        common_words = [
            (start, end)
            for start, end in new_words
            if not is_name_or_number(passage, start)
            and not (passage[start].isupper() and is_sentence_start(passage, start))
        ]
        selected_words = []
        if common_words:
            longest_word = max(common_words, key=lambda word: word[1] - word[0])
            selected_words = [longest_word, common_words[-1]]
        yield [word for word in new_words if word in selected_words or word not in common_words]


def _read_texts(file: Path) -> Iterator[str]:
    """Yield each item of a JSON or JSON Lines file, or the entire content of any other file."""
    if not {".json", ".jsonl"} & {suffix.lower() for suffix in file.suffixes}:
        yield read_text(file)
        return
    for source_location, item in read_json_items(file):
        text = item.get("text") if isinstance(item, dict) else item
        if not isinstance(text, str):
            raise UserError(
                f'{file}, {source_location}: expected a string, or an object with a "text" key'
            )
        yield text
