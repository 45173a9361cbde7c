"""Tests of the `focused` scope and of the captured activations that it is computed from."""

import copy
from dataclasses import replace

import pytest
import torch
from scipy.linalg import eigh

from tests.conftest import compute_reference_log_probs
from unlearning.scopes.activation_capture import capture_activations
from unlearning.scopes.focused import create_focused_scope


def test_captured_activations_reproduce_down_proj_gradient(create_tiny_edit, load_reference_model):
    edit = create_tiny_edit()
    span = replace(edit.target_spans[0], start=2)
    model = copy.deepcopy(load_reference_model()).requires_grad_()
    log_probs = compute_reference_log_probs(model, span)
    log_probs[range(len(span.scored_ids)), span.scored_ids].sum().backward()
    expected = model.get_parameter("model.layers.3.mlp.down_proj.weight").grad
    activations = capture_activations(edit.decoder, [span], [1, 3], with_gradients=True)[3]
    actual = activations.output_gradients.T @ activations.inputs
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("target_count", [3, 40])
def test_down_matrix_holds_top_generalised_eigenvectors(create_tiny_edit, target_count):
    """Cover a token count below the MLP width and one above it."""
    edit = create_tiny_edit()
    targets = edit.anchor_spans[:target_count]
    anchors = edit.anchor_spans[40:80]
    [down_matrix] = create_focused_scope(edit.decoder, [2], targets, anchors, 2).adapters.values()

    activations = capture_activations(edit.decoder, targets, [2], with_gradients=True)[2]
    weighted_inputs = activations.inputs * activations.output_gradients.norm(dim=1, keepdim=True)
    anchor_inputs = capture_activations(edit.decoder, anchors, [2])[2].inputs
    anchor_moments = anchor_inputs.T @ anchor_inputs / len(anchor_inputs)
    damped_moments = anchor_moments + anchor_moments.diagonal().mean() * torch.eye(96)
    _, eigenvectors = eigh(weighted_inputs.T @ weighted_inputs, damped_moments)
    cosines = torch.cosine_similarity(down_matrix, torch.tensor(eigenvectors[:, -2:].T))
    assert cosines.abs().tolist() == pytest.approx([1, 1], abs=1e-3)


def test_down_matrix_omits_tokens_without_gradient(create_tiny_edit):
    edit = create_tiny_edit()
    key_spans = [span.select_positions([span.key_position]) for span in edit.target_spans]
    scope = create_focused_scope(edit.decoder, [3], key_spans, edit.anchor_spans, 128)
    [down_matrix] = scope.adapters.values()
    assert len(down_matrix) == torch.linalg.matrix_rank(down_matrix) == len(key_spans)
