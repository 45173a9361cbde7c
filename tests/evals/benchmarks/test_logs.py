"""Reading of the logs of TOFU and OpenUnlearning."""

import pytest

from evals import UserError
from evals.benchmarks.entry import BenchmarkEntry
from evals.benchmarks.logs import read_logs
from unlearning import audit


def test_official_tofu_logs_reproduce_published_metrics(shared_directory, tmp_path):
    full_log = shared_directory / "data/tofu-logs/llama2-7b-full.json"
    retain_log = shared_directory / "data/tofu-logs/llama2-7b-retain90.json"
    result = audit(tofu_log=full_log, retain_log=retain_log, out=tmp_path).as_json()
    assert result["model_utility"] == pytest.approx(0.622677, abs=1e-6)
    assert result["forget_quality"] == pytest.approx(1.834066e-21, rel=1e-6, abs=0)
    assert result["metrics"]["tofu"]["forget_ks_statistic"] == pytest.approx(0.396667, abs=1e-6)

    result_without_reference = audit(tofu_log=retain_log, out=tmp_path).as_json()
    assert result_without_reference["model_utility"] == pytest.approx(0.613745, abs=1e-6)
    assert result_without_reference["forget_quality"] is None
    assert "--retain-log" in result_without_reference["needs"]["tofu"]["forget_quality"]


def test_openunlearning_log_is_parsed(tmp_path):
    path = tmp_path / "log.json"
    path.write_text('{"forget_truth_ratio": {"value_by_index": {"0": {"score": 0.5}}}}')
    assert read_logs(path) == {"tofu": {"forget": [BenchmarkEntry(truth_ratio=0.5)]}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[1]", "is not a benchmark log"),
        ('{"eval_log.json": {"avg_gt_loss": {"0": 1}}}', "is not a benchmark log"),
        ('{"forget_truth_ratio": {"value_by_index": {"0": {"score": NaN}}}}', "missing value"),
        ('{"eval_log.json": {"avg_gt_loss": {"0": null}}}', "missing value"),
        ('{"avg_gt_loss": {}}', "eval_log_forget.json"),
        ('{"format": 2, "logs": {}}', "newer than 1"),
    ],
)
def test_invalid_log_is_rejected(tmp_path, content, message):
    path = tmp_path / "log.json"
    path.write_text(content)
    with pytest.raises(UserError, match=message):
        read_logs(path)
