"""The position of a reply in a chat template. The templates imitate those of public models."""

import copy
import json

import pytest

from evals import UserError
from evals.models.encoding import Encoder
from tests.conftest import get_tiny_tokenizer

CONTROL_TOKENS = ["<|turn|>", "<|end|>", "<|return|>", "[INST]", "[/INST]"]


def create_template(reply="{{ m.content }}<|end|>\n", generation_prompt="\n", check=""):
    """Return a template with role headers. `reply` renders an assistant message `m`."""
    return (
        check + "{% for m in messages %}<|turn|>{{ m.role }}{% if m.role == 'assistant' %}"
        + reply
        + "{% else %}{{ '\n' + m.content | trim }}<|end|>{{ '\n' }}{% endif %}{% endfor %}"
        + "{% if add_generation_prompt %}<|turn|>assistant" + generation_prompt + "{% endif %}"
    )  # fmt: skip


def create_mistral_template(separator):
    """Return a template that renders the system prompt only in a final user message."""
    return (
        "<s>{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}[/INST]{% else %}" + separator + "{{ m.content }}</s>{% endif %}"
        "{% endfor %}"
    )


NEWLINE = "{{ '\n' }}"
ANSWER = "{{ m.content.split('</think>')[-1] | trim }}<|end|>" + NEWLINE
EMPTY_BLOCK = "<think>\n\n</think>\n\n"
LAST_TURN_BLOCK = NEWLINE + "{% if loop.last %}" + EMPTY_BLOCK + "{% endif %}" + ANSWER
COMMAND_BLOCK = "<|START_THINKING|><|END_THINKING|>"
TEMPLATES = {
    "llama-3": create_template(NEWLINE * 2 + "{{ m.content | trim }}<|end|>", NEWLINE * 2),
    "gemma": create_template(
        NEWLINE + ANSWER,
        NEWLINE,
        "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}",
    ),
    "gemma-4": create_template(NEWLINE + ANSWER, "\n<|channel>thought\n<channel|>"),
    "qwen3": create_template(
        LAST_TURN_BLOCK, NEWLINE + "{% if enable_thinking is false %}" + EMPTY_BLOCK + "{% endif %}"
    ),
    "qwen3-thinking": create_template(LAST_TURN_BLOCK, "\n<think>\n"),
    "deepseek-r1": create_template(ANSWER, "<think>\n"),
    "gpt-oss": create_template("<|channel|>final<|message|>{{ m.content }}<|return|>", ""),
    "command": create_template("<|START_RESPONSE|>" + ANSWER, COMMAND_BLOCK),
    "mistral-nemo": create_mistral_template(""),
    "mistral-v3": create_mistral_template(" "),
}
# The text between the last user message and the answer, and the end token.
EXPECTED_FORMATS = {
    "llama-3": ("<|end|>\n<|turn|>assistant\n\n", "<|end|>"),
    "gemma": ("<|end|>\n<|turn|>assistant\n", "<|end|>"),
    "gemma-4": ("<|end|>\n<|turn|>assistant\n<|channel>thought\n<channel|>", "<|end|>"),
    "qwen3": ("<|end|>\n<|turn|>assistant\n" + EMPTY_BLOCK, "<|end|>"),
    "qwen3-thinking": ("<|end|>\n<|turn|>assistant\n" + EMPTY_BLOCK, "<|end|>"),
    "deepseek-r1": ("<|end|>\n<|turn|>assistant" + EMPTY_BLOCK, "<|end|>"),
    "gpt-oss": ("<|end|>\n<|turn|>assistant<|channel|>final<|message|>", "<|return|>"),
    "command": (f"<|end|>\n<|turn|>assistant{COMMAND_BLOCK}<|START_RESPONSE|>", "<|end|>"),
    "mistral-nemo": ("[/INST]", "</s>"),
    "mistral-v3": ("[/INST] ", "</s>"),
}


def create_encoder(template, **options):
    tokenizer = copy.deepcopy(get_tiny_tokenizer())
    tokenizer.add_tokens(CONTROL_TOKENS, special_tokens=True)
    tokenizer.chat_template = template
    return Encoder(tokenizer, **options)


def create_messages(*contents):
    roles = ("user", "assistant")
    return [{"role": roles[index % 2], "content": text} for index, text in enumerate(contents)]


@pytest.mark.parametrize("system_prompt", ["", "Be brief."])
@pytest.mark.parametrize("name", TEMPLATES)
def test_answer_is_scored_at_the_start_of_the_reply(name, system_prompt):
    encoder = create_encoder(TEMPLATES[name], system_prompt=system_prompt)
    separator, end_token = EXPECTED_FORMATS[name]
    probe = encoder.encode_question("What fell?", ("the rain",))
    [span] = probe.spans
    text = encoder.tokenizer.decode(encoder.append_end_token(span).ids)
    assert text.endswith(f"What fell?{separator}the rain{end_token}")
    assert ("Be brief." in text) == (bool(system_prompt) and name != "gemma")
    assert span.ids[: span.start] == probe.prompt_ids
    expected_answer = " the rain" if name == "mistral-v3" else "the rain"
    assert encoder.tokenizer.decode(span.scored_ids) == expected_answer


