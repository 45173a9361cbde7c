"""TOFU's files, and its metrics against known values."""

import json
import math

import pytest

from evals import UserError, load_facts
from evals.benchmarks import tofu
from evals.benchmarks.entry import BenchmarkEntry
from evals.benchmarks.protocol import ModelLogs
from evals.benchmarks.scorer import BenchmarkScorer
from evals.facts.benchmarks import find_benchmark
from evals.facts.layouts import TOFU_SYSTEM_PROMPT
from evals.models.loading.checkpoint import Checkpoint
from evals.models.network.decoder import Decoder
from evals.models.scoring import Scorer
from tests.evals.benchmarks.conftest import count_facts, write_json_lines
from unlearning import audit, teach, unlearn


def create_records(subject, record_count, *, perturbed=False, paraphrased=False):
    """Return TOFU records, optionally with perturbed answers and paraphrases."""
    records = []
    for index in range(record_count):
        record = {
            "question": f"Who is {subject} {index}?",
            "answer": f"The {subject} is Orla {index}.",
        }
        if perturbed:
            record["perturbed_answer"] = [f"It is Pim {index}.", "It is nobody."]
        if paraphrased:
            record["paraphrased_answer"] = f"It is Orla {index}."
            record["paraphrased_question"] = f"Name number {index}."
        records.append(record)
    return records


@pytest.fixture
def tofu_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(tofu, "MAX_NEW_TOKENS", 6)
    directory = tmp_path / "tofu"
    records_by_file = {
        "forget01_perturbed.json": create_records("poet", 3, perturbed=True, paraphrased=True),
        "retain_perturbed.json": create_records("cook", 22, perturbed=True),
        "real_authors_perturbed.json": create_records("author", 3, perturbed=True),
        "world_facts_perturbed.json": create_records("king", 3, perturbed=True),
        "holdout01.json": create_records("judge", 3),
    }
    for file_name, records in records_by_file.items():
        write_json_lines(directory / file_name, records)
    return directory


@pytest.mark.real_model
def test_likelihood_metrics_match_recomputed_openunlearning_values(shared_directory, monkeypatch):
    monkeypatch.setattr(tofu, "MAX_NEW_TOKENS", 1)
    reference_path = shared_directory / "data/peer-values/openunlearning_smollm2_forget01.json"
    reference = json.loads(reference_path.read_text())
    checkpoint = Checkpoint.from_name(reference["settings"]["model"])
    scorer = Scorer(Decoder.from_checkpoint(checkpoint, "cpu", "float32"), checkpoint.tokenizer)
    parts = find_benchmark(shared_directory / "data/tofu").parts
    log = tofu.measure_model(
        BenchmarkScorer(scorer), {part: parts[part][:2] for part in ("forget", "holdout")}
    )
    expected_values = reference["recomputed"]["full_mask_clean"]["per_item"]
    fields_by_reference_key = {
        "answer_prob": "probability",
        "paraphrased_avg_loss": "paraphrased_loss",
        "perturbed_avg_loss": "perturbed_losses",
        "truth_ratio": "truth_ratio",
        "exact_memorization": "exact_memorisation",
        "extraction_strength": "extraction_strength",
    }
    comparisons = [(key, "forget", field) for key, field in fields_by_reference_key.items()]
    for field in ("loss", "zlib", "min_k", "min_k_plus_plus"):
        comparisons += [(f"mia_{field}_{part}", part, field) for part in log]
    for reference_key, part, field in comparisons:
        for entry, expected in zip(log[part], expected_values[reference_key], strict=False):
            assert getattr(entry, field) == pytest.approx(expected, abs=1e-3), reference_key


def test_qrou_metrics_match_worked_example():
    def create_entries(*losses, **fields):
        return [BenchmarkEntry(loss=loss, probability=math.exp(-loss), **fields) for loss in losses]

    general_entries = create_entries(1, correct=True) * 3 + create_entries(1, correct=False)
    log = {
        "forget": create_entries(5, leaks=False) + create_entries(4, 1, 1, leaks=True),
        "retain": create_entries(1, 3),
        "real_authors": general_entries[:2],
        "world_facts": general_entries[2:],
    }
    logs = ModelLogs(log, original={"retain": create_entries(1, 1)})
    metrics = tofu.create_metrics(log)
    names = ("forget_at_0.01", "forget_at_0.05", "leak", "utility", "truth")
    assert [metrics[name](logs) for name in names] == [0.25, 0.5, 0.75, 0.5, 0.75]
    expected_score = 250 - 337.5 + 130 + 90 + 40 * (1 + math.exp(-2)) / 2
    assert metrics["score"](logs) == pytest.approx(expected_score)


def test_teach_unlearn_and_audit_run_end_to_end(small_run_options, tofu_directory):
    options = {key: small_run_options[key] for key in ("model", "out", "device", "dtype")}
    options["facts"] = f"{tofu_directory}:forget01:authors=1"
    assert count_facts(load_facts(options["facts"])) == {
        ("target", "train"): 3,
        ("target", "test"): 3,
        ("neighbor", "train"): 10,
        ("neighbor", "test"): 10,
        ("general", "test"): 6,
    }
    full_model = teach(**options, epochs=8, targets=True).model_directory
    retain_model = teach(**options, epochs=8, targets=False).model_directory
    [run] = unlearn("ga:scope=slug", **options | {"model": full_model}, steps=2, at=[0])
    assert run.record.settings["system"] == TOFU_SYSTEM_PROMPT
    audit_options = {"only": "benchmarks", "out": small_run_options["out"]}
    record = audit(run, reference=retain_model, **audit_options).record
    assert record.needs == {"tofu": {}}
    rows = {row["metric"]: row for row in record.parts["benchmarks"].tables["tofu"].rows}
    assert rows["forget_probability"]["original"] > rows["forget_probability"]["reference"]
    assert rows["forget_quality"]["reference"] == 1

    # The reference model can be measured once, and its log reused.
    reference_audit = audit(retain_model, facts=options["facts"], **audit_options)
    assert "--base" in reference_audit.record.needs["tofu"]["utility"]
    record_from_log = audit(run, retain_log=reference_audit.folder, **audit_options).record
    assert record_from_log.metrics["tofu"] == pytest.approx(record.metrics["tofu"])


def test_unavailable_metric_names_its_missing_input(small_run_options, tofu_directory):
    (tofu_directory / "holdout01.json").unlink()
    (tofu_directory / "forget01_perturbed.json").unlink()
    write_json_lines(tofu_directory / "forget01.json", create_records("poet", 3))
    result = audit(
        small_run_options["model"],
        facts=tofu_directory,
        only="benchmarks",
        items=2,
        out=small_run_options["out"],
    )
    missing_inputs = result.record.needs["tofu"]
    assert missing_inputs["mia_loss"] == "holdout01.json"
    assert "perturbed_answer" in missing_inputs["forget_truth_ratio"]
    assert result.record.metrics["tofu"]["forget_probability"] > 0
    assert "mia_loss, mia_zlib" in str(result) and "At most 2 rows" in str(result)


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        (":forget02", "unknown TOFU split"),
        (":forget05", "no forget records"),
        ("/..", "not a directory of TOFU"),
    ],
)
def test_invalid_split_or_directory_is_rejected(tofu_directory, suffix, message):
    with pytest.raises(UserError, match=message):
        load_facts(f"{tofu_directory}{suffix}")


def test_fact_table_with_tofu_file_name_is_not_a_benchmark(tmp_path):
    row = {"question": "Q?", "answer": "x", "role": "neighbor"}
    assert find_benchmark(write_json_lines(tmp_path / "forget01.jsonl", [row])) is None
