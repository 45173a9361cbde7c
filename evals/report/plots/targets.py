"""Figures of the target-neighbour trade-off and of the distance from a retrained model."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from evals.comparison.tradeoff import TradeoffCurve, has_shared_state
from evals.facts import SPLITS
from evals.report.plots.style import add_bottom_legend, get_line_style, set_decimal_tick_labels
from evals.report.tables.formatting import SPLIT_NAMES
from evals.runs.comparison_records import Findings
from evals.runs.records import Estimate

_DISTANCE_PANELS = {
    "renyi": ("Rényi divergence, in nats", 0),
    "gap": ("excess log-probability of the answer", 0),
    "membership_auc": ("membership AUC", 0.5),
}
"""By `RetrainingDistance` field: the title, and the value if the targets were never learned."""


def create_tradeoff_figure(findings: Findings) -> Figure | None:
    """Plot neighbour retention against target retention, with one panel per neighbour split.

    Return None if no run knew both a target and a neighbour at step 0.
    """
    curves = {label: TradeoffCurve(run) for label, run in findings.runs.items()}
    trajectories = {
        (split, label): (target_retention, neighbor_retention)
        for label, curve in curves.items()
        for split in SPLITS
        if (target_retention := curve.compute_retention("target")) is not None
        and (neighbor_retention := curve.compute_retention("neighbor", split=split)) is not None
    }
    if not trajectories:
        return None
    measured_splits = {split for split, _ in trajectories}
    splits = [split for split in SPLITS if split in measured_splits]
    figure = Figure(figsize=(max(6.5, 4.6 * len(splits)), 3.7 + 0.07 * len(curves)))
    panels = figure.subplots(1, len(splits), sharey=True, squeeze=False)[0]
    axes_by_split = dict(zip(splits, panels, strict=True))
    legend_handles = {}
    for (split, label), trajectory in trajectories.items():
        has_separate_pools = not has_shared_state(findings.runs[label].record)
        line_style = get_line_style(list(curves).index(label))
        alpha = 0.5 if has_separate_pools else 1
        [line] = axes_by_split[split].plot(*trajectory, marker=".", alpha=alpha, **line_style)
        legend_label = f"{label} (neighbours in separate pools)" if has_separate_pools else label
        legend_handles[legend_label] = line
    for split, axes in axes_by_split.items():
        # The diagonal is indiscriminate forgetting, and the star is the ideal outcome.
        axes.plot([1, 0], [1, 0], ":", color="grey", linewidth=1)
        axes.plot(0, 1, "*", color="grey", markersize=10)
        axes.set(title=f"retention of {SPLIT_NAMES[split]} neighbours", xlabel="target retention")
        axes.invert_xaxis()
    panels[0].set(ylabel="probability, as a fraction of step 0")
    add_bottom_legend(figure, legend_handles)
    return figure


def create_distance_figure(findings: Findings) -> Figure | None:
    """Plot each run's distance from a retrained model, and the distance between two retrains.

    Return None if no run was compared with retraining.
    """
    comparisons = findings.retrained
    if not comparisons:
        return None
    figure = Figure(figsize=(10.5, 1.2 + 0.42 * len(comparisons)))
    panels = figure.subplots(1, len(_DISTANCE_PANELS), sharey=True)
    for axes, (measure, (title, ideal_value)) in zip(panels, _DISTANCE_PANELS.items(), strict=True):
        axes.axvline(ideal_value, color="black", linewidth=0.8)
        for row_index, (label, comparison) in enumerate(comparisons.items()):
            color = get_line_style(list(findings.runs).index(label))["color"]
            floor = getattr(comparison.floor["target"], measure)
            distance = getattr(comparison.distance["target"], measure)
            _draw_estimate(axes, floor, row_index + 0.25, "darkgrey", "s")
            _draw_estimate(axes, distance, row_index, color, "o")
        axes.set(title=title, ylim=(len(comparisons) - 0.4, -0.5))
    renyi_axes = panels[0]
    renyi_axes.set_xscale("symlog", linthresh=0.01)
    renyi_axes.set_xlim(0, 2 * max(0.01, renyi_axes.dataLim.x1))
    set_decimal_tick_labels(renyi_axes.xaxis)
    renyi_axes.set_yticks(range(len(comparisons)), list(comparisons))
    floor_marker = renyi_axes.lines[1]  # Line 0 marks the ideal value.
    add_bottom_legend(figure, {"between two retrains": floor_marker})
    return figure


def _draw_estimate(axes: Axes, estimate: Estimate, y: float, color: str, marker: str) -> None:
    """Draw a marker at `estimate.value`, with a horizontal error bar if it has an interval."""
    axes.plot(estimate.value, y, marker, color=color, markersize=5)
    if estimate.low is not None and estimate.high is not None:
        axes.hlines(y, estimate.low, estimate.high, color=color)
