"""JSON-serialisable line and scatter plots, and the figure that draws them."""

from collections.abc import Sequence
from itertools import cycle

from matplotlib.figure import Figure
from pydantic import BaseModel, Field

from evals.report.plots.style import COLORS, set_decimal_tick_labels


class PlotSeries(BaseModel):
    """The coordinates of the points of one line."""

    x: list[float]
    y: list[float]


class LinePlot(BaseModel):
    """The data of one panel."""

    title: str
    x: str
    """The label of the x axis."""
    lines: dict[str, PlotSeries]
    """The series by legend label."""
    scatter: bool = False
    logarithmic: bool = False
    """Whether both axes are logarithmic."""
    is_fraction: bool = Field(default=False, exclude=True)
    """Whether the y axis spans 0 to 1 regardless of the data."""


def create_line_figure(plots: Sequence[LinePlot]) -> Figure:
    """Draw `plots` in one row. A legend that equals the first panel's legend is omitted."""
    figure = Figure(figsize=(4.2 * len(plots), 3))
    for panel_number, plot in enumerate(plots, 1):
        axes = figure.add_subplot(1, len(plots), panel_number, title=plot.title, xlabel=plot.x)
        # Distinct markers keep coinciding lines visible.
        line_formats = cycle([".-", "+-", "x-"])
        for (name, series), color in zip(plot.lines.items(), cycle(COLORS)):
            line_format = "o" if plot.scatter else next(line_formats)
            label = name.replace("_", "-")
            axes.plot(series.x, series.y, line_format, color=color, alpha=0.8, label=label)
        if plot.logarithmic:
            axes.set(xscale="log", yscale="log")
            set_decimal_tick_labels(axes.xaxis, axes.yaxis)
        if plot.is_fraction:
            axes.set_ylim(-0.04, 1.04)
        if panel_number == 1 or plot.lines.keys() != plots[0].lines.keys():
            axes.legend()
    return figure
