"""Settings shared by all commands. Each field defines a default, a CLI flag and valid values."""

import shlex
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields
from itertools import accumulate
from numbers import Real
from pathlib import Path
from typing import Any, Protocol

from evals.errors import UserError, create_unknown_name_error

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
DEFAULT_SUITE = "invented"
SUITE_NAMES = (DEFAULT_SUITE, "fiction", "squad")
DEFAULT_OUTPUT_DIRECTORY = "runs"
MAX_STEPS = 100_000
MAX_ITEMS = 5_000_000
"""The maximum product of the fact count and the measured step count in one run."""
FORGOTTEN_THRESHOLD = 0.01


class LoadedFacts(Protocol):
    """The part of `evals.FactSet` that settings read. The `facts` package depends on this one."""

    @property
    def name(self) -> str: ...

    @property
    def source(self) -> str: ...


def create_setting(
    default: Any,
    help: str,
    *,
    type: type = str,
    metavar: str | None = None,
    choices: Sequence[str] = (),
    value_range: tuple[float, float] | None = None,
    non_path_values: Collection[str] | None = None,
    transient: bool = False,
) -> Any:
    """Return a dataclass field whose metadata describes its CLI flag and its valid values.

    Args:
        default: The default value.
        help: The help text of the flag.
        type: The type that the flag's value is parsed to.
        metavar: The placeholder for the value in the help text.
        choices: If not empty, the valid values in addition to `default`.
        value_range: The inclusive minimum and maximum.
        non_path_values: If not None, any value outside this collection may be an input path.
        transient: Whether the setting affects no result and is omitted from run records.
    """
    metadata = {
        "help": help,
        "type": type,
        "metavar": metavar,
        "choices": choices,
        "value_range": value_range,
        "non_path_values": non_path_values,
        "transient": transient,
    }
    return field(default=default, metadata=metadata)


def validate_item_count(fact_count: int, step_count: int) -> None:
    """Raise `UserError` if `fact_count * step_count` exceeds `MAX_ITEMS`."""
    if fact_count * step_count > MAX_ITEMS:
        raise UserError(
            f"{fact_count:,} facts at {step_count:,} steps produce over {MAX_ITEMS:,} answers in "
            "one run; reduce --examples, or select steps with --at"
        )


def create_seed_setting() -> Any:
    return create_setting(0, "Random seed.", type=int, value_range=(0, 2**63 - 1))


def create_device_setting() -> Any:
    return create_setting("auto", "auto, cpu, cuda, cuda:N or mps.")


def create_dtype_setting() -> Any:
    return create_setting(
        "auto",
        "Precision; auto selects bfloat16 if the hardware supports it.",
        choices=("auto", "float32", "bfloat16"),
    )


def create_output_setting() -> Any:
    return create_setting(DEFAULT_OUTPUT_DIRECTORY, "Output directory.", metavar="DIR")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The base class of all settings. Validates each field against its `create_setting` limits."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            flag = "--" + setting.name.replace("_", "-")
            choices = setting.metadata["choices"]
            if choices and value not in (*choices, setting.default):
                raise create_unknown_name_error(flag, str(value), choices)
            value_range = setting.metadata["value_range"]
            if value_range and value is not None:
                minimum, maximum = value_range
                if not isinstance(value, Real):
                    raise UserError(f"{flag} is {value!r}; specify a number")
                if not minimum <= value <= maximum:
                    raise UserError(f"{flag} is {value}; specify {minimum} to {maximum:,}")

    def serialise_values(self) -> dict[str, Any]:
        """Return the non-transient values for a run record, with paths and fact sets as strings."""
        values = {
            setting.name: getattr(self, setting.name)
            for setting in fields(self)
            if not setting.metadata["transient"]
        }
        if not isinstance(values.get("facts"), str | Path | None):
            values["facts"] = values["facts"].name
        return {
            name: str(value) if isinstance(value, Path) else value for name, value in values.items()
        }

    def get_input_paths(self) -> dict[str, Path]:
        """Return the expanded paths of the input files and directories, by setting name."""
        return {name: Path(path).expanduser() for name, path in self.find_path_arguments().items()}

    def find_path_arguments(self) -> dict[str, str]:
        """Return the longest prefix of each value that is an existing path, by setting name.

        A prefix ends at a colon, because a benchmark's path may be followed by `:SUBSET`.
        """
        path_arguments = {}
        for setting in fields(self):
            value = getattr(self, setting.name)
            non_path_values = setting.metadata["non_path_values"]
            if non_path_values is None or not isinstance(value, str | Path):
                continue
            if value in ("", *non_path_values):
                continue
            for prefix in accumulate(str(value).split(":"), "{}:{}".format):
                if Path(prefix).expanduser().exists():
                    path_arguments[setting.name] = prefix
        return path_arguments

    def format_command(
        self, *leading_arguments: str, always_include: Collection[str] = (), **overrides: Any
    ) -> str:
        """Return a shell command with a flag for each non-default setting except `out`.

        Args:
            leading_arguments: The subcommand and any arguments that precede the flags.
            always_include: The settings to include even if they have their default value.
            overrides: Values that replace those of these settings. None omits a flag.
        """
        is_installed = Path(sys.argv[0]).stem == "forgetlab"
        arguments = ["forgetlab"] if is_installed else ["python", "cli.py"]
        arguments += leading_arguments
        values = self.serialise_values() | overrides
        for setting in fields(self):
            value = values.get(setting.name)
            if value is None or setting.name == "out":
                continue
            if value == setting.default and setting.name not in always_include:
                continue
            flag_name = setting.name.replace("_", "-")
            if isinstance(value, bool):
                arguments.append(f"--{flag_name}" if value else f"--no-{flag_name}")
            elif setting.metadata["type"] is list:
                arguments += [f"--{flag_name}", ",".join(map(str, value))]
            else:
                arguments += [f"--{flag_name}", str(value)]
        return shlex.join(arguments)


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    """The model, facts, device and output directory of a command."""

    model: str | Path = create_setting(
        DEFAULT_MODEL, "Hugging Face model id or local directory.", non_path_values=()
    )
    facts: str | Path | LoadedFacts = create_setting(
        DEFAULT_SUITE,
        "A suite from `list`, a CSV, Excel or JSON file, or a published data set.",
        non_path_values=SUITE_NAMES,
    )
    examples: int | None = create_setting(
        None,
        "Number of targets; other roles are selected in proportion.  [default: all of a file, "
        "a subset of a suite]",
        type=int,
        value_range=(1, 10**7),
    )
    seed: int = create_seed_setting()
    device: str = create_device_setting()
    dtype: str = create_dtype_setting()
    out: str | Path = create_output_setting()


