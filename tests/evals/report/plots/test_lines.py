"""The figure of stored line plots."""

import pytest

from evals.report.plots.lines import LinePlot, PlotSeries, create_line_figure


@pytest.mark.parametrize("is_fraction", [False, True])
def test_axis_range_depends_on_is_fraction_and_not_on_the_title(is_fraction):
    lines = {"a": PlotSeries(x=[0, 1], y=[0.4, 0.5])}
    plot = LinePlot(title="share", x="step", lines=lines, is_fraction=is_fraction)
    [axes] = create_line_figure([plot]).axes
    assert (axes.get_ylim() == (-0.04, 1.04)) == is_fraction
    assert "is_fraction" not in plot.model_dump()
