"""The settings of a ledger and of `simulate`."""

from dataclasses import dataclass
from pathlib import Path

from evals.config.settings import (
    MAX_STEPS,
    Settings,
    create_output_setting,
    create_seed_setting,
    create_setting,
)
from evals.errors import create_unknown_name_error

DEFAULT_POLICY = "random"
DROP_MODES = ("per-layer", "shared")
MAX_ROWS = 10**6

STRATEGY_HELP = (
    "A policy name from `list` (such as random, fifo or age), file.py:Class, a comma-separated "
    "list, or all. Parameters follow the name: age:window=4:noise=0.1."
)


@dataclass(frozen=True, kw_only=True)
class LedgerSettings(Settings):
    """The settings that `simulate` and `evict` have in common."""

    drop: str | None = create_setting(
        None,
        "Whether layers evict independently or evict the same slots; a comma-separated list runs "
        "both.  [default: per-layer, or the checkpoint's mode]",
        metavar="|".join(DROP_MODES),
    )
    at_least: int | None = create_setting(
        None,
        "Also report row survival in at least this many layers.  [default: half of the layers]",
        type=int,
        value_range=(1, 1000),
    )

    def parse_drop_modes(self, default: str = DROP_MODES[0]) -> list[str]:
        """Return the distinct modes in `drop`, or in `default` if `drop` is not set."""
        drop_modes = [drop_mode.strip() for drop_mode in (self.drop or default).split(",")]
        for drop_mode in drop_modes:
            if drop_mode not in DROP_MODES:
                raise create_unknown_name_error("--drop", drop_mode, DROP_MODES)
        return list(dict.fromkeys(drop_modes))


@dataclass(frozen=True, kw_only=True)
class SimulateSettings(LedgerSettings):
    """The settings of `simulate`. The default sizes are those of MemoryLLM-8B."""

    layers: int = create_setting(32, "Number of layers.", type=int, value_range=(1, 1000))
    pool_rows: int = create_setting(
        12_800, "Number of rows in each layer.", type=int, value_range=(1, MAX_ROWS)
    )
    write_rows: int = create_setting(
        256, "Number of rows that a write adds.", type=int, value_range=(1, MAX_ROWS)
    )
    steps: int = create_setting(
        20, "Number of writes after each tracked write.", type=int, value_range=(1, MAX_STEPS)
    )
    trials: int = create_setting(
        100, "Number of tracked writes.", type=int, value_range=(2, 10_000)
    )
    seed: int = create_seed_setting()
    out: str | Path = create_output_setting()
