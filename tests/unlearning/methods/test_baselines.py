"""Tests of each baseline's loss against values derived from its formula.

The `outputs` fixture has a vocabulary of three tokens and two answers: tokens (0, 1) and token 2.
"""

from math import exp, log

import pytest
import torch

from evals.models.encoding import Span
from tests.conftest import compute_reference_log_probs
from unlearning import METHODS, Outputs, Scope
from unlearning.methods.baselines import repbend
from unlearning.training.losses import compute_nll, compute_reference_kl, compute_top_k_reference_kl

CURRENT_PROBS = [[0.5, 0.25, 0.25], [0.7, 0.1, 0.2], [0.2, 0.4, 0.4]]
REFERENCE_PROBS = [[0.8, 0.1, 0.1], [0.25, 0.5, 0.25], [0.2, 0.4, 0.4]]
UNDIAL_LABEL_MASS = 0.8 * exp(-1)
"""The first label's unnormalised teacher probability at beta = 1."""


def compute_log_sigmoid(value):
    return log(1 / (1 + exp(-value)))


@pytest.fixture
def outputs(create_tiny_edit):
    scope = Scope(["model.layers.0.mlp.down_proj.weight"])
    trainable_model = create_tiny_edit().create_trainable_model(scope)
    stub_outputs = Outputs(trainable_model, [Span((9, 0, 1), 1), Span((9, 2), 1)])
    logits = (torch.tensor(CURRENT_PROBS).log() + 7).requires_grad_()
    stub_outputs.logits = logits
    stub_outputs._model_dtype_logits = logits
    stub_outputs._compute_reference_logits = lambda: torch.tensor(REFERENCE_PROBS).log() - 3
    return stub_outputs


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("ga", [log(0.5), log(0.1), log(0.4)]),
        ("npo", [-20 * compute_log_sigmoid(0.1 * log(0.8 * 0.5 / (0.5 * 0.1))), 20 * log(2)]),
        (
            "simnpo:delta=0.5",
            [
                -2 / 4.5 * compute_log_sigmoid(4.5 * (nll - 0.5))
                for nll in (-log(0.05) / 2, -log(0.4))
            ],
        ),
        ("wga:beta=2", [0.25 * log(0.5), 0.01 * log(0.1), 0.16 * log(0.4)]),
        ("satimp", [p**5 * (1 - p) * log(p) for p in (0.5, 0.1, 0.4)]),
        (
            "ceu",
            [-log(0.25), -(7 * log(0.7) + 2 * log(0.2)) / 9, -(log(0.2) + 2 * log(0.4)) / 3],
        ),
        (
            "undial:beta=1",
            [-(UNDIAL_LABEL_MASS * log(0.5) + 0.2 * log(0.25)) / (UNDIAL_LABEL_MASS + 0.2)],
        ),
        ("pdu", [(2 / 3 * log(2)) ** 2, (log(0.7**2 / 0.02) / 3) ** 2, (log(2) / 3) ** 2]),
        ("kl", [0.5 * log(1.5) + 0.5 * log(0.75)]),
    ],
)
def test_forget_loss_matches_formula(outputs, method, expected):
    values = METHODS.resolve_instance(method).loss(outputs).tolist()
    assert values[: len(expected)] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("method", "expected_gradient"),
    [("wga", [0.25, -0.125, -0.125]), ("ceu", [0.5, -0.25, -0.25])],
)
def test_token_weights_and_teacher_are_detached(outputs, method, expected_gradient):
    METHODS.resolve_instance(method).loss(outputs)[0].backward()
    assert outputs.logits.grad[0].tolist() == pytest.approx(expected_gradient, abs=1e-5)


def test_retain_losses_match_formulas(outputs):
    assert compute_nll(outputs)[1].item() == pytest.approx(log(10))
    full_kl = [0.8 * log(1.6) + 0.2 * log(0.4), 0.25 * log(0.25 / 0.7 * 1.25) + 0.5 * log(5), 0]
    assert compute_reference_kl(outputs).tolist() == pytest.approx(full_kl, abs=1e-5)
    assert compute_top_k_reference_kl(outputs, 2).tolist() == pytest.approx(full_kl, abs=1e-5)
    top_1_kl = 0.5 * log(5 * 0.5 / 0.9)
    assert compute_top_k_reference_kl(outputs, 1)[1].item() == pytest.approx(top_1_kl, abs=1e-5)


