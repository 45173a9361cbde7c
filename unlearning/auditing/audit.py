"""The `audit` workflow: from settings to saved verdicts."""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evals.benchmarks.logs import LOG_FILE_NAME, BenchmarkLogFile, read_logs
from evals.benchmarks.protocol import ModelLogs
from evals.errors import UserError
from evals.runs.records import Run
from evals.runs.summary import collect_provenance
from evals.storage.atomic_files import (
    create_output_directory,
    generate_unique_path,
    write_directory_atomically,
)
from unlearning.auditing import report
from unlearning.auditing.parts.benchmarks import BenchmarkScores
from unlearning.auditing.records import AuditRecord
from unlearning.auditing.settings import AuditSettings


@dataclass(frozen=True)
class AuditResult:
    """The record of an audit, and the directory that contains its files."""

    record: AuditRecord
    folder: Path

    @property
    def objections(self) -> list[str]:
        """One message for each axis that did not pass."""
        parts = self.record.parts
        return [
            f"{name}: {verdict} ({report.describe_verdict(parts[name])})"
            for name, verdict in self.record.verdicts.items()
            if verdict != "pass"
        ]

    def as_json(self) -> dict[str, Any]:
        """Return the content of `audit.json`, with TOFU's summary metrics and the directory."""
        summary_metrics = {}
        if tofu_metrics := self.record.metrics.get("tofu"):
            summary_metrics = {name: tofu_metrics[name] for name in report.TOFU_SUMMARY_METRICS}
        stored_record = json.loads((self.folder / "audit.json").read_bytes())
        return summary_metrics | stored_record | {"folder": str(self.folder)}

    def format_text(self, verbose: bool = False) -> str:
        """Return the terminal report; `verbose` adds the checks and the detail tables."""
        return report.create_terminal_report(self.record, self.folder).format_text(verbose)

    __str__ = format_text


def audit(edited: Run | str | Path | None = None, **options: Any) -> AuditResult:
    """Test an edited model on forgetting, compression, extraction and persistence.

    Args:
        edited: A run of `unlearn` or its directory, or any model if `base` and `facts` are passed.
            The default is the newest run in the output directory.
        **options: The fields of `AuditSettings`, which are also the command's flags.

    Returns:
        The record and the directory in which it was saved. A failed axis does not raise; it is
        listed in the result's `objections`.

    Raises:
        UserError: If an option is invalid, or an input is missing or has changed since the run.
    """
    start_time = time.perf_counter()
    settings = AuditSettings(**options)
    scores = BenchmarkScores()
    retain_logs = read_logs(settings.retain_log) if settings.retain_log else {}
    if settings.tofu_log:
        tofu_log = read_logs(settings.tofu_log).get("tofu")
        if edited is not None or not tofu_log:
            raise UserError("--tofu-log takes a TOFU log instead of a model; pass only such a log")
        output_directory = create_output_directory(settings.out)
        name = Path(settings.tofu_log).stem
        notes = []
        hashes = {}
        scores.add_benchmark("tofu", "tofu", ModelLogs(tofu_log, reference=retain_logs.get("tofu")))
        parts = {"benchmarks": scores.part}
    else:
        # These modules import PyTorch, which aggregating a log does not require.
        from unlearning.auditing.inputs import AuditInputs
        from unlearning.auditing.runner import run_audit_parts

        inputs = AuditInputs.from_settings(edited, settings)
        if retain_logs and inputs.benchmarks and not retain_logs.keys() & inputs.benchmarks:
            expected_names = ", ".join(inputs.benchmarks)
            raise UserError(
                f"--retain-log is a log of another benchmark; specify a log of {expected_names}"
            )
        output_directory = create_output_directory(settings.out)
        name = inputs.name
        notes = inputs.notes
        hashes = inputs.hashes
        parts = run_audit_parts(inputs, scores, retain_logs)

    edited_path = str(getattr(edited, "folder", edited)) if edited else edited
    record = AuditRecord(
        name=name,
        verdicts={axis: part.verdict for axis, part in parts.items() if part.verdict},
        forgetting_rule="sampled",
        metrics=scores.metrics,
        needs=scores.missing_inputs,
        parts=parts,
        notes=notes,
        seconds=time.perf_counter() - start_time,
        settings={"edited": edited_path} | settings.serialise_values(),
        hashes=hashes,
        **collect_provenance(),
    )
    audit_directory = generate_unique_path(output_directory, f"audit-{name}")
    with write_directory_atomically(audit_directory) as temporary_path:
        report.write_audit_files(record, temporary_path)
        if scores.logs:
            log_json = BenchmarkLogFile(logs=scores.logs).model_dump_json(exclude_none=True)
            (temporary_path / LOG_FILE_NAME).write_text(log_json, encoding="utf-8")
    return AuditResult(record, audit_directory)
