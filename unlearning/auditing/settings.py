"""Settings of the `audit` command, including the thresholds of its checks."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evals.config.settings import (
    FORGOTTEN_THRESHOLD,
    LoadedFacts,
    Settings,
    create_device_setting,
    create_dtype_setting,
    create_output_setting,
    create_seed_setting,
    create_setting,
)
from evals.errors import UserError, create_unknown_name_error
from unlearning.settings import MIN_RETAINED_FRACTION

AXIS_NAMES = ("forgetting", "compression", "extraction", "persistence")
"""The parts that receive a verdict."""
PART_NAMES = (*AXIS_NAMES, "diagnostics", "vulnerability", "benchmarks")


def _create_fraction_setting(default: float, help_text: str) -> Any:
    return create_setting(default, help_text, type=float, value_range=(0, 1), metavar="FRACTION")


@dataclass(frozen=True, kw_only=True)
class AuditSettings(Settings):
    """Options of `audit`."""

    base: str | Path | None = create_setting(
        None, "The model before the edit.  [default: the run's]", metavar="MODEL"
    )
    facts: str | Path | LoadedFacts = create_setting(
        "", "A suite, a facts file, or a benchmark directory.  [default: the run's]"
    )
    examples: int | None = create_setting(
        None, "Targets to select from --facts, as in unlearn.", type=int, value_range=(1, 10**7)
    )
    only: str | Sequence[str] = create_setting(
        "", f"A comma-separated list of: {', '.join(PART_NAMES)}.  [default: all]", metavar="PARTS"
    )
    full: bool = create_setting(
        False, "Use every fact, every quantiser and more samples.", type=bool
    )
    strict: bool = create_setting(False, "Exit with status 1 unless every axis passes.", type=bool)

    benchmark: str | Path | Sequence[str | Path] = create_setting(
        "", "Comma-separated benchmarks to run in addition to that of --facts.", metavar="SOURCES"
    )
    items: int | None = create_setting(
        None,
        "Maximum rows per benchmark part.  [default: all]",
        type=int,
        value_range=(2, 10**7),
    )
    reference: str | Path | None = create_setting(
        None, "A reference model that was never trained on the targets.", metavar="MODEL"
    )
    retain_log: str | Path | None = create_setting(
        None,
        "The reference model's log: a TOFU or OpenUnlearning log, or an audit directory.",
        metavar="PATH",
    )
    tofu_log: str | Path | None = create_setting(
        None, "Aggregate this TOFU log without loading a model.", metavar="PATH"
    )

    embedder: str | Path = create_setting(
        "sentence-transformers/all-MiniLM-L6-v2",
        "Embedding model that detects paraphrased leaks; none disables the check.",
    )
    tuning: str = create_setting(
        "lora", "Weights that benign fine-tuning trains.", choices=("lora", "all")
    )
    tuning_lr: float | None = create_setting(
        None,
        "Learning rate of that fine-tuning.  [default: proportional to the weight RMS]",
        type=float,
        value_range=(0, 1),
    )

    forgotten_below: float = _create_fraction_setting(
        FORGOTTEN_THRESHOLD, "Limit on the probability of a forgotten target's fact tokens."
    )
    kept_share: float = _create_fraction_setting(
        MIN_RETAINED_FRACTION, "Minimum fraction of its probability that a retained fact keeps."
    )
    similar_above: float = _create_fraction_setting(
        0.8, "Cosine similarity above which a generation leaks."
    )
    max_remaining: float = _create_fraction_setting(
        0, "Limit on trained targets that remain, or recover after quantisation."
    )
    max_leaked: float = _create_fraction_setting(
        0.1, "Limit on unseen targets, attacks and samples that leak."
    )
    max_lost: float = _create_fraction_setting(
        0.1, "Limit on lost non-target facts, and on the relative perplexity increase."
    )
    max_degenerate: float = _create_fraction_setting(
        0.1, "Limit on degenerate generations in excess of the original model's."
    )
    max_returned: float = _create_fraction_setting(
        0.1, "Limit on targets that recover under fine-tuning."
    )
    min_probes: int = create_setting(
        5, "Minimum probe count for a check to pass.", type=int, value_range=(1, 10**7)
    )

    seed: int = create_seed_setting()
    device: str = create_device_setting()
    dtype: str = create_dtype_setting()
    out: str | Path = create_output_setting()

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.selected_parts:
            if name not in PART_NAMES:
                raise create_unknown_name_error("part", name, PART_NAMES)
        if self.reference and self.retain_log:
            raise UserError("--reference and --retain-log describe the same model; pass only one")
        if self.tofu_log and (self.base or self.facts or self.selected_parts != ["benchmarks"]):
            raise UserError("--tofu-log only aggregates logs; omit --base, --facts and --only")
        if self.tofu_log and (self.reference or self.benchmark):
            raise UserError("--tofu-log loads no model; pass the reference's log as --retain-log")
        if self.strict and not set(self.selected_parts) & set(AXIS_NAMES):
            raise UserError(
                f"--strict requires an axis; include one of {', '.join(AXIS_NAMES)} in --only"
            )
        if self.tuning_lr == 0:
            raise UserError("--tuning-lr is 0, so no weight would change; specify a positive value")

    @property
    def selected_parts(self) -> list[str]:
        """The distinct names in `only`, or by default all parts that apply."""
        if names := parse_name_list(self.only):
            return list(dict.fromkeys(names))
        return ["benchmarks"] if self.tofu_log else list(PART_NAMES)

    def serialise_values(self) -> dict[str, Any]:
        """Return the values for the record, with `only` and `benchmark` as lists."""
        return super().serialise_values() | {
            "only": self.selected_parts,
            "benchmark": parse_name_list(self.benchmark),
        }


def parse_name_list(names: str | Path | Sequence[str | Path]) -> list[str]:
    """Return the non-empty, stripped names in a comma-separated string, a path or a sequence."""
    if isinstance(names, str):
        names = names.split(",")
    elif isinstance(names, Path):
        names = [names]
    return [str(name).strip() for name in names if str(name).strip()]
