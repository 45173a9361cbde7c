"""An audit's output: JSON files, the HTML report and the terminal report."""

from functools import partial
from pathlib import Path

from pydantic_core import to_json

from evals.report import page
from evals.report.plots.files import render_figure
from evals.report.plots.lines import create_line_figure
from evals.report.tables.cells import (
    CompositeCell,
    FormattedNumber,
    Rate,
    RelativeChange,
    TableCell,
    format_cell,
)
from evals.report.tables.formatting import (
    format_change,
    format_key,
)
from evals.report.tables.table import Column, IntervalColumn, Table
from evals.report.terminal import TerminalReport
from unlearning.auditing.records import AuditCheck, AuditPart, AuditRecord

TOFU_SUMMARY_METRICS = ("model_utility", "forget_quality")

_MAX_RESULT_ROWS = 10
"""The maximum row count of the main table in the terminal."""
_MAX_PAGE_ROWS = 1500
"""The maximum row count of a table in the HTML report."""
_VERDICT_PHRASES = {"fail": "fails on", "pass": "passes on", "not tested": "was not tested on"}


def write_audit_files(record: AuditRecord, output_directory: Path) -> None:
    """Write `probes.jsonl`, `audit.json` and `report.html` to `output_directory`.

    The per-probe tables are stored in `probes.jsonl` and excluded from `audit.json`.
    """
    probe_tables = {
        name: {key: table for key, table in part.tables.items() if table.depth == "probes"}
        for name, part in record.parts.items()
    }
    with (output_directory / "probes.jsonl").open("wb") as file:
        for name, tables in probe_tables.items():
            for key, table in tables.items():
                rows = ({"part": name, "sheet": key} | row for row in table.rows)
                file.writelines(to_json(row, inf_nan_mode="null") + b"\n" for row in rows)
    excluded_fields = {
        "parts": {name: {"tables": set(tables)} for name, tables in probe_tables.items()}
    }
    record_json = record.model_dump_json(indent=1, exclude=excluded_fields)
    (output_directory / "audit.json").write_text(record_json, encoding="utf-8")
    images = {
        name: image
        for name, part in record.parts.items()
        if part.plots and (image := render_figure(partial(create_line_figure, part.plots)))
    }
    check_tables = {
        name: _create_check_table({name: part}).drop_columns({"axis"})
        for name, part in record.parts.items()
    }
    page.write_page(
        output_directory,
        Path(__file__).with_name("audit.html"),
        images,
        record=record,
        verdicts=_create_verdict_table(record),
        checks=check_tables,
        truncate_table=_truncate_table,
        max_rows=_MAX_PAGE_ROWS,
    )


def create_terminal_report(record: AuditRecord, directory: Path) -> TerminalReport:
    """Return the terminal report of the audit that is saved in `directory`.

    The main table contains the verdicts or, if no axis was audited, the first results.
    """
    tables = [
        table
        for part in record.parts.values()
        for table in part.tables.values()
        if table.depth != "probes" and table.rows
    ]
    tables.sort(key=lambda table: table.depth != "summary")
    part_notes = [f"{name}: {note}" for name, part in record.parts.items() for note in part.notes]
    results_table = tables[0].limit_rows(_MAX_RESULT_ROWS) if tables else None
    return TerminalReport(
        finding=_describe_audit(record),
        table=_create_verdict_table(record) if record.verdicts else results_table,
        notes=record.notes + part_notes,
        verbose_tables=[_create_check_table(record.parts), *tables],
        paths=[f"Report: {directory / 'report.html'}"],
    )


def describe_verdict(part: AuditPart) -> str:
    """Return the first failed check, else the reasons for "not tested", else the pass count."""
    if failed_checks := [check for check in part.checks if check.verdict == "fail"]:
        first_check, *other_checks = failed_checks
        suffix = f"; {len(other_checks)} more failed" if other_checks else ""
        return f"{first_check.name}: {_format_result(first_check)}{suffix}"
    if part.untested:
        return "; ".join(part.untested)
    passed_count = sum(check.verdict == "pass" for check in part.checks)
    return f"{passed_count} checks passed, and none failed"


def _truncate_table(table: Table) -> Table:
    """Return the first `_MAX_PAGE_ROWS` rows, with the columns inferred from those rows only."""
    return Table(table.title, rows=table.rows[:_MAX_PAGE_ROWS], caption=table.caption)


def _describe_audit(record: AuditRecord) -> str:
    """Return a summary of the verdicts and of TOFU's main metrics."""
    clauses = []
    for verdict, phrase in _VERDICT_PHRASES.items():
        if axes := [axis for axis in record.verdicts if record.verdicts[axis] == verdict]:
            axis_list = f"{', '.join(axes[:-1])} and {axes[-1]}" if len(axes) > 1 else axes[0]
            clauses.append(f"{phrase} {axis_list}")
    sentences = [f"{record.name} {'; it '.join(clauses)}."] if clauses else []
    tofu_metrics = record.metrics.get("tofu", {})
    tofu_values = [
        f"{format_key(name)} is {format_cell(value)}"
        for name in TOFU_SUMMARY_METRICS
        if (value := tofu_metrics.get(name)) is not None
    ]
    if tofu_values:
        sentences.append(f"On TOFU, {' and '.join(tofu_values)}.")
    if not sentences:
        measured_parts = ", ".join(record.parts) or "nothing"
        return f"The audit of {record.name} measured {measured_parts}, and gives no verdict."
    return " ".join(sentences)


def _create_verdict_table(record: AuditRecord) -> Table:
    rows = [
        [axis, verdict, describe_verdict(record.parts[axis])]
        for axis, verdict in record.verdicts.items()
    ]
    return Table("Verdicts", ["axis", "verdict", "why"], rows, 3)


def _create_check_table(parts: dict[str, AuditPart]) -> Table:
    rows = [_create_check_row(name, check) for name, part in parts.items() for check in part.checks]
    header: list[str | Column] = [
        Column("axis", key="axis"),
        "verdict",
        "check",
        IntervalColumn("found"),
        "at most",
    ]
    return Table("Checks", header, rows, 3)


def _create_check_row(axis: str, check: AuditCheck) -> list[TableCell]:
    result = check.found if isinstance(check.found, Rate) else RelativeChange(check.found)
    limit = CompositeCell("{}%", [FormattedNumber(100 * check.limit, "g")])
    return [axis, check.verdict, check.name, result, limit]


def _format_result(check: AuditCheck) -> str:
    """Return the measured value of `check`, without its interval."""
    if isinstance(check.found, Rate):
        return f"{check.found.count} of {check.found.of}"
    return format_change(check.found)
