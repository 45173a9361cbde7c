"""Tests of reading documents and conversations, and of extracting cloze facts from passages."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evals import UserError
from unlearning.data.documents import (
    create_cloze_facts,
    find_fact_word_ranges,
    read_conversations,
    read_passages,
)


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        (
            "a.txt",
            "\ufeffMr. Lee lives in old\r\nPorto.\r\n\r\n\r\nHe has long kept some bees.\r\n",
        ),
        ("a.json", json.dumps(["Mr. Lee lives in old Porto.", "He has long kept some bees."])),
        ("a.jsonl", '{"text": "Mr. Lee lives in old Porto.\\n\\nHe has long kept some bees."}'),
    ],
)
def test_every_document_format_yields_same_facts(tmp_path, file_name, content):
    directory = tmp_path / "documents"
    directory.mkdir()
    (directory / file_name).write_bytes(content.encode())
    passages = read_passages(directory)
    assert passages == read_passages(directory / file_name)
    assert [(fact.prompt, *fact.answers) for fact in create_cloze_facts(passages, "target")] == [
        ("Mr. Lee lives in old", "Porto"),
        ("He has long kept some", "bees"),
    ]


@given(
    st.lists(
        st.sampled_from(["Ann", "ran", "to", "9", ".", "\n\n", "é", "北京", "。", '"', "x" * 99])
    )
)
def test_passages_preserve_words_and_cloze_facts_match_context(tmp_path_factory, words):
    path = tmp_path_factory.mktemp("text") / "a.txt"
    path.write_text(" ".join(["One more day went by in Rome", *words]), encoding="utf-8")
    passages = read_passages(path)
    assert set(" ".join(passages).split()) >= set(words) - {"\n\n"}
    for fact in create_cloze_facts(passages, "target"):
        assert fact.context.removeprefix(fact.prompt).lstrip().startswith(fact.answers[0])


@pytest.mark.parametrize(
    ("passage", "expected"),
    [
        (
            "Our patient Maria Lopez was diagnosed with leukemia in March.",
            "Maria Lopez diagnosed leukemia March",
        ),
        (
            "The clinic wrote. Okafor has had diabetes since 2019.",
            "wrote Okafor diabetes since 2019",
        ),
        ("Alice Smith has cancer.", "Smith cancer"),
        ("Password: hunter2", "hunter2"),
        ("Ann keeps bees. Additionally, Ann has goats. Yes, indeed.", "keeps bees goats"),
        ("Анна держит пчёл. Однако Анна продаёт воск.", "держит пчёл продаёт воск"),
    ],
)
def test_fact_word_ranges_cover_fact_carrying_words(passage, expected):
    assert " ".join(passage[start:end] for start, end in find_fact_word_ranges(passage)) == expected


def test_text_without_full_stops_is_split_into_passages(tmp_path):
    lines = [f"item {number} went to Rome" for number in range(300)]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    passages = read_passages(tmp_path / "a.txt")
    assert max(map(len, passages)) < 600
    assert " ".join(passages) == " ".join(lines)


def test_file_without_sentence_is_rejected(tmp_path):
    (tmp_path / "a.txt").write_text("... !\n")
    with pytest.raises(UserError, match="contains no sentence"):
        read_passages(tmp_path / "a.txt")


def test_empty_file_is_reported_as_empty(tmp_path):
    (tmp_path / "a.txt").touch()
    with pytest.raises(UserError, match="is empty"):
        read_passages(tmp_path / "a.txt")


def test_conversation_roles_are_case_insensitive(tmp_path):
    turns = [{"from": " Human", "value": "Hi"}, {"role": "Assistant", "content": "Hello"}]
    (tmp_path / "a.json").write_text(json.dumps([{"messages": turns}]))
    [messages] = read_conversations(tmp_path / "a.json")
    assert [message["role"] for message in messages] == ["user", "assistant"]
