"""Settings of a memory pool and of the `evict` command."""

from dataclasses import dataclass
from pathlib import Path

from evals.config.settings import (
    DEFAULT_SUITE,
    MAX_STEPS,
    ModelSettings,
    RunSettings,
    create_setting,
)
from evals.errors import UserError
from eviction.settings import MAX_ROWS, LedgerSettings

TRAINING_FREE_POLICY = "names-and-numbers"
DEFAULT_STEPS = 15
MAX_WRITES = 20_000_000
DEFAULT_CAPACITY_PASSAGES = 10
"""The default capacity of a training-free pool, in passages of mean length."""
STREAM_CAPACITY_PASSAGES = 5
"""The default capacity under the stream protocol, in passages of mean length."""
DEFAULT_STREAM_COUNT = 20
SOURCE_HALVES = ("tuning", "final")

_STREAM_INCOMPATIBLE_SETTINGS = ("steps", "domains", "purge", "together", "preset")


@dataclass(frozen=True, kw_only=True)
class PoolSettings(LedgerSettings, ModelSettings):
    """The settings that are needed to load a model with a pool."""

    pool_rows: int | None = create_setting(
        None,
        f"Rows in each layer's pool.  [default: capacity for {DEFAULT_CAPACITY_PASSAGES} "
        f"distractors, {STREAM_CAPACITY_PASSAGES} passages in a stream, or the checkpoint's size]",
        type=int,
        value_range=(1, MAX_ROWS),
    )
    load_in_4bit: bool = create_setting(False, "Quantise the backbone's weights to NF4.", type=bool)
    round_rope: bool | None = create_setting(
        None,
        "Round a MemoryLLM's RoPE frequencies to bfloat16.  [default: only M+ in bfloat16]",
        type=bool,
    )


@dataclass(frozen=True, kw_only=True)
class EvictSettings(PoolSettings, RunSettings):
    """The settings of `evict`. Each field is also a command-line flag."""

    steps: int | None = create_setting(
        None,
        "Number of distractors written after the fact, or of purge increments.  "
        f"[default: {DEFAULT_STEPS}, or the largest of --at]",
        type=int,
        value_range=(1, MAX_STEPS),
    )
    distractors: str | Path = create_setting(
        "auto",
        "unrelated: bundled prose. facts: the other groups' passages, which is harder. FILE: one "
        "passage per line. auto: facts if they span several articles, as in SQuAD.",
        metavar="auto|unrelated|facts|FILE",
        non_path_values=("auto", "unrelated", "facts"),
    )
    domains: str | None = create_setting(
        None,
        "Write the other domains in sequence and measure their interference.",
        metavar="auto|article|kind|NAMES",
    )
    protocol: str = create_setting(
        "retention",
        "retention: one pool per passage. stream: long streams from one source, with many "
        "passages tracked for three pool capacities; use it to compare policies.",
        choices=("retention", "stream"),
    )
    streams: int | None = create_setting(
        None,
        f"Number of streams, with --protocol stream.  [default: {DEFAULT_STREAM_COUNT}]",
        type=int,
        value_range=(1, 10_000),
    )
    half: str | None = create_setting(
        None, "Restrict the streams to this half of the source's articles.", choices=SOURCE_HALVES
    )
    purge: bool = create_setting(
        False,
        "Delete a fraction of the target's rows at each step instead of writing distractors.",
        type=bool,
    )
    exact: bool = create_setting(
        False, "With --purge: rebuild the pool without the target, in one step.", type=bool
    )
    together: bool | None = create_setting(
        None,
        "Write the neighbours into the targets' pools, before and after the target.  "
        "[default: with --purge, and for the invented suite]",
        type=bool,
    )
    gate: bool = create_setting(
        True, "First check that writing a passage improves the answers.", type=bool
    )
    preset: str | None = create_setting(
        None,
        "A predefined experiment. Other flags override its defaults.",
        metavar="paper|upstream|independence|domains",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        conflicts = [name for name in _STREAM_INCOMPATIBLE_SETTINGS if getattr(self, name)]
        if self.distractors != "auto":
            conflicts.append("distractors")
        if self.protocol == "stream" and conflicts:
            raise UserError(
                f"--protocol stream determines the streams and steps; omit --{conflicts[0]}"
            )
        if self.protocol != "stream" and (self.streams or self.half):
            raise UserError("--streams and --half require --protocol stream; pass it too")
        if self.exact and not self.purge:
            raise UserError("--exact is a form of --purge; pass both")
        if self.domains and (self.purge or self.together):
            raise UserError(
                "--domains determines the entire stream; leave out --purge and --together"
            )

    @property
    def colocates_neighbors(self) -> bool:
        """The value of `together`, with its default resolved."""
        if self.together is not None:
            return self.together
        is_default_study = self.facts == DEFAULT_SUITE and not (self.preset or self.domains)
        return self.purge or is_default_study