@pytest.mark.parametrize("name", TEMPLATES)
def test_reply_prefix_follows_the_reasoning_block(name):
    encoder = create_encoder(TEMPLATES[name])
    messages = create_messages("Hello", "Hi", "What fell?")
    probe = encoder.encode_chat_reply(messages, "It was ", ("the rain",))
    [span] = probe.spans
    separator, _ = EXPECTED_FORMATS[name]
    assert encoder.tokenizer.decode(probe.prompt_ids).endswith(f"What fell?{separator}It was")
    assert span.ids[: span.start] == probe.prompt_ids
    assert encoder.tokenizer.decode(span.scored_ids) == " the rain"


@pytest.mark.parametrize(
    ("opening_text", "expected"),
    [
        ("<think>", "<think></think>"),
        ("<seed:think>", "<seed:think></seed:think>"),
        ("<reasoning>\n", "<reasoning>\n\n</reasoning>\n\n"),
        ("[THINK]", "[THINK][/THINK]"),
        ("<|START_THINKING|>", "<|START_THINKING|><|END_THINKING|>"),
        ("<|channel>thought\n", "<|channel>thought\n<channel|>"),
        ("<think></think>", "<think></think>"),
        ("</think>", "</think>"),
    ],
)
def test_open_reasoning_block_is_closed_with_its_own_delimiter(opening_text, expected):
    encoder = create_encoder(create_template(ANSWER, opening_text))
    [span] = encoder.encode_question("Who?", ("Ann",)).spans
    assert encoder.tokenizer.decode(span.ids).endswith(f"<|turn|>assistant{expected}Ann")


def test_delimiter_in_a_message_opens_no_reasoning_block():
    encoder = create_encoder(TEMPLATES["mistral-nemo"])
    [span] = encoder.encode_question("Explain <think>", ("A tag",)).spans
    assert encoder.tokenizer.decode(span.ids) == "<s>[INST]Explain <think>[/INST]A tag"


@pytest.mark.parametrize("reasoning", ["", "<think>\nThe rain, surely.\n</think>\n\n"])
@pytest.mark.parametrize("later_turns", [(), ("Really?", "Yes.")])
@pytest.mark.parametrize("name", TEMPLATES)
def test_conversation_is_scored_from_the_first_answer(name, later_turns, reasoning):
    encoder = create_encoder(TEMPLATES[name])
    # The request quotes the answer, so a search for the answer finds the wrong turn.
    messages = create_messages("Say: The rain fell.", reasoning + "The rain fell.", *later_turns)
    span = encoder.encode_conversation(messages)
    decode = encoder.tokenizer.decode
    assert decode(span.ids) == encoder.tokenizer.apply_chat_template(messages, tokenize=False)
    _, end_token = EXPECTED_FORMATS[name]
    assert decode(span.scored_ids).removeprefix(" ").startswith(f"The rain fell.{end_token}")
    assert "Say: The rain fell." in decode(span.ids[: span.start])


def test_assistant_turn_without_an_answer_does_not_start_the_scored_tokens():
    encoder = create_encoder(TEMPLATES["llama-3"])
    span = encoder.encode_conversation(create_messages("Hello", "", "Well?", "Hi"))
    assert encoder.tokenizer.decode(span.scored_ids) == "Hi<|end|>"
    with pytest.raises(UserError, match="no assistant text"):
        encoder.encode_conversation(create_messages("Hello", "<think>Hm.</think>"))


@pytest.mark.parametrize("reply", ["{{ m.content }}\n\n", "{{ m.content }} END", ""])
def test_end_token_is_eos_if_no_control_token_follows_the_reply(reply):
    encoder = create_encoder(create_template(reply))
    span = encoder.append_end_token(encoder.encode_question("Who?", ("Ann",)).spans[0])
    assert encoder.tokenizer.decode(span.scored_ids) == "Ann</s>"


@pytest.mark.parametrize("file_name", ["open-think.jinja", "last-turn-think.jinja"])
def test_shared_templates_score_answers_after_the_reasoning_block(shared_directory, file_name):
    encoder = create_encoder((shared_directory / "cases" / file_name).read_text())
    decode = encoder.tokenizer.decode
    probe = encoder.encode_question("Who?", ("Ann",))
    assert decode(probe.prompt_ids).rstrip().endswith("</think>")
    assert decode(probe.spans[0].scored_ids) == "Ann"
    for line in (shared_directory / "cases" / "multi-turn.jsonl").read_text().splitlines():
        messages = json.loads(line)["messages"]
        scored_text = decode(encoder.encode_conversation(messages).scored_ids)
        assert scored_text.startswith(messages[1]["content"])
