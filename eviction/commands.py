"""The `simulate` command."""

from typing import Any

import click

import evals
import eviction
from evals.workflows.commands import add_settings_flags, print_result
from eviction.settings import DEFAULT_POLICY, STRATEGY_HELP, SimulateSettings


@click.command(short_help="Simulate row survival without a model.")
@click.option("--strategy", default=DEFAULT_POLICY, show_default=True, help=STRATEGY_HELP)
@add_settings_flags(SimulateSettings)
def simulate(**options: Any) -> None:
    """Simulate row survival in a pool, under policies that read no model signal."""
    print_result(evals.Study.create_from_runs(eviction.simulate(**options)))
