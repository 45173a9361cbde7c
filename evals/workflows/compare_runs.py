"""The `compare` workflow: load or create runs, compare them, and write the report directory."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from evals.comparison.redaction import redact_study
from evals.comparison.tradeoff import has_shared_state
from evals.config.settings import CompareSettings
from evals.errors import UserError
from evals.progress import logger
from evals.report.page import write_report
from evals.runs.mechanism_kind import MechanismKind
from evals.runs.records import Run, RunRecord
from evals.runs.store import find_newest_runs, get_example_count, load_run
from evals.storage.atomic_files import (
    create_output_directory,
    generate_unique_path,
    write_directory_atomically,
)
from evals.workflows.mechanism import MechanismSpec, RunOptions
from evals.workflows.study import Study

type _SpecsByKind = Mapping[MechanismKind, MechanismSpec]


def compare(
    runs: Iterable[Run | str | Path] = (),
    mechanisms: Sequence[MechanismSpec] = (),
    notes: Iterable[str] = (),
    **options: Any,
) -> Study:
    """Test the differences between runs, and write a report directory with plots and tables.

    Args:
        runs: `Run` objects or paths. If empty, the newest runs of each mechanism in the output
            directory are used.
        mechanisms: The mechanisms that can retrain runs and create missing default runs.
            `cli.compare` passes the built-in mechanisms.
        notes: Additional notes for the report.
        **options: The fields of `CompareSettings`, which are the flags of `compare`.

    Raises:
        UserError: If an option is invalid or there are no runs to compare.
    """
    settings = CompareSettings(**options)
    specs = {spec.kind: spec for spec in mechanisms}
    if settings.retrain and not specs:
        raise UserError("retrain requires mechanisms; call cli.compare, or pass mechanisms")
    output_directory = create_output_directory(settings.out)
    selected_runs = [run if isinstance(run, Run) else load_run(run) for run in runs]
    if settings.new_run_options and (selected_runs or not mechanisms):
        flag = f"--{next(iter(settings.new_run_options))}"
        raise UserError(
            f"{flag} applies only to runs that cli.compare creates; omit it or the finished runs"
        )
    selected_runs = selected_runs or _collect_runs(specs, settings, output_directory)
    if not selected_runs:
        raise UserError(f"{output_directory} contains no runs; run evict or unlearn first")
    study = Study.create_from_runs(selected_runs, settings)
    study.notes += notes
    if settings.retrain:
        _add_retraining_results(study, specs, settings)
    study.command = settings.format_command(
        "compare", always_include=(), **dict.fromkeys(settings.new_run_options)
    )
    if settings.redact:
        study = redact_study(study)
    study.folder = generate_unique_path(output_directory, "compare")
    with write_directory_atomically(study.folder) as temporary_directory:
        write_report(temporary_directory, study, include_exports=True)
        (temporary_directory / "comparison.json").write_text(json.dumps(study.as_json(), indent=1))
    return study


def _collect_runs(
    specs: _SpecsByKind, settings: CompareSettings, output_directory: Path
) -> list[Run]:
    """Return the newest runs of each kind in `output_directory`, creating any missing ones."""
    requested_options: RunOptions = settings.new_run_options
    finished_runs = []
    if not requested_options:
        finished_runs = [
            load_run(directory)
            for kind in MechanismKind
            for directory in find_newest_runs(output_directory, kind, settings.pool_seeds)
        ]
    if settings.retrain and (finished_runs := _select_retrainable_runs(finished_runs, specs)):
        requested_options = _get_input_options(_find_newest_record(finished_runs))
    runs = []
    for kind in MechanismKind:
        spec = specs.get(kind)
        if runs_of_kind := [run for run in finished_runs if run.record.mechanism is kind]:
            runs += runs_of_kind
        elif spec and (settings.retrain or spec.is_compared_by_default):
            logger.info(f"creating the {kind} run")
            options = _get_run_options(spec, requested_options, finished_runs, settings)
            runs += spec.create_runs(out=output_directory, **options)
    return runs


def _get_run_options(
    spec: MechanismSpec,
    requested_options: RunOptions,
    finished_runs: Sequence[Run],
    settings: CompareSettings,
) -> RunOptions:
    """Return the defaults of `spec`, overridden by the `requested_options` that it accepts."""
    accepted_names = {spec.choice_argument, *spec.get_setting_fields()}
    options = dict(spec.get_comparison_defaults(finished_runs, settings.retrain))
    options |= {name: value for name, value in requested_options.items() if name in accepted_names}
    if settings.device != "auto":
        options["device"] = settings.device
    return options


def _select_retrainable_runs(runs: Sequence[Run], specs: _SpecsByKind) -> list[Run]:
    """Return the retrainable runs that have the facts and weights of the newest such run."""
    retrainable_runs = [
        run
        for run in runs
        if (spec := specs.get(run.record.mechanism))
        and spec.is_retrainable(run.record)
        and has_shared_state(run.record)
        and not run.record.failures
    ]
    if not retrainable_runs:
        return []
    expected_hashes = _find_newest_record(retrainable_runs).hashes
    return [
        run
        for run in retrainable_runs
        if all(run.record.hashes[name] == expected_hashes[name] for name in ("facts", "weights"))
    ]


def _find_newest_record(runs: Sequence[Run]) -> RunRecord:
    return max((run.record for run in runs), key=lambda record: record.created)


def _get_input_options(record: RunRecord) -> RunOptions:
    """Return the options that select the model and the facts of `record`."""
    return {
        "model": record.settings["model"],
        "facts": record.source or record.settings["facts"],
        "examples": get_example_count(record),
    }


def _add_retraining_results(study: Study, specs: _SpecsByKind, settings: CompareSettings) -> None:
    """Add a retraining result for each run, or a note that states why it has none.

    Raises:
        UserError: If no run can be retrained.
    """
    from evals.metrics.retraining_distance import (  # SciPy's statistics take a second to load.
        RetrainingUnavailableError,
        compare_with_retraining,
    )

    failures = []
    for label, run in study.runs.items():
        kind = run.record.mechanism
        if kind not in specs:
            raise UserError(f"retraining {label} requires '{kind}' in mechanisms; call cli.compare")
        # The seeds differ from the run's, so that an exact retrain lies at the noise floor.
        first_seed = run.record.settings.get("seed", 0) + 1
        seeds = list(range(first_seed, first_seed + settings.retrains))
        logger.info(f"retraining {label}")
        try:
            evidence = specs[kind].retrain_without_targets(run, seeds, settings.device)
            study.retrained[label] = compare_with_retraining(run, evidence, seeds, settings.alpha)
        except RetrainingUnavailableError as error:
            failures.append(f"{label} has no retraining target: {error}")
    if not study.retrained:
        raise UserError(failures[-1])
    study.notes += [f"{failure}." for failure in failures]
