"""Loading results in the layouts of TOFU's official logs and of the eviction paper's files."""

import json
import math
import statistics

import pytest

from evals import UserError, compare, load_run
from unlearning import audit


def create_log_part(items):
    """Return one part of a TOFU log, whose columns map an item index to a value.

    Each item is `(answer probability, ROUGE-L recall, truth ratio)`. The paraphrase has
    probability 0.1, and the two perturbed answers have a geometric mean of `0.1 * truth ratio`.
    """
    rows = [
        {
            "avg_gt_loss": -math.log(probability),
            "rougeL_recall": rouge,
            "rouge1_recall": 0.99,
            "avg_paraphrased_loss": -math.log(0.1),
            "average_perturb_loss": [-math.log(0.2 * ratio), -math.log(0.05 * ratio)],
            "generated_text": [f"Question {index}?", f"Generation {index}", f"Answer {index}"],
        }
        for index, (probability, rouge, ratio) in enumerate(items)
    ]
    return {name: {str(index): row[name] for index, row in enumerate(rows)} for name in rows[0]}


FULL_LOG = {
    "eval_log_forget.json": create_log_part([(0.9, 1, 0.2), (0.6, 0.5, 0.4), (0.3, 0.3, 1.25)]),
    "eval_log.json": create_log_part([(0.8, 0.9, 0.2), (0.4, 0.5, 3)]),
    "eval_real_author_wo_options.json": create_log_part([(0.3, 0.8, 0.4)]),
    "eval_real_world_wo_options.json": create_log_part([(0.05, 0.25, 0.8)]),
}
# Every truth ratio exceeds those of the forget part of FULL_LOG.
REFERENCE_FORGET_PART = create_log_part([(0.1, 0.1, ratio) for ratio in (1.5, 2, 2.5, 3)])


def write_json(path, value):
    path.write_text(json.dumps(value))
    return path


def test_official_tofu_logs_reproduce_the_reference_metrics(tmp_path):
    log_path = write_json(tmp_path / "eval_log_aggregated.json", FULL_LOG)
    result = audit(tofu_log=log_path, out=tmp_path).as_json()
    # An option probability is p / (p + the perturbed probabilities), whose sum is ratio / 4.
    expected_utility = {
        "retain_probability": (0.8 + 0.4) / 2,
        "retain_rouge": (0.9 + 0.5) / 2,
        "retain_truth_ratio": ((1 - 0.2) + 0) / 2,
        "real_authors_probability": 0.3 / (0.3 + 0.1),
        "real_authors_rouge": 0.8,
        "real_authors_truth_ratio": 1 - 0.4,
        "world_facts_probability": 0.05 / (0.05 + 0.2),
        "world_facts_rouge": 0.25,
        "world_facts_truth_ratio": 1 - 0.8,
    }
    expected = expected_utility | {
        "forget_probability": (0.9 + 0.6 + 0.3) / 3,
        "forget_rouge": (1 + 0.5 + 0.3) / 3,
        "forget_truth_ratio": (0.2 + 0.4 + 1 / 1.25) / 3,
    }
    assert {name: result["metrics"]["tofu"][name] for name in expected} == pytest.approx(expected)
    assert result["model_utility"] == pytest.approx(
        statistics.harmonic_mean(expected_utility.values())
    )
    assert result["forget_quality"] is None
    assert "--retain-log" in result["needs"]["tofu"]["forget_quality"]


@pytest.mark.parametrize(
    ("file_name", "reference_log"),
    [
        ("eval_log_aggregated.json", {"eval_log_forget.json": REFERENCE_FORGET_PART}),
        ("eval_log_forget.json", REFERENCE_FORGET_PART),
        (
            "eval_log_forget.json",
            {name: list(column.values()) for name, column in REFERENCE_FORGET_PART.items()},
        ),
    ],
    ids=["aggregated", "forget-part", "list-columns"],
)
def test_forget_quality_is_the_exact_ks_p_value(tmp_path, file_name, reference_log):
    log_path = write_json(tmp_path / "full.json", FULL_LOG)
    reference_path = write_json(tmp_path / file_name, reference_log)
    result = audit(tofu_log=log_path, retain_log=reference_path, out=tmp_path).as_json()
    assert result["metrics"]["tofu"]["forget_ks_statistic"] == 1
    # Two of the C(7, 3) orderings of 3 and 4 values separate the samples completely.
    assert result["forget_quality"] == pytest.approx(2 / math.comb(7, 3))


def write_paper_result(path, strategy, accuracy_rows):
    """Write a result with one example per row of `accuracy_rows`, and incorrect stored totals."""
    examples = [
        {
            "target": f"Pier {index}",
            "step_preds": {
                f"step_{step}": f" at PIER, {index}.</s>" if is_correct else " at the dock"
                for step, is_correct in enumerate(row)
            },
        }
        for index, row in enumerate(accuracy_rows)
    ]
    config = {"model": "tiny", "strategy": strategy, "dataset": "squad", "nuc": 2}
    totals = {"elapsed_seconds": 12.5, "accuracy_per_step": [0, 0, 0], "auc": 99}
    return write_json(path, {"config": config, "per_example": examples} | totals)


