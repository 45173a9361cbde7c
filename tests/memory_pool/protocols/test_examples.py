"""Tests of the construction of retention examples."""

import random

import pytest

from evals import Fact, FactSet, UserError, load_facts
from evals.facts import Passage
from evals.text.matching import contains_answer
from memory_pool.protocols.examples import (
    create_retention_examples,
    iterate_shuffled_indices,
    load_distractor_passages,
)


def test_distractors_are_distinct_and_contain_no_answer():
    facts = load_facts("invented")
    for distractor_spec, step_count in (("auto", 100), ("facts", 50)):
        _, distractors = load_distractor_passages(facts, distractor_spec)
        for example in create_retention_examples(facts, distractors, step_count, 0):
            assert len(set(example.passages)) == step_count + 1
            answers = [
                answer for index in example.fact_indices for answer in facts.facts[index].answers
            ]
            assert not contains_answer(" ".join(example.passages[1:]), answers)


def test_distractors_exclude_gold_text_article_and_answer():
    facts = FactSet.from_facts(
        [Fact("It rang at", ("noon",), context="The bell rang.", article="Bells")]
    )
    related_passages = [
        Passage("So the bell rang!"),
        Passage("Cast iron.", "Bells"),
        Passage("By Noon."),
    ]
    unrelated_passage = Passage("Fine.", "Other")
    [example] = create_retention_examples(facts, [*related_passages, unrelated_passage], 2, 0)
    assert example.passages == ["The bell rang.", "Fine.", "Fine."]
    with pytest.raises(UserError, match="every distractor is related"):
        create_retention_examples(facts, related_passages, 2, 0)


def test_neighbors_are_balanced_before_and_after_targets():
    facts = load_facts("invented", 16)
    _, distractors = load_distractor_passages(facts, "auto")
    examples = create_retention_examples(facts, distractors, 2, 0, together=True)

    fact_indices = [index for example in examples for index in example.fact_indices]
    assert sorted(fact_indices) == list(range(len(facts.facts)))
    neighbor_texts = {
        facts.passages[fact.group].text for fact in facts.facts if fact.role == "neighbor"
    }
    preceding_texts = {text for example in examples for text in example.preceding_passages}
    subsequent_texts = {text for example in examples for text in example.subsequent_passages}
    assert len(neighbor_texts) == 12
    assert len(neighbor_texts & preceding_texts) == len(neighbor_texts & subsequent_texts) == 6
    for example in examples:
        groups = {facts.facts[index].group for index in example.fact_indices}
        required_passages = {facts.passages.get(group) for group in groups} - {None}
        texts = [*example.preceding_passages, *example.subsequent_passages, example.passages[0]]
        assert required_passages <= set(map(Passage, texts))
        assert len(example.preceding_passages) == len(example.subsequent_passages) == 1


@pytest.mark.parametrize("count", [1, 7, 150])
def test_lazy_shuffle_matches_random_sample(count):
    assert list(iterate_shuffled_indices(count, 3)) == random.Random(3).sample(range(count), count)
