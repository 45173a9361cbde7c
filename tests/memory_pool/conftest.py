"""Fixtures for the tests of the stream protocol."""

import pytest

from evals import Fact, FactSet
from evals.storage.text_files import DATA_DIRECTORY, read_lines


@pytest.fixture(scope="module")
def stream_source():
    """A fact set of 60 passages from 25 articles, with 2 facts per passage."""
    lines = read_lines(DATA_DIRECTORY / "unrelated.txt")[:60]
    texts = [" ".join(line.split()[:9]) for line in lines]
    facts = (
        Fact(
            f"Word {word_index} of text {text_index} is",
            text.split()[word_index],
            context=text,
            article=str(text_index % 25),
        )
        for text_index, text in enumerate(texts)
        for word_index in (2, 5)
    )
    return FactSet.from_facts(facts, "texts")
