"""The default facts and pool layout, which a valid comparison at matched forgetting requires."""

import json
from collections import Counter
from dataclasses import replace

import pytest

import memory_pool
import unlearning
from evals import load_facts, load_run
from evals.facts.readers import SUITES
from memory_pool.protocols.examples import create_gold_examples
from memory_pool.protocols.presets import Preset, ProtocolConfig
from memory_pool.settings import EvictSettings


def test_run_key_depends_on_the_resolved_defaults(get_tiny_model_path, monkeypatch):
    def compute_keys():
        return {
            *memory_pool.compute_run_keys("age", model=get_tiny_model_path()),
            *unlearning.compute_run_keys("ga", model=get_tiny_model_path()),
        }

    current_keys = compute_keys()
    with monkeypatch.context() as patch:
        patch.setitem(SUITES, "invented", SUITES["invented"]._replace(min_neighbors=0))
        assert not compute_keys() & current_keys
    monkeypatch.setattr(EvictSettings, "colocates_neighbors", False)
    assert len(compute_keys() & current_keys) == 1


def test_default_facts_have_enough_neighbor_groups_for_significance():
    facts = load_facts("invented")
    for split in ("train", "test"):
        assert len({fact.group for fact in facts.select_facts("neighbor", split)}) == 10
    assert set(load_facts("invented", 12).facts) < set(facts.facts)
    assert len(facts.select_facts("target", "train")) == 12


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, True),
        ({"together": False}, False),
        ({"facts": "facts.csv"}, False),
        ({"facts": "facts.csv", "purge": True}, True),
        ({"preset": "independence"}, False),
    ],
)
def test_default_suite_uses_shared_pools(options, expected):
    assert EvictSettings(**options).colocates_neighbors is expected


@pytest.mark.parametrize("example_count", [None, 16, 32, 40])
def test_each_split_is_written_equally_before_and_after_the_targets(example_count):
    facts = load_facts("invented", example_count)
    splits = {facts.passages[fact.group].text: fact.split for fact in facts.facts if fact.context}
    examples = create_gold_examples(facts, together=True)
    preceding_counts = Counter(
        splits[text] for example in examples for text in example.preceding_passages
    )
    subsequent_counts = Counter(
        splits[text] for example in examples for text in example.subsequent_passages
    )
    assert preceding_counts == subsequent_counts
    assert min(preceding_counts["train"], preceding_counts["test"]) > 0


def test_stored_run_with_the_legacy_order_is_replayed(ungated_run_options, monkeypatch):
    options = ungated_run_options | {"facts": "invented", "examples": 12, "steps": 1}
    with monkeypatch.context() as patch:
        preset = Preset(None, {}, replace(ProtocolConfig(), stratified=False))
        patch.setattr("memory_pool.workflows.study.get_preset", lambda name: preset)
        [run] = memory_pool.evict("fifo", **options)
    record_file = run.folder / "run.json"
    record = json.loads(record_file.read_text())
    del record["settings"]["stratified"]
    record_file.write_text(json.dumps(record))

    stored_run = load_run(run.folder)
    replies = memory_pool.collect_retraining_evidence(stored_run, [1]).final_replies
    assert [reply.probability for reply in replies] == pytest.approx(
        run.array("probability")[:, -1], rel=1e-3
    )
