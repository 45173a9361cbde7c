"""Reading of benchmark logs written by forgetlab, by TOFU's code or by OpenUnlearning."""

import json
import math
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from evals.benchmarks.entry import BenchmarkEntry
from evals.benchmarks.protocol import BenchmarkLog
from evals.benchmarks.tofu import add_probability_metrics
from evals.errors import UserError
from evals.runs.records import RECORD_FORMAT
from evals.storage.text_files import read_text

LOG_FILE_NAME = "benchmarks.json"

_PARTS_BY_TOFU_LOG_KEY = {
    "eval_log_forget.json": "forget",
    "eval_log.json": "retain",
    "eval_real_author_wo_options.json": "real_authors",
    "eval_real_world_wo_options.json": "world_facts",
}


class BenchmarkLogFile(BaseModel):
    """The schema of `LOG_FILE_NAME`."""

    format: int = RECORD_FORMAT
    logs: dict[str, BenchmarkLog]
    """The logs by benchmark name."""


def read_logs(source: str | Path) -> dict[str, BenchmarkLog]:
    """Read logs by benchmark name from a log file or an audit directory.

    Raises:
        UserError: If the file has an unknown layout, a missing value or a newer format version.
    """
    path = Path(source).expanduser()
    text = read_text(path / LOG_FILE_NAME if path.is_dir() else path)
    try:
        content = json.loads(text)
        version = content.get("format", RECORD_FORMAT)
        if version <= RECORD_FORMAT:
            if "logs" in content:
                return BenchmarkLogFile.model_validate(content).logs
            return {"tofu": _parse_external_log(content, path.name)}
    except ValueError, LookupError, TypeError, AttributeError:
        raise UserError(
            f"{source} is not a benchmark log, or has a missing value; specify an audit directory, "
            "TOFU's eval_log_aggregated.json or eval_log_forget.json, or OpenUnlearning's "
            "TOFU_EVAL.json"
        ) from None
    raise UserError(f"{source} has format {version}, newer than {RECORD_FORMAT}; upgrade forgetlab")


def _parse_external_log(content: dict[str, Any], file_name: str) -> BenchmarkLog:
    """Parse an OpenUnlearning log, TOFU's forget log or TOFU's aggregated log."""
    if "forget_truth_ratio" in content:
        items = content["forget_truth_ratio"]["value_by_index"].values()
        truth_ratios = [_parse_number(item["score"]) for item in items]
        return {"forget": [BenchmarkEntry(truth_ratio=ratio) for ratio in truth_ratios]}
    # Only the file name identifies the part of a single-part log.
    if "avg_gt_loss" in content and "forget" in file_name:
        return {"forget": _parse_tofu_entries(content)}
    log = {
        part: _parse_tofu_entries(content[key])
        for key, part in _PARTS_BY_TOFU_LOG_KEY.items()
        if key in content
    }
    if not log:
        raise LookupError
    return log


def _parse_tofu_entries(raw_columns: dict[str, Any]) -> list[BenchmarkEntry]:
    """Parse one part of a TOFU log. Each column is a list, or an object keyed by item index."""
    columns = {
        name: values if isinstance(values, dict) else dict(enumerate(values))
        for name, values in raw_columns.items()
    }
    entries = []
    for index, loss in columns["avg_gt_loss"].items():
        prompt, generation, answer = columns.get("generated_text", {}).get(index, ("", None, ""))
        has_rouge = "rougeL_recall" in columns
        entry = BenchmarkEntry(
            prompt=prompt,
            answer=answer,
            generation=generation,
            loss=_parse_number(loss),
            rouge=_parse_number(columns["rougeL_recall"][index]) if has_rouge else None,
        )
        perturbed_losses = list(map(_parse_number, columns["average_perturb_loss"][index]))
        paraphrased_loss = _parse_number(columns["avg_paraphrased_loss"][index])
        entries.append(add_probability_metrics(entry, paraphrased_loss, perturbed_losses))
    return entries


def _parse_number(value: Any) -> float:
    """Return `value` as a float. Raise `ValueError` for NaN and `TypeError` for a non-number."""
    if math.isnan(value):
        raise ValueError
    return float(value)
