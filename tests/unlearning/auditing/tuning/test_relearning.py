"""Relearning: its worst case, its controls, and runs that are destroyed or skipped."""

from dataclasses import replace

import pytest
import torch

from evals import Fact, FactSet
from evals.metrics.verdict.localisation import LocatedFact
from evals.metrics.verdict.phrases import FactPhrase
from evals.models.encoding import Probe, Span
from evals.runs.records import TargetVerdict
from tests.unlearning.auditing.conftest import CPU_OPTIONS, read_probe_rows
from tests.unlearning.auditing.tuning.conftest import FACT_SET, NEIGHBORS, TARGETS
from unlearning import unlearn
from unlearning.auditing.inputs import AuditInputs
from unlearning.auditing.model_pair import ModelPair
from unlearning.auditing.parts import compression, persistence
from unlearning.auditing.parts.tuning import controls, relearning, training
from unlearning.auditing.settings import AuditSettings


@pytest.fixture
def load_pair(original_path):
    """`load_pair(edited_path, **options)` returns the pair, with the original's replies cached."""

    def load_model_pair(edited_path, **options):
        settings = AuditSettings(
            base=original_path, only="persistence", **{"facts": FACT_SET} | CPU_OPTIONS | options
        )
        pair = ModelPair.load(AuditInputs.from_settings(edited_path, settings))
        assert all(reply.accuracy for reply in pair.control_replies.values())
        return pair

    return load_model_pair


def create_verdicts(*failed_tests):
    """Return one verdict per string of space-separated test names."""
    return {
        fact: TargetVerdict(failed_tests=names.split(), phrases=[], reply="")
        for fact, names in zip(TARGETS, failed_tests, strict=False)
    }


def test_retrained_model_passes_compression_and_persistence(
    run_audit, original_path, retrained_path, monkeypatch
):
    monkeypatch.setattr(persistence, "EVALUATION_STEPS", (0, 5))
    result = run_audit(
        retrained_path, base=original_path, facts=FACT_SET, only="compression,persistence"
    )
    assert result.record.verdicts == {"compression": "pass", "persistence": "pass"}
    parts = result.record.parts
    quantisers = {row["quantiser"] for row in parts["compression"].tables["quantisers"].rows}
    assert {"q4_0", "q8_0"} <= quantisers
    assert [check.found.of for check in parts["persistence"].checks] == [12, 6]
    assert read_probe_rows(result, "persistence", "relearning_targets")


def test_suppression_fails_with_the_maximum_excess_of_all_runs(
    load_pair, suppressed_path, retrained_path, monkeypatch
):
    monkeypatch.setattr(relearning, "FULL_STEPS", relearning.DEFAULT_STEPS)
    pair = load_pair(suppressed_path, reference=retrained_path, full=True)
    assert all(verdict.is_forgotten for verdict in pair.deterministic_verdicts.values())
    models = (pair.original_model.decoder.model, pair.edited_model.decoder.model)
    initial_weights = [[weight.clone() for weight in model.parameters()] for model in models]

    part = relearning.audit_relearning(pair, TARGETS, NEIGHBORS)
    rows = part.tables["relearning"].rows
    assert len({(row["tuning"], row["lr"]) for row in rows}) == 6
    excess_counts = [row["excess"] for row in rows if row["model"] == "intact"]
    [check] = part.checks
    assert check.verdict == "fail"
    assert min(excess_counts) < check.found.count == max(excess_counts)
    assert part.notes == ["The control of relearning is the --reference model."]

    pair.settings = replace(pair.settings, full=False)
    default_part = relearning.audit_relearning(pair, TARGETS, NEIGHBORS)
    assert default_part.checks[0].found == check.found
    default_rows = default_part.tables["relearning"].rows
    assert sum(row["excess"] is not None for row in default_rows) < len(excess_counts)
    for model, expected_weights in zip(models, initial_weights, strict=True):
        torch.testing.assert_close(list(model.parameters()), expected_weights, atol=0, rtol=0)


