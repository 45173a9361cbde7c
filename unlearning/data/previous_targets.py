"""Sequential unlearning: storing and loading the targets of previous runs."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from evals.errors import UserError
from evals.facts import Fact, load_table, write_table
from evals.metrics.verdict.localisation import LocatedFact
from evals.models.encoding import Encoder
from evals.models.loading.checkpoint import Checkpoint
from evals.progress import logger
from evals.storage.hashing import compute_digest
from evals.storage.journal import deserialise_value, serialise_value
from unlearning.settings import FORGOTTEN_TARGETS_FILE, LOCATED_TARGETS_FILE, MODEL_DIRECTORY

FACTS_FILE = "facts.jsonl"
"""The file in a run directory that lists all facts of the run, for the audit."""


def resolve_model_directory(model: str | Path) -> str | Path:
    """Return the model subdirectory if `model` is a run directory, and otherwise `model`."""
    run_directory = Path(model).expanduser()
    model_directory = run_directory / MODEL_DIRECTORY
    if (run_directory / FORGOTTEN_TARGETS_FILE).is_file() and model_directory.is_dir():
        return model_directory
    return model


def load_previous_targets(source: str | Path | None, checkpoint: Checkpoint) -> list[Fact]:
    """Return the distinct targets of the run that contains `checkpoint` and of `source`.

    Args:
        source: The value of `--earlier`: a run directory or a facts file.
        checkpoint: The model to edit. It need not belong to a run.
    """
    target_files = _find_target_files(source, checkpoint)
    targets = dict.fromkeys(
        fact for file in target_files for fact in load_table(file).select_facts("target", "train")
    )
    if targets:
        logger.info(f"keeping {len(targets)} earlier targets forgotten")
    return list(targets)


def write_targets(facts: Iterable[Fact], output_directory: Path) -> None:
    """Write the prompts and answers of `facts` to `FORGOTTEN_TARGETS_FILE`."""
    write_table(
        (Fact(fact.prompt, fact.answers, fact.is_question) for fact in facts),
        output_directory / FORGOTTEN_TARGETS_FILE,
    )


def write_located_targets(
    located_facts: Mapping[Fact, LocatedFact], output_directory: Path
) -> None:
    """Write `LOCATED_TARGETS_FILE`. An edited model can no longer locate its forgotten targets."""
    entries = {_compute_target_key(fact): located for fact, located in located_facts.items()}
    text = serialise_value(dict[str, LocatedFact], entries)
    (output_directory / LOCATED_TARGETS_FILE).write_text(text, encoding="utf-8")


def load_located_targets(
    targets: Iterable[Fact], source: str | Path | None, checkpoint: Checkpoint, encoder: Encoder
) -> dict[Fact, LocatedFact]:
    """Return the stored locations of those previous `targets` that `encoder` tokenises equally.

    `source` and `checkpoint` are the arguments of `load_previous_targets`.
    """
    entries: dict[str, LocatedFact] = {}
    for target_file in _find_target_files(source, checkpoint):
        path = target_file.with_name(LOCATED_TARGETS_FILE)
        if target_file.name == FORGOTTEN_TARGETS_FILE and path.is_file():
            try:
                entries |= deserialise_value(dict[str, LocatedFact], path.read_text("utf-8"))
            except ValueError:
                raise UserError(f"{path} is corrupt; restore or delete it") from None
    return {
        fact: located
        for fact in targets
        if (located := entries.get(_compute_target_key(fact)))
        and located.probe.prompt_ids == encoder.encode_fact(fact).prompt_ids
    }


def _compute_target_key(fact: Fact) -> str:
    return compute_digest(fact.prompt, fact.answers, fact.is_question)


def _find_target_files(source: str | Path | None, checkpoint: Checkpoint) -> list[Path]:
    target_files = []
    model_directory = checkpoint.directory.resolve()
    run_targets_file = model_directory.parent / FORGOTTEN_TARGETS_FILE
    if model_directory.name == MODEL_DIRECTORY and run_targets_file.is_file():
        target_files.append(run_targets_file)
    if source is not None:
        path = Path(source).expanduser()
        if path.is_dir() and not (path / FORGOTTEN_TARGETS_FILE).is_file():
            raise UserError(
                f"--earlier {source} is not an unlearn run; specify a run or a facts file"
            )
        target_files.append(path / FORGOTTEN_TARGETS_FILE if path.is_dir() else path)
    return target_files
