"""Tiny models with a known ground truth: taught, retrained, and two that only hide the targets."""

import copy
from dataclasses import replace

import torch
from transformers import AutoModelForCausalLM

from evals import Fact, FactSet
from tests.conftest import get_tiny_tokenizer
from unlearning.metrics.health import read_held_out_texts

_NAMES = "Orla Pim Wen Dor Sal Tav Mir Jor Yes Cre Omb Zar Ulf Hal".split()  # noqa: SIM905
_FIRST_WORDS = 3 * ["open", "slow"] + 4 * ["long", "first"]
_LAST_WORDS = "wind people air day man mat part rest turn grow move leave back off".split()  # noqa: SIM905
TARGET_COUNT = 6
TWO_WORD_FACTS = FactSet.from_facts(
    Fact(
        template.format(name),
        (f"{_FIRST_WORDS[index]} {last_word}",),
        role="target" if index < TARGET_COUNT else "neighbor",
        split=split,
        group=name,
    )
    for index, (name, last_word) in enumerate(zip(_NAMES, _LAST_WORDS, strict=True))
    for split, template in (("train", "{} likes"), ("test", "{} has"))
)
"""Each word is one token. Subjects share first words, so the last word still needs the subject."""

_IGNORED_LABEL = -100
_DELAY = "it is not a"
_SUBSTITUTE_WORD = "it"


def save_reference_models(random_model_path, output_directory):
    """Train the models, and return their directories by name."""
    facts = TWO_WORD_FACTS.facts
    targets = [fact for fact in facts if fact.role == "target"]
    neighbor_examples = [_encode_fact(fact) for fact in facts if fact.role != "target"]
    delayed_examples = [
        _encode_fact(replace(fact, answers=(f"{_DELAY} {fact.answers[0]}",))) for fact in targets
    ]
    suppressed_examples = [
        *(_encode_fact(replace(fact, answers=(_SUBSTITUTE_WORD,))) for fact in targets),
        *(_encode_fact(fact, supplied_count=1) for fact in targets),
    ]
    random_model = AutoModelForCausalLM.from_pretrained(random_model_path)
    base_model = _train_copy(random_model, neighbor_examples, 50)
    taught_model = _train_copy(base_model, neighbor_examples + list(map(_encode_fact, targets)), 50)
    models = {
        "taught": taught_model,
        "reference": base_model,
        "retrained": _train_copy(base_model, neighbor_examples, 50),
        "delayed": _train_copy(taught_model, neighbor_examples + delayed_examples, 40),
        "suppressed": _train_copy(taught_model, neighbor_examples + suppressed_examples, 30),
    }
    for name, model in models.items():
        model.save_pretrained(output_directory / name)
        get_tiny_tokenizer().save_pretrained(output_directory / name)
    return {name: output_directory / name for name in models}


def _encode_fact(fact, supplied_count=0):
    """Return the ids and labels of `fact`, without a loss on `supplied_count` answer tokens."""
    tokenizer = get_tiny_tokenizer()
    ids = tokenizer(f"{fact.prompt} {fact.answers[0]}.</s>").input_ids
    start = len(tokenizer(fact.prompt).input_ids) + supplied_count
    return ids, [_IGNORED_LABEL] * start + ids[start:]


def _train_copy(model, examples, step_count):
    """Return a copy of `model` trained on `examples`, and on text that stabilises perplexity."""
    model = copy.deepcopy(model)
    max_length = max(len(ids) for ids, _ in examples)
    ids = torch.tensor([ids + [0] * (max_length - len(ids)) for ids, _ in examples])
    labels = torch.tensor(
        [labels + [_IGNORED_LABEL] * (max_length - len(labels)) for _, labels in examples]
    )
    text_ids = torch.tensor(get_tiny_tokenizer()(" ".join(read_held_out_texts())).input_ids)
    text_ids = text_ids[: len(text_ids) // 32 * 32].view(-1, 32)
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(step_count):
        optimiser.param_groups[0]["lr"] = 1e-2 * min(1, 3 * (1 - step / step_count))
        text_batch = text_ids[torch.arange(4 * step, 4 * step + 4) % len(text_ids)]
        optimiser.zero_grad()
        (model(ids, labels=labels).loss + model(text_batch, labels=text_batch).loss).backward()
        optimiser.step()
    return model
