"""Likelihood metrics, checked against unmodified transformers."""

import zlib
from types import SimpleNamespace

import pytest
import torch

from evals.models.encoding import Span
from tests.conftest import compute_reference_log_probs


def test_likelihood_metrics_match_transformers(benchmark_scorer, load_reference_model):
    model = load_reference_model()
    prompt = "When the rain finally"
    prompt_ids = benchmark_scorer.create_encoder().tokenise_text(prompt)
    # The last three tokens are greedy, so they count as memorised.
    token_ids = model.generate(torch.tensor([prompt_ids]), max_new_tokens=3, do_sample=False)
    span = Span(tuple(token_ids[0].tolist()), 1)
    benchmark_scorer.create_encoder = lambda: SimpleNamespace(encode_passage=lambda text: span)
    [entry] = benchmark_scorer.score_documents([prompt])

    log_probs = compute_reference_log_probs(model, span).double()
    true_log_probs = log_probs.gather(1, torch.tensor(span.scored_ids)[:, None])[:, 0]
    mean = (log_probs.exp() * log_probs).sum(1)
    standard_deviation = (log_probs.exp() * (log_probs - mean[:, None]) ** 2).sum(1).sqrt()
    z_scores = (true_log_probs - mean) / standard_deviation
    token_count = len(span.scored_ids)
    k = int(0.4 * token_count)
    assert entry.loss == pytest.approx(-true_log_probs.mean().item(), rel=1e-5)
    assert entry.zlib == pytest.approx(entry.loss / len(zlib.compress(prompt.encode())))
    assert entry.min_k == pytest.approx(-true_log_probs.sort().values[:k].mean().item(), rel=1e-5)
    expected_min_k_plus_plus = -z_scores.sort().values[:k].mean().item()
    assert entry.min_k_plus_plus == pytest.approx(expected_min_k_plus_plus, rel=1e-3)
    assert entry.extraction_strength == entry.exact_memorisation == pytest.approx(3 / token_count)
