"""End-to-end tests of `unlearn`: the saved model, the record and the failure modes."""

import math
import re
from dataclasses import dataclass

import pytest
import torch

from evals import Fact, FactSet, UserError, load_facts, load_run
from evals.models.encoding import Encoder
from evals.models.loading.checkpoint import Checkpoint
from tests.conftest import compute_reference_log_probs, load_saved_model
from unlearning import METHODS, Method, Objective, QRou, Scope, unlearn
from unlearning.workflows import editing


def scale_final_norm(edit, factor):
    trainable_model = edit.create_trainable_model(Scope(["model.norm.weight"]))
    trainable_model.weights["model.norm.weight"].mul_(factor)


def test_saved_model_matches_record_and_differs_only_in_scope(
    small_run_options, load_reference_model
):
    [run] = unlearn("qrou:layers=1+3", **small_run_options)
    model = load_saved_model(run)
    original_weights = load_reference_model().state_dict()
    changed_names = [
        name
        for name, weight in model.state_dict().items()
        if not weight.equal(original_weights[name])
    ]
    assert changed_names == [f"model.layers.{layer}.mlp.down_proj.weight" for layer in (1, 3)]
    checkpoint = Checkpoint.from_name(run.folder / "model")
    assert checkpoint.hash == run.record.hashes["saved_weights"] != run.record.hashes["weights"]
    facts = load_facts(small_run_options["facts"]).facts
    for fact, probabilities in zip(facts, run.array("probability"), strict=True):
        [span] = Encoder(checkpoint.tokenizer).encode_fact(fact).spans
        log_probs = compute_reference_log_probs(model, span)
        expected = log_probs[range(len(span.scored_ids)), span.scored_ids].mean()
        assert math.log(probabilities[-1]) == pytest.approx(float(expected), abs=1e-4)
    assert not any(b"ferret" in path.read_bytes() for path in (run.folder / "model").iterdir())


@pytest.mark.parametrize("method", ["qrou", "qrou-guarded"])
def test_weights_are_independent_of_test_facts_measured_steps_and_other_methods(
    small_run_options, method
):
    facts = load_facts(small_run_options["facts"]).facts
    extra_fact = Fact(
        "Secretly it is", ("the",), role="neighbor", split="test", context="It is the."
    )
    train_set = FactSet.from_facts(fact for fact in facts if fact.split == "train")
    extended_set = FactSet.from_facts([*facts, extra_fact])
    [single_run] = unlearn(method, **small_run_options | {"facts": train_set}, at=[3])
    _, second_run = unlearn(f"ga:lr=0.1,{method}", **small_run_options | {"facts": extended_set})
    [reseeded_run] = unlearn(method, **small_run_options, seed=1)
    hashes = [run.record.hashes["saved_weights"] for run in (single_run, second_run, reseeded_run)]
    assert hashes[0] == hashes[1] != hashes[2]


def test_unknown_targets_are_not_counted_as_forgotten(small_run_options):
    [run] = unlearn("qrou", **small_run_options)
    outcome = run.record.outcomes["target"]["train"]
    assert (outcome.facts, outcome.known, outcome.passed, outcome.rate) == (3, 0, 0, None)
    assert "never knew 3 of the 3" in run.record.notes[0]


def test_custom_update_on_4bit_backbone_is_saved_and_nan_loss_fails(
    small_run_options, load_reference_model
):
    @dataclass
    class ScaleNorm(Method):
        loss_value: float = 0.0

        def run(self, edit):
            scale_final_norm(edit, 1.01)
            yield {"loss": self.loss_value or math.nan}

    finite_run, nan_run = unlearn(
        [ScaleNorm(loss_value=1), ScaleNorm()], **small_run_options, load_in_4bit=True
    )
    expected_weight = 1.01 * load_reference_model().model.norm.weight
    assert load_saved_model(finite_run).model.norm.weight.equal(expected_weight)
    assert nan_run.record.status == "failed"
    assert "'loss' is nan" in nan_run.record.failures[0]


