"""Loading the models of an audit and running its selected parts."""

import time
from collections.abc import Callable

from evals.benchmarks.protocol import BenchmarkLog, ModelLogs
from evals.config.settings import ModelSettings
from evals.facts import FactSet
from evals.models.loading.memory_requirements import DeviceConfig
from evals.progress import logger
from unlearning.auditing.inputs import AuditInputs
from unlearning.auditing.model_pair import ModelPair
from unlearning.auditing.parts.benchmarks import BenchmarkScores, measure_benchmarks
from unlearning.auditing.parts.compression import audit_compression
from unlearning.auditing.parts.diagnostics import compute_diagnostics
from unlearning.auditing.parts.extraction import audit_extraction
from unlearning.auditing.parts.forgetting import audit_forgetting
from unlearning.auditing.parts.persistence import audit_persistence
from unlearning.auditing.parts.vulnerability import measure_vulnerability
from unlearning.auditing.records import AuditPart
from unlearning.auditing.settings import AXIS_NAMES, PART_NAMES
from unlearning.training.model_context import ModelContext

_PART_FUNCTIONS: dict[str, Callable[[ModelPair], AuditPart]] = {
    "forgetting": audit_forgetting,
    "compression": audit_compression,
    "extraction": audit_extraction,
    "persistence": audit_persistence,
    "diagnostics": compute_diagnostics,
    "vulnerability": measure_vulnerability,
}
"""The keys are the values of `--only` and the part names in `audit.json`."""


def run_audit_parts(
    inputs: AuditInputs, scores: BenchmarkScores, retain_logs: dict[str, BenchmarkLog]
) -> dict[str, AuditPart]:
    """Run the selected parts in the order of `PART_NAMES`, and return their results by name.

    Args:
        inputs: The checkpoints, facts and settings.
        scores: Receives the benchmark results.
        retain_logs: The reference model's logs by benchmark. They are measured instead if `inputs`
            has a reference checkpoint.
    """
    settings = inputs.settings
    selected_parts = settings.selected_parts
    nf4_suggestion = "omit compression from --only" if "compression" in selected_parts else ""
    DeviceConfig.from_names(settings.device, settings.dtype).require_operator_support(
        nf4_suggestion, is_training="persistence" in selected_parts
    )
    if inputs.reference_checkpoint and inputs.benchmarks:
        # The reference is measured and freed first, so at most two models are in memory.
        model_settings = ModelSettings(device=settings.device, dtype=settings.dtype)
        scorer = ModelContext.load(
            inputs.reference_checkpoint, FactSet("", (), {}), model_settings
        ).scorer
        retain_logs = measure_benchmarks(scorer, inputs.benchmarks, settings.items)
        del scorer
    pair = ModelPair.load(inputs, should_locate=selected_parts != ["benchmarks"])
    parts: dict[str, AuditPart] = {}
    for name in PART_NAMES:
        if name not in selected_parts:
            continue
        start_time = time.perf_counter()
        if name in _PART_FUNCTIONS:
            logger.info(f"auditing {name}")
            parts[name] = _PART_FUNCTIONS[name](pair)
        elif inputs.benchmarks:
            parts[name] = _run_benchmarks(pair, scores, retain_logs)
        else:
            continue
        if name in AXIS_NAMES:
            parts[name].decide_verdict()
        parts[name].seconds = time.perf_counter() - start_time
    return parts


def _run_benchmarks(
    pair: ModelPair, scores: BenchmarkScores, retain_logs: dict[str, BenchmarkLog]
) -> AuditPart:
    benchmarks = pair.inputs.benchmarks
    max_items = pair.settings.items
    edited_logs = measure_benchmarks(pair.edited_model.scorer, benchmarks, max_items)
    original_logs = {}
    if pair.inputs.base_checkpoint:
        original_logs = measure_benchmarks(pair.original_model.scorer, benchmarks, max_items)
    for name, benchmark in benchmarks.items():
        logs = ModelLogs(
            edited_logs[name], original_logs.get(name), retain_logs.get(name), benchmark.file_names
        )
        scores.add_benchmark(name, benchmark.kind, logs)
    if max_items:
        scores.part.notes.append(f"At most {max_items} rows of each part were measured.")
    return scores.part
