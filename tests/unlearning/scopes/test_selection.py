"""Tests of scope creation and layer selection."""

import pytest
import torch

from unlearning import METHODS
from unlearning.scopes import selection


@pytest.mark.parametrize(
    ("scope", "expected_count"),
    [("all", 39), ("slug", 2), ("lora", 56), ("lora-slug", 4), ("focused", 2)],
)
def test_scope_trains_expected_number_of_tensors(create_tiny_edit, scope, expected_count):
    edit = create_tiny_edit()
    method = METHODS.resolve_instance(f"ga:scope={scope}")
    trainable_model = method.prepare_trainable_model(edit, edit.target_spans, edit.anchor_spans)
    assert len(trainable_model.weights) == expected_count


def test_layer_indices_are_rescaled_to_model_depth():
    paper_layers = [17, 19, 22, 24, 26]
    assert selection.rescale_layer_indices(paper_layers, 28, 28) == paper_layers
    assert selection.rescale_layer_indices(paper_layers, 28, 30) == [18, 20, 23, 25, 27]
    assert selection.rescale_layer_indices(paper_layers, 28, 1) == [0]


@pytest.mark.parametrize("criterion", ["activation", "gradient"])
def test_profiling_skips_layer_with_constant_activations(create_tiny_edit, monkeypatch, criterion):
    monkeypatch.setattr(selection, "SLUG_LAYER_COUNT", 1)
    for constant_layer, expected_layer in ((2, 3), (3, 2)):
        edit = create_tiny_edit()
        for name in ("gate_proj", "up_proj"):
            projection = torch.nn.Linear(32, 96).requires_grad_(False)
            projection.weight.zero_()
            setattr(edit.decoder.layers[constant_layer].mlp, name, projection)
        method = METHODS.resolve_instance(f"qrou:layers={criterion}")
        assert method.resolve_layers(edit) == [expected_layer]
