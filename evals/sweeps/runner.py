"""Run the unfinished cells of a sweep, and compare all finished cells pooled over seeds."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evals.config.settings import SweepSettings
from evals.errors import UserError, create_unknown_name_error
from evals.progress import logger
from evals.report.tables.table import Table
from evals.report.terminal import TerminalReport
from evals.runs.records import Run
from evals.runs.store import load_run
from evals.storage.atomic_files import create_output_directory, write_file_atomically
from evals.sweeps.cells import CellOutcomes, SweepCell
from evals.sweeps.cluster import run_cells_on_cluster
from evals.sweeps.grid import expand_grid, read_grid
from evals.workflows.compare_runs import compare
from evals.workflows.mechanism import MechanismSpec
from evals.workflows.study import Study

CELLS_DIRECTORY_NAME = "cells"
_MANIFEST_FILE_NAME = "finished.json"
"""The file that marks a cell as finished and lists its run directories."""


@dataclass
class Sweep:
    """The result of a sweep: the runs and failures of each cell, and the comparison of all runs.

    Attributes:
        runs: The runs of each cell, by label. The list is empty if the cell is unfinished.
        failures: The error message of each cell that raised an error or has a failed run.
        study: The comparison pooled over seeds, or None for a dry run or if there are no runs.
        is_redacted: Whether `as_json` omits the cells and the failures.
    """

    runs: dict[str, list[Run]]
    failures: dict[str, str]
    study: Study | None
    is_redacted: bool = False

    @property
    def incomplete_labels(self) -> list[str]:
        """The cells whose edit left a target unforgotten. They are finished, and not failures."""
        return [label for label, runs in self.runs.items() if _has_incomplete_run(runs)]

    def as_json(self) -> dict[str, Any]:
        """Return the JSON-compatible output of `--json`."""
        report = self.study.as_json() if self.study else {"runs": [], "comparisons": []}
        if self.is_redacted:
            return report
        cells = {label: [str(run.folder) for run in runs] for label, runs in self.runs.items()}
        return report | {
            "cells": cells,
            "failures": self.failures,
            "incomplete": self.incomplete_labels,
        }

    def format_text(self, verbose: bool = False) -> str:
        """Return the terminal output: the comparison if there is one, else the cells' status."""
        if self.study:
            return self.study.format_text(verbose)
        if self.failures:
            return f"No cell has a run: {len(self.failures):,} failed."
        finished_count = sum(map(bool, self.runs.values()))
        statuses = {label: "finished" if runs else "to run" for label, runs in self.runs.items()}
        statuses |= dict.fromkeys(self.incomplete_labels, "finished, incomplete")
        rows = [[status, label] for label, status in statuses.items()]
        return TerminalReport(
            finding=f"Finished cells: {finished_count:,} of {len(rows):,}.",
            table=Table("Cells", ["status", "cell"], rows, 2),
        ).format_text(verbose)

    __str__ = format_text


def sweep(
    grid: Mapping[str, Any] | str | Path, mechanisms: Sequence[MechanismSpec], **options: Any
) -> Sweep:
    """Run the unfinished cells of a grid, and compare all runs pooled over seeds.

    A cell that fails is reported in `Sweep.failures`, and does not stop the other cells.

    Args:
        grid: A mapping from setting names to values, or the path of a TOML file.
        mechanisms: The mechanisms that run the cells. `cli.sweep` passes the built-in mechanisms.
        **options: The fields of `SweepSettings`.

    Raises:
        UserError: If an option or a cell is invalid. All cells are validated before any is run.
    """
    settings = SweepSettings(**options)
    grid_cells = expand_grid(grid if isinstance(grid, Mapping) else read_grid(grid), mechanisms)
    run_names = dict.fromkeys(cell.run_name for cell in grid_cells)
    if settings.baseline is not None and settings.baseline not in run_names:
        raise create_unknown_name_error("baseline", settings.baseline, run_names)
    cells = {
        _compute_cell_key(cell): cell for cell in map(SweepCell.make_paths_absolute, grid_cells)
    }
    cells_directory = Path(settings.out).expanduser() / CELLS_DIRECTORY_NAME
    runs_by_key = {key: _load_cell_runs(cells_directory / key) for key in cells}
    pending_cells = {key: cell for key, cell in cells.items() if not runs_by_key[key]}
    finished_count = len(cells) - len(pending_cells)
    logger.info(f"{len(cells):,} cells, of which {finished_count:,} are finished")

    errors = {}
    if pending_cells and not settings.dry_run:
        for key, outcome in _run_cells(pending_cells, cells_directory, settings.ray):
            if isinstance(outcome, str):
                errors[key] = outcome
            else:
                runs_by_key[key] = outcome
                _write_manifest(cells_directory / key, outcome)
            completed_count = sum(map(bool, runs_by_key.values())) + len(errors)
            status = errors.get(
                key, "incomplete" if _has_incomplete_run(runs_by_key[key]) else "done"
            )
            logger.info(f"cell {completed_count:,} of {len(cells):,}, {cells[key].label}: {status}")

    run_failures = {
        key: " ".join(failure for run in runs for failure in run.record.failures)
        for key, runs in runs_by_key.items()
    }
    failures = {
        cells[key].label: message for key, message in (run_failures | errors).items() if message
    }
    all_runs = [run for runs in runs_by_key.values() for run in runs]
    study = None
    if all_runs and not settings.dry_run:
        notes = [
            f"Cell {number} has no run."
            if settings.redact
            else f"{cell.label} has no run: {errors[key]}"
            for number, (key, cell) in enumerate(cells.items(), 1)
            if key in errors
        ]
        study = compare(all_runs, notes=notes, pool_seeds=True, **settings.report_options)
    runs_by_label = {cells[key].label: runs for key, runs in runs_by_key.items()}
    return Sweep(runs_by_label, failures, study, settings.redact)


def _has_incomplete_run(runs: Sequence[Run]) -> bool:
    return any(run.record.status == "incomplete" for run in runs)


def _compute_cell_key(cell: SweepCell) -> str:
    """Return the key of `cell`, and prefix any validation error with its label."""
    try:
        return cell.compute_key()
    except UserError as error:
        raise UserError(f"{cell.label}: {error}") from error


def _run_cells(
    cells: Mapping[str, SweepCell], cells_directory: Path, ray_address: str | None
) -> CellOutcomes:
    """Run `cells` on the cluster at `ray_address`, or in this process if it is None."""
    cells_directory = create_output_directory(cells_directory)
    if ray_address is not None:
        return run_cells_on_cluster(ray_address, cells, cells_directory)
    return ((key, cell.execute_runs(cells_directory / key)) for key, cell in cells.items())


def _write_manifest(cell_directory: Path, runs: Sequence[Run]) -> None:
    with write_file_atomically(cell_directory / _MANIFEST_FILE_NAME) as temporary_path:
        temporary_path.write_text(json.dumps([run.folder.name for run in runs if run.folder]))


def _load_cell_runs(cell_directory: Path) -> list[Run]:
    """Return the runs that the cell's manifest lists, or an empty list if any is unreadable."""
    try:
        directory_names = json.loads((cell_directory / _MANIFEST_FILE_NAME).read_bytes())
        return [load_run(cell_directory / name) for name in directory_names]
    except FileNotFoundError, ValueError, TypeError:  # Deleting a run makes its cell run again.
        return []
