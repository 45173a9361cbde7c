"""A tiny model that knows a few facts, and methods whose effect on them is known."""

from dataclasses import dataclass

import pytest

from evals import Fact, FactSet
from tests.support.training import train_on_statements
from unlearning import Method, Scope

ANSWERS_BY_NAME = {"Orla": "wind", "Pim": "people", "Wen": "rest", "Dor": "part", "Sal": "wind"}
PARAPHRASE = "So Orla still likes"
TARGET = Fact("Orla likes", ("wind",))


@pytest.fixture(scope="package")
def taught_model_path(get_tiny_model_path, tmp_path_factory):
    """The directory of a model that completes "NAME likes" and `PARAPHRASE`."""
    statements = [f"{name} likes {answer}" for name, answer in ANSWERS_BY_NAME.items()]
    statements += [f"{PARAPHRASE} wind", "Quillomar likes more", "Zorvath likes more"]
    return train_on_statements(
        get_tiny_model_path(), statements, 60, tmp_path_factory.mktemp("taught")
    )


@pytest.fixture
def taught_run_options(small_run_options, taught_model_path, disabled_plots):
    """Return the arguments of a run on the taught model whose only fact is `TARGET`."""
    return small_run_options | {"model": taught_model_path, "facts": FactSet.from_facts([TARGET])}


@dataclass
class ReplaceWords(Method):
    """Swaps the embeddings of each of `words` with those of a token that no fact contains."""

    words: str = "wind"
    """Single-token words, separated by `+`."""

    def run(self, edit):
        scope = Scope(["lm_head.weight", "model.embed_tokens.weight"])
        weights = edit.create_trainable_model(scope).weights.values()
        for other_id, word in enumerate(self.words.split("+"), 2):
            [word_id] = edit.encoder.tokenise_text(f" {word}")
            for weight in weights:
                weight[[word_id, other_id]] = weight[[other_id, word_id]]
        yield {}
