"""Simulation of row survival on a ledger, without a model or row contents."""

import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from evals.errors import UserError
from evals.progress import track_phase
from evals.runs.records import SURVIVAL_MEASURES, Run, RunItem
from evals.runs.summary import summarise_items
from evals.statistics.curves import Array
from evals.storage.atomic_files import create_output_directory
from evals.workflows.saving import save_run
from eviction.ledger import require_pool_capacity
from eviction.metrics.survival import (
    compute_chance_survival,
    compute_row_survival,
    resolve_min_layer_count,
)
from eviction.policy import Policy
from eviction.settings import DEFAULT_POLICY, SimulateSettings
from eviction.signal_validation import MODEL_SIGNALS, select_feasible_policies
from eviction.trace import EvictionTrace

MAX_TOTAL_SLOTS = 10**8
"""The limit on layers times rows. The ledger uses about 100 bytes per slot."""


def simulate(
    strategy: str | Policy | Iterable[str | Policy] = DEFAULT_POLICY, **options: Any
) -> list[Run]:
    """Simulate row survival without a model, and save one run per policy and drop mode.

    `options` are the fields of `SimulateSettings`, which are also the command's flags.
    """
    settings = SimulateSettings(**options)
    require_pool_capacity(settings.pool_rows, settings.write_rows)
    if settings.layers * settings.pool_rows > MAX_TOTAL_SLOTS:
        raise UserError(f"--layers times --pool-rows exceeds {MAX_TOTAL_SLOTS:,}; reduce either")
    min_layer_count = resolve_min_layer_count(settings.at_least, settings.layers)
    policies = select_feasible_policies(
        strategy, MODEL_SIGNALS, reason="needs a model", suggestion="run it with evict"
    )
    specs_and_traces = [
        (spec, EvictionTrace(name, policy, drop_mode, settings.seed))
        for name, (spec, policy) in policies.items()
        for drop_mode in settings.parse_drop_modes()
    ]
    output_directory = create_output_directory(settings.out)
    runs = [
        _simulate_run(trace, spec, settings, min_layer_count) for spec, trace in specs_and_traces
    ]
    for run in runs:
        save_run(run, output_directory)
    return runs


def _simulate_run(
    trace: EvictionTrace, spec: str, settings: SimulateSettings, min_layer_count: int
) -> Run:
    """Return the run of one policy in one drop mode, with an item per trial and step."""
    start_time = time.perf_counter()
    steps = list(range(settings.steps + 1))
    survival = _measure_survival(trace, settings, min_layer_count).tolist()
    survival_probability = (1 - settings.write_rows / settings.pool_rows) ** np.array(steps, float)
    chance_survival = compute_chance_survival(
        survival_probability, settings.layers, min_layer_count, trace.shared
    ).tolist()
    items = [
        RunItem(
            fact=f"write {trial}",
            group=f"write {trial}",
            step=step,
            survival=dict(zip(SURVIVAL_MEASURES, survival[trial][step], strict=True)),
            survival_by_chance=dict(zip(SURVIVAL_MEASURES, chance_survival[step], strict=True)),
        )
        for trial in range(settings.trials)
        for step in steps
    ]
    recorded_settings = settings.serialise_values() | {"at_least": min_layer_count}
    record_fields = trace.build_record_fields(steps, recorded_settings)
    drop_mode = trace.drop_mode if settings.drop else settings.drop
    command = settings.format_command("simulate", "--strategy", spec, drop=drop_mode)
    record_fields |= {"spec": spec, "command": command}
    return summarise_items(
        steps, [], items, seconds=time.perf_counter() - start_time, hashes={}, **record_fields
    )


def _measure_survival(
    trace: EvictionTrace, settings: SimulateSettings, min_layer_count: int
) -> Array:
    """Return the `SURVIVAL_MEASURES` of each trial at each step, `[trials, steps + 1, 3]`.

    All trials use one stream of writes: trial i tracks the rows of write i.
    """
    pool_rows = settings.pool_rows
    write_rows = settings.write_rows
    write_count = settings.trials + settings.steps
    ledger = trace.create_ledger(settings.layers, pool_rows)
    ledger.fill_initial_rows([-1] * pool_rows, pool_rows // write_rows)
    survival = np.empty((settings.trials, settings.steps + 1, len(SURVIVAL_MEASURES)))
    with track_phase(f"simulating {trace.policy_name}", write_count) as progress_bar:
        for write_id in range(write_count):
            start_address = pool_rows + write_id * write_rows
            eviction_mask = ledger.evict_and_append([-1] * write_rows, start_address)
            active_trials = np.arange(
                max(0, write_id - settings.steps), min(write_id + 1, settings.trials)
            )
            trial_steps = write_id - active_trials
            trace.record_eviction(ledger, eviction_mask, trial_steps.tolist())
            start_addresses = pool_rows + torch.from_numpy(active_trials)[:, None] * write_rows
            survival[active_trials, trial_steps] = compute_row_survival(
                ledger.address, start_addresses + torch.arange(write_rows), min_layer_count
            )
            progress_bar.update()
    return survival
