"""Activation patching, compared with forward hooks on unmodified transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from evals.models.encoding import Encoder
from evals.models.network.decoder import Decoder
from tests.conftest import get_tiny_tokenizer
from tests.unlearning.auditing.conftest import FACT_SET
from unlearning.auditing.parts.depth import compute_depth_scores, compute_patched_log_probs


@torch.no_grad()
def test_patched_log_probs_match_forward_hooks(taught_model_path, get_tiny_model_path):
    paths = (taught_model_path, get_tiny_model_path())
    model, source_model = map(AutoModelForCausalLM.from_pretrained, paths)
    encoder = Encoder(get_tiny_tokenizer())
    spans = [encoder.encode_fact(fact).spans[0] for fact in FACT_SET.facts[5:8]]
    layers = [0, 2, 3]

    def compute_expected_log_prob(span, layer):
        ids = torch.tensor([span.ids])
        outputs = []
        with source_model.model.layers[layer].register_forward_hook(
            lambda module, inputs, output: outputs.append(output)
        ):
            source_model(ids)
        with model.model.layers[layer].register_forward_hook(lambda *_: outputs[0]):
            log_probs = model(ids).logits[0].log_softmax(1)
        return sum(float(log_probs[index - 1, span.ids[index]]) for index in span.scored_positions)

    expected = [[compute_expected_log_prob(span, layer) for layer in layers] for span in spans]
    actual = compute_patched_log_probs(Decoder(model), Decoder(source_model), spans, layers)
    assert actual == pytest.approx(np.array(expected), abs=1e-3)


def test_suppression_in_one_layer_does_not_offset_knowledge_in_another():
    reference_drops = np.array([[0.01, 3, 1], [2, 2, 2], [0, -1, 0.01]])
    edited_drops = np.array([[5, -1, 20], [1, 1, 1], [9, 9, 9]])
    scores = compute_depth_scores(edited_drops, reference_drops)
    assert scores == pytest.approx([0.25, 0.5, np.nan], nan_ok=True)


def test_missing_reference_is_reported(audit_reference_model, get_tiny_model_path):
    for reference in (None, get_tiny_model_path("qwen3")):
        result = audit_reference_model("suppressed", only="diagnostics", reference=reference)
        part = result.record.parts["diagnostics"]
        assert "depth" not in part.tables
        assert part.notes[0].startswith("No depth score")
        assert part.tables["patching"].rows[-1]["edited"] > 1
