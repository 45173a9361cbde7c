"""The `limits` workflow, which computes the bounds and saves their tables and plots."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from evals.report import page
from evals.report.plots.files import render_figure
from evals.report.plots.lines import LinePlot, create_line_figure
from evals.report.tables.table import Table
from evals.report.terminal import TerminalReport
from evals.runs.records import RECORD_FORMAT, Run
from evals.runs.summary import collect_provenance
from evals.storage.atomic_files import (
    create_output_directory,
    generate_unique_path,
    write_directory_atomically,
)
from unlearning.theory import results
from unlearning.theory.calculators import (
    BoundInputs,
    create_bound_tables,
    create_rows_from_settings,
)
from unlearning.theory.forget_only.learner import Learner
from unlearning.theory.forget_only.learners import LEARNERS
from unlearning.theory.overview import create_overview_table, describe_bounds
from unlearning.theory.settings import LimitsSettings

LIMITS_FILE_NAME = "limits.json"

_BOUND_INPUT_SETTINGS = ("probability", "norm", "residual", "vocabulary", "distance")
"""Specifying any of these settings selects Q-ROU's bounds."""


class LimitsRecord(BaseModel, validate_by_name=True, serialize_by_alias=True):
    """The contents of `limits.json`."""

    format: int = RECORD_FORMAT
    tables: Annotated[dict[str, Table], Field(alias="sheets")]
    plots: list[LinePlot]
    created: str
    settings: dict[str, Any]
    hashes: dict[str, str] = {}
    versions: dict[str, str]


@dataclass(frozen=True)
class LimitsResult:
    """The result of `limits`: its record and its output directory."""

    record: LimitsRecord
    folder: Path

    def as_json(self) -> dict[str, Any]:
        return self.record.model_dump(mode="json") | {"folder": str(self.folder)}

    def format_text(self, verbose: bool = False) -> str:
        """Return the terminal summary. If `verbose` is true, include every table."""
        tables = self.record.tables
        summary_tables = {name: table for name, table in tables.items() if table.depth == "summary"}
        settings = self.record.settings
        # Fano's bound defaults to the paper's inputs, so hide it if only others were requested.
        has_fano_inputs = any(settings[name] for name in ("run", "residual", "vocabulary"))
        has_bound_inputs = any(settings[name] is not None for name in _BOUND_INPUT_SETTINGS)
        if has_bound_inputs and not has_fano_inputs:
            summary_tables.pop("fano")
        return TerminalReport(
            finding=describe_bounds(summary_tables),
            table=create_overview_table(summary_tables),
            verbose_tables=list(tables.values()),
            paths=[f"Report: {self.folder / 'report.html'}"],
        ).format_text(verbose)

    __str__ = format_text


def limits(
    run: Run | str | Path | None = None,
    learner: str | Learner | Iterable[str | Learner] | None = None,
    **options: Any,
) -> LimitsResult:
    """Compute and save deletion gaps, memorisation bounds and Q-ROU's bounds.

    Without `run`, `learner` or the inputs of a bound, it computes the papers' examples.

    Args:
        run: An `unlearn` run or its directory, on which to measure the inputs of Q-ROU's bounds.
        learner: The learners whose deletion gaps to compute.
        options: The fields of `LimitsSettings`.
    """
    settings = LimitsSettings(**options)
    # These calls also reject incomplete groups of settings before any expensive computation.
    bound_tables = create_bound_tables(settings, BoundInputs())
    if run is None:
        create_rows_from_settings(settings, "distance", "noise")
    has_bound_inputs = run is not None or any(
        getattr(settings, name) is not None for name in _BOUND_INPUT_SETTINGS
    )
    use_paper_examples = learner is None and not has_bound_inputs
    learners: dict[str, Learner] = {}
    if use_paper_examples or learner is not None:
        learners = LEARNERS.resolve_instances(learner or "all")
    output_directory = create_output_directory(settings.out)

    sections: list[results.TablesAndPlots] = []
    if use_paper_examples:
        # Computed first, so that invalid --choices or --requests fail before the searches.
        sections.append(results.report_memorisation_bounds(settings))
    if learners:
        sections.insert(0, results.report_deletion_gaps(learners, settings))
    if run is not None:
        # Imported here because only this branch requires PyTorch.
        from unlearning.theory.measurement import measure_bound_inputs

        bound_tables = create_bound_tables(settings, measure_bound_inputs(run, settings))
    if use_paper_examples or has_bound_inputs:
        sections.append((bound_tables, []))
    run_directory = str(getattr(run, "folder", run)) if run else run
    record = LimitsRecord(
        tables={
            name: table for tables, _ in sections for name, table in tables.items() if table.rows
        },
        plots=[plot for _, plots in sections for plot in plots],
        settings={"run": run_directory} | settings.serialise_values(),
        **collect_provenance(),
    )
    result_directory = generate_unique_path(output_directory, "limits")
    with write_directory_atomically(result_directory) as temporary_directory:
        _write_record_and_page(record, temporary_directory)
    return LimitsResult(record, result_directory)


def _write_record_and_page(record: LimitsRecord, output_directory: Path) -> None:
    record_path = output_directory / LIMITS_FILE_NAME
    record_path.write_text(record.model_dump_json(indent=1), encoding="utf-8")
    tables = list(record.tables.values())
    images = {}
    if record.plots:
        create_figure = partial(create_line_figure, record.plots)
        images["bounds"] = render_figure(create_figure, page.EXPORT_IMAGE_FORMATS)
    template_path = Path(__file__).with_name("limits.html")
    page.write_page(output_directory, template_path, images, tables, record=record, tables=tables)
