"""The decay figure: metric curves with confidence bands, and the survival of a pool's rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from evals.facts import ROLES
from evals.report.plots.style import add_bottom_legend, get_line_style, set_decimal_tick_labels
from evals.runs.comparison_records import Findings
from evals.runs.records import METRICS, ConfidenceBand, RunRecord
from evals.statistics.curves import Array

SURVIVAL_TITLES = {
    "per_layer": "per layer",
    "any_layer": "in any layer",
    "m_layers": "in {m} or more layers",
}
"""Format strings by survival measure. `m` is the minimum layer count."""

_GRID_COLUMN_COUNT = 6
"""Divisible by 1, 2 and 3, the possible numbers of panels in a row."""


def create_decay_figure(findings: Findings) -> Figure:
    """Plot one panel per role and metric and, if any run has a pool, a row of survival panels."""
    records = findings.records
    panel_rows = _group_metric_panels(records)
    has_survival = any(record.survival for record in records.values())
    row_count = len(panel_rows) + 1 if has_survival else len(panel_rows)
    column_count = len(SURVIVAL_TITLES) if has_survival else max(map(len, panel_rows))

    width = max(6.5, 3.5 * column_count)
    height = 2.4 * row_count + 0.7 + 0.07 * len(records)
    figure = Figure(figsize=(width, height))
    panel_grid = _PanelGrid(figure, records, row_count)
    for row_index, panel_keys in enumerate(panel_rows):
        panels = panel_grid.add_row(row_index, len(panel_keys))
        for axes, (role, metric) in zip(panels, panel_keys, strict=True):
            _draw_metric_panel(panel_grid, axes, findings, role, metric)
    if has_survival:
        _draw_survival_row(panel_grid, records)
    add_bottom_legend(figure, panel_grid.run_handles | panel_grid.reference_handles)
    return figure


def _group_metric_panels(records: Mapping[str, RunRecord]) -> list[list[tuple[str, str]]]:
    """Return the (role, metric) of each panel: a row per metric, or one row for a single role."""
    roles = [role for role in ROLES if any(record.curves.get(role) for record in records.values())]
    measured_metrics = {
        metric
        for record in records.values()
        for curves_by_metric in record.curves.values()
        for metric in curves_by_metric
    }
    metrics = [metric for metric in METRICS if metric in measured_metrics]
    if len(roles) == 1:
        return [[(roles[0], metric) for metric in metrics]]
    return [[(role, metric) for role in roles] for metric in metrics]


def _draw_metric_panel(
    panel_grid: _PanelGrid, axes: Axes, findings: Findings, role: str, metric: str
) -> None:
    """Draw each run's curve of `role` and `metric`, and the bands of the retrained models."""
    records = findings.records
    axes.set(title=f"{role} {metric}")
    for label, record in records.items():
        if metric in record.curves.get(role, {}):
            panel_grid.draw_curve(
                axes,
                label,
                record.curves[role][metric],
                record.bands[role].get(metric),
                value_before=record.before[role].get(metric),
            )
    # Edits of the same taught model have identical bands. Keying by `repr` draws each band once.
    retraining_bands = {
        repr(band): (label, band)
        for label, comparison in reversed(findings.retrained.items())
        if role != "general" and (band := comparison.bands.get(role, {}).get(metric))
    }
    for label, band in retraining_bands.values():
        panel_grid.draw_retraining_band(axes, label, band)
    if retraining_bands and (role, metric) == ("target", "probability"):
        # On a linear scale, the band and any curve below it are indistinguishable from zero.
        final_values = [records[label].curves[role][metric][-1] for label in findings.retrained]
        min_value = min(*final_values, *(min(band.low) for _, band in retraining_bands.values()))
        axes.set(ylim=(max(min_value / 3, 1e-8), 1.4))
        axes.set(yscale="log", title="target probability, log scale")
        set_decimal_tick_labels(axes.yaxis)


def _draw_survival_row(panel_grid: _PanelGrid, records: Mapping[str, RunRecord]) -> None:
    """Draw one panel per survival measure in the last row of `panel_grid`."""
    min_layer_counts = dict.fromkeys(
        str(record.settings["at_least"]) for record in records.values() if record.survival
    )
    panels = panel_grid.add_row(panel_grid.row_count - 1, len(SURVIVAL_TITLES))
    for axes, (measure, title) in zip(panels, SURVIVAL_TITLES.items(), strict=True):
        axes.set(title=f"surviving rows {title.format(m='/'.join(min_layer_counts))}")
        for label, record in records.items():
            if survival := (record.survival or {}).get(measure):
                panel_grid.draw_curve(
                    axes, label, survival.curve, survival, chance_curve=survival.chance
                )


