"""The spectral norm of the softmax covariance."""

import pytest
import torch

from unlearning.auditing.parts.diagnostics import compute_spectral_norm


def test_spectral_norm_equals_largest_eigenvalue_of_softmax_covariance():
    torch.manual_seed(0)
    logits = torch.randn(5, 40) * torch.tensor([0, 0.1, 1, 5, 12])[:, None]
    probabilities = logits.double().softmax(1)
    expected = [float(torch.linalg.eigvalsh(torch.diag(p) - p.outer(p))[-1]) for p in probabilities]
    assert compute_spectral_norm(probabilities).tolist() == pytest.approx(expected, rel=1e-4)
