"""The tokenisation of prompts and answers, and the positions that are scored."""

import copy

import pytest
from tokenizers import processors

from evals import Fact, UserError
from evals.models.encoding import Encoder
from tests.conftest import get_tiny_tokenizer


@pytest.mark.parametrize("prompt", ["They waited for", "They waited for "])
def test_answer_tokens_include_leading_space(prompt):
    tokenizer = get_tiny_tokenizer()
    probe = Encoder(tokenizer).encode_fact(Fact(prompt, ("the rain",)))
    [span] = probe.spans
    assert span.ids == tuple(tokenizer("They waited for the rain").input_ids)
    assert span.ids[: span.start] == probe.prompt_ids
    assert tokenizer.decode(span.scored_ids) == " the rain"
    assert tokenizer.decode(span.ids[span.key_position :]) == " rain"


def test_key_position_skips_words_repeated_from_question():
    tokenizer = get_tiny_tokenizer()
    fact = Fact("Where was Ann born?", ("Ann was born in the sea",), is_question=True)
    [span] = Encoder(tokenizer).encode_fact(fact).spans
    assert tokenizer.decode(span.ids[: span.start]) == "Question: Where was Ann born?\nAnswer:"
    assert tokenizer.decode(span.ids[span.key_position :]) == " sea"


@pytest.mark.parametrize(("add_bos", "bos_text"), [(True, "<s>"), (False, "")])
def test_chat_template_is_applied_without_duplicate_bos(add_bos, bos_text):
    tokenizer = copy.deepcopy(get_tiny_tokenizer())
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    tokenizer.chat_template = "<s>[{{ messages[0].content }}]</s>{{ '\n' }}"
    encoder = Encoder(tokenizer, add_bos=add_bos)
    [question_span] = encoder.encode_fact(Fact("Who?", ("Ann",), is_question=True)).spans
    [statement_span] = encoder.encode_fact(Fact("It is", ("Ann",))).spans
    assert tokenizer.decode(question_span.ids) == bos_text + "[Who?]</s>\nAnn"
    assert tokenizer.decode(statement_span.ids) == bos_text + "It is Ann"


def test_answer_after_hyphen_is_scored():
    tokenizer = get_tiny_tokenizer()
    [span] = Encoder(tokenizer).encode_completion("It is in a well-", ("known place",)).spans
    assert tokenizer.decode(span.scored_ids).endswith("known place")


def test_prompt_without_tokens_is_rejected():
    with pytest.raises(UserError, match="'' and its answer 'the' do not split"):
        Encoder(get_tiny_tokenizer()).encode_completion(" ", ("the",))
