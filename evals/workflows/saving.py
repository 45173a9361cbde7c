"""Save a run with its report. `evals.runs.store` loads it."""

import json
from collections.abc import Callable
from pathlib import Path

from evals.report.page import write_report
from evals.runs.comparison_records import Findings
from evals.runs.records import EXTRA_ITEMS_FILE, Run, RunItem
from evals.storage.atomic_files import generate_unique_path, write_directory_atomically


def save_run(
    run: Run,
    output_directory: Path,
    add_files: Callable[[Path], object] | None = None,
    scratch_directory: Path | None = None,
) -> None:
    """Write `run` atomically to a new directory in `output_directory`, and set `run.folder`.

    Args:
        run: The run to save.
        output_directory: The parent of the new run directory.
        add_files: Writes additional files to the directory that it receives. It is called before
            the record is written, so it may modify the record.
        scratch_directory: The parent of the temporary directory, on the same file system.
    """
    prefix = f"{run.record.mechanism}-{run.record.name}"
    run_directory = generate_unique_path(output_directory, prefix)
    with write_directory_atomically(run_directory, scratch_directory) as temporary_directory:
        if add_files:
            add_files(temporary_directory)
        for file_name, items in (("items.jsonl", run.items), ("before.jsonl", run.before)):
            with (temporary_directory / file_name).open("w", encoding="utf-8") as file:
                file.writelines(_serialize_item(item) for item in items)
        if run.extra_items:
            lines = (item.model_dump_json(exclude_none=True) + "\n" for item in run.extra_items)
            (temporary_directory / EXTRA_ITEMS_FILE).write_text("".join(lines), encoding="utf-8")
        write_report(temporary_directory, Findings({run.record.title: run}))
        record_json = run.record.model_dump_json(indent=1)
        (temporary_directory / "run.json").write_text(record_json, encoding="utf-8")
    run.folder = run_directory


def _serialize_item(item: RunItem) -> str:
    return json.dumps({"step": None} | item.model_dump(exclude_none=True)) + "\n"
