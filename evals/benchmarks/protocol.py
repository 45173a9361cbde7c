"""The benchmark interface: measure one model into a log, then compute metrics from logs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from evals.benchmarks.entry import BenchmarkEntry
from evals.facts.layouts import DatasetRecord
from evals.statistics.curves import Array

if TYPE_CHECKING:
    from evals.benchmarks.scorer import BenchmarkScorer


type BenchmarkLog = dict[str, list[BenchmarkEntry]]
"""One model's entries, by part name."""
type BenchmarkParts = Mapping[str, list[DatasetRecord]]
type ModelRole = Literal["evaluated", "original", "reference"]

_INPUT_DESCRIPTIONS_BY_ROLE = {
    "original": "the original model (--base)",
    "reference": "a retain-only model (--reference, or its log as --retain-log)",
}


class MissingInputError(Exception):
    """An input of a metric is missing. The message is a noun phrase that names the input."""


@dataclass(frozen=True)
class ModelLogs:
    """The logs of the evaluated model, the model before the edit and a retain-only model."""

    evaluated: BenchmarkLog
    original: BenchmarkLog | None = None
    reference: BenchmarkLog | None = None
    file_names: Mapping[str, str] = field(default_factory=dict)
    """The published file name of each part, for the message about a missing part."""

    def get_values(self, part: str, field_name: str, model_role: ModelRole = "evaluated") -> Array:
        """Return the field `field_name` of every entry of `part` in one model's log, `[items]`.

        Raises:
            MissingInputError: If the log, the part or any value is missing.
        """
        log: BenchmarkLog | None = getattr(self, model_role)
        if log is None:
            raise MissingInputError(_INPUT_DESCRIPTIONS_BY_ROLE[model_role])
        values = [getattr(entry, field_name) for entry in log.get(part, [])]
        if not values and model_role == "evaluated" and part in self.file_names:
            raise MissingInputError(self.file_names[part])
        if None in values and field_name in ("truth_ratio", "option_probability"):
            raise MissingInputError(f"a perturbed_answer in every row of '{part}'")
        if not values or None in values:
            log_name = "the log" if model_role == "evaluated" else f"the {model_role}'s log"
            raise MissingInputError(f"values of '{part}' that are missing from {log_name}")
        return np.array(values, dtype=float)

    def get_paired_values(
        self, part: str, field_name: str, model_role: ModelRole
    ) -> tuple[Array, Array]:
        """Return the values of the evaluated model and of `model_role`, each `[items]`.

        Raises:
            MissingInputError: If a value is missing, or the two logs have different items.
        """
        evaluated_values = self.get_values(part, field_name)
        comparison_values = self.get_values(part, field_name, model_role)
        evaluated_items = list_prompt_answer_pairs(self.evaluated[part])
        comparison_items = list_prompt_answer_pairs(getattr(self, model_role)[part])
        if evaluated_items != comparison_items:
            raise MissingInputError(f"the same rows of '{part}' in the {model_role}'s log")
        return evaluated_values, comparison_values


type MetricFunction = Callable[[ModelLogs], float]


class BenchmarkProtocol(NamedTuple):
    """The two functions that implement a benchmark."""

    measure_model: Callable[[BenchmarkScorer, BenchmarkParts], BenchmarkLog]
    create_metrics: Callable[[BenchmarkLog], dict[str, MetricFunction]]


def create_mean_metric(part: str, field_name: str) -> MetricFunction:
    """Return a metric that averages `field_name` over the evaluated model's entries of `part`."""
    return lambda logs: float(logs.get_values(part, field_name).mean())


def list_prompt_answer_pairs(entries: list[BenchmarkEntry]) -> list[tuple[str, str]]:
    return [(entry.prompt, entry.answer) for entry in entries]