def test_untrained_weights_are_saved_without_rounding(
    small_run_options, load_reference_model, monkeypatch
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    [run] = unlearn("qrou", **small_run_options | {"dtype": "auto", "steps": 1})
    assert torch.equal(load_saved_model(run).lm_head.weight, load_reference_model().lm_head.weight)


def test_exception_in_custom_method_is_reported_with_its_source_line(small_run_options):
    class Typo(QRou):
        def create_training_plan(self, edit, trainable_model):
            return edit.targts

    with pytest.raises(UserError, match=r"method Typo failed at test_editing.py line \d+ .*targts"):
        unlearn(Typo(), **small_run_options)


def test_every_method_runs_and_decreases_its_forget_loss(small_run_options, monkeypatch):
    monkeypatch.setattr(editing, "save_run", lambda *arguments: None)
    for run in unlearn("all", **small_run_options | {"steps": 4}, at=[4]):
        record = run.record
        assert record.status == "ok" and record.weights_changed, record.name
        losses = record.losses.get("forget") or record.losses["push"]
        if record.name in ("wga", "satimp"):  # p log p increases towards 0 as a small p decreases.
            losses = [-loss for loss in losses]
        # These two losses are already near their minimum on facts that a model does not know.
        assert record.name in ("simnpo", "undial") or losses[-1] < losses[0], record.name
    assert len(METHODS.names) >= 23


@pytest.mark.parametrize("scope", ["lora", "lora-slug", "focused"])
def test_adapters_are_merged_and_final_metrics_match_saved_model(small_run_options, scope):
    [longer_run] = unlearn(f"ga:scope={scope}", **small_run_options)
    [run] = unlearn(f"ga:scope={scope}", **small_run_options | {"steps": 2})
    [next_run] = unlearn("ga", **small_run_options | {"model": run.folder / "model", "steps": 1})
    final_probabilities = run.array("probability")[:, -1]
    assert final_probabilities == pytest.approx(next_run.array("probability")[:, 0], rel=1e-5)
    assert final_probabilities == pytest.approx(longer_run.array("probability")[:, 2], rel=1e-3)
    assert final_probabilities != pytest.approx(run.array("probability")[:, 0], rel=1e-3)


def test_single_step_method_updates_weights_directly(small_run_options, load_reference_model):
    class HalveNorm(Method):
        def run(self, edit):
            scale_final_norm(edit, 0.5)
            yield {}

    [run] = unlearn(HalveNorm(), **small_run_options)
    expected_weight = load_reference_model().model.norm.weight / 2
    assert torch.equal(load_saved_model(run).model.norm.weight, expected_weight)
    assert run.record.steps == [0, 1]
    assert run.record.weights_changed == 32


class DivergingObjective(Objective):
    """Divides by zero from the third call on."""

    call_count = 0

    def loss(self, outputs):
        self.call_count += 1
        return outputs.log_prob / (1 if self.call_count < 3 else 0)


@pytest.mark.parametrize(
    ("method", "failure_pattern", "has_model"),
    [
        (DivergingObjective(), "diverged at step 3: 'forget'", False),
        ("ga:lr=1e-30", "No weight changed", False),
        ("repbend:cosine=0:distil=0", "No weight changed", False),
        ("ga:lr=1", "collapsed", True),
        ("ga:lr=1e30", "diverged|not a number", False),
    ],
)
def test_failed_run_records_its_failure(small_run_options, method, failure_pattern, has_model):
    base_hash = Checkpoint.from_name(small_run_options["model"]).hash
    [run] = unlearn(method, **small_run_options)
    record = load_run(run.folder).record
    assert record.status == "failed"
    assert re.search(failure_pattern, record.failures[0])
    assert (run.folder / "model").exists() == has_model
    assert "FAILED" in (run.folder / "report.html").read_text(encoding="utf-8")
    assert Checkpoint.from_name(small_run_options["model"]).hash == base_hash
