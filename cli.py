"""The forgetlab command line. It registers the commands that each package defines."""

import os
import signal
import sys
from collections.abc import Iterable, Mapping
from io import TextIOWrapper
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import evals
import eviction
import unlearning
from evals.errors import UserError
from evals.sweeps.commands import create_sweep_command
from evals.workflows.commands import create_compare_command, create_list_command
from eviction.commands import simulate
from memory_pool.commands import evict
from memory_pool.mechanism import EvictionSpec, PurgeSpec
from unlearning.commands import audit, limits, teach, unlearn
from unlearning.mechanism import EditSpec

if TYPE_CHECKING:
    from evals.config.registry import Registry

MECHANISMS = (EvictionSpec(), PurgeSpec(), EditSpec())


class ErrorHandlingGroup(click.Group):
    """A command group that reports a user error as one line on stderr and exits with status 2."""

    def invoke(self, ctx: click.Context) -> Any:
        evals.configure_process()
        if isinstance(sys.stdout, TextIOWrapper):
            # The encoding of a redirected stdout may not cover every character of a fact.
            sys.stdout.reconfigure(errors="backslashreplace")
        # Raise SystemExit on SIGTERM, so that a pre-empted job cleans up as it does on SIGINT.
        previous_handler = signal.signal(
            signal.SIGTERM, lambda signal_number, frame: sys.exit(128 + signal_number)
        )
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            click.echo("interrupted; finished runs are saved", err=True)
            sys.exit(128 + signal.SIGINT)
        except click.UsageError as error:
            message = f"{error.format_message()} See '{(error.ctx or ctx).command_path} --help'."
        except (UserError, OSError) as error:
            if os.environ.get("FORGETLAB_TRACEBACK") or isinstance(error, BrokenPipeError):
                raise
            message = str(error)
        finally:
            signal.signal(signal.SIGTERM, previous_handler)
        click.echo(f"error: {' '.join(message.split())}", err=True)
        sys.exit(2)


@click.group(cls=ErrorHandlingGroup, context_settings={"help_option_names": ["-h", "--help"]})
def main() -> None:
    """Measure how a language model forgets: by eviction from a memory, or by an edit."""


def compare(runs: Iterable[evals.Run | str | Path] = (), **options: Any) -> evals.Study:
    """Compare runs and write a report, creating missing runs and retraining targets as needed.

    This is `evals.compare` with the built-in mechanisms.

    Args:
        runs: `Run` objects or paths. If empty, the newest runs of each mechanism are used.
        **options: The fields of `CompareSettings`, which are the flags of `compare`.
    """
    return evals.compare(runs, MECHANISMS, **options)


def sweep(grid: Mapping[str, Any] | str | Path, **options: Any) -> evals.Sweep:
    """Run a grid of evictions and edits, and compare the runs pooled over seeds.

    This is `evals.sweep` with the built-in mechanisms. Edited models are not saved unless the grid
    sets `save`.

    Args:
        grid: A mapping from setting names to values, or the path of a TOML file.
        **options: The fields of `SweepSettings`.
    """
    return evals.sweep(grid, MECHANISMS, **options)


def get_registries() -> list[Registry[Any]]:
    """Return the registries of policies, methods and learners."""
    return [eviction.POLICIES, unlearning.METHODS, unlearning.LEARNERS]


CORE_COMMANDS = (
    create_compare_command(compare),
    create_sweep_command(sweep),
    create_list_command(get_registries),
)
for command in (evict, unlearn, audit, teach, simulate, limits, *CORE_COMMANDS):
    main.add_command(command)

if __name__ == "__main__":
    main()
