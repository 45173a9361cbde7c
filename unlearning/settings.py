"""Settings of the `teach` and `unlearn` commands."""

from dataclasses import dataclass
from pathlib import Path

from evals.config.settings import (
    DEFAULT_SUITE,
    MAX_STEPS,
    SUITE_NAMES,
    LoadedFacts,
    ModelSettings,
    ResumableSettings,
    RunSettings,
    create_setting,
)

DEFAULT_METHOD = "qrou-guarded"
MIN_RETAINED_FRACTION = 0.3
"""The fraction of its initial answer probability that a fact needs to count as retained."""
FORGOTTEN_TARGETS_FILE = "forgotten.jsonl"
"""The facts file in a run directory that lists the run's targets and all previous targets."""
LOCATED_TARGETS_FILE = "located.json"
"""Where the original models stated the targets in `FORGOTTEN_TARGETS_FILE`."""
MODEL_DIRECTORY = "model"
ALL_UNSEEN = 10**6
"""The value of `max_unseen` that gives every unseen target a verdict."""


@dataclass(frozen=True, kw_only=True)
class TeachSettings(ModelSettings):
    """Settings for training a model on facts."""

    epochs: int = create_setting(
        10, "Teaching epochs over the passages.", type=int, value_range=(1, 1000)
    )


@dataclass(frozen=True, kw_only=True)
class SnapshotSettings(ResumableSettings):
    """Settings for saving the training state periodically."""

    snapshot_every: float | None = create_setting(
        None,
        "Seconds between training snapshots, for --resume.  [default: 60, more if they are large]",
        type=float,
        value_range=(0, 10**9),
        transient=True,
    )


@dataclass(frozen=True, kw_only=True)
class TeachCommandSettings(SnapshotSettings, TeachSettings):
    """Options of `teach`."""

    targets: bool = create_setting(
        True, "Include the targets. Excluding them creates a retain-only reference.", type=bool
    )


@dataclass(frozen=True, kw_only=True)
class UnlearnSettings(SnapshotSettings, RunSettings, TeachSettings):
    """Options of `unlearn`."""

    facts: str | Path | LoadedFacts = create_setting(
        "",
        f"A suite from `list`, a facts file, or a benchmark directory.  [default: "
        f"{DEFAULT_SUITE}, unless --forget-text is set]",
        non_path_values=SUITE_NAMES,
    )
    steps: int | None = create_setting(
        None, "Gradient steps.  [default: set by the method]", type=int, value_range=(1, MAX_STEPS)
    )
    teach: bool | None = create_setting(
        None, "Teach the facts first.  [default: only for the invented suite]", type=bool
    )
    forget_text: str | Path | None = create_setting(
        None,
        "Documents to forget: a text or JSON file, or a directory of such files.",
        metavar="PATH",
        non_path_values=(),
    )
    retain_text: str | Path | None = create_setting(
        None, "Documents to retain.", metavar="PATH", non_path_values=()
    )
    retain_chat: str | Path | None = create_setting(
        None,
        "Conversations to retain, as JSON Lines of messages.",
        metavar="FILE",
        non_path_values=(),
    )
    earlier: str | Path | None = create_setting(
        None,
        "A run or facts file whose targets must stay forgotten. The run that contains --model is "
        "included automatically.",
        metavar="PATH",
        non_path_values=(),
    )
    perplexity_text: str | Path | None = create_setting(
        None,
        "Measure perplexity on these documents.  [default: bundled prose]",
        metavar="PATH",
        non_path_values=(),
    )
    save: str = create_setting(
        "plain",
        "Format of the saved weights: the training dtype (plain), 4-bit NF4, or none.",
        choices=("plain", "nf4", "none"),
    )
    max_unseen: int = create_setting(
        16,
        "Maximum number of unseen targets that get a verdict. Each takes 64 sampled replies.",
        type=int,
        value_range=(0, ALL_UNSEEN),
    )
    generate_probes: bool = create_setting(
        True,
        "Generate held-out paraphrases and neighbours if the facts have no such test rows.",
        type=bool,
    )
    strict: bool = create_setting(
        False,
        "Exit with status 1 if a trained or earlier target is not forgotten.",
        type=bool,
        transient=True,
    )
    load_in_4bit: bool = create_setting(False, "Train adapters on an NF4 backbone.", type=bool)
    micro_batch: int | None = create_setting(
        None,
        "Tokens per micro-batch, with gradient accumulation.  [default: from free memory]",
        type=int,
        value_range=(1, 10**7),
    )
    checkpointing: bool | None = create_setting(
        None, "Recompute activations to save memory.  [default: when required]", type=bool
    )

    def get_input_paths(self) -> dict[str, Path]:
        """Return the input paths by name, with run directories reduced to the files that are read.

        The run that contains `model` contributes its model directory and its targets file. A run
        passed as `earlier` contributes only its targets file.
        """
        input_paths = super().get_input_paths()
        if model_path := input_paths.get("model"):
            resolved_path = (
                model_path if model_path.name == MODEL_DIRECTORY else model_path.resolve()
            )
            is_model_directory = resolved_path.name == MODEL_DIRECTORY
            run_directory = resolved_path.parent if is_model_directory else model_path
            targets_path = run_directory / FORGOTTEN_TARGETS_FILE
            if targets_path.is_file():
                input_paths["model"] = run_directory / MODEL_DIRECTORY
                input_paths["its targets"] = targets_path  # This key is hashed into run keys.
        earlier_path = input_paths.get("earlier")
        if earlier_path and earlier_path.is_dir():
            input_paths["earlier"] = earlier_path / FORGOTTEN_TARGETS_FILE
        return input_paths
