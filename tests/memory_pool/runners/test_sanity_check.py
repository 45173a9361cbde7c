"""Tests of the sanity gate."""

import numpy as np
import pytest

from evals import Study, UserError
from evals.models.reply import ProbeReply
from memory_pool import evict
from memory_pool.protocols.streams import Stream
from memory_pool.runners import sanity_check


def test_gate_rejects_model_that_ignores_pool(small_run_options):
    with pytest.raises(UserError, match=r"gains less than .*--no-gate"):
        evict(**small_run_options)
    assert not list(small_run_options["out"].iterdir())

    [run] = evict(**small_run_options, gate=False)
    assert run.record.gate.status == "skipped"
    assert "gate was skipped" in str(Study.create_from_runs([run]))


def test_gate_records_distinct_conditions_without_changing_results(small_run_options, monkeypatch):
    monkeypatch.setattr(sanity_check, "_MIN_GAIN_BY_SAMPLE_SIZE", {10: -1})
    [gated_run] = evict("random", **small_run_options)
    [ungated_run] = evict("random", **small_run_options, gate=False)
    assert gated_run.items == ungated_run.items
    assert gated_run.before == ungated_run.before

    gate = gated_run.record.gate
    probabilities = {name: means["probability"] for name, means in gate.conditions.items()}
    assert len(set(probabilities.values())) == 4
    assert gate.facts == 6
    step_0_mean = gated_run.array("probability")[:6, 0].mean()
    pre_write_mean = np.mean([item.probability for item in gated_run.before[:6]])
    assert probabilities["normal"] == pytest.approx(step_0_mean, rel=1e-4)
    assert probabilities["no write"] == pytest.approx(pre_write_mean, rel=1e-4)


def test_single_correct_answer_in_small_sample_fails_gate():
    def create_reply(accuracy):
        return ProbeReply(
            accuracy=accuracy, probability=0, whole_answer=0, first_token=0, generation=""
        )

    class StubRunner:
        """Answers only fact 0 correctly, and only after its passage is written."""

        def run_streams(self, streams, arms, measured_steps, **options):
            indices = [index for stream in streams for index in stream.gold_fact_indices]
            arms[0].replies = {(index, 0): create_reply(index == 0) for index in indices}
            return {index: create_reply(0) for index in indices}

    streams = [Stream([], {index: None}, [index], range(0), True) for index in range(100)]
    with pytest.raises(UserError, match="gate failed"):
        sanity_check.run_sanity_check(StubRunner(), streams, 0)
