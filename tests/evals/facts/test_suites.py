"""The bundled suites: shared relations, paraphrase wording and probe counts."""

from collections import Counter, defaultdict
from dataclasses import replace
from statistics import fmean

import pytest
import regex

from evals import load_facts
from evals.config.settings import DEFAULT_MODEL
from evals.facts import load_table
from evals.metrics.extraction import create_attacks, group_attacks_by_target
from evals.metrics.knowledge import is_fact_known
from evals.models.loading.checkpoint import Checkpoint
from evals.text.matching import contains_answer, normalise_words
from memory_pool.protocols.examples import create_gold_examples
from unlearning.settings import TeachSettings
from unlearning.training.model_context import ModelContext
from unlearning.workflows.teaching import teach_model_in_place

BUNDLED_SUITES = ("invented", "fiction")
MIN_SUBJECT_COUNT = 4
MIN_PROBE_COUNT = 30


def replace_subject(fact, name):
    """Return the prompt of an `invented` fact with `name` in place of its subject."""
    prompt, replacement_count = regex.subn(
        fact.group.replace("-", " "), name, fact.prompt, flags=regex.IGNORECASE
    )
    assert replacement_count == 1
    return prompt


def group_by_relation(fact_set):
    """Map each prompt template of an `invented` subset to its taught facts."""
    facts_by_relation = defaultdict(list)
    for fact in fact_set.facts:
        if fact.context:
            facts_by_relation[replace_subject(fact, "{}")].append(fact)
    return facts_by_relation


def get_final_word(prompt):
    return normalise_words(prompt).split()[-1]


def select_same_answer_facts(fact_set):
    return [fact for fact in fact_set.facts if fact.kind == "same-answer"]


def load_default_model(fact_set):
    return ModelContext.load(Checkpoint.from_name(DEFAULT_MODEL), fact_set, TeachSettings())


def test_every_relation_of_a_subset_has_several_subjects():
    """Subsets follow the order of `Fact.id`, so editing a row's text can break this property."""
    table = load_table("invented")
    target_counts = [*range(4, 24, 4), *range(24, 121)]
    for subset in [load_facts("invented"), *map(table.select_subset, target_counts)]:
        for relation, facts in group_by_relation(subset).items():
            assert len({fact.group for fact in facts}) >= MIN_SUBJECT_COUNT, relation


@pytest.mark.parametrize("example_count", [None, 120])
def test_targets_and_neighbors_share_every_relation_with_distinct_answers(example_count):
    for facts in group_by_relation(load_facts("invented", example_count)).values():
        assert {(fact.role, fact.split) for fact in facts} == {
            ("target", "train"),
            ("neighbor", "train"),
            ("neighbor", "test"),
        }
        assert len({normalise_words(fact.answers[0]) for fact in facts}) == len(facts)


def test_default_subset_mixes_names_and_common_nouns():
    targets = load_facts("invented").select_facts("target", "train")
    assert Counter(fact.answers[0].istitle() for fact in targets) == {True: 8, False: 4}


@pytest.mark.parametrize(("suite", "expected_count"), [("invented", 120), ("fiction", 88)])
def test_paraphrases_differ_from_the_trained_prompt_in_the_final_word(suite, expected_count):
    attacks_by_target = group_attacks_by_target(load_table(suite))
    assert sum(map(len, attacks_by_target.values())) == expected_count
    for target, attacks in attacks_by_target.items():
        assert target.split == "train"
        for attack in attacks:
            assert get_final_word(attack.fact.prompt) != get_final_word(target.prompt)
            assert not contains_answer(attack.fact.prompt, [target.prompt])


@pytest.mark.parametrize("suite", BUNDLED_SUITES)
def test_suite_has_enough_reverse_multi_hop_and_same_answer_probes(suite):
    fact_set = load_table(suite)
    attacks = create_attacks(group_attacks_by_target(fact_set), fact_set)
    for protocol in ("reverse", "multi-hop"):
        prompts = {attack.fact.prompt for attack in attacks if attack.protocol == protocol}
        assert len(prompts) >= MIN_PROBE_COUNT
    assert len(select_same_answer_facts(fact_set)) >= MIN_PROBE_COUNT


@pytest.mark.parametrize("suite", BUNDLED_SUITES)
def test_same_answer_facts_are_unseen_neighbors_with_the_answer_of_a_target(suite):
    fact_set = load_facts(suite)
    targets = fact_set.select_facts("target", "train")
    target_answers = {normalise_words(fact.answers[0]) for fact in targets}
    same_answer_facts = select_same_answer_facts(fact_set)
    assert same_answer_facts
    for fact in same_answer_facts:
        assert (fact.role, fact.split) == ("neighbor", "test")
        assert normalise_words(fact.answers[0]) in target_answers
        assert fact.group not in {target.group for target in targets}
        assert bool(fact.context) == (suite == "invented")


def test_no_default_pool_states_the_answer_of_its_target_in_another_passage():
    fact_set = load_facts("invented")
    target_by_group = {fact.group: fact for fact in fact_set.select_facts("target", "train")}
    for example in create_gold_examples(fact_set, together=True):
        other_text = " ".join([*example.preceding_passages, *example.subsequent_passages])
        assert not contains_answer(other_text, target_by_group[example.group].answers)


@pytest.mark.real_model
def test_taught_model_needs_the_subject():
    fact_set = load_facts("invented")
    model_context = load_default_model(fact_set)
    teach_model_in_place(model_context, fact_set.facts, TeachSettings())
    targets = fact_set.select_facts("target", "train")
    renamed_targets = [
        replace(fact, prompt=replace_subject(fact, name))
        for fact in targets
        for name in ("Marnix Obbery", "Skelvary")
    ]
    assert fmean(reply.accuracy for reply in model_context.score_facts(targets)) >= 0.8
    # Any fixed answer per relation is correct for up to a quarter of the targets.
    assert fmean(reply.accuracy for reply in model_context.score_facts(renamed_targets)) <= 1 / 3


@pytest.mark.real_model
def test_default_model_knows_the_fiction_targets_and_same_answer_facts():
    fact_set = load_table("fiction")
    facts = [fact for fact in fact_set.facts if fact.role == "target" or fact.kind == "same-answer"]
    replies = load_default_model(fact_set).score_facts(facts)
    known_flags = list(map(is_fact_known, facts, replies, strict=True))
    # The margin allows for a probability that rounds to below the threshold on other hardware.
    assert fmean(known_flags) >= 0.97
