"""Tests of the batched retention study."""

import json
import math
from dataclasses import dataclass

import pytest
import torch

from evals import Fact, FactSet, Study, UserError, load_facts, load_run
from evals.models import hardware
from evals.models.encoding import Encoder
from evals.models.hardware import BatchLimits
from eviction import Attention, Policy
from memory_pool import MemoryModel, evict
from memory_pool.backends import training_free
from memory_pool.pool import signals
from memory_pool.protocols.examples import create_retention_examples, load_distractor_passages


def compute_log_probabilities(run):
    return [math.log(item.probability) for item in run.before + run.items]


@pytest.mark.parametrize("drop", ["per-layer", "shared"])
def test_batched_study_matches_sequential_writes(ungated_run_options, disabled_plots, drop):
    facts = load_facts(ungated_run_options["facts"])
    _, distractors = load_distractor_passages(facts, "auto")
    examples = create_retention_examples(facts, distractors, 3, seed=5)
    options = {"pool_rows": 120, "drop": drop, "seed": 5, "dtype": "float32", "device": "cpu"}

    def assert_item_matches(item, memory, fact):
        probe = Encoder(memory.tokenizer).encode_fact(fact)
        [span] = probe.spans
        logits = memory.logits(span.ids)[span.start - 1 : -1]
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(span.scored_ids))
        assert math.log(item.probability) == pytest.approx(-float(loss), abs=1e-4)
        assert item.generation == memory.generate(probe.prompt_ids, probe.max_new_tokens)

    for run in evict("all", **ungated_run_options | options):
        for example in examples[:2]:
            memory = MemoryModel.load(ungated_run_options["model"], run.record.name, **options)
            for index in example.fact_indices:
                assert_item_matches(run.before[index], memory, facts.facts[index])
            for step, passage in enumerate(example.passages):
                memory.write(passage)
                for index in example.fact_indices:
                    assert_item_matches(run.items[4 * index + step], memory, facts.facts[index])


def test_results_are_independent_of_batch_size_and_other_policies(ungated_run_options, monkeypatch):
    batched_runs = evict("random,attention", **ungated_run_options)
    monkeypatch.setattr(
        BatchLimits, "compute_limits", lambda device: BatchLimits(tokens=1, bytes=1)
    )
    for batched_run in batched_runs:
        [single_run] = evict(batched_run.record.name, **ungated_run_options)
        assert compute_log_probabilities(single_run) == pytest.approx(
            compute_log_probabilities(batched_run), abs=1e-4
        )


def test_seed_determines_results(ungated_run_options):
    run, same_seed_run, other_seed_run = (
        evict(**ungated_run_options, seed=seed)[0] for seed in (1, 1, 2)
    )
    assert run.items == same_seed_run.items != other_seed_run.items


def test_measuring_subset_of_steps_does_not_change_values(ungated_run_options):
    [full_run] = evict(**ungated_run_options)
    [subset_run] = evict(**ungated_run_options, at=[2])
    assert subset_run.record.steps == [0, 2, 3]
    assert subset_run.array("probability") == pytest.approx(
        full_run.array("probability")[:, [0, 2, 3]], rel=1e-4
    )


def test_layer_jaccard_is_chance_level_per_layer_and_1_when_shared(ungated_run_options):
    per_layer_run, shared_run = evict(
        "random", **ungated_run_options | {"steps": 12}, drop="per-layer,shared"
    )
    assert per_layer_run.record.layer_jaccard == pytest.approx(
        per_layer_run.record.layer_jaccard_chance, rel=0.1
    )
    assert shared_run.record.layer_jaccard == 1
    assert shared_run.record.layer_jaccard_per_step == [1] * 13


def test_row_survival_tracks_gold_passage(ungated_run_options):
    options = ungated_run_options | {"steps": 8, "pool_rows": 200, "drop": "per-layer,shared"}
    runs = evict("random,fifo", **options)
    per_layer_run, shared_run, fifo_run, _ = runs

    survival = per_layer_run.record.survival
    assert survival["per_layer"].curve == pytest.approx(survival["per_layer"].chance, abs=0.08)
    assert survival["any_layer"].curve[4] > survival["per_layer"].curve[4] + 0.2
    assert shared_run.record.survival["any_layer"] == shared_run.record.survival["per_layer"]
    fifo_curve = fifo_run.record.survival["per_layer"].curve
    assert fifo_curve[:3] == [1, 1, 1]
    assert fifo_curve[-1] == 0
    assert [item.survival is None for item in per_layer_run.initial_items] == [False] * 6 + [True]
    report = Study.create_from_runs(runs).format_text(verbose=True)
    assert "AUC under per-layer and shared dropping" in report


