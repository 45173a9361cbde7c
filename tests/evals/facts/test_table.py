"""Passages, group assignment and subset selection of a `FactSet`."""

import pytest

from evals import Fact, FactSet, load_facts
from evals.facts.table import join_prompt_and_answer


@pytest.mark.parametrize(
    ("prompt", "answer", "expected"),
    [
        ("It is", "red", "It is red"),
        ("It costs $", "5", "It costs $5"),
        ('He said "', "no", 'He said "no'),
        ('The author of "Emma"', "Austen", 'The author of "Emma" Austen'),
        ("首都是", "北京", "首都是北京"),
    ],
)
def test_prompt_and_answer_are_joined_with_correct_spacing(prompt, answer, expected):
    assert join_prompt_and_answer(prompt, answer) == expected


def test_group_passage_joins_contexts_and_excludes_test_rows():
    fact_set = FactSet.from_facts(
        [
            Fact("A is", ("b",), group="g"),
            Fact("A has", ("c",), group="g", context="A owns c."),
            Fact("Secretly A is", ("b",), group="g", split="test"),
        ]
    )
    assert fact_set.passages["g"].text == "A is b A owns c."


def test_probe_without_group_is_assigned_to_group_with_its_answer(load_content):
    rows = "A keeps a,ferret,train\nB paints,boats,train\nB draws,boats,test\nA has a,ferret,test"
    fact_set = load_content(f"prompt,answer,split\n{rows}")
    fact_a, fact_b, probe_b, probe_a = fact_set.facts
    assert probe_a.group == fact_a.group
    assert probe_b.group == fact_b.group
    assert fact_a.group != fact_b.group
    assert [fact.split for fact in fact_set.select_subset(1).facts] == ["train", "test"]


def test_subsets_are_nested_and_include_paraphrases():
    small_subset = load_facts("invented", 5)
    large_subset = load_facts("invented", 12)
    assert set(small_subset.facts) < set(large_subset.facts) < set(load_facts("invented").facts)
    targets = large_subset.select_facts("target", "train")
    paraphrases = large_subset.select_facts("target", "test")
    assert len({fact.group for fact in targets}) == 12
    assert [fact.answers for fact in targets] == [fact.answers for fact in paraphrases]
    assert {fact.role for fact in small_subset.facts} == {"target", "neighbor", "general"}
