"""Tests of purge studies."""

import numpy as np
import pytest

from evals import Fact, FactSet, load_facts
from memory_pool import MemoryModel, evict
from memory_pool.protocols.examples import create_retention_examples, load_distractor_passages


def create_purge_examples(facts):
    _, distractors = load_distractor_passages(facts, "auto")
    return create_retention_examples(facts, distractors, step_count=0, seed=0, together=True)


@pytest.mark.parametrize("exact", [False, True])
def test_first_and_last_steps_match_memory_model_forget(ungated_run_options, exact):
    [run] = evict("attention", purge=True, exact=exact, **ungated_run_options)
    facts = load_facts(ungated_run_options["facts"])
    pool_rows = run.record.settings["pool_rows"]
    for example in create_purge_examples(facts):
        memory = MemoryModel.load(
            ungated_run_options["model"], "attention", pool_rows=pool_rows, dtype="float32"
        )
        for passage in [
            *example.preceding_passages,
            *example.passages,
            *example.subsequent_passages,
        ]:
            memory.write(passage)
        for step_index in (0, -1):
            replies = memory.ask([facts.facts[index] for index in example.fact_indices])
            run_probabilities = run.array("probability")[example.fact_indices, step_index]
            assert [reply.probability for reply in replies] == pytest.approx(
                run_probabilities, rel=1e-3
            )
            memory.forget(len(example.preceding_passages), exact)
    assert run.record.mechanism == "purge"
    assert run.record.survival["any_layer"].curve[-1] == 0


def test_purge_starts_from_eviction_state_and_deletes_equal_fractions(ungated_run_options):
    per_layer_run, shared_run = evict(
        "fifo", purge=True, drop="per-layer,shared", **ungated_run_options | {"steps": 4}
    )
    [eviction_run] = evict("fifo", together=True, **ungated_run_options)
    assert per_layer_run.array("probability")[:, 0] == pytest.approx(
        eviction_run.array("probability")[:, 0], rel=1e-3
    )
    for run in (per_layer_run, shared_run):
        curve = run.record.survival["per_layer"].curve
        assert curve == pytest.approx(np.linspace(1, 0, 5), abs=0.06)
    assert per_layer_run.record.survival["any_layer"].curve[2] > 0.8
    shared_survival = shared_run.record.survival
    assert shared_survival["any_layer"].curve[2] == shared_survival["per_layer"].curve[2]


@pytest.mark.parametrize(
    ("group", "context"), [("g", ""), ("h", "Al is Bo"), ("h", "Al is Bo; Cy is Di")]
)
def test_note_reports_neighbor_in_target_passage(ungated_run_options, group, context):
    neighbor = Fact("Cy is", "Di", context=context, role="neighbor", group=group)
    facts = FactSet.from_facts([Fact("Al is", "Bo", group="g"), neighbor])
    [example] = create_purge_examples(facts)
    assert "Al is Bo" not in str([example.preceding_passages, example.subsequent_passages])
    assert example.fact_indices == [0, 1]
    [run] = evict(purge=True, **ungated_run_options | {"facts": facts})
    assert "1 other facts are in a target's passage" in run.record.notes[0]
