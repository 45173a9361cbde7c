"""Tests of domain streams and their interference matrix."""

from collections import Counter

import pytest

from evals.models.loading.checkpoint import Checkpoint
from memory_pool import experiment
from memory_pool.protocols.plan import create_eviction_plan
from memory_pool.protocols.presets import ProtocolConfig
from memory_pool.settings import EvictSettings
from tests.memory_pool.protocols.test_presets import create_question_facts


def test_interfering_domains_are_balanced_across_lags(get_tiny_model_path):
    settings = EvictSettings(
        model=get_tiny_model_path(), facts=create_question_facts(), domains="article", steps=6
    )
    plan = create_eviction_plan(settings, ProtocolConfig())
    assert plan.steps == [0, 2, 4, 6]

    combination_counts = Counter()
    for fact_index in range(12):
        for step in plan.steps[1:]:
            details = plan.get_item_details(fact_index, step)
            if details["domain"] != details["last_domain"]:
                combination_counts[step, details["domain"], details["last_domain"]] += 1
    assert len(combination_counts) == 3 * 4 * 3
    assert set(combination_counts.values()) == {1}

    tokenizer = Checkpoint.from_name(get_tiny_model_path()).tokenizer
    for step, token_ids in plan.streams[0].writes:
        assert plan.get_item_details(0, step)["last_domain"] in tokenizer.decode(token_ids)
    distractor_lengths = {
        len(token_ids) for stream in plan.streams for step, token_ids in stream.writes if step > 0
    }
    assert len(distractor_lengths) == 1


def test_interference_row_sums_to_total_loss_of_domain(ungated_run_options):
    options = {"facts": create_question_facts(), "domains": "ships,kilns,bells"}
    study = experiment("domains", **ungated_run_options | options)
    run = study.runs["random"]
    interference_row = run.record.interference["ships"]
    assert interference_row.keys() == {"kilns", "bells"}
    assert (study.folder / "interference.png").is_file()

    probabilities = run.array("probability")[:3]
    total_loss = (probabilities[:, 0] - probabilities[:, -1]).mean()
    assert sum(cell.value for cell in interference_row.values()) == pytest.approx(total_loss)
