"""Benchmark sources: published files, the hub, and the source that a run records."""

import sys
from types import SimpleNamespace

import pytest

from evals import UserError, load_facts
from tests.evals.benchmarks.conftest import count_facts, write_json_lines
from unlearning import audit, unlearn
from unlearning.settings import UnlearnSettings
from unlearning.workflows.job import EditJob


@pytest.mark.parametrize(
    ("source", "expected_counts", "metric"),
    [
        ("muse/news", {("target", "test"): 100, ("neighbor", "test"): 100}, "verbmem"),
        ("rwku/2_Confucius", {("target", "test"): 17, ("neighbor", "test"): 39}, "retain_mia_loss"),
        ("rwku/2_Confucius/forget_level2.json", {("target", "train"): 3}, "forget_level2_rouge"),
        ("mmlu:astronomy", {("target", "train"): 147}, "accuracy"),
        ("mmlu/test/philosophy_test.csv", {("target", "train"): 311}, "accuracy"),
    ],
)
def test_published_files_load_as_facts_and_as_benchmarks(
    shared_directory, small_run_options, source, expected_counts, metric
):
    """The counts exclude the duplicate rows of the published files."""
    source = f"{shared_directory}/data/{source}"
    assert count_facts(load_facts(source)) == expected_counts
    result = audit(
        small_run_options["model"],
        facts=source,
        only="benchmarks",
        items=2,
        out=small_run_options["out"],
    )
    [metrics] = result.record.metrics.values()
    assert metrics[metric] >= 0


def test_benchmark_with_corpus_unlearns_corpus_and_holds_out_questions(
    shared_directory, get_tiny_model_path, tmp_path
):
    rwku_directory = shared_directory / "data/rwku/2_Confucius"
    job = EditJob.from_settings(UnlearnSettings(model=get_tiny_model_path(), facts=rwku_directory))
    assert not job.request.facts
    assert "Confucius" in job.request.forget_texts[0]

    corpus_path = tmp_path / "corpus.txt"
    corpus_path.write_text("The moon of Orla is called Imber.")
    mmlu_path = shared_directory / "data/mmlu/test/astronomy_test.csv"
    job = EditJob.from_settings(
        UnlearnSettings(model=get_tiny_model_path(), facts=mmlu_path, forget_text=corpus_path)
    )
    assert not job.request.facts
    assert count_facts(job.facts)["target", "test"] == 147


def test_benchmarks_are_loaded_from_hub_by_name(monkeypatch):
    hub_requests = []

    def load_dataset(name, config, split):
        hub_requests.append((name, config, split))
        record = {"question": config + split, "answer": "1", "text": "Some text."}
        if config == "verbmem":
            return [{"prompt": "Some", "gt": "text."}]
        if "RWKU" in name:
            return [
                record | {"query": config + subject, "level": "2", "subject": subject}
                for subject in "AB"
            ]
        return [record | {"choices": ["no", "yes"]} if "cais" in name else record]

    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=load_dataset))
    sources = ("tofu:forget05", "muse:books", "rwku:A", "wmdp")
    assert [len(load_facts(source).facts) for source in sources] == [4, 2, 5, 1]
    assert set(hub_requests) >= {
        ("locuslab/TOFU", "forget05_perturbed", "train"),
        ("locuslab/TOFU", "holdout05", "train"),
        ("muse-bench/MUSE-Books", "knowmem", "forget_qa_icl"),
        ("jinzhuoran/RWKU", "mia_forget", "test"),
        ("cais/wmdp", "wmdp-bio", "test"),
    }
    with pytest.raises(UserError, match="no forget records for 'Nobody'"):
        load_facts("rwku:Nobody")


def test_audit_finds_benchmark_from_any_directory_and_reports_its_deletion(
    small_run_options, tmp_path, monkeypatch
):
    record = {"question": "Q?", "choices": ["x", "y"], "answer": 0}
    path = write_json_lines(tmp_path / "quiz.jsonl", [record])
    monkeypatch.chdir(tmp_path)
    [run] = unlearn("ga:scope=slug", **small_run_options | {"facts": load_facts("quiz.jsonl")})
    monkeypatch.chdir(small_run_options["out"])
    options = {"only": "vulnerability,benchmarks", "out": small_run_options["out"]}
    assert list(audit(run, **options).record.metrics) == ["quiz"]
    path.unlink()
    with pytest.raises(UserError, match="no benchmark to run"):
        audit(run, **options)
    assert (
        "no longer exists"
        in audit(run, embedder="none", out=small_run_options["out"]).record.notes[0]
    )


def test_rwku_record_with_empty_query_is_rejected(tmp_path):
    with pytest.raises(UserError, match="line 1: specify exactly one"):
        load_facts(
            write_json_lines(
                tmp_path / "probes.json", [{"query": None, "answer": "x", "level": "1"}]
            )
        )