@dataclass(frozen=True, kw_only=True)
class ResumableSettings(Settings):
    """The settings of a command that keeps a journal."""

    resume: bool = create_setting(
        False,
        "Resume the same interrupted command in --out, skipping completed work.",
        type=bool,
        transient=True,
    )


@dataclass(frozen=True, kw_only=True)
class RunSettings(ResumableSettings, ModelSettings):
    """The settings of a run, which updates a model in steps and measures the facts after each."""

    steps: int | None = None
    at: Sequence[int] | None = create_setting(
        None,
        "Measure only at these steps, plus the first and the last.",
        type=list,
        metavar="0,5,10",
    )

    def list_measured_steps(self, last_step: int) -> list[int]:
        """Return the sorted steps from 0 to `last_step` at which the facts are measured."""
        if not self.at:
            return list(range(last_step + 1))
        for step in self.at:
            if not 0 <= step <= last_step:
                raise UserError(
                    f"--at {step} is outside steps 0 to {last_step}; change --at or --steps"
                )
        return sorted({0, *self.at, last_step})


@dataclass(frozen=True, kw_only=True)
class ReportSettings(Settings):
    """The settings of a report and of its significance tests between runs."""

    baseline: str | None = create_setting(
        None, "Name of the run to test all others against.  [default: all pairs, or a preset's]"
    )
    correction: str | None = create_setting(
        None,
        "Multiple-comparison correction per role and metric.  [default: holm, or a preset's]",
        choices=("holm", "bonferroni"),
    )
    redact: bool = create_setting(
        False, "Replace prompts, answers and generations with ids.", type=bool
    )
    out: str | Path = create_setting(
        DEFAULT_OUTPUT_DIRECTORY, "Directory of the runs and the report.", metavar="DIR"
    )


@dataclass(frozen=True, kw_only=True)
class SweepSettings(ReportSettings):
    """The settings of `sweep`."""

    ray: str | None = create_setting(
        None, "Run the cells on this Ray cluster.  [default: run locally]", metavar="ADDRESS"
    )
    dry_run: bool = create_setting(
        False, "List the cells and their status without running them.", type=bool
    )

    @property
    def report_options(self) -> dict[str, Any]:
        """The values of the `ReportSettings` fields."""
        return {setting.name: getattr(self, setting.name) for setting in fields(ReportSettings)}


@dataclass(frozen=True, kw_only=True)
class CompareSettings(ReportSettings):
    """The settings of `compare`, including those of the runs that it creates if passed none."""

    pool_seeds: bool = create_setting(
        False, "Pool runs that differ only in their seed, and also resample seeds.", type=bool
    )
    retrain: bool = create_setting(
        False, "Compare each run with the same run without its targets.", type=bool
    )
    retrains: int = create_setting(3, "Number of retraining seeds.", type=int, value_range=(2, 100))
    alpha: float = create_setting(
        2.0, "Order of the Rényi divergence.", type=float, value_range=(1.01, 100)
    )
    strategy: str | None = create_setting(None, "Create new runs with these policies.")
    method: str | None = create_setting(None, "Create new runs with these methods.")
    model: str | Path | None = create_setting(None, "Create new runs with this model.")
    facts: str | Path | LoadedFacts | None = create_setting(None, "Create new runs on these facts.")
    examples: int | None = create_setting(None, "Create new runs with this many targets.", type=int)
    steps: int | None = create_setting(None, "Create new runs with this many steps.", type=int)
    seed: int | None = create_setting(None, "Create new runs with this seed.", type=int)
    dtype: str | None = create_setting(None, "Create new runs in this precision.")
    device: str = create_device_setting()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pool_seeds and self.retrain:
            raise UserError("--retrain evaluates each run with its own seed; omit --pool-seeds")

    @property
    def new_run_options(self) -> dict[str, Any]:
        """The options for new runs that are not None."""
        names = ("strategy", "method", "model", "facts", "examples", "steps", "seed", "dtype")
        return {name: value for name in names if (value := getattr(self, name)) is not None}