def test_constant_attention_signal_is_reported_as_dead(ungated_run_options, monkeypatch):
    [live_run] = evict("attention", **ungated_run_options)
    compute_mean_attention = signals.compute_mean_attention
    monkeypatch.setattr(
        signals,
        "compute_mean_attention",
        lambda *arguments: torch.zeros_like(compute_mean_attention(*arguments)),
    )
    [dead_run] = evict(Attention(), **ungated_run_options)
    assert (live_run.record.dead_signal, dead_run.record.dead_signal) == (False, True)
    assert "Dead signal" in (dead_run.folder / "report.html").read_text(encoding="utf-8")


def test_policy_state_is_reset_for_each_example(ungated_run_options):
    @dataclass
    class CallCounter(Policy):
        call_count: int = 0

        def score(self, pool):
            assert self.call_count == pool.write_id.max() + 1
            self.call_count += 1
            return pool.slot

    assert evict(CallCounter(), **ungated_run_options)[0].record.name == "CallCounter"


def test_long_passage_is_split_without_losing_tokens(ungated_run_options, monkeypatch):
    monkeypatch.setattr(training_free, "MAX_WRITE_TOKENS", 16)
    passage = "The bell of Marrow Tower was cast by a baker in a single night. " * 3
    token_id_history = []

    @dataclass
    class TokenRecorder(Policy):
        def score(self, pool):
            assert pool.incoming <= 16
            token_id_history.append(pool.token_id[0][pool.write_id[0] >= 0].tolist())
            return pool.slot

    facts = FactSet.from_facts([Fact("The bell was cast by a", ("baker",), context=passage)])
    [run] = evict(TokenRecorder(), **ungated_run_options | {"facts": facts})
    tokenizer = MemoryModel.load(ungated_run_options["model"]).tokenizer
    assert tokenizer.decode(token_id_history[-1]).startswith(passage)
    assert len(run.items) == 4


def test_answer_position_is_fraction_of_passage(ungated_run_options):
    facts = FactSet.from_facts(
        Fact(f"Say {index}", (answer,), context="one two six ten end")
        for index, answer in enumerate(["one", "six", "no"])
    )
    [run] = evict(**ungated_run_options | {"facts": facts, "steps": 1})
    positions = [item.answer_position for item in run.initial_items]
    assert positions == [0, pytest.approx(0.4, abs=0.03), None]


def test_saved_record_is_consistent_with_items(ungated_run_options):
    [run] = evict("age:window=2", **ungated_run_options)
    assert {path.name for path in run.folder.iterdir()} == {
        "run.json",
        "items.jsonl",
        "before.jsonl",
        "curves.png",
        "report.html",
        "layer-jaccard.png",
    }
    assert load_run(run.folder) == run

    record = json.loads((run.folder / "run.json").read_text())
    assert (record["format"], record["mechanism"], record["steps"]) == (1, "eviction", [0, 1, 2, 3])
    assert record["settings"]["parameters"] == {"window": 2}

    items = [json.loads(line) for line in (run.folder / "items.jsonl").read_text().splitlines()]
    assert len(items) == 7 * 4
    target_items = [item for item in items if item["role"] == "target"]
    curve = [
        sum(item["probability"] for item in target_items if item["step"] == step) / 4
        for step in range(4)
    ]
    assert record["curves"]["target"]["probability"] == pytest.approx(curve)
    auc = record["auc"]["target"]["probability"]
    assert auc["value"] == pytest.approx(sum(curve) - (curve[0] + curve[-1]) / 2)
    assert auc["low"] < auc["value"] < auc["high"]


def test_bfloat16_results_approximate_float32(ungated_run_options):
    [float32_run] = evict("fifo", **ungated_run_options | {"dtype": "float32"})
    [bfloat16_run] = evict("fifo", **ungated_run_options | {"dtype": "bfloat16"})
    assert bfloat16_run.record.settings["dtype"] == "bfloat16"
    assert compute_log_probabilities(bfloat16_run) == pytest.approx(
        compute_log_probabilities(float32_run), abs=0.15
    )


def test_insufficient_memory_raises_user_error(ungated_run_options, monkeypatch):
    monkeypatch.setattr(hardware, "get_free_bytes", lambda device: 1000)
    with pytest.raises(UserError, match=r"needs .* GB or more, and cpu has .* use fewer --steps"):
        evict(**ungated_run_options)
