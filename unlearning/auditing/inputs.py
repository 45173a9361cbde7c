"""The checkpoints, facts and benchmarks of an audit, resolved before any weights are loaded."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from evals.errors import UserError
from evals.facts import Fact, FactSet, load_facts, load_table, read_table
from evals.facts.benchmarks import Benchmark, find_benchmark
from evals.facts.readers import SUITES
from evals.models.loading.checkpoint import Checkpoint
from evals.progress import logger
from evals.runs.mechanism_kind import MechanismKind
from evals.runs.records import Run
from evals.runs.store import find_newest_runs, get_example_count, load_run
from evals.text.matching import normalise_words
from unlearning.auditing.settings import AuditSettings, parse_name_list
from unlearning.data import previous_targets
from unlearning.settings import FORGOTTEN_TARGETS_FILE, MODEL_DIRECTORY

_SINGLE_MODEL_PARTS = {"vulnerability", "benchmarks"}
"""The parts that do not require a base model."""


class AuditInputError(UserError):
    """An input of the audit is missing or has changed. `suggestion` applies only to `audit`."""

    def __init__(self, problem: str, suggestion: str) -> None:
        super().__init__(f"{problem}; {suggestion}")
        self.problem = problem
        self.suggestion = suggestion

    def __reduce__(self) -> tuple[type[Self], tuple[str, str]]:
        return type(self), (self.problem, self.suggestion)


@dataclass(frozen=True, kw_only=True)
class AuditInputs:
    """The validated inputs of one audit."""

    settings: AuditSettings
    name: str
    run: Run | None
    """None if the edited model does not belong to a run of `unlearn`."""
    edited_checkpoint: Checkpoint
    base_checkpoint: Checkpoint | None
    reference_checkpoint: Checkpoint | None
    teaching_facts: FactSet | None
    """The facts that the run taught its base model before the edit."""
    facts: FactSet | None
    previous_targets: list[Fact]
    """The targets of the requests before the run's. They are included in `facts`."""
    benchmarks: dict[str, Benchmark]
    notes: list[str]

    @classmethod
    def from_settings(cls, edited: Run | str | Path | None, settings: AuditSettings) -> Self:
        """Find the run or model `edited`, the other checkpoints, the facts and the benchmarks."""
        run = _find_run(edited, Path(settings.out).expanduser())
        checkpoint = _find_checkpoint(f"{run.folder}/{MODEL_DIRECTORY}" if run else str(edited))
        base = _find_base_checkpoint(settings, run)
        reference = _find_checkpoint(settings.reference) if settings.reference else None
        if base is None and not set(settings.selected_parts) <= _SINGLE_MODEL_PARTS:
            raise UserError(
                f"{edited} is not a run of unlearn; specify the model before the edit with --base, "
                "or limit --only to vulnerability or benchmarks"
            )
        notes: list[str] = []
        if run and checkpoint.hash != run.record.hashes.get("saved_weights"):
            notes.append("The run's model/ has changed since it was saved.")

        teaching_facts: FactSet | None = None
        if run and base and "teaching" in run.record.hashes:
            is_run_base = base.hash == run.record.hashes["weights"]
            teaching_facts = _load_run_facts(run) if is_run_base else None
        benchmarks = _find_benchmarks(settings, run, notes)
        only_benchmarks = settings.selected_parts == ["benchmarks"]
        fact_set: FactSet | None = None
        earlier_targets: list[Fact] = []
        if only_benchmarks:
            fact_set = teaching_facts
        elif settings.facts:
            fact_set = load_facts(settings.facts, settings.examples)
        elif run:
            run_facts = _load_run_facts(run)
            earlier_targets = _load_earlier_targets(run, run_facts)
            fact_set = replace(run_facts, facts=(*run_facts.facts, *earlier_targets))
        if not only_benchmarks and not (fact_set and _has_targets(fact_set)):
            raise UserError("there are no targets to audit; specify --facts with a target row")
        return cls(
            settings=settings,
            name=run.record.name if run else Path(str(edited)).expanduser().resolve().name,
            run=run,
            edited_checkpoint=checkpoint,
            base_checkpoint=base,
            reference_checkpoint=reference,
            teaching_facts=teaching_facts,
            facts=fact_set,
            previous_targets=earlier_targets,
            benchmarks=benchmarks,
            notes=notes,
        )

    @property
    def hashes(self) -> dict[str, str]:
        """The content hashes of the checkpoints and the facts, for the record."""
        sources = {
            "edited": self.edited_checkpoint,
            "base": self.base_checkpoint,
            "reference": self.reference_checkpoint,
            "facts": self.facts,
        }
        return {name: source.hash for name, source in sources.items() if source}


