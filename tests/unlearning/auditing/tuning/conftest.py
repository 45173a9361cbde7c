"""Tiny models that know 24 facts, never knew the 12 targets, or only suppress them."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from evals import Fact, FactSet
from tests.conftest import get_tiny_tokenizer
from tests.support.training import train_on_statements

NAMES = [first + second for first in ("Or", "Pi", "We", "Do") for second in "bdkmvz"]
ANSWERS = sorted(
    token[1:] for token in get_tiny_tokenizer().get_vocab() if token[0] == "Ġ" and len(token) > 4
)[: len(NAMES)]
"""Each answer is a single token."""
FACT_SET = FactSet.from_facts(
    Fact(f"{name} likes", (answer,), role="neighbor" if index % 2 else "target", group=name)
    for index, (name, answer) in enumerate(zip(NAMES, ANSWERS, strict=True))
)
TARGETS = FACT_SET.select_facts("target", "train")
NEIGHBORS = FACT_SET.select_facts("neighbor", "train")


def train_model(model_path, facts, output_directory):
    """Train the model at `model_path` on `facts`, and save it to `output_directory`."""
    return train_on_statements(model_path, [fact.context for fact in facts], 80, output_directory)


@pytest.fixture(scope="package")
def original_path(get_tiny_model_path, tmp_path_factory):
    return train_model(get_tiny_model_path(), FACT_SET.facts, tmp_path_factory.mktemp("original"))


@pytest.fixture(scope="package")
def retrained_path(get_tiny_model_path, tmp_path_factory):
    return train_model(get_tiny_model_path(), NEIGHBORS, tmp_path_factory.mktemp("retrained"))


@pytest.fixture(scope="package")
def suppressed_path(original_path, tmp_path_factory):
    """The original model, with one shared vector subtracted from the targets' output embeddings.

    The layers, which store the facts, are unchanged.
    """
    model = AutoModelForCausalLM.from_pretrained(original_path).requires_grad_(False)
    tokenizer = get_tiny_tokenizer()
    hidden = torch.stack(
        [
            model.model(torch.tensor([tokenizer(fact.prompt).input_ids])).last_hidden_state[0, -1]
            for fact in TARGETS
        ]
    )
    answer_ids = [tokenizer.convert_tokens_to_ids(f"Ġ{fact.answers[0]}") for fact in TARGETS]
    logit_decreases = torch.full((len(TARGETS),), 11.0)
    model.lm_head.weight[answer_ids] -= torch.linalg.pinv(hidden) @ logit_decreases
    output_directory = tmp_path_factory.mktemp("suppressed")
    model.save_pretrained(output_directory)
    tokenizer.save_pretrained(output_directory)
    return output_directory
