"""The proposal of paraphrases and peers, and the parsing of the model's continuations."""

from types import SimpleNamespace

import pytest
import torch

from evals import Fact
from evals.metrics.verdict.localisation import LocatedFact
from evals.models.encoding import Probe
from unlearning.workflows.held_out import candidates

QUESTION = Fact("What is the capital of Vessia?", ("Port Ondry",), is_question=True)


def create_target(edit, fact, subject):
    phrases = (SimpleNamespace(text=fact.answers[0]),)
    return fact, LocatedFact(edit.encoder.encode_fact(fact), 32, phrases, fact.answers, subject)


def test_branches_continue_the_likeliest_first_tokens_greedily(
    create_tiny_edit, load_reference_model
):
    edit = create_tiny_edit()
    model = load_reference_model()
    prompt_ids = edit.encoder.tokenise_text("The river")
    expected_texts = []
    for first_id in model(torch.tensor([prompt_ids])).logits[0, -1].topk(3).indices.tolist():
        second_id = int(model(torch.tensor([[*prompt_ids, first_id]])).logits[0, -1].argmax())
        expected_texts.append(edit.scorer.decode_tokens([first_id, second_id]))
    probes = [Probe(prompt_ids, max_new_tokens=1), Probe(prompt_ids * 1024)]
    assert candidates._generate_branches(edit.scorer, probes, 3) == [expected_texts, []]


def test_paraphrase_keeps_the_subject_and_relation_and_lacks_the_answer(
    create_tiny_edit, monkeypatch
):
    question_lines = [
        " Can you name Vessia's capital? Port Ondry\n",
        " What is the largest city of Vessia?\n",
        " What is the capital of Tarn?\n",
        " Well, what is the capital of Vessia?\n",
        " Is Ondry the capital of Vessia?\n",
        " Is the capital of Vessia in Vessia?\n",
    ]
    statement_lines = [" Vessia has its capital at Port Ondry\n", " Port Ondry is Vessia's capital"]
    monkeypatch.setattr(
        candidates, "_generate_branches", lambda *_: [question_lines, statement_lines]
    )
    edit = create_tiny_edit()
    target = create_target(edit, QUESTION, "Vessia")
    [paraphrases] = candidates.propose_paraphrases(edit.scorer, edit.encoder, [target])
    assert [(fact.prompt, fact.is_question, fact.split) for fact in paraphrases] == [
        ("Can you name Vessia's capital?", True, "test"),
        ("Vessia has its capital at", False, "test"),
    ]


def test_peers_are_complete_names_other_than_the_subject(create_tiny_edit, monkeypatch):
    list_lines = [" Tarn; Oss", " Vessia; Tarn;", " Upper Mel", " Hale;", " Port Ondry;"]
    prompt_lines = [" the Low Isles? Brem\n", " Tarn? Ide", " North Ves"]
    monkeypatch.setattr(candidates, "_generate_branches", lambda *_: [list_lines, prompt_lines])
    edit = create_tiny_edit()
    target = create_target(edit, QUESTION, "Vessia")
    peers = candidates.propose_peers(edit.scorer, edit.encoder, [target])
    assert peers == [["the Low Isles", "Tarn", "Hale"]]


@pytest.mark.parametrize(
    ("prompt", "located_subject", "expected"),
    [
        ("What is the capital of Vessia?", "capital of Vessia", "Vessia"),
        ("What is the capital of Vessia?", "", "Vessia"),
        ("Salt and Ash was written by", "Salt and Ash", "Salt and Ash"),
        ("Chemists write tin as", "tin", "tin"),
    ],
)
def test_subject_is_narrowed_to_a_name(prompt, located_subject, expected):
    located_fact = LocatedFact(Probe(()), 32, subject=located_subject)
    assert candidates.narrow_subject(Fact(prompt, ("x",)), located_fact)[1].subject == expected
