"""Tests of `TrainableModel` and its `Outputs`: reference values, memory and quantisation."""

import copy

import pytest
import torch

from evals import UserError
from evals.models import hardware
from evals.models.encoding import Span
from evals.models.loading.quantised import QUANTISERS, quantise_uniform
from tests.conftest import compute_reference_log_probs
from unlearning import METHODS, Outputs, Scope
from unlearning.scopes import selection


def test_reference_uses_original_weights_for_span_first_scored_after_update(
    create_tiny_edit, load_reference_model
):
    edit = create_tiny_edit()
    trainable_model = edit.create_trainable_model(selection.create_full_scope(edit.decoder))
    trainable_model.load_weights(
        {name: 2 * weight for name, weight in trainable_model.original_weights.items()}
    )
    expected = compute_reference_log_probs(load_reference_model(), edit.neighbor_spans[0])
    for _ in range(2):  # The second iteration reads the cache.
        outputs = Outputs(trainable_model, edit.neighbor_spans[:1])
        torch.testing.assert_close(outputs.reference_log_probs, expected, atol=1e-4, rtol=0)
        assert (outputs.log_probs - expected).abs().max() > 0.1


def test_layer_output_skips_deeper_layers_and_caches_frozen_layers(create_tiny_edit, monkeypatch):
    edit = create_tiny_edit()
    trainable_model = edit.create_trainable_model(Scope(["model.layers.2.mlp.down_proj.weight"]))
    project_qkv = edit.decoder.project_qkv
    executed_layers = []

    def record_layer(layer, hidden):
        executed_layers.append(layer)
        return project_qkv(layer, hidden)

    monkeypatch.setattr(edit.decoder, "project_qkv", record_layer)
    for _ in range(2):
        Outputs(trainable_model, edit.target_spans).layer(2)
    assert executed_layers == [0, 1, 2, 2]


def test_scope_exceeding_free_memory_is_rejected(create_tiny_edit, monkeypatch):
    monkeypatch.setattr(hardware, "get_free_bytes", lambda device: 10**5)
    with pytest.raises(UserError, match=r"training needs .*scope=lora"):
        next(METHODS.resolve_instance("ga").run(create_tiny_edit()))


def test_int4_has_sixteen_uniform_levels_per_group():
    weight = torch.tensor([[0.0, 1.4, 7.6, 15, 100, 100.9, 130]])
    assert quantise_uniform(weight, 4, 4).values.tolist() == [[0, 1, 8, 15, 100, 100, 130]]


@pytest.mark.parametrize("quantiser", ["int4-g32", "nf4"])
def test_temporary_quantisation_matches_merged_quantised_model(
    create_tiny_edit, load_reference_model, quantiser
):
    edit = create_tiny_edit()
    span = Span((5, 6, 7, 8), 1)
    [path] = selection.list_down_projections(edit.decoder, [2])
    scope = selection.create_lora_scope(edit.decoder, [path], 4, 0)
    trainable_model = edit.create_trainable_model(scope)
    adapter = trainable_model.adapters[path]
    adapter.up.fill_(0.3)

    model = copy.deepcopy(load_reference_model())
    model.get_submodule(path).weight += adapter.compute_weight_delta()
    expected_unquantised = compute_reference_log_probs(model, span)
    for module in model.model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.copy_(QUANTISERS[quantiser](module.weight).values)
    expected_quantised = compute_reference_log_probs(model, span)

    for _ in range(2):  # The second iteration reads the caches.
        log_probs = Outputs(trainable_model, [span]).log_probs
        torch.testing.assert_close(log_probs, expected_unquantised, atol=1e-4, rtol=0)
        with trainable_model.quantise_temporarily(quantiser):
            log_probs = Outputs(trainable_model, [span]).log_probs
        torch.testing.assert_close(log_probs, expected_quantised, atol=1e-4, rtol=0)
