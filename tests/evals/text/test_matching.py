"""Whole-word answer matching, and early stopping on a final match."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evals.text.matching import contains_answer, is_match_final


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        (" PARIS, of course", "Paris", True),
        (" a Parisian", "Paris", False),
        (" 1990", "1", False),
        (" 1,000 men", "1", False),
        (" 1,000 men", "1000", True),
        (" 3.5", "3", False),
        (" 3. Then", "3", True),
        (" -5 degrees", "5", False),
        (" 1914-1918", "1918", True),
        (" 7", "007", False),
        (" Amber Guild", "the Amber Guild", True),
        (" the Amber", "the Amber Guild", False),
        (" C minor", "A minor", False),
        (" vitamin C", "vitamin A", False),
        (" C is fast", "C++", False),
        (" Jean Paul\nSartre", "Jean-Paul Sartre", True),
        (" cafe\u0301!", "Café", True),
        (" café", "caf", False),
        (" STRASSE", "Straße", True),
        ("是北京市", "北京", True),
        (" Москва.", "москва", True),
        (" दिल्ली", "दिल", False),
    ],
)
def test_contains_answer_matches_only_complete_words(text, answer, expected):
    assert contains_answer(text, [answer]) is expected


def test_contains_answer_matches_any_accepted_answer():
    assert contains_answer(" Bombay", ["Mumbai", "Bombay"])


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        (" Paris", "Paris", False),
        (" Paris,", "Paris", True),
        (" 1,", "1", False),
        (" 1 ", "1", True),
    ],
)
def test_match_is_final_only_after_a_word_boundary(text, answer, expected):
    assert is_match_final(text, [answer]) is expected


@given(
    st.text("ab10., -", max_size=8), st.text("ab10., -", max_size=5), st.sampled_from(["a", "1"])
)
def test_final_match_persists_under_any_continuation(text, continuation, answer):
    assert not is_match_final(text, [answer]) or contains_answer(text + continuation, [answer])