class _PanelGrid:
    """Rows of panels with a common step axis, in which each run has a fixed line style.

    If the runs differ in mechanism or step count, each run's steps are normalised to [0, 1].
    `run_handles` and `reference_handles` collect the legend's artists by label.
    """

    def __init__(self, figure: Figure, records: Mapping[str, RunRecord], row_count: int) -> None:
        self.row_count = row_count
        self.run_handles: dict[str, Artist] = {}
        self.reference_handles: dict[str, Artist] = {}
        self._figure = figure
        self._records = records
        self._grid_spec = figure.add_gridspec(row_count, _GRID_COLUMN_COUNT)
        step_scales = {(record.mechanism, record.steps[-1]) for record in records.values()}
        self._is_normalised = len(step_scales) > 1
        if self._is_normalised:
            self._x_label = "fraction of each run's steps"
        else:
            [(mechanism, _)] = step_scales
            self._x_label = mechanism.step_unit

    def add_row(self, row_index: int, panel_count: int) -> list[Axes]:
        """Add `panel_count` panels of equal width, and return them from left to right."""
        width = _GRID_COLUMN_COUNT // panel_count
        panels = [
            self._figure.add_subplot(self._grid_spec[row_index, start : start + width])
            for start in range(0, _GRID_COLUMN_COUNT, width)
        ]
        is_last_row = row_index == self.row_count - 1
        for axes in panels:
            axes.set(ylim=(-0.04, 1.04), xlabel=self._x_label if is_last_row else "")
            locator = MaxNLocator(5, integer=not self._is_normalised, steps=[1, 2, 5, 10])
            axes.xaxis.set_major_locator(locator)
        return panels

    def draw_curve(
        self,
        axes: Axes,
        label: str,
        curve: Sequence[float],
        band: ConfidenceBand | None,
        *,
        value_before: float | None = None,
        chance_curve: Sequence[float] | None = None,
    ) -> None:
        """Draw a curve of the run `label`, with its confidence band.

        `value_before` is the value before the facts were written or taught, drawn left of step 0.
        `chance_curve` is the expected curve under random eviction.
        """
        record = self._records[label]
        steps = self._compute_x_values(label)
        line_style = get_line_style(self._get_run_index(label))
        color = line_style["color"]
        if band:
            axes.fill_between(steps, band.low, band.high, color=color, alpha=0.14, linewidth=0)
        if value_before is not None:
            axes.plot(-0.06 * steps[-1], value_before, "o", color=color, fillstyle="none")
            marker = Line2D([], [], color="grey", marker="o", fillstyle="none", linestyle="")
            self.reference_handles["before it is written or taught"] = marker
        if chance_curve and record.mechanism.writes_distractors:
            [chance_line] = axes.plot(
                steps, chance_curve, ":", color="black", linewidth=1, zorder=3
            )
            self.reference_handles["random eviction, closed form"] = chance_line
        [line] = axes.plot(steps, curve, **line_style)
        self.run_handles[f"{record.mechanism}: {label}"] = line

    def draw_retraining_band(self, axes: Axes, label: str, band: ConfidenceBand) -> None:
        """Draw `band` hatched. The hatch direction alternates between runs, as bands overlap."""
        run_index = self._get_run_index(label)
        hatch = "////" if run_index % 2 else "\\" * 4
        patch_style: dict[str, Any] = {"facecolor": "none", "hatch": hatch, "linewidth": 0.5}
        color = get_line_style(run_index)["color"]
        steps = self._compute_x_values(label)
        axes.fill_between(steps, band.low, band.high, edgecolor=color, **patch_style)
        patch = Patch(edgecolor="grey", **patch_style)
        self.reference_handles["retrained without the targets"] = patch

    def _get_run_index(self, label: str) -> int:
        return list(self._records).index(label)

    def _compute_x_values(self, label: str) -> Array:
        steps = np.array(self._records[label].steps, float)
        return steps / steps[-1] if self._is_normalised else steps