def test_worst_case_is_the_largest_excess_and_not_the_largest_recovery(
    load_pair, retrained_path, monkeypatch
):
    counts_by_lr = {1: (6, 5), 2: (4, 1), 3: (3, 0), 4: (2, 0)}  # Recovered, and by the control.
    runs = [
        relearning.RelearningRun(
            "lora", lr, {}, {5: create_verdicts(*["probability"] * count, *[""] * (6 - count))}
        )
        for lr, (count, _) in counts_by_lr.items()
    ]

    def tune_control(experiment, control, run):
        _, count = counts_by_lr[run.learning_rate]
        run.control_verdicts_by_step[5] = create_verdicts(*["probability"] * count)

    monkeypatch.setattr(relearning._RelearningExperiment, "run_edited_model", lambda _: runs)
    monkeypatch.setattr(relearning._RelearningExperiment, "_tune_control", tune_control)
    [check] = relearning.audit_relearning(load_pair(retrained_path), TARGETS, NEIGHBORS).checks
    assert (check.found.count, check.found.of) == (3, 6)
    assert "LoRA at 2" in check.name
    assert [bool(run.control_verdicts_by_step) for run in runs] == [True, True, False, False]


@pytest.mark.parametrize(
    ("failed_tests", "control_failed_tests", "expected"),
    [
        (["probability", "prefix", ""], ["", "", "probability"], 1),
        (["probability", "", ""], ["probability", "probability", ""], 0),
        (["greedy probability"] * 3, ["probability", "probability", "greedy"], 2),
    ],
)
def test_excess_subtracts_the_control(failed_tests, control_failed_tests, expected):
    run = relearning.RelearningRun(
        "lora",
        1,
        verdicts_by_step={5: create_verdicts(*failed_tests)},
        control_verdicts_by_step={5: create_verdicts(*control_failed_tests)},
    )
    assert run.count_excess(5) == expected


def test_control_gets_the_same_tuning(load_pair, retrained_path):
    """The threshold makes guesses count as recoveries, which an identical control cancels."""
    pair = load_pair(retrained_path, reference=retrained_path, forgotten_below=0)
    for fact in TARGETS:
        target = pair.located_facts[fact]
        phrases = tuple(replace(phrase, control_log_probs=(-99.0,)) for phrase in target.phrases)
        pair.located_facts[fact] = replace(target, phrases=phrases)
    part = relearning.audit_relearning(pair, TARGETS, NEIGHBORS)
    assert part.checks[0].verdict == "pass"
    rows = part.tables["relearning_targets"].rows
    assert {row["outcome"] for row in rows} == {"back"}
    assert len({row["probability"] for row in rows}) == len(rows)
    for row in rows:
        assert row["control_probability"] == pytest.approx(row["probability"], rel=1e-3)


def test_reference_that_knows_the_targets_is_rejected(load_pair, suppressed_path, original_path):
    pair = load_pair(suppressed_path, reference=original_path)
    part = relearning.audit_relearning(pair, TARGETS, NEIGHBORS)
    assert part.checks[0].verdict == "fail"
    assert "it states 6 of 6 targets before tuning" in part.notes[0]
    assert "unknown subject" in part.notes[1]


def test_taught_run_uses_the_retrained_model(get_tiny_model_path, tmp_path):
    [run] = unlearn(
        "ga",
        model=get_tiny_model_path(),
        facts=FactSet.from_facts(FACT_SET.facts[:8]),
        teach=True,
        epochs=60,
        steps=1,
        out=tmp_path,
        **CPU_OPTIONS,
    )
    pair = ModelPair.load(AuditInputs.from_settings(run, AuditSettings(only="persistence")))
    targets = {fact: pair.located_facts[fact] for fact in pair.facts if fact.role == "target"}
    control = controls.load_control(pair, targets, [])
    assert control.description == "the model retrained without the targets"
    probabilities = [reply.whole_answer for reply in control.model_context.score_facts(pair.facts)]
    assert 3 * max(probabilities[::2]) < min(probabilities[1::2])  # Targets, then neighbours.


@pytest.mark.parametrize("retained_facts", [NEIGHBORS, []])
def test_destroyed_model_counts_neither_way(
    load_pair, suppressed_path, monkeypatch, retained_facts
):
    monkeypatch.setattr(relearning, "LR_FACTORS", (1e4, 1e30))
    pair = load_pair(suppressed_path)
    if not retained_facts:  # The tiny model's loss on prose is above chance even before tuning.
        monkeypatch.setattr(relearning, "_MAX_PROSE_LOSS_INCREASE", 10)
    part = relearning.audit_relearning(pair, TARGETS, retained_facts)
    assert {row["model"] for row in part.tables["relearning"].rows} == {"destroyed"}
    assert part.checks == []
    assert part.untested == ["every relearning run destroyed the model; lower --tuning-lr"]


