"""Tests of the `paper`, `upstream` and `independence` presets."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from cli import main
from evals import Fact, FactSet
from evals.models.loading.checkpoint import Checkpoint
from memory_pool import evict, experiment
from memory_pool.protocols.plan import create_eviction_plan
from memory_pool.protocols.presets import PRESETS
from memory_pool.settings import EvictSettings


def create_question_facts(layout="squad"):
    """Return a fact set of 4 articles with 3 passages each, and one question per passage."""
    facts = (
        Fact(
            f"Who keeps {article} {number}",
            (f"K{article}{number}", "nobody"),
            is_question=True,
            context=f"It is said that K{article}{number} keeps it, and has long done so.",
            article=article,
        )
        for article in ("ships", "bells", "mills", "kilns")
        for number in range(3)
    )
    return replace(FactSet.from_facts(facts), layout=layout)


@pytest.mark.parametrize(
    ("preset", "layout", "gold_prefix", "prompt"),
    [
        ("paper", "squad", "Context: It is", "Questions: Who keeps ships 0 Answer:"),
        ("paper", "nq", "It is", "Who keeps ships 0"),
        ("upstream", "nq", "Context: It is", "Questions: Who keeps ships 0? Answer:"),
    ],
)
def test_published_protocols_use_original_templates_and_lengths(
    get_tiny_model_path, preset, layout, gold_prefix, prompt
):
    model_path = get_tiny_model_path()
    settings = EvictSettings(model=model_path, facts=create_question_facts(layout), steps=2)
    first_stream, second_stream, *_ = create_eviction_plan(
        settings, PRESETS[preset].protocol
    ).streams
    tokenizer = Checkpoint.from_name(model_path).tokenizer
    (_, gold_ids), *distractor_writes = first_stream.writes
    probe = first_stream.probes[0]

    assert tokenizer.decode(gold_ids).startswith(gold_prefix)
    assert tokenizer.decode(probe.prompt_ids) == prompt
    assert (probe.answers, probe.max_new_tokens) == (("Kships0",), 10)
    assert [len(token_ids) for _, token_ids in distractor_writes] == [256, 256]
    assert distractor_writes == second_stream.writes[1:]
    distractor_text = tokenizer.decode(distractor_writes[0][1])
    assert "ships" not in distractor_text
    assert "Context" not in distractor_text


def test_paper_preset_compares_with_random_and_lists_deviations(ungated_run_options):
    options = {"facts": create_question_facts(), "examples": 3, "steps": 1}
    study = experiment("paper", **ungated_run_options | options)
    assert list(study.runs) == ["random", "attention", "age:window=256", "surprise"]
    assert {(test.b, test.correction) for test in study.comparisons} == {("random", "bonferroni")}
    assert study.records["random"].scoring == "normalised-substring"
    assert "Deviation from the original: attention is live" in str(study)


def test_baseline_is_selected_per_drop_mode(ungated_run_options):
    options = {
        "facts": create_question_facts(),
        "examples": 3,
        "steps": 1,
        "drop": "per-layer,shared",
    }
    study = experiment("paper", "random,age", **ungated_run_options | options)
    assert {(test.a, test.b) for test in study.comparisons} == {
        (f"age (drop={drop})", f"random (drop={drop})") for drop in ("per-layer", "shared")
    }
    assert all(test.p_adjusted == test.p for test in study.comparisons)


def test_examples_with_identical_distractors_evict_independently(ungated_run_options):
    facts = FactSet.from_facts(
        fact for fact in create_question_facts().facts if fact.article in ("ships", "bells")
    )
    [run] = evict(preset="upstream", **ungated_run_options | {"facts": facts, "steps": 1})
    assert len({item.survival["per_layer"] for item in run.items if item.step}) > 3


def test_independence_preset_sweeps_correlation_over_three_capacities(
    get_tiny_model_path, facts_file, tmp_path
):
    command = (
        f"evict --preset independence --at 5 --model {get_tiny_model_path()} --facts {facts_file} "
        f"--out {tmp_path} --examples 1 --no-gate --json"
    )
    runs = json.loads(CliRunner().invoke(main, command).stdout)["runs"]
    jaccard_indices = [run["layer_jaccard"] for run in runs]
    assert jaccard_indices[0] == 1
    assert jaccard_indices[-1] < 0.2
    assert jaccard_indices == sorted(jaccard_indices, reverse=True)
    assert {run["steps"][-1] for run in runs} == {30}
    assert {run["settings"]["parameters"]["noise"] for run in runs} == {0.5}
    assert len(list(tmp_path.glob("*/independence.png"))) == 1
