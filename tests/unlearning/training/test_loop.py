"""Tests of the training loop and its gradients, against transformers and autograd."""

import copy
from unittest.mock import patch

import pytest
import torch

from unlearning import METHODS, GuardedQRou, Plan, Scope, Term, train
from unlearning.scopes import selection
from unlearning.training.loop import calibrate_learning_rate
from unlearning.training.losses import compute_nll
from unlearning.training.optimisation.total_loss import TotalLossGradients
from unlearning.training.trainable_model import MicroBatchConfig

TRAINED_WEIGHTS = [f"model.layers.{layer}.mlp.down_proj.weight" for layer in (2, 3)]


def compute_flat_gradient(edit, method):
    """Return the gradient of the method's terms at perturbed weights, where each is nonzero."""
    module_name = "guarded.method" if isinstance(method, GuardedQRou) else "objective"
    with patch(f"unlearning.methods.{module_name}.train") as mock_train:
        method.run(edit)
    trainable_model, plan, *_ = mock_train.call_args.args
    generator = torch.Generator().manual_seed(0)
    trainable_model.load_weights(
        {
            name: weight + 0.02 * torch.randn(weight.shape, generator=generator)
            for name, weight in trainable_model.original_weights.items()
        }
    )
    gradients = TotalLossGradients(trainable_model, 0)(plan.terms)
    return torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("name", METHODS.builtin_classes)
def test_gradient_is_invariant_to_micro_batching_and_checkpointing(create_tiny_edit, name):
    """Compare one pass over texts of different lengths with one checkpointed pass per text."""
    suffixes = {"qrou": "+ar:top_k=20:ewc=0:ortho=0", "qrou-guarded": ""}
    method = METHODS.resolve_instance(name + suffixes.get(name, "+ar:top_k=20"))
    expected = compute_flat_gradient(
        create_tiny_edit(batching=MicroBatchConfig(1000, checkpointing=False)), method
    )
    actual = compute_flat_gradient(
        create_tiny_edit(batching=MicroBatchConfig(1, checkpointing=True)), method
    )
    assert expected.norm() > 0
    assert (expected - actual).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("family", ["llama", "qwen2", "phi3", "gemma2", "gemma3_text"])
def test_gradients_match_padded_transformers_batch(create_tiny_edit, load_reference_model, family):
    edit = create_tiny_edit(family)
    trainable_model = edit.create_trainable_model(selection.create_full_scope(edit.decoder))
    term = Term("learn", 1, edit.target_spans, compute_nll)
    gradients = TotalLossGradients(trainable_model, 0)([term])

    model = copy.deepcopy(load_reference_model(family)).requires_grad_()
    input_ids = torch.zeros(3, 40, dtype=torch.long)
    attention_mask = torch.zeros_like(input_ids)
    labels = torch.full_like(input_ids, -100)
    for row, span in enumerate(edit.target_spans):
        input_ids[row, : len(span.ids)] = torch.tensor(span.ids)
        attention_mask[row, : len(span.ids)] = 1
        labels[row, span.scored_positions] = torch.tensor(span.scored_ids)
    model(input_ids, attention_mask=attention_mask, labels=labels).loss.backward()
    for gradient, weight in zip(gradients, model.parameters(), strict=True):
        torch.testing.assert_close(gradient, weight.grad, atol=1e-4, rtol=1e-3)


def test_small_updates_accumulate_in_bfloat16(create_tiny_edit):
    edit = create_tiny_edit(dtype=torch.bfloat16)
    trainable_model = edit.create_trainable_model(Scope(TRAINED_WEIGHTS))
    plan = Plan([Term("x", 1, edit.target_spans, compute_nll)], 5e-5)
    list(train(trainable_model, plan, 40, 0))
    original_weight = trainable_model.original_weights[TRAINED_WEIGHTS[1]]
    is_large = original_weight.abs() > 0.1
    is_changed = trainable_model.weights[TRAINED_WEIGHTS[1]] != original_weight
    assert is_changed[is_large].float().mean() > 0.8


def test_calibrated_learning_rate_changes_log_odds_by_requested_nats(create_tiny_edit):
    edit = create_tiny_edit()
    trainable_model = edit.create_trainable_model(Scope(TRAINED_WEIGHTS))
    term = Term("odds", 1, edit.target_spans, lambda outputs: outputs.log_odds)
    lr = calibrate_learning_rate(trainable_model, edit.target_spans, 0.1)
    first_losses, second_losses = train(trainable_model, Plan([term], lr), 2, 0)
    assert first_losses["odds"] - second_losses["odds"] == pytest.approx(0.1, rel=0.05)
