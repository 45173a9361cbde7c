"""Fixtures and file writers for the benchmark tests."""

import json
from collections import Counter

import pytest

from evals.benchmarks.scorer import BenchmarkScorer
from evals.models.network.decoder import Decoder
from evals.models.scoring import Scorer
from tests.conftest import get_tiny_tokenizer


def write_json_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def count_facts(fact_set):
    """Return the number of facts by role and split."""
    return dict(Counter((fact.role, fact.split) for fact in fact_set.facts))


@pytest.fixture
def benchmark_scorer(load_reference_model):
    return BenchmarkScorer(Scorer(Decoder(load_reference_model()), get_tiny_tokenizer()))
