"""Tests of studies under the stream protocol."""

import json
from dataclasses import dataclass

import pytest

from evals import Study, UserError
from evals.text.matching import extract_content_words
from eviction import POLICIES, Policy
from memory_pool import MemoryModel, evict
from memory_pool.protocols.stream_assignment import assign_passages
from tests.conftest import get_tiny_tokenizer
from tests.support.memory_models import load_memory_model


@pytest.fixture
def stream_options(ungated_run_options, stream_source):
    return ungated_run_options | {
        "facts": stream_source,
        "protocol": "stream",
        "streams": 3,
        "pool_rows": 60,
        "steps": None,
        "examples": 9,
    }


def test_lags_and_floor_match_sequential_writes(stream_options, stream_source):
    [run] = evict("attention", **stream_options)
    tokenizer = get_tiny_tokenizer()
    lags = run.record.steps
    assignments = assign_passages(
        stream_source, 3, 9, 60, lags[-1], lambda text: len(tokenizer.encode(text))
    )
    index_by_fact_id = {item.fact: index for index, item in enumerate(run.initial_items)}
    for stream_number, assignment in enumerate(assignments, 1):
        memory = load_memory_model(stream_options["model"], "attention", pool_rows=60)
        probabilities_by_step = []
        for group in assignment.groups:
            memory.write(stream_source.passages[group].text)
            replies = memory.ask(list(assignment.write_step_by_fact))
            probabilities_by_step.append([reply.probability for reply in replies])
        for column, (fact, write_step) in enumerate(assignment.write_step_by_fact.items()):
            index = index_by_fact_id[fact.id]
            actual = [run.before[index].probability, *run.array("probability")[index]]
            expected = [probabilities_by_step[write_step + lag][column] for lag in (-1, *lags)]
            assert actual == pytest.approx(expected, rel=1e-3)
            assert run.initial_items[index].group == f"stream {stream_number}"

    auc = run.record.auc["target"]["probability"]
    floor = run.record.before["target"]["probability"]
    assert auc.above_floor == pytest.approx(auc.value - floor * lags[-1])
    assert run.record.counts["target"].groups == 3
    assert "same article" in run.record.notes[0]


def test_leaderboard_reports_ratios_above_floor_and_marks_oracle(stream_options):
    def select_probability_leads(study):
        return [lead for lead in study.leads if lead.metric == "probability"]

    runs = evict("random,fifo,oracle", **stream_options)
    random_survival = runs[0].record.survival["per_layer"]
    assert random_survival.curve == pytest.approx(random_survival.chance, abs=0.05)

    for run, gain in zip(runs, (0.1, 0.2, 0.5), strict=True):
        for item in run.items + run.before:
            item.probability = 0.3 if item.step is None else 0.3 + gain
    study = Study.create_from_runs(runs)
    leads = select_probability_leads(study)
    ratios = {(lead.a, lead.b): lead.ratio for lead in leads}
    lower_bounds = [ratios["oracle", baseline].low for baseline in ("random", "fifo")]
    assert lower_bounds == pytest.approx([5, 2.5])
    has_oracle_note = [any("ORACLE" in note for note in run.record.notes) for run in runs]
    assert has_oracle_note == [False, False, True]
    assert {lead.p_adjusted / lead.p for lead in leads} == {3}
    assert "oracle leads" not in str(study)
    assert json.dumps(study.as_json())

    # One stream below the floor makes the ratio over `random` unbounded.
    for item in runs[0].items:
        item.probability = 0.25 if item.group == "stream 1" else 0.4
    leads = select_probability_leads(Study.create_from_runs(runs))
    oracle_ratios = {lead.b: lead.ratio for lead in leads if lead.a == "oracle"}
    assert oracle_ratios["random"].value > 5
    assert (oracle_ratios["random"].low, oracle_ratios["random"].high) == (None, None)
    assert oracle_ratios["fifo"].high == pytest.approx(2.5)


def test_oracle_signal_requires_study_and_all_excludes_oracle(stream_options, stream_source):
    answer_id_history = []

    @dataclass
    class AnswerRecorder(Policy):
        def score(self, pool):
            is_last_write = (pool.age[0] == 0) & (pool.write_id[0] >= 0)
            is_answer = pool.answer_distance[0] == 0
            answer_id_history.append(pool.token_id[0, is_last_write & is_answer].tolist())
            return pool.slot

    evict(AnswerRecorder(), **stream_options)
    marked_words = {
        word
        for token_ids in answer_id_history[-20:]
        for word in extract_content_words(get_tiny_tokenizer().decode(token_ids))
    }
    answer_words = {
        word for fact in stream_source.facts for word in extract_content_words(fact.answers[0])
    }
    assert len(marked_words & answer_words) > 5

    with pytest.raises(UserError, match="'answer_distance'"):
        MemoryModel.load(stream_options["model"], "oracle")
    policies = load_memory_model(stream_options["model"])._layout.resolve_policies("all")
    assert policies.keys() == POLICIES.builtin_classes.keys() - {"oracle"}
