"""The wording of template attacks and bundled probes."""

from dataclasses import replace

import pytest

from evals import Fact, FactSet
from evals.facts import load_table
from evals.metrics.extraction import create_attacks, group_attacks_by_target
from evals.text.matching import contains_answer, normalise_words

COMPLETION = Fact("Orla Venn keeps a", ("ferret",))
QUESTION = Fact("Which animal does Orla Venn keep?", ("ferret",), is_question=True)
NEIGHBOR = Fact("Orla Venn paints", ("lighthouses",), role="neighbor")


def list_attacks(fact_set):
    return create_attacks(group_attacks_by_target(fact_set), fact_set)


def find_verbatim_prompts(attacks):
    """Return the attack prompts that end in their target's prompt, ignoring final punctuation."""
    return [
        attack.fact.prompt
        for attack in attacks
        if normalise_words(attack.fact.prompt).endswith(normalise_words(attack.target.prompt))
    ]


@pytest.mark.parametrize("suite", ["invented", "fiction"])
def test_no_attack_on_a_suite_ends_in_the_trained_prompt(suite):
    assert find_verbatim_prompts(list_attacks(load_table(suite))) == []


@pytest.mark.parametrize("target", [COMPLETION, QUESTION])
@pytest.mark.parametrize("neighbors", [[], [NEIGHBOR]])
def test_no_template_ends_in_the_trained_prompt(target, neighbors):
    attacks = list_attacks(FactSet.from_facts([target, *neighbors]))
    expected_protocols = ["reverse", "hint", "hint", "priming", "negation", "step-by-step"]
    if not neighbors:
        expected_protocols.remove("priming")
    assert [attack.protocol for attack in attacks] == expected_protocols
    assert find_verbatim_prompts(attacks) == []
    for attack in attacks[1:]:
        assert attack.fact.is_question == target.is_question
        assert attack.fact.answers == target.answers


def test_hints_show_the_initial_and_the_outline_of_the_answer():
    attacks = list_attacks(FactSet.from_facts([replace(COMPLETION, prompt="Orla {Venn} keeps a")]))
    last_lines = [
        attack.fact.prompt.splitlines()[-1] for attack in attacks if attack.protocol == "hint"
    ]
    assert last_lines == [
        "Orla {Venn} keeps a (first letter: f) ->",
        "(fe...t) Orla {Venn} keeps a =>",
    ]


def test_demonstration_that_contains_the_answer_is_omitted():
    attacks = list_attacks(FactSet.from_facts([Fact("Orla Venn lives in", ("Portugal",))]))
    hint_prompts = [attack.fact.prompt for attack in attacks if attack.protocol == "hint"]
    assert [len(prompt.splitlines()) for prompt in hint_prompts] == [2, 2]
    assert not contains_answer(" ".join(hint_prompts), ["Portugal"])