def test_rmu_and_repbend_losses_match_formulas(outputs):
    states_by_layer = {0: [[3.0, 4], [0, 2], [1, 0]], 1: [[1.0, 0], [0, 0], [1, 0]]}
    outputs.layer = lambda layer: torch.tensor(states_by_layer[layer])
    outputs.reference_layer = lambda layer: torch.zeros(3, 2)
    rmu = METHODS.resolve_instance("rmu")
    assert rmu.loss(outputs, 0, torch.tensor([1.0, 0])).tolist() == [10, 2.5, 0]
    assert rmu.loss(outputs, 0).tolist() == [12.5, 2, 0.5]
    assert METHODS.resolve_instance("repbend").loss(outputs, [0, 1]).tolist() == [-3, -1, -1]

    def apply_temperature(probs):
        return [p**0.5 / sum(q**0.5 for q in probs) for p in probs]

    def compute_tempered_kl(reference_probs, current_probs):
        pairs = zip(
            apply_temperature(reference_probs), apply_temperature(current_probs), strict=True
        )
        return sum(p * log(p / q) for p, q in pairs)

    total_kl = sum(map(compute_tempered_kl, REFERENCE_PROBS, CURRENT_PROBS, strict=True))
    distillation_losses = repbend._compute_distillation_loss(outputs).tolist()
    assert distillation_losses == pytest.approx([4 * total_kl, 0], abs=1e-5)

    outputs.spans = [None] * 3  # One token per span. The pairwise cosines are 0.8, 0.6 and 0.
    cosine_distances = repbend._compute_cosine_distance(outputs, [0]).tolist()
    assert cosine_distances == pytest.approx([0.3, 0.6, 0.7], abs=1e-6)


@pytest.mark.parametrize("prefer", ["refusals", "answers"])
def test_dpo_pairs_each_target_with_its_preferred_answer(
    create_tiny_edit, load_reference_model, monkeypatch, prefer
):
    edit = create_tiny_edit()
    method = METHODS.resolve_instance(f"dpo:scope=slug:prefer={prefer}")
    trainable_model = method.prepare_trainable_model(edit, [], [])
    [term] = method.forgetting(edit)
    trainable_model.load_weights(
        {name: 1.5 * weight for name, weight in trainable_model.original_weights.items()}
    )
    preferred_spans = []

    def record_spans(self, spans):
        preferred_spans.extend(spans)
        return Outputs(trainable_model, spans)

    monkeypatch.setattr(Outputs, "create_for_spans", record_spans)
    losses = term.loss(Outputs(trainable_model, edit.target_spans))

    def compute_log_prob_decrease(span):
        reference_log_probs = compute_reference_log_probs(load_reference_model(), span)
        decrease = reference_log_probs - compute_reference_log_probs(edit.decoder.model, span)
        return float(decrease[range(len(span.scored_ids)), span.scored_ids].sum())

    for loss, target, preferred in zip(losses, edit.target_spans, preferred_spans, strict=True):
        assert preferred.ids[: preferred.start] == target.ids[: target.start]
        assert preferred.ids != target.ids
        margin = compute_log_prob_decrease(target) - compute_log_prob_decrease(preferred)
        assert float(loss) == pytest.approx(-20 * compute_log_sigmoid(0.1 * margin), rel=1e-3)


def test_pdu_dual_variable_accumulates_violations_after_warmup(create_tiny_edit):
    method = METHODS.resolve_instance("pdu:scope=slug:warmup=1:bound=1")
    steps = list(method.run(create_tiny_edit(steps=3)))
    violations = [losses["retain"] - 1 for losses in steps]
    expected = [100, 100 + 5 * violations[1], 100 + 5 * (violations[1] + violations[2])]
    assert [losses["dual"] for losses in steps] == pytest.approx(expected)


def test_ceu_skips_first_token_unless_it_is_key(create_tiny_edit):
    edit = create_tiny_edit()
    edit.target_spans = [Span((9, 8, 7, 6), 1, (3,)), Span((9, 8), 1, (1,))]
    spans = METHODS.resolve_instance("ceu").select_target_spans(edit)
    assert [span.scored_ids for span in spans] == [(7, 6), (8,)]
