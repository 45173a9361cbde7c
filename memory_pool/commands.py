"""The `evict` command."""

from typing import Any

import click

import evals
import memory_pool
from evals.workflows.commands import (
    add_dry_run_flag,
    add_settings_flags,
    print_result,
    select_explicit_options,
)
from eviction.settings import DEFAULT_POLICY, STRATEGY_HELP
from memory_pool.settings import TRAINING_FREE_POLICY, EvictSettings


@click.command(short_help="Forget by eviction from a memory pool.")
@click.option(
    "--strategy",
    help=f"{STRATEGY_HELP}  [default: {TRAINING_FREE_POLICY}; {DEFAULT_POLICY} for a MemoryLLM]",
)
@add_dry_run_flag
@add_settings_flags(EvictSettings)
def evict(dry_run: bool, **options: Any) -> None:
    """Write each fact's passage to a memory pool, then score the fact after each distractor.

    With --purge, delete the passage's rows instead of writing distractors.
    """
    if dry_run:
        print_result(memory_pool.preview(**select_explicit_options(options)))
    elif options["preset"]:
        print_result(memory_pool.experiment(**select_explicit_options(options)))
    else:
        print_result(evals.Study.create_from_runs(memory_pool.evict(**options)))
