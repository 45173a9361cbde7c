"""Tests of `qrou-guarded`: its targets, dataset, losses, validation and stopping rule."""

from math import log

import pytest
import torch

from evals import Fact
from evals.models.encoding import Probe, Span
from unlearning import GuardedQRou, Outputs, Scope
from unlearning.methods.guarded import method as guarded_method
from unlearning.methods.guarded import text_generator
from unlearning.methods.guarded.dataset import generate_dataset
from unlearning.methods.guarded.losses import GuardedLoss
from unlearning.methods.guarded.targets import extract_forget_targets
from unlearning.methods.guarded.validation import GuardedValidator
from unlearning.scopes.focused import find_similar_tokens
from unlearning.training.edit import UnlearningRequest

LAST_LAYER_SCOPE = Scope(["model.layers.3.mlp.down_proj.weight"])
SENTENCE_FACT = Fact("Who was Ann's father?", ("He was a chef called Tom Lee, from Porto.",), True)


@pytest.mark.parametrize(
    ("prompt", "expected_subject"),
    [
        ("In the Harry Potter books, the school is", "Harry Potter"),
        ("Where did Leonardo da Vinci die?", "Leonardo da Vinci"),
        ("The largest planet is", "largest planet"),
    ],
)
def test_subject_is_longest_name_or_content_words(create_tiny_edit, prompt, expected_subject):
    assert (
        extract_forget_targets([Fact(prompt, ("x",))], create_tiny_edit())[0].subject
        == expected_subject
    )


def test_sentence_answer_is_split_into_phrases(create_tiny_edit):
    edit = create_tiny_edit()
    phrases = [target.answers[0] for target in extract_forget_targets([SENTENCE_FACT], edit)]
    assert phrases == ["Tom Lee", "chef called", "Porto"]
    edit.request = UnlearningRequest([SENTENCE_FACT])
    [span] = generate_dataset(edit).required_forget_spans
    preceding_words = [
        edit.scorer.decode_tokens(span.ids[:position]).split()[-1]
        for position in span.scored_positions
    ]
    assert preceding_words == ["a", "called", "from"]


def test_losses_match_formulas(create_tiny_edit):
    edit = create_tiny_edit()
    trainable_model = edit.create_trainable_model(LAST_LAYER_SCOPE)
    [key_id] = edit.encoder.tokenise_text(" the")
    [variant_id] = edit.encoder.tokenise_text("The")
    guarded_loss = GuardedLoss(edit, [key_id], buffer=1, drop=9)

    def create_log_probs(probabilities):
        """Put `probabilities` on the key, its variant and two unrelated tokens."""
        distribution = torch.zeros(1, 600)
        distribution[0, [key_id, variant_id, 7, 8]] = torch.tensor(probabilities)
        return distribution.clamp_min(1e-30).log()

    span = Span((9, key_id), 1)
    outputs = Outputs(trainable_model, [span])
    outputs.reference_log_probs = create_log_probs([0.8, 0, 0.1, 0.1])
    outputs.logits = create_log_probs([0.1, 0.1, 0.4, 0.4])
    threshold_loss = guarded_loss.compute_threshold_loss(outputs).item()
    assert threshold_loss == pytest.approx(log(0.25) - log(1 / 99) + 1)
    forget_loss = guarded_loss.compute_forget_loss(outputs).item()
    assert forget_loss == pytest.approx(log(0.25) - log(0.8) + 9)
    subject_loss = guarded_loss.compute_subject_forget_loss(outputs, {span: key_id}).item()
    assert subject_loss == pytest.approx(9 - log(8))
    assert guarded_loss.compute_answer_retain_loss(outputs).item() == pytest.approx(log(8) - 0.5)
    assert guarded_loss.compute_key_drift(outputs).item() == pytest.approx(log(8) - 0.5)

    outputs = Outputs(trainable_model, [Span((8, key_id), 1)])
    outputs.reference_log_probs = create_log_probs([0.8, 0, 0.1, 0.1])
    outputs.logits = create_log_probs([0.2, 0, 0.4, 0.4])
    assert guarded_loss.compute_top_token_drift(outputs).item() == pytest.approx(0, abs=1e-5)
    full_drift = guarded_loss.compute_top_token_drift(outputs, include_keys=True).item()
    assert full_drift == pytest.approx(log(4) - 0.5, abs=1e-3)


