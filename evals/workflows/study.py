"""The public result of a comparison, with its JSON and text output."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from evals.comparison.findings import compute_findings
from evals.comparison.notes import MethodNote
from evals.config.settings import CompareSettings
from evals.report.headline import describe_finding
from evals.report.overview import create_overview_table
from evals.report.tables.runs import collect_report_notes, create_report_sections
from evals.report.terminal import TerminalReport
from evals.runs.comparison_records import Findings
from evals.runs.records import Run


@dataclass
class Study(Findings):
    """The result of a comparison: runs by label, the tests between them, and the report directory.

    Attributes:
        runs: The compared runs, by label.
        comparisons: The tests of AUC differences, for each role and metric.
        overlaps: The overlaps between the targets that two eviction runs answer.
        notes: The caveats that apply to the comparison.
        damage: Each run's neighbour damage at each level of target forgetting.
        matched: The tests of damage differences at matched forgetting.
        leads: The tests of stream runs against the baseline policies.
        retrained: Each run's distance from retraining, by label, if it was requested.
        folder: The report directory, or None if no report was written.
    """

    folder: Path | None = None

    @classmethod
    def create_from_runs(
        cls, runs: Sequence[Run], settings: CompareSettings | None = None
    ) -> Study:
        """Compare `runs` pairwise, or with the baseline if there is one. No file is written."""
        return cls(**vars(compute_findings(runs, settings or CompareSettings())))

    def as_json(self) -> dict[str, Any]:
        """Return the JSON-compatible content of `comparison.json` and of `--json`."""
        return {
            "runs": [run.record.model_dump(mode="json") for run in self.runs.values()],
            **{
                name: to_jsonable_python(getattr(self, name))
                for name in ("comparisons", "overlaps", "damage", "matched", "leads", "retrained")
            },
            "finding": describe_finding(self),
            "labels": list(self.runs),
            "seeds": {
                label: list(run.seed_runs) for label, run in self.runs.items() if run.seed_runs
            },
            "folders": [run.folder and str(run.folder) for run in self.runs.values()],
            "notes": self.notes,
        }

    def format_text(self, verbose: bool = False) -> str:
        """Return the terminal output. If `verbose`, it includes every table and note."""
        all_notes = collect_report_notes(self)
        directories = [self.folder] if self.folder else [run.folder for run in self.runs.values()]
        return TerminalReport(
            finding=describe_finding(self),
            table=create_overview_table(self),
            notes=[note for note in all_notes if not isinstance(note, MethodNote)],
            verbose_tables=list(chain(*create_report_sections(self).values())),
            verbose_notes=[note for note in all_notes if isinstance(note, MethodNote)],
            paths=[f"Report: {path / 'report.html'}" for path in directories if path],
        ).format_text(verbose)

    __str__ = format_text
