"""Load saved runs, and find them in an output directory."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path

from pydantic import ValidationError

from evals.errors import UserError
from evals.facts.readers import SQUAD_SUITE, SUITES, load_facts
from evals.progress import logger
from evals.runs.mechanism_kind import MechanismKind
from evals.runs.published import load_paper_result
from evals.runs.records import EXTRA_ITEMS_FILE, RECORD_FORMAT, ExtraItem, Run, RunItem, RunRecord


def load_run(path: str | Path) -> Run:
    """Load a run from its directory, its `run.json`, or a result file of the eviction paper.

    Raises:
        UserError: If `path` is not a run, is corrupt, or has a newer format.
    """
    run_path = Path(path).expanduser()
    if run_path.name == "run.json":
        run_path = run_path.parent
    elif run_path.is_file():
        return load_paper_result(run_path)
    record = _load_record(run_path)
    try:
        items = _load_items(run_path / "items.jsonl")
        before_items = _load_items(run_path / "before.jsonl")
    except OSError, ValidationError:
        items = []
        before_items = []
    fact_count = sum(count.facts for count in record.counts.values())
    if [item.step for item in items] != record.steps * fact_count:
        raise UserError(f"the items in {run_path} are missing or corrupt; restore or rerun it")
    return Run(record, items, before_items, run_path, extra_items=_load_extra_items(run_path))


def find_newest_runs(
    output_directory: Path, mechanism: MechanismKind, per_seed: bool = False
) -> list[Path]:
    """Return the directories of the newest comparable runs of `mechanism`.

    Among the runs with the facts and weights of the newest run, one is selected for each title and
    drop mode and, if `per_seed` is set, for each seed.
    """
    records = {
        directory: record
        for directory, record in _iterate_records(output_directory)
        if record.mechanism == mechanism and "weights" in record.hashes
    }
    directories = sorted(records, key=lambda directory: records[directory].created)

    def get_input_hashes(directory: Path) -> tuple[str | None, ...]:
        return tuple(records[directory].hashes.get(name) for name in ("facts", "weights"))

    variant_settings = ["drop", "seed"] if per_seed else ["drop"]
    newest_by_variant = {}
    for directory in directories:
        if get_input_hashes(directory) == get_input_hashes(directories[-1]):
            record = records[directory]
            variant = (record.title, *map(record.settings.get, variant_settings))
            newest_by_variant[variant] = directory
    return list(newest_by_variant.values())


def get_example_count(record: RunRecord) -> int | None:
    """Return the value of `examples` with which to select the facts of `record` again.

    Logs a warning if they are from a bundled suite that has changed since the run.
    """
    suite_name = record.settings["facts"]
    example_count: int | None = record.settings["examples"]
    is_bundled = not record.source and suite_name in SUITES and suite_name != SQUAD_SUITE
    # With `domains`, the run's facts are not the subset that `load_facts` selects.
    if (
        is_bundled
        and not record.settings.get("domains")
        and record.hashes["facts"] != load_facts(suite_name, example_count).hash
    ):
        logger.warning(
            f"the {suite_name} suite no longer gives the facts of the {record.name} run, so a new "
            "run cannot reproduce them; repeat that run to compare on the same facts"
        )
    return example_count


def load_finished_runs(output_directory: Path, keys: Collection[str]) -> dict[str, Run]:
    """Load the runs in `output_directory` whose key is in `keys`, and return them by key."""
    directories = {
        record.key: directory
        for directory, record in _iterate_records(output_directory)
        if record.key in keys
    }
    for directory in directories.values():
        logger.info(f"already finished: {directory}")
    return {key: load_run(directories[key]) for key in keys if key in directories}


def _iterate_records(output_directory: Path) -> Iterator[tuple[Path, RunRecord]]:
    """Yield each run directory with its record, and log a warning for each invalid record."""
    for file in sorted(output_directory.glob("[!.]*/run.json")):
        try:
            yield file.parent, _load_record(file.parent)
        except UserError as error:
            logger.warning(f"skipped: {error}")


def _load_items(file: Path) -> list[RunItem]:
    return [RunItem.model_validate_json(line) for line in file.read_bytes().splitlines()]


def _load_extra_items(directory: Path) -> list[ExtraItem]:
    """Return the items in `EXTRA_ITEMS_FILE`, which is optional."""
    file = directory / EXTRA_ITEMS_FILE
    lines = file.read_bytes().splitlines() if file.is_file() else []
    try:
        return list(map(ExtraItem.model_validate_json, lines))
    except ValidationError:
        raise UserError(f"{file} is corrupt; restore or delete it") from None


def _load_record(directory: Path) -> RunRecord:
    file = directory / "run.json"
    if not file.is_file():
        raise UserError(f"{directory} is not a run; specify a directory that contains run.json")
    try:
        raw_record = json.loads(file.read_bytes())
        if raw_record["format"] <= RECORD_FORMAT:
            return RunRecord.model_validate(raw_record)
    except ValueError, KeyError, TypeError:
        raise UserError(f"{file} is corrupt or not a run record; restore or rerun it") from None
    raise UserError(
        f"{file} has format {raw_record['format']}, newer than {RECORD_FORMAT}; upgrade forgetlab"
    )
