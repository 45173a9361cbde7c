"""The `sweep` command."""

from collections.abc import Callable, Sequence
from typing import Any

import click

import evals
from evals.config.settings import SweepSettings
from evals.workflows.commands import add_settings_flags, exit_on_failures, print_result

_AXIS_FLAGS = (
    "strategy",
    "method",
    "seed",
    "model",
    "facts",
    "examples",
    "steps",
    "device",
    "dtype",
)
"""The settings that have a dedicated flag. All others require `--set`."""


def create_sweep_command(run_sweep: Callable[..., evals.Sweep]) -> click.Command:
    """Create the `sweep` command. `run_sweep` is `evals.sweep` with its mechanisms bound."""

    @click.command(short_help="Run a grid locally or on a cluster, and pool the seeds.")
    @click.argument("file", required=False)
    @_add_axis_flags
    @click.option(
        "--set",
        "assignments",
        multiple=True,
        metavar="NAME=VALUES",
        help="Any other setting or parameter: pool-rows=256,512 or unlearn.lr=1e-4,1e-3.",
    )
    @add_settings_flags(SweepSettings)
    def sweep(file: str | None, assignments: Sequence[str], **options: Any) -> None:
        """Run every combination of the values in a TOML FILE and in the flags, which override it.

        Finished cells are skipped, and interrupted cells are resumed.
        """
        from evals.sweeps.grid import apply_assignments, read_grid

        flag_assignments = [
            f"{name}={values}" for name in _AXIS_FLAGS if (values := options.pop(name)) is not None
        ]
        file_grid = read_grid(file) if file else {}
        grid = apply_assignments(file_grid, [*flag_assignments, *assignments])
        result = run_sweep(grid, **options)
        print_result(result)
        exit_on_failures(
            [f"{label} failed: {message}" for label, message in result.failures.items()]
        )

    return sweep


def _add_axis_flags[F: Callable[..., Any]](command: F) -> F:
    for name in reversed(_AXIS_FLAGS):
        flag_names = ["--seed", "--seeds"] if name == "seed" else [f"--{name}"]
        click.option(*flag_names, name, metavar="A,B", help=f"The values of --{name}.")(command)
    return command
