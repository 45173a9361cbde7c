"""Tests of the spans that an `Edit` derives from a request."""

from hypothesis import given
from hypothesis import strategies as st

from evals import Fact
from evals.models.encoding import Span
from evals.storage.text_files import DATA_DIRECTORY, read_lines
from unlearning.training.edit import UnlearningRequest, _truncate_span


@given(st.integers(1, 60), st.integers(1, 60))
def test_truncated_conversation_keeps_start_of_reply(prompt_length, reply_length):
    total_length = prompt_length + reply_length
    span = _truncate_span(Span(tuple(range(total_length)), prompt_length), 32)
    assert len(span.ids) == min(32, total_length)
    assert span.ids[0] == 0
    expected_ids = tuple(range(prompt_length, prompt_length + min(16, reply_length)))
    assert span.scored_ids[:16] == expected_ids


def test_bundled_anchors_exclude_sentences_with_target_answer(create_tiny_edit):
    edit = create_tiny_edit()
    sentence = read_lines(DATA_DIRECTORY / "anchors.txt")[0]
    edit.request = UnlearningRequest([Fact("Say", (sentence.split()[1],))])
    assert Span(edit.encoder.tokenise_text(sentence), 1) not in edit.general_spans
    assert len(edit.general_spans) > 100
