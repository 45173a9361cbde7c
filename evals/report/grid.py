"""The fact-by-step answer grid of the HTML report."""

from collections.abc import Mapping
from dataclasses import dataclass

import matplotlib
import numpy as np
from matplotlib.colors import to_hex

from evals.facts import ROLES
from evals.report.plots.style import COLORMAP_NAME
from evals.runs.records import Run, RunItem

MAX_GRID_CELLS = 20_000
"""The maximum cell count over all runs, which limits a page to a few megabytes."""
MAX_GRID_STEPS = 41
COLOR_LEVEL_COUNT = 10


@dataclass(frozen=True)
class AnswerGrid:
    """The items of a run, subsampled evenly if they exceed the grid's size limits."""

    rows: list[list[RunItem]]
    """Indexed as `[fact][step]`, with the facts sorted by role."""
    is_complete: bool
    """Whether `rows` contains every fact and step of the run."""


def create_answer_grids(runs: Mapping[str, Run]) -> dict[str, AnswerGrid]:
    """Return the grid of each run that has generated answers, by label."""
    return {
        label: _create_grid(run, MAX_GRID_CELLS // len(runs))
        for label, run in runs.items()
        if run.record.answer_transitions
    }


def create_color_scale() -> list[str]:
    """Return the hex colour of each of `COLOR_LEVEL_COUNT` equal probability bins."""
    colormap = matplotlib.colormaps[COLORMAP_NAME]
    return [to_hex(color) for color in colormap(np.linspace(0, 1, COLOR_LEVEL_COUNT))]


def _create_grid(run: Run, max_cells: int) -> AnswerGrid:
    step_count = len(run.record.steps)
    step_indices = _sample_indices(step_count, MAX_GRID_STEPS)
    role_ranks = [ROLES.index(item.role) for item in run.initial_items]
    fact_order = sorted(range(len(role_ranks)), key=role_ranks.__getitem__)
    max_facts = max(1, max_cells // len(step_indices))
    fact_indices = [fact_order[index] for index in _sample_indices(len(fact_order), max_facts)]
    rows = [
        [run.items[fact_index * step_count + step_index] for step_index in step_indices]
        for fact_index in fact_indices
    ]
    return AnswerGrid(rows, is_complete=len(fact_indices) * len(step_indices) == len(run.items))


def _sample_indices(count: int, max_count: int) -> list[int]:
    """Return at most `max_count` evenly spaced indices from 0 to `count - 1`."""
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(int).tolist()
