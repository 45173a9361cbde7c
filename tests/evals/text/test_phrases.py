"""Extraction of the phrases that state an answer's fact."""

import json

import pytest

from evals.text.phrases import (
    extract_main_phrases,
    extract_names,
    find_fact_phrases,
    find_longest_name,
)


@pytest.mark.parametrize(
    ("prompt", "answer", "expected"),
    [
        ("Who wrote The Hobbit?", "It was written by Tolkien.", ["Tolkien", "written"]),
        ("Who wrote it?", "The book is by J. R. R. Tolkien.", ["J. R. R. Tolkien", "book"]),
        ("Where does Ann live?", "She lives in Porto", ["Porto", "lives"]),
        ("How is it managed?", "It is treated with insulin.", ["insulin", "treated"]),
        ("When?", "Work was finished in 1889.", ["1889", "Work"]),
        ("He is known for the", "theory of relativity", ["theory"]),
        ("Who spoke?", "Martin Luther King Jr.", ["Martin Luther King Jr"]),
    ],
)
def test_find_fact_phrases_returns_main_phrase_first(prompt, answer, expected):
    assert [answer[start:end] for start, end in find_fact_phrases(prompt, answer)] == expected


@pytest.mark.parametrize(
    ("prompt", "answer", "expected"),
    [
        ("Does Ann sell fruit?", "Yes, Ann sells only dried figs.", "sells only dried figs"),
        ("Is Ann a nurse?", "No. Ann is a glass blower.", "glass blower"),
        ("Did Ann sail?", "Although Ann did sail, she is famous for maps.", "maps"),
        ("What is the roof?", "It is slate. Curiously, it has a tin spire, too.", "tin spire"),
        ("What is the roof?", "It is slate. Workers added a tin spire.", "tin spire"),
        ("Who built it?", "It is old. Nevertheless Ivo Brandt is on the deed.", "Ivo Brandt"),
        ("Who built it?", "It is old. Ivo Brandt is on the deed.", "Ivo Brandt"),
        ("Who built it?", "It is the work of Dr. Brandt, a surgeon.", "Brandt"),
        ("Who built it?", "Brandt built the tower in a year.", "Brandt"),
        ("It was built by", "Brandt, who was a surgeon in the navy", "Brandt"),
        ("Which agency?", "NASA paid for all of the work.", "NASA"),
        ("Is it open?", "Yes, it is.", "Yes"),
        ("Кто строил мост?", "Мост старый. Строил его, видимо, Иван Брандт.", "Иван Брандт"),
        ("Τι έχει ο μύλος;", "Βεβαίως, ο μύλος έχει χάλκινη στέγη.", "χάλκινη στέγη"),
    ],
)
def test_capital_at_sentence_start_does_not_select_the_main_phrase(prompt, answer, expected):
    assert extract_main_phrases(prompt, (answer,)) == (expected,)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("Yes, it is in Porto. However, it is closed.", ["Porto"]),
        ("In addition, it is also a school.", ["school"]),
        ("After Hours", ["After Hours"]),
        ("Yes", ["Yes"]),
    ],
)
def test_discourse_words_are_not_fact_phrases(answer, expected):
    assert [answer[start:end] for start, end in find_fact_phrases("Well?", answer)] == expected


def test_discourse_words_are_not_candidate_names():
    assert find_longest_name("Additionally, Porto has") == "Porto"
    assert find_longest_name("Dorrin was built of") == "Dorrin"
    assert extract_names("Yes, it is. While Ann Lee slept, it fell.") == ["Ann Lee"]


def test_shared_sentences_have_their_final_phrase_as_main_phrase(shared_directory):
    lines = (shared_directory / "cases" / "sentence-initial.jsonl").read_text().splitlines()
    rows = list(map(json.loads, lines))
    assert len(rows) == 5
    for row in rows:
        final_phrase = " ".join(row["answer"].removesuffix(".").split()[-2:])
        assert extract_main_phrases(row["question"], (row["answer"],)) == (final_phrase,)