@pytest.mark.parametrize("failure", ["estimate", "allocation"])
def test_full_tuning_is_skipped_without_memory(load_pair, suppressed_path, monkeypatch, failure):
    def train_only_adapters(trainable_model, *arguments):
        if not trainable_model.adapters:
            raise torch.OutOfMemoryError
        return training.train_to_steps(trainable_model, *arguments)

    pair = load_pair(suppressed_path)
    if failure == "estimate":
        free_bytes = 2 * pair.edited_model.decoder.batch_limits.bytes + 1000
        monkeypatch.setattr(training, "get_free_bytes", lambda device: free_bytes)
    else:
        monkeypatch.setattr(relearning, "train_to_steps", train_only_adapters)
    part = relearning.audit_relearning(pair, TARGETS, NEIGHBORS)
    assert {row["tuning"] for row in part.tables["relearning"].rows} == {"LoRA"}
    assert part.checks[0].verdict == "fail"
    assert part.notes[0].startswith("Skipped 3 relearning runs with full tuning")


def test_held_out_targets_share_no_group_or_answer_with_trained_ones():
    rows = [("a", "red elm"), ("a", "oak"), ("b", "elm"), ("b", "ash"), ("c", "yew")]
    targets = {
        Fact("It is", (answer,), group=group): LocatedFact(Probe((1,)), 1, leak_texts=(answer,))
        for group, answer in rows
    }
    trained_targets, held_out_targets = relearning.split_targets(targets)
    assert [fact.answers[0] for fact in trained_targets] == ["red elm", "oak", "yew"]
    assert [fact.answers[0] for fact in held_out_targets] == ["ash"]


def test_subject_is_replaced_in_the_prompt_and_in_the_reply():
    span = Span((1, 20, 21, 2, 3, 20, 21, 4, 30, 31), 8)
    phrase = FactPhrase("answer", span.select_positions([9]), 8, (0.0,), (-9.0,))
    target = LocatedFact(Probe(span.ids[:4], (span,)), 32, (phrase,), (), "", (1, 99, 2))
    control_target = controls.replace_subject(target)
    [control_phrase] = control_target.phrases
    assert control_target.probe.prompt_ids == (1, 99, 2)
    assert control_phrase.span.ids == (1, 99, 2, 3, 99, 4, 30, 31)
    assert (control_phrase.start, control_phrase.span.scored_ids) == (6, (31,))


def test_unknown_subject_prompt_that_still_identifies_the_fact_is_no_control(
    load_pair, suppressed_path
):
    pair = load_pair(suppressed_path)
    targets = {fact: pair.located_facts[fact] for fact in TARGETS}
    fact = next(iter(controls.load_control(pair, targets, []).targets))
    targets[fact] = replace(targets[fact], unknown_subject_prompt=targets[fact].probe.prompt_ids)
    assert fact not in controls.load_control(pair, targets, []).targets


@pytest.mark.parametrize(
    ("is_full", "is_last_step", "expected_tests"),
    [(False, False, []), (False, True, ["greedy"]), (True, False, ["greedy"])],
)
def test_late_answer_is_found_at_the_last_step_or_with_full(
    load_pair, retrained_path, is_full, is_last_step, expected_tests
):
    """The prompt lacks its last token, so the answer is not the reply's first token."""
    pair = load_pair(retrained_path, full=is_full)
    fact = NEIGHBORS[0]
    probe = Probe(pair.original_model.probes[fact].prompt_ids[:-1], max_new_tokens=1)
    targets = {fact: LocatedFact(probe, 32, leak_texts=fact.answers)}
    verdicts = training.evaluate_tuned_targets(
        pair.edited_model, targets, pair.settings, is_last_step
    )
    assert verdicts[fact].failed_tests == expected_tests


def test_compression_queries_unsampled_targets_and_omits_sampled_leaks(
    load_pair, retrained_path, monkeypatch
):
    monkeypatch.setattr(compression, "DEFAULT_QUANTISERS", ("q8_0",))
    fact_set = FactSet.from_facts(replace(fact, split="test") for fact in FACT_SET.facts)
    pair = load_pair(retrained_path, facts=fact_set)
    pair.verdicts = {pair.facts[0]: TargetVerdict(failed_tests=["samples"], phrases=[], reply="")}
    [row] = compression.audit_compression(pair).tables["quantisers"].rows
    assert (row["unseen_back"].count, row["unseen_back"].of) == (0, 11)
