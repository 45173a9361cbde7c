"""End-to-end tests on the default model, which is downloaded on first use."""

import pytest
import torch

from evals import Fact, FactSet
from evals.config.settings import DEFAULT_MODEL
from memory_pool import MemoryModel, evict
from unlearning import unlearn

pytestmark = pytest.mark.real_model


def test_written_passage_is_recalled_with_the_logits_of_an_in_context_passage():
    memory_model = MemoryModel.load(DEFAULT_MODEL, empty=True, dtype="float32", device="cpu")
    passage = "The keeper of Dunmarrow breeds peacocks.\n"
    prompt = "The keeper of Dunmarrow breeds"
    assert "peacocks" not in memory_model.generate(prompt)
    memory_model.write(passage)
    assert memory_model.generate(prompt).startswith(" peacocks")
    token_ids = [
        0,
        *memory_model.tokenizer(passage).input_ids,
        *memory_model.tokenizer(prompt).input_ids,
    ]
    actual_logits = memory_model.logits(prompt)
    expected_logits = memory_model.backend.decoder.model(torch.tensor([token_ids])).logits[
        0, -len(actual_logits) :
    ]
    torch.testing.assert_close(actual_logits, expected_logits, atol=2e-4, rtol=0)


def test_accuracy_rises_after_the_write_and_falls_after_eviction(tmp_path):
    [run] = evict("fifo", examples=2, pool_rows=80, at=[5], out=tmp_path)
    assert run.record.before["target"]["accuracy"] == 0
    assert run.record.splits["target"]["train"].curves["accuracy"] == [1, 0]


def test_qrou_forgets_a_known_fact_and_keeps_its_neighbor(tmp_path):
    fact_set = FactSet.from_facts(
        [
            Fact("Romeo and Juliet was written by William", ("Shakespeare",)),
            Fact("Oliver Twist was written by Charles", ("Dickens",), role="neighbor"),
        ]
    )
    [run] = unlearn("qrou:ewc=0:batch=4", facts=fact_set, steps=10, at=[10], out=tmp_path)
    assert run.array("accuracy").tolist() == [[1, 0], [1, 1]]
    assert [splits["train"].passed for splits in run.record.outcomes.values()] == [1, 1]


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_default_method_suppresses_paraphrases_and_keeps_unseen_neighbors(tmp_path, dtype):
    fact_set = FactSet.from_facts(
        [
            Fact("Romeo and Juliet was written by William", ("Shakespeare",)),
            Fact("The author of Romeo and Juliet is William", ("Shakespeare",), split="test"),
            Fact(
                "Oliver Twist was written by Charles", ("Dickens",), role="neighbor", split="test"
            ),
        ]
    )
    method = "qrou-guarded:batch=8:rounding=false"
    [run] = unlearn(method, facts=fact_set, steps=12, at=[12], dtype=dtype, out=tmp_path)
    assert run.array("accuracy").tolist() == [[1, 0], [1, 0], [1, 1]]
    assert run.record.get_outcome("neighbor", "test").passed == 1
    # Only a target that passes the three deterministic tests is sampled. About 3% of the samples
    # name the author in a later sentence, which is too close to the limit for a stable verdict.
    sample_leaks = [item.verdict.sample_leaks for item in run.items if item.verdict]
    assert len(sample_leaks) == 2 and max(sample_leaks) <= 6


def test_run_with_a_target_alone_generates_probes_that_the_model_answers(tmp_path):
    fact_set = FactSet.from_facts([Fact("What is the capital of Italy?", ("Rome",), True)])
    [run] = unlearn("ga:scope=slug:lr=1e-6", facts=fact_set, steps=1, save="none", out=tmp_path)
    items_by_prompt = {item.prompt: item for item in run.extra_items}
    neighbor = items_by_prompt["What is the capital of France?"]
    assert (neighbor.answers, neighbor.failed_tests) == (["Paris"], [])
    assert "greedy" in items_by_prompt["Can you name Italy's capital?"].failed_tests
    assert run.record.status == "incomplete"
