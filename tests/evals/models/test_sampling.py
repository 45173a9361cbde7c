"""The distribution of sampled tokens."""

import pytest
import torch

from evals.models.sampling import create_token_sampler


@pytest.mark.parametrize(
    ("options", "expected_frequencies"),
    [
        ({}, [0.1, 0.3, 0.6]),
        ({"top_k": 2}, [0, 1 / 3, 2 / 3]),
        ({"temperature": 0.5}, [1 / 46, 9 / 46, 36 / 46]),
    ],
)
def test_sample_frequencies_match_distribution(options, expected_frequencies):
    sample_count = 20_000
    logits = torch.tensor([0.1, 0.3, 0.6]).log().expand(sample_count, -1)
    token_ids = create_token_sampler(0, **options)(logits)
    frequencies = token_ids.bincount() / sample_count
    assert frequencies.tolist() == pytest.approx(expected_frequencies, abs=0.01)
