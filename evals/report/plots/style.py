"""The colours, line styles and Matplotlib settings of all plots."""

from collections.abc import Mapping
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axis import Axis
from matplotlib.figure import Figure

# Okabe and Ito's palette and this dark-to-light colormap are both colour-blind safe.
COLORS = ("#0072B2", "#009E73", "#D55E00", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
COLORMAP_NAME = "cividis"

RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,  # A "$" in a user-supplied label must not start mathtext.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "hatch.linewidth": 0.5,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "pdf.fonttype": 42,  # TrueType, because publishers reject the default Type 3 fonts.
    "svg.fonttype": "none",
}

_LINE_STYLES = ("-", "--", "-.")


def get_line_style(run_index: int) -> dict[str, Any]:
    """Return the `Axes.plot` keyword arguments that identify a run in every plot of a report."""
    cycle_index, color_index = divmod(run_index, len(COLORS))
    line_style = _LINE_STYLES[cycle_index % len(_LINE_STYLES)]
    return {"color": COLORS[color_index], "linestyle": line_style, "linewidth": 1.8}


def set_decimal_tick_labels(*axes: Axis) -> None:
    """Replace the mathtext tick labels of logarithmic `axes`, because `RC_PARAMS` disables it."""
    for axis in axes:
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")


def add_bottom_legend(figure: Figure, entries: Mapping[str, Artist]) -> None:
    """Add a legend of `entries` (artists by label) below the panels, in as many columns as fit."""
    column_inches = 0.065 * max(map(len, entries)) + 0.6
    column_count = max(1, int(figure.get_figwidth() / column_inches))
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=column_count)
