"""Figures of pool experiments: Layer-Jaccard, the correlation sweep and domain interference."""

import math
import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from evals.report.plots.decay import SURVIVAL_TITLES
from evals.report.plots.style import COLORMAP_NAME, COLORS
from evals.runs.comparison_records import Findings
from evals.runs.records import RunRecord
from evals.statistics.curves import compute_auc_per_step

_MAX_HEATMAPS_PER_ROW = 4


def create_layer_jaccard_figure(findings: Findings) -> Figure | None:
    """Plot each run's `[layers, layers]` Layer-Jaccard matrix, or return None if no run has one.

    The diagonal is masked. The colour scale is logarithmic, because the chance level is near 0.01.
    """
    matrices = {
        label: np.where(np.eye(len(values)), np.nan, values)
        for label, record in findings.records.items()
        if len(values := record.layer_jaccard_matrix or []) > 1
    }
    if not matrices:
        return None
    row_count = math.ceil(len(matrices) / _MAX_HEATMAPS_PER_ROW)
    column_count = min(len(matrices), _MAX_HEATMAPS_PER_ROW)
    figure = Figure(figsize=(2.4 * column_count + 1, 2.4 * row_count))
    for panel_number, (label, matrix) in enumerate(matrices.items(), 1):
        axes = figure.add_subplot(row_count, column_count, panel_number, xlabel="layer")
        image = axes.imshow(matrix.clip(0.005), cmap=COLORMAP_NAME, norm=LogNorm(0.005, 1))
        axes.set_title(textwrap.fill(label, 30), fontsize=9)
        axes.grid(False)
    colorbar = figure.colorbar(image, ax=figure.axes, label="Layer-Jaccard", format="{x:g}")
    colorbar.minorticks_off()
    return figure


def create_independence_figure(findings: Findings) -> Figure | None:
    """Plot the target AUCs and row survival against Layer-Jaccard.

    Return None unless the runs have at least two values of the noise parameter `correlation`.
    """
    records = [
        record
        for record in findings.records.values()
        if record.survival and "correlation" in record.settings.get("parameters", {})
    ]
    if len(set(map(_get_correlation, records))) < 2:
        return None
    records.sort(key=_get_correlation)
    layer_jaccards = [record.layer_jaccard or 0 for record in records]
    target_aucs = [record.auc.get("target", {}) for record in records]
    metrics = [metric for metric in target_aucs[0] if all(metric in aucs for aucs in target_aucs)]

    figure = Figure(figsize=(10.5 if metrics else 6.5, 3.6))
    panels = figure.subplots(1, len(metrics) + 1, squeeze=False)[0]
    for axes, metric in zip(panels[:-1], metrics, strict=True):
        _draw_auc_panel(axes, records, layer_jaccards, metric)
    _draw_survival_panel(panels[-1], records, layer_jaccards)
    for axes in panels:
        axes.set(xlabel="measured Layer-Jaccard", xscale="log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    return figure


def _get_correlation(record: RunRecord) -> float:
    return record.settings["parameters"]["correlation"]


def _draw_auc_panel(
    axes: Axes, records: Sequence[RunRecord], layer_jaccards: Sequence[float], metric: str
) -> None:
    """Draw each run's target AUC with its interval, annotated with the run's correlation."""
    aucs = [record.auc["target"][metric] for record in records]
    axes.plot(layer_jaccards, [auc.value for auc in aucs], "o-", color=COLORS[0])
    for record, layer_jaccard, auc in zip(records, layer_jaccards, aucs, strict=True):
        annotation = f" {_get_correlation(record):g}"
        axes.annotate(annotation, (layer_jaccard, auc.value), va="bottom", color="dimgrey")
        if auc.low is not None and auc.high is not None:
            axes.vlines(layer_jaccard, auc.low, auc.high, color=COLORS[0], alpha=0.5)
    axes.set(title=f"target {metric}, by correlation", ylabel="AUC")


def _draw_survival_panel(
    axes: Axes, records: Sequence[RunRecord], layer_jaccards: Sequence[float]
) -> None:
    """Draw the mean of each survival measure over the steps, and the Jaccard index by row."""
    for (measure, title), color in zip(SURVIVAL_TITLES.items(), COLORS[1:], strict=False):
        means = [
            compute_auc_per_step(np.array((record.survival or {})[measure].curve), record.steps)
            for record in records
        ]
        axes.plot(layer_jaccards, means, "o-", color=color, label=title.format(m="m"))
    row_jaccards = np.array([record.row_jaccard for record in records], float)
    axes.plot(layer_jaccards, row_jaccards, "o--", color="dimgrey", label="Jaccard by row")
    axes.set(title="surviving rows", ylabel="mean over the steps", ylim=(0, 1.04))
    axes.legend()


def create_interference_figure(findings: Findings) -> Figure | None:
    """Plot each run's `[queried domains, written domains]` matrix of probability losses.

    All heatmaps use one colour scale. Return None if no run measured interference.
    """
    matrices = {
        label: record.interference
        for label, record in findings.records.items()
        if record.interference
    }
    if not matrices:
        return None
    max_magnitude = max(
        abs(estimate.value)
        for matrix in matrices.values()
        for row in matrix.values()
        for estimate in row.values()
    )
    color_limit = 1.5 * max_magnitude
    figure = Figure(figsize=(7, 5 * len(matrices)))
    panels = figure.subplots(len(matrices), squeeze=False)[:, 0]
    for axes, (label, matrix) in zip(panels, matrices.items(), strict=True):
        losses = np.array(
            [
                [row[domain].value if domain in row else np.nan for domain in matrix]
                for row in matrix.values()
            ]
        )
        image = axes.imshow(losses, cmap="RdBu_r", vmin=-color_limit, vmax=color_limit)
        for (row_index, column_index), loss in np.ndenumerate(losses):
            text = "" if np.isnan(loss) else f"{loss:+.2f}"
            axes.text(column_index, row_index, text, ha="center", va="center")
        tick_labels = [
            textwrap.fill(domain, 18, max_lines=2, placeholder="...") for domain in matrix
        ]
        axes.set_xticks(range(len(tick_labels)), tick_labels, rotation=40, ha="right")
        axes.set_yticks(range(len(tick_labels)), tick_labels)
        axes.set(title=label, xlabel="domain written", ylabel="domain queried")
        axes.grid(False)
        figure.colorbar(image, label="probability lost")
    return figure
