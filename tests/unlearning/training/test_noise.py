"""Tests of QuantNoise."""

import pytest
import torch

from tests.conftest import compute_reference_log_probs
from unlearning import Plan, Scope, Term, train
from unlearning.training.optimisation.noise import QuantNoise

TRAINED_WEIGHTS = [f"model.layers.{layer}.mlp.down_proj.weight" for layer in (2, 3)]


def test_noise_affects_forward_pass_but_not_reference_or_stored_weights(
    create_tiny_edit, load_reference_model
):
    edit = create_tiny_edit()
    trainable_model = edit.create_trainable_model(Scope(TRAINED_WEIGHTS))
    weight = trainable_model.weights[TRAINED_WEIGHTS[0]]
    original_weight = trainable_model.original_weights[TRAINED_WEIGHTS[0]]
    expected = compute_reference_log_probs(load_reference_model(), edit.target_spans[0])
    noise_samples = []

    def record_noise(outputs):
        noise_samples.append(weight.detach() - original_weight)
        torch.testing.assert_close(outputs.reference_log_probs, expected, atol=1e-4, rtol=0)
        return -outputs.log_prob

    term = Term("x", 1, edit.target_spans[:1], record_noise)
    plan = Plan([term], lr=0, noise=QuantNoise(trainable_model, 0.1, 0, 0))
    for _ in train(trainable_model, plan, 2, 0):
        assert torch.equal(weight, original_weight)
    half_width = 0.1 * float(original_weight.abs().mean())
    assert float(noise_samples[0].abs().max()) == pytest.approx(half_width, rel=0.01)
    assert float(noise_samples[0].std()) == pytest.approx(half_width / 3**0.5, rel=0.05)
    assert not torch.equal(*noise_samples)


def test_adaptive_noise_scales_with_second_moment(create_tiny_edit):
    trainable_model = create_tiny_edit().create_trainable_model(Scope(TRAINED_WEIGHTS[:1]))
    [weight] = trainable_model.weights.values()
    second_moment = torch.tensor([0.2, 1.8]).repeat(32, 48)

    def sample_noise(exponent):
        [(_, noisy_weight)] = QuantNoise(trainable_model, 1, exponent, 0)({weight: second_moment})
        return noisy_weight - weight

    torch.testing.assert_close(sample_noise(0.4), sample_noise(0) * second_moment**0.4)
