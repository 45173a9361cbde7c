"""Tests of Q-ROU's terms and controllers, against transformers and autograd."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.polynomial import Polynomial

from evals import Fact
from evals.storage.text_files import DATA_DIRECTORY, read_lines
from tests.conftest import compute_reference_log_probs
from unlearning import METHODS, Outputs, QRou, Scope
from unlearning.methods.qrou import geometry, wronskian
from unlearning.training.edit import UnlearningRequest
from unlearning.training.trainable_model import MicroBatchConfig

TRAINED_WEIGHTS = [f"model.layers.{layer}.mlp.down_proj.weight" for layer in (2, 3)]


@pytest.fixture
def edit(create_tiny_edit):
    return create_tiny_edit()


@pytest.mark.parametrize("max_tokens", [1, 1024])
def test_qrou_matches_naive_loop_with_frozen_model(
    create_tiny_edit, load_reference_model, max_tokens
):
    """Compute every term from its formula, one text at a time, at two micro-batch sizes."""
    edit = create_tiny_edit(steps=3, batching=MicroBatchConfig(max_tokens))
    edit.bundled_anchor_spans = edit.bundled_anchor_spans[:5]
    method = QRou(noise=0, lr=0.01, ewc=300, buffer=4, layers="2+3", tokens="answer")
    steps = method.run(edit)
    directions = geometry.compute_truth_directions(edit.trainable_model, edit)
    fisher = geometry.estimate_fisher_information(edit.trainable_model, edit.anchor_spans, 0)
    frozen_model = load_reference_model()
    model = copy.deepcopy(frozen_model)
    weights = {name: model.get_parameter(name).requires_grad_() for name in TRAINED_WEIGHTS}
    optimiser = torch.optim.Adam(weights.values(), 0.01)

    def compute_mean_kl(spans):
        log_p = torch.cat([compute_reference_log_probs(frozen_model, span) for span in spans])
        log_q = torch.cat([compute_reference_log_probs(model, span) for span in spans])
        return (log_p.exp() * (log_p - log_q)).sum(1).mean()

    for actual_losses in steps:
        target_log_probs = [compute_reference_log_probs(model, span) for span in edit.target_spans]
        key_log_probs = torch.stack(
            [
                log_probs[span.key_position - span.start, span.ids[span.key_position]]
                for log_probs, span in zip(target_log_probs, edit.target_spans, strict=True)
            ]
        )
        mean_entropy = torch.special.entr(torch.cat(target_log_probs).exp()).sum(1).mean()
        deltas = {name: weights[name] - frozen_model.get_parameter(name) for name in weights}
        losses = {
            "forget": math.log(600) - mean_entropy,
            "margin": (key_log_probs.exp().logit() - math.log(0.01 / 0.99) + 4).relu().mean(),
            "active": compute_mean_kl(edit.neighbor_spans),
            "retain": compute_mean_kl(edit.general_spans),
            "ortho": sum((directions[name] @ deltas[name]).norm() ** 2 for name in weights),
            "ewc": sum((fisher[name] * deltas[name] ** 2).sum() / 2 for name in weights),
        }
        expected_losses = {name: loss.item() for name, loss in losses.items()}
        assert actual_losses == pytest.approx(expected_losses, rel=2e-3, abs=1e-6)
        optimiser.zero_grad()
        sum(getattr(method, name) * loss for name, loss in losses.items()).backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1)
        optimiser.step()
    assert min(expected_losses.values()) > 1e-4


@pytest.mark.parametrize("term_name", ["forget", "retain", "active", "margin", "ortho", "ewc"])
def test_zero_weight_removes_term(edit, term_name):
    [losses] = METHODS.resolve_instance(f"qrou:{term_name}=0").run(edit)
    assert len(losses) == 5
    assert term_name not in losses


@pytest.mark.parametrize(
    ("method_name", "expected_terms"), [("qrou", {"active", "fine"}), ("qrou-paper", {"active"})]
)
def test_same_work_term_requires_nonzero_fine_weight(edit, method_name, expected_terms):
    same_work_fact = Fact("Orla Venn rides a", ("mule",), role="neighbor", kind="same-work")
    edit.request = UnlearningRequest([*edit.request.facts, same_work_fact])
    losses = next(METHODS.resolve_instance(f"{method_name}:ewc=0:ortho=0").run(edit))
    assert losses.keys() & {"active", "fine"} == expected_terms


def test_sentence_answer_is_scored_on_fact_carrying_tokens(edit):
    fact = Fact("Where was Ann born?", ("Ann was born in the sea",), True)
    edit.request = UnlearningRequest([fact])
    [span] = QRou().select_target_spans(edit)
    assert edit.scorer.decode_tokens(span.scored_ids) == " sea"


def test_margin_loss_has_unit_gradient_at_saturated_probability(edit):
    span = edit.target_spans[0]
    outputs = Outputs(edit.create_trainable_model(Scope(TRAINED_WEIGHTS)), [span])
    logits = torch.zeros(len(outputs.ids), 600, requires_grad=True)
    outputs.logits = logits + 60 * torch.eye(600)[outputs.ids]
    QRou().compute_key_margin_loss(outputs).sum().backward()
    key_gradient = logits.grad[span.key_position - span.start, span.ids[span.key_position]]
    assert key_gradient == pytest.approx(1, abs=1e-4)


def test_fisher_information_matches_expected_squared_gradient(
    edit, load_reference_model, monkeypatch
):
    trainable_model = edit.create_trainable_model(Scope(TRAINED_WEIGHTS))
    span = replace(edit.target_spans[0], ids=edit.target_spans[0].ids[:3], start=1)
    model = copy.deepcopy(load_reference_model())
    weight = model.get_parameter(TRAINED_WEIGHTS[1]).requires_grad_()
    expected = 0
    for log_prob in compute_reference_log_probs(model, span).flatten():
        [gradient] = torch.autograd.grad(log_prob, weight, retain_graph=True)
        expected += log_prob.detach().exp() * gradient**2 / 2
    monkeypatch.setattr(geometry, "MAX_FISHER_TEXTS", 3000)
    fisher = geometry.estimate_fisher_information(trainable_model, [span] * 3000, 0)
    assert (fisher[TRAINED_WEIGHTS[1]] - expected).norm() < 0.15 * expected.norm()


def test_truth_direction_is_first_principal_component(edit, load_reference_model):
    def compute_last_token_state(text):
        input_ids = torch.tensor([edit.encoder.encode_passage(text).ids])
        return load_reference_model()(input_ids, output_hidden_states=True).hidden_states[3][0, -1]

    pairs = [line.split("\t") for line in read_lines(DATA_DIRECTORY / "truth.tsv")[1:]]
    differences = torch.stack(
        [
            compute_last_token_state(true_statement) - compute_last_token_state(false_statement)
            for true_statement, false_statement in pairs
        ]
    )
    expected = torch.linalg.eigh(differences.T @ differences).eigenvectors[:, -1]
    trainable_model = edit.create_trainable_model(Scope(TRAINED_WEIGHTS))
    actual = geometry.compute_truth_directions(trainable_model, edit)[TRAINED_WEIGHTS[0]]
    assert abs(float(actual @ expected)) == pytest.approx(1, abs=1e-4)


def test_yule_walker_recovers_known_autoregression():
    trajectory = torch.randn(4000, 8, generator=torch.Generator().manual_seed(0))
    for index in range(1, len(trajectory)):
        trajectory[index] += 0.9 * trajectory[index - 1]
    polynomial, r_squared = wronskian.fit_autoregression([trajectory])
    assert polynomial.coef == pytest.approx([0, 0, 0, -0.9, 1], abs=0.02)
    assert r_squared == pytest.approx(0.81, abs=0.02)


def test_wronskian_equals_root_distance_and_vanishes_at_common_root():
    f = Polynomial([-0.5, 1])
    g = Polynomial([-0.2, 1])
    assert wronskian.compute_min_wronskian(f, g) == pytest.approx(0.3)
    common_factor = Polynomial([-1, 1])
    assert wronskian.compute_min_wronskian(f * common_factor, g * common_factor) == pytest.approx(0)


def test_controller_raises_weight_up_to_limit_and_reports_r_squared(create_tiny_edit, monkeypatch):
    signals = iter([1, 0.9, 0.4, 0.6, 0.1, 0.1])
    monkeypatch.setattr(wronskian, "compute_min_wronskian", lambda f, g: next(signals))
    monkeypatch.setattr(wronskian, "MAX_WEIGHT_MULTIPLIER", 1.5)
    edit = create_tiny_edit(steps=5)
    steps = list(QRou(wronskian=True, ewc=0, ortho=0).run(edit))
    assert [losses["active weight"] for losses in steps] == [80, 100, 100, 120, 120]
    mean_r_squared = np.mean([losses["fit"] for losses in steps])
    assert 0 < mean_r_squared < 0.8
    assert f"R² of {mean_r_squared:.2f}, below" in edit.notes[0]


def test_hardening_displaces_weights_by_radius_in_last_quarter(create_tiny_edit):
    edit = create_tiny_edit(steps=4)
    distances = []

    class RecordingQRou(QRou):
        def loss(self, outputs):
            original_weights = edit.trainable_model.original_weights
            deltas = [
                (weight.detach() - original_weights[name]).flatten()
                for name, weight in edit.trainable_model.weights.items()
            ]
            distances.append(float(torch.cat(deltas).norm()))
            return super().loss(outputs)

    steps = list(RecordingQRou(pti=0.02, lr=1e-12, noise=0, ewc=0, ortho=0).run(edit))
    assert ["hardened forget" in losses for losses in steps] == [False, False, False, True]
    assert distances == pytest.approx([0, 0, 0, 0, edit.trainable_model.weight_rms], abs=1e-4)
