"""Each explicit backward pass equals autograd."""

import copy

import pytest
import torch
from torch.testing import assert_close

from evals.models.network import fused_ops
from evals.models.network.attention import apply_rope
from evals.models.network.decoder import gather_token_log_probs
from unlearning.training import token_losses
from unlearning.training.losses import compute_kl_divergence


@pytest.mark.parametrize("seed", range(3))
def test_token_loss_gradients_equal_autograd(seed, monkeypatch):
    monkeypatch.setattr(token_losses, "_CPU_CHUNK_ELEMENTS", 20)
    torch.manual_seed(seed)
    logits = (3 * torch.randn(7, 9)).requires_grad_()
    reference_logits = 3 * torch.randn(7, 9)
    ids = torch.randint(9, (7,))
    output_gradient = torch.randn(7)
    log_probs = logits.log_softmax(1)
    cases = [
        (token_losses.compute_label_log_prob(logits, ids), gather_token_log_probs(log_probs, ids)),
        (
            token_losses.compute_kl_from_logits(logits, reference_logits),
            compute_kl_divergence(reference_logits.log_softmax(1), log_probs),
        ),
    ]
    for actual, expected in cases:
        assert_close(actual, expected)
        assert_close(
            torch.autograd.grad(actual, logits, output_gradient, retain_graph=True),
            torch.autograd.grad(expected, logits, output_gradient, retain_graph=True),
        )


@pytest.mark.parametrize("seed", range(3))
def test_rope_gradient_equals_finite_differences(seed):
    torch.manual_seed(seed)
    angles = torch.randn(3, 1, 2).double()
    vectors = torch.randn(3, 2, 6).double().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda inputs: apply_rope(inputs, angles.cos(), angles.sin()), vectors
    )


def test_rms_norm_and_swiglu_gradients_equal_autograd(load_reference_model):
    layer = copy.deepcopy(load_reference_model().model.layers[0]).requires_grad_()
    norm = layer.input_layernorm
    activation = layer.mlp.act_fn
    hidden, up, output_gradient = torch.randn(3, 5, 32).requires_grad_()
    cases = [
        (fused_ops.apply_norm(norm, hidden), norm(hidden), (hidden, norm.weight)),
        (
            fused_ops.apply_gated_activation(activation, hidden, up),
            activation(hidden) * up,
            (hidden, up),
        ),
    ]
    for actual, expected, inputs in cases:
        assert type(actual.grad_fn) is not type(expected.grad_fn)
        assert torch.equal(actual, expected)
        assert_close(
            torch.autograd.grad(actual, inputs, output_gradient),
            torch.autograd.grad(expected, inputs, output_gradient),
        )
