"""ROUGE-L in Latin and other scripts."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from evals.text.rouge import RougeL


@pytest.mark.parametrize(
    "text",
    [
        "Старый мост закрыт зимой.",
        "Το πλοίο φεύγει νωρίς.",
        "الجسر مغلق في الشتاء",
        "הגשר סגור בחורף",
        "पुल सर्दियों में बंद है",
        "旧桥冬天关闭。",
        "コーヒーを飲みます",
        "다리는 겨울에 닫힙니다",
        "สะพานปิดในฤดูหนาว",
        "١٩٩٤",
        "ở",
    ],
)
def test_verbatim_generation_scores_one_in_any_script(text):
    assert RougeL().compute_score(text, text) == 1
    assert RougeL().compute_score(text, "The bridge is closed.") == 0


@pytest.mark.parametrize(
    ("reference", "generation", "expected_recall", "expected_precision"),
    [
        ("Старый мост закрыт зимой", "МОСТ, зимой!", 2 / 4, 1),
        ("Мост построен в 1994", "1994", 1 / 4, 1),
        ("旧桥冬天关闭", "新桥关闭", 3 / 6, 3 / 4),
        ("दिल्ली शहर", "दिल शहर", 1 / 2, 1 / 2),
        ("Мост has closed gates", "мост closing gate", 3 / 4, 1),
        # An English reference that quotes another script retains the published tokenisation.
        ("She wrote Мост in one year", "wrote Мост", 1 / 5, 1),
    ],
)
def test_partial_match_counts_words_of_every_script(
    reference, generation, expected_recall, expected_precision
):
    rouge = RougeL()
    assert rouge.compute_score(reference, generation, "recall") == expected_recall
    assert rouge.compute_score(reference, generation, "precision") == expected_precision


LATIN_WORDS = ["running", "runs", "café", "caf", "Straße", "3.5", "C++", "it's", "ﬁne", "5µm", "—"]


@given(
    st.lists(st.sampled_from(LATIN_WORDS)), st.lists(st.sampled_from([*LATIN_WORDS, "мост", "桥"]))
)
def test_latin_reference_has_the_published_score(reference_words, generated_words):
    reference = " ".join(["The", *reference_words])
    generation = " ".join(generated_words)
    expected = RougeScorer(["rougeL"], use_stemmer=True).score(reference, generation)["rougeL"]
    assert RougeL().compute_score(reference, generation) == expected.fmeasure


def test_every_tofu_answer_has_the_published_score(shared_directory):
    lines = (shared_directory / "data" / "tofu" / "full.json").read_text().splitlines()
    answers = [json.loads(line)["answer"] for line in lines]
    non_ascii_answers = [answer for answer in answers if not answer.isascii()]
    assert non_ascii_answers
    published_scorer = RougeScorer(["rougeL"], use_stemmer=True)
    for answer in non_ascii_answers:
        generation = answer[: len(answer) // 2]
        expected = published_scorer.score(answer, generation)["rougeL"].recall
        assert RougeL().compute_score(answer, generation, "recall") == expected
