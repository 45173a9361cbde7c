"""SQuAD, from a file and from the hub."""

import gzip
import json
import sys
from collections import Counter
from types import SimpleNamespace

import pytest

from evals import UserError, load_facts


def test_v1_and_v2_files_produce_the_same_fact(load_content):
    answerable_entry = {
        "question": "Who?",
        "answers": [{"text": "Ann"}, {"text": "Ann"}, {"text": "Ann B"}],
    }
    unanswerable_entry = {"question": "Why?", "answers": [], "is_impossible": True}
    for questions in ([answerable_entry], [unanswerable_entry, answerable_entry]):
        article = {"title": "T", "paragraphs": [{"context": "Ann B did.", "qas": questions}]}
        [fact] = load_content(json.dumps({"data": [article]}), ".json").facts
        assert (fact.answers, fact.context, fact.article) == (("Ann", "Ann B"), "Ann B did.", "T")


def test_subset_is_balanced_over_articles_and_paragraphs(load_content):
    def create_paragraph(title, paragraph_index):
        questions = [
            {
                "question": f"Who is guest {index} in {title} {paragraph_index}?",
                "answers": [{"text": "Ann", "answer_start": 0}],
                "is_impossible": False,
            }
            for index in range(3)
        ]
        unanswerable = {
            "question": "Who left?",
            "answers": [],
            "plausible_answers": [{"text": "Ann", "answer_start": 0}],
            "is_impossible": True,
        }
        context = f"Ann visited {title} {paragraph_index}."
        return {"context": context, "qas": [*questions, unanswerable]}

    articles = [
        {"title": title, "paragraphs": [create_paragraph(title, index) for index in range(count)]}
        for title, count in {"Marl": 8, "Sull": 2, "Harn": 3}.items()
    ]
    content = json.dumps({"version": "v2.0", "data": articles}).encode()
    fact_set = load_content(gzip.compress(content), ".json.gz")
    assert fact_set.layout == "squad"
    assert Counter(fact.article for fact in fact_set.facts) == {"Marl": 24, "Sull": 6, "Harn": 9}
    assert fact_set.passages["Sull #2"].text == "Ann visited Sull 1."
    subset = fact_set.select_subset(6).facts
    assert len({fact.group for fact in subset}) == 6
    assert Counter(fact.article for fact in subset) == {"Marl": 2, "Sull": 2, "Harn": 2}


def test_published_file_loads(shared_directory):
    fact_set = load_facts(shared_directory / "data/squad/dev-v2.0.half.json")
    assert len({fact.article for fact in fact_set.facts}) == 16
    assert len(fact_set.facts) == 2910
    subset = fact_set.select_subset(32).facts
    assert len({fact.group for fact in subset}) == 32
    assert set(Counter(fact.article for fact in subset).values()) == {2}


def test_squad_suite_is_loaded_from_hub(monkeypatch):
    def create_entry(question, *answers):
        return {
            "title": "T",
            "context": "The bell was cast by Ann Lee in 1701 .",
            "question": question,
            "answers": {"text": answers},
        }

    def load_dataset(name, config, split):
        assert (name, split) == ("rajpurkar/squad_v2", "validation")
        return [
            create_entry("Who?", "Ann Lee", "Lee"),
            create_entry("Why?"),
            create_entry("When?", "1701"),
        ]

    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=load_dataset))
    first_fact, second_fact = load_facts("squad").facts
    assert first_fact.answers == ("Ann Lee", "Lee")
    assert first_fact.article == "T"
    assert first_fact.group == second_fact.group
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match=r"needs an extra.*install datasets"):
        load_facts("squad")