def _find_base_checkpoint(settings: AuditSettings, run: Run | None) -> Checkpoint | None:
    """Return `settings.base`, or else the checkpoint that `run` started from, or None."""
    if settings.base:
        return _find_checkpoint(settings.base)
    if not run:
        return None
    record = run.record
    try:
        checkpoint = _find_checkpoint(record.settings["model"])
        if checkpoint.hash == record.hashes["weights"]:
            return checkpoint
    except UserError:
        pass
    raise AuditInputError(
        f"the run started from {record.settings['model']}, which is missing or has changed",
        "pass that model as --base",
    )


def _find_benchmarks(
    settings: AuditSettings, run: Run | None, notes: list[str]
) -> dict[str, Benchmark]:
    """Return the benchmarks by name, and append to `notes` for each source that is missing."""
    if "benchmarks" not in settings.selected_parts:
        return {}
    facts_source = settings.facts
    if not facts_source and run:
        facts_source = run.record.source or ""
    if not isinstance(facts_source, str | Path):
        facts_source = facts_source.source
    # The source of the facts may be a benchmark; each value of --benchmark must be one.
    optional_sources = [facts_source] if facts_source and facts_source not in SUITES else []
    benchmarks: dict[str, Benchmark] = {}
    for index, source in enumerate([*optional_sources, *parse_name_list(settings.benchmark)]):
        benchmark = find_benchmark(source)
        if benchmark is None and index >= len(optional_sources):
            raise UserError(
                f"--benchmark {source} is not a TOFU, MUSE, RWKU, WMDP or MMLU file or directory; "
                "check the path, or see `list` for the benchmarks on the hub"
            )
        if benchmark is None and not Path(source).expanduser().exists() and run:
            notes.append(f"{source} no longer exists, so no benchmark was run on it.")
        if benchmark and benchmarks.setdefault(benchmark.name, benchmark) is not benchmark:
            raise UserError(f"two benchmarks are named {benchmark.name}; audit them separately")
    if not benchmarks and (settings.only or settings.retain_log):
        raise UserError("there is no benchmark to run; specify one with --facts or --benchmark")
    return benchmarks


def _find_checkpoint(model: str | Path) -> Checkpoint:
    return Checkpoint.from_name(
        previous_targets.resolve_model_directory(model), allow_quantised=True
    )


def _find_run(edited: Run | str | Path | None, output_directory: Path) -> Run | None:
    """Return the run that `edited` identifies, or None if it is a model outside any run.

    A path may be the run directory, its model directory or its `run.json`. None selects the newest
    run in `output_directory`.
    """
    if edited is None:
        run_directories = find_newest_runs(output_directory, MechanismKind.EDIT)
        edited = max(run_directories, key=lambda directory: directory.name, default=None)
        if edited is None:
            raise UserError(
                f"{output_directory} contains no run of unlearn; create one, or specify a model"
            )
        logger.info(f"auditing {edited}")
    if isinstance(edited, Run):
        run = edited
    else:
        path = Path(edited).expanduser()
        run_directory = path.parent if path.name in (MODEL_DIRECTORY, "run.json") else path
        if not (run_directory / "run.json").is_file():
            return None
        run = load_run(run_directory)
    if not run.folder or not (run.folder / MODEL_DIRECTORY).is_dir():
        raise AuditInputError(
            f"the run {run.folder} contains no model", "specify a run of unlearn that saved one"
        )
    return run


def _load_run_facts(run: Run) -> FactSet:
    """Return the facts stored with `run`, or reload them from its source and verify their hash."""
    assert run.folder
    run_settings = run.record.settings
    facts_path = run.folder / previous_targets.FACTS_FILE
    try:
        if facts_path.is_file():
            return replace(read_table(facts_path), system_prompt=run_settings.get("system", ""))
        fact_set = load_facts(run_settings["facts"], get_example_count(run.record))
        if fact_set.hash == run.record.hashes["facts"]:
            return fact_set
    except UserError:
        pass
    raise AuditInputError(
        f"the facts of {run.folder} are missing or have changed", "pass them as --facts"
    )


def _load_earlier_targets(run: Run, run_facts: FactSet) -> list[Fact]:
    """Return the forgotten targets stored with `run` whose prompts are not in `run_facts`."""
    run_prompts = {normalise_words(fact.prompt) for fact in run_facts.facts}
    forgotten_targets = load_table(f"{run.folder}/{FORGOTTEN_TARGETS_FILE}").facts
    return [
        replace(fact, kind="earlier")
        for fact in forgotten_targets
        if normalise_words(fact.prompt) not in run_prompts
    ]


def _has_targets(fact_set: FactSet) -> bool:
    return any(fact.role == "target" for fact in fact_set.facts)