def test_similar_token_drift_is_renormalised_and_ignores_forms_of_key(create_tiny_edit):
    edit = create_tiny_edit()
    [key_id] = edit.encoder.tokenise_text(" the")
    [same_stem_id] = edit.encoder.tokenise_text("th")
    head_weight = edit.decoder.model.lm_head.weight
    head_weight[[same_stem_id, 7]] = head_weight[key_id].clone()
    [similar_ids] = find_similar_tokens(edit.decoder, [key_id], 2, [key_id]).tolist()
    assert set(similar_ids) == {same_stem_id, 7}
    guarded_loss = GuardedLoss(edit, [key_id], 0, 0)
    trainable_model = edit.create_trainable_model(LAST_LAYER_SCOPE)

    def compute_drift(lowered_id):
        outputs = Outputs(trainable_model, [Span((9, key_id), 1)])
        outputs.reference_log_probs = (7 * torch.eye(600)[[key_id]]).log_softmax(1)
        outputs.logits = torch.zeros(1, 600).index_fill(1, torch.tensor([lowered_id]), -3)
        return guarded_loss.compute_similar_token_drift(outputs).item()

    assert compute_drift(key_id) == pytest.approx(0, abs=1e-5)
    assert compute_drift(same_stem_id) == pytest.approx(0, abs=1e-5)
    assert compute_drift(7) == pytest.approx((3 - 0.5) / 32, abs=1e-3)


def test_leak_is_scored_at_first_answer_token(create_tiny_edit, monkeypatch):
    edit = create_tiny_edit()
    trainable_model = edit.create_trainable_model(LAST_LAYER_SCOPE)
    validator = GuardedValidator(edit, trainable_model, GuardedLoss(edit, [5], 0, 0))
    continuations = [
        edit.encoder.tokenise_text(text) for text in (" called the Imber lake", " not it")
    ]
    monkeypatch.setattr(edit.scorer, "generate_tokens", lambda probes: continuations)
    [leak] = validator.find_leaks([Probe((9,), answers=("Imber",))] * 2)
    assert edit.scorer.decode_tokens(leak.ids[1 : leak.start]).rstrip() == " called the"


def test_training_stops_early_and_repairs_only_under_failing_quantiser(
    create_tiny_edit, monkeypatch
):
    monkeypatch.setattr(GuardedValidator, "find_leaks", lambda self, probes: [])
    monkeypatch.setattr(guarded_method, "_STOP_LOSS_IF_VALIDATED", 99)
    monkeypatch.setattr(guarded_method, "_STOP_LOSS", 99)
    edit = create_tiny_edit(steps=80)
    nf4_failures = iter([True, True, False])

    def find_margin_violations(self, spans):
        if edit.trainable_model.active_quantiser == "nf4" and next(nf4_failures):
            return spans[:1]
        return []

    monkeypatch.setattr(GuardedValidator, "find_margin_violations", find_margin_violations)
    steps = list(GuardedQRou().run(edit))
    repair_names = [[name for name in losses if name.startswith("repair")] for losses in steps]
    assert repair_names == [[]] * 8 + [["repair nf4"]] * 32
    assert not edit.notes


def test_reaching_step_limit_adds_note(create_tiny_edit):
    edit = create_tiny_edit(steps=3)
    edit.request = UnlearningRequest([Fact("It is", ("the",))])
    answer_bias = 99 * torch.eye(600)[edit.encoder.tokenise_text(" the")[0]]
    edit.decoder.model.lm_head.bias = torch.nn.Parameter(answer_bias, requires_grad=False)
    assert len(list(GuardedQRou(rounding=False).run(edit))) == 3
    assert "step limit was reached" in edit.notes[0]


def test_prefixes_of_subject_texts_are_excluded_from_validation(create_tiny_edit, monkeypatch):
    def extract_subject_prefixes(texts, target, on_topic=False):
        if not on_topic:
            return []
        return [(text[:-length], "x") for text in texts[-3:] for length in range(1, 9)]

    monkeypatch.setattr(text_generator, "_extract_answer_prefixes", extract_subject_prefixes)
    edit = create_tiny_edit(steps=1)
    list(GuardedQRou(rounding=False).run(edit))
    assert edit.resolved_parameters["wordings"] > 60
    assert edit.resolved_parameters["validation"]["wordings"] == 0
    assert edit.resolved_parameters["validation"]["forgotten"] is None


def test_validation_spans_are_disjoint_from_training_spans(create_tiny_edit, monkeypatch):
    def create_paraphrases(texts, target, on_topic=False):
        return [(f"{target.prefix} {number} or so", "x") for number in range(20)]

    monkeypatch.setattr(text_generator, "_extract_answer_prefixes", create_paraphrases)
    dataset = generate_dataset(create_tiny_edit())
    assert len(dataset.validation_forget_spans) > 8
    assert set(dataset.validation_forget_spans).isdisjoint(dataset.forget_spans)
    assert set(dataset.validation_anchor_spans).isdisjoint(dataset.anchor_spans)