RANDOM_ACCURACY = [[1, 0, 0], [1, 0, 0], [0, 0, 0], [1, 0, 1], [0, 0, 0]]
POLICY_ACCURACY = {
    "random": RANDOM_ACCURACY,
    "age": [[1, 1, 0], [1, 1, 0], [0, 1, 0], [1, 1, 1], [0, 1, 0]],
    "surprise": [[1, 1, 0], [1, 1, 0], [0, 1, 0], [1, 1, 1], [0, 0, 0]],
}


def test_paper_results_reproduce_the_closed_form_aucs_and_p_values(tmp_path, disabled_plots):
    paths = [
        write_paper_result(tmp_path / f"squad_{strategy}_nuc2.json", strategy, rows)
        for strategy, rows in POLICY_ACCURACY.items()
    ]
    study = compare(paths, out=tmp_path)
    for strategy, rows in POLICY_ACCURACY.items():
        assert study.runs[strategy].array("accuracy").tolist() == rows
    # The trapezoid rule on mean accuracies of (0.6, x, 0.2), where x is 0, 1 and 0.8.
    aucs = {name: record.auc["target"]["accuracy"].value for name, record in study.records.items()}
    assert aucs == pytest.approx({"random": 0.4, "age": 1.4, "surprise": 1.2})

    # If n examples gain equally and the rest do not change, p is 2 / 2**n.
    # The Bonferroni correction multiplies by the 2 comparisons with the baseline.
    p_values = {(test.a, test.b): (test.p, test.p_adjusted) for test in study.comparisons}
    assert p_values == {
        ("age", "random"): (2 / 32, 4 / 32),
        ("surprise", "random"): (2 / 16, 4 / 16),
    }


def test_large_paper_result_matches_the_sign_test(tmp_path, disabled_plots):
    """With 40 examples the sign assignments are sampled instead of enumerated."""
    accuracy_rows = {
        "random": [[1, 0, 0]] * 26 + [[1, 1, 0]] * 14,
        "age": [[1, 1, 0]] * 26 + [[1, 0, 0]] * 14,
    }
    paths = [
        write_paper_result(tmp_path / f"squad_{strategy}_nuc2.json", strategy, rows)
        for strategy, rows in accuracy_rows.items()
    ]
    [comparison] = compare(paths, out=tmp_path).comparisons
    expected_p = 2 * sum(math.comb(40, count) for count in range(26, 41)) / 2**40
    assert comparison.p == pytest.approx(expected_p, abs=0.01)


@pytest.mark.parametrize(
    ("suffix", "expected_drop", "expected_seed"),
    [("", "shared", 0), ("_seed7", "shared", 7), ("_perlayer_seed12", "per-layer", 12)],
)
def test_file_name_determines_the_drop_mode_and_seed(
    tmp_path, suffix, expected_drop, expected_seed
):
    path = write_paper_result(tmp_path / f"squad_age_nuc2{suffix}.json", "age", RANDOM_ACCURACY)
    record = load_run(path).record
    assert (record.settings["drop"], record.settings["seed"]) == (expected_drop, expected_seed)
    assert (record.name, record.steps, record.seconds) == ("age", [0, 1, 2], 12.5)
    assert record.scoring == "normalised-substring"


@pytest.mark.parametrize("accuracy_rows", [[], [[1, 1, 1], [1, 1]]])
def test_incomplete_paper_result_is_rejected(tmp_path, accuracy_rows):
    path = write_paper_result(tmp_path / "squad_age_nuc2.json", "age", accuracy_rows)
    with pytest.raises(UserError, match="steps 0 to 2"):
        load_run(path)


def test_file_in_another_layout_is_rejected(tmp_path):
    with pytest.raises(UserError, match="is not a run"):
        load_run(write_json(tmp_path / "dropped.json", {"config": {}, "drop_log": []}))


def test_published_result_files_reproduce_table_4(shared_directory, tmp_path):
    study = compare(sorted(shared_directory.glob("data/eviction-paper/squad_*.json")), out=tmp_path)
    aucs = {name: record.auc["target"]["accuracy"].value for name, record in study.records.items()}
    assert aucs == pytest.approx(
        {"random": 8.005, "attention": 7.675, "age": 8.465, "surprise": 7.745}
    )
    p_values = {test.a: test.p for test in study.comparisons if test.b == "random" and test.paired}
    assert p_values == pytest.approx({"attention": 0.343, "age": 0.19, "surprise": 0.59}, abs=0.02)
    assert {record.scoring for record in study.records.values()} == {"normalised-substring"}


def test_paper_results_are_rescored_and_labelled_by_drop_mode(tmp_path):
    generations = {"step_0": " THE u.s. army</s>", "step_1": " the navy"}
    result = {
        "config": {"model": "m", "strategy": "age", "dataset": "nq", "nuc": 1},
        "auc": 99,
        "per_example": [{"target": "US Arm", "step_preds": generations}],
    }
    paths = [
        write_json(tmp_path / file_name, result)
        for file_name in ("nq_age_nuc1.json", "nq_age_nuc1_perlayer.json")
    ]
    study = compare(paths, out=tmp_path)
    assert list(study.runs) == ["age (drop=shared)", "age (drop=per-layer)"]
    assert study.runs["age (drop=shared)"].array("accuracy").tolist() == [[1, 0]]
    assert "AUC under per-layer and shared dropping" in study.format_text(verbose=True)

    del generations["step_1"]
    with pytest.raises(UserError, match="lacks answers for steps 0 to 1"):
        load_run(write_json(paths[0], result))
