"""Rendering of a report's figures as encoded images."""

import io
from collections.abc import Callable, Sequence
from functools import partial

import matplotlib
from matplotlib.figure import Figure

from evals.report.plots.decay import create_decay_figure
from evals.report.plots.experiments import (
    create_independence_figure,
    create_interference_figure,
    create_layer_jaccard_figure,
)
from evals.report.plots.style import RC_PARAMS
from evals.report.plots.targets import create_distance_figure, create_tradeoff_figure
from evals.runs.comparison_records import Findings

type ImagesByFormat = dict[str, bytes]
"""The encoded images of one figure, by file format such as "png"."""

_FIGURE_FACTORIES = {
    "curves": create_decay_figure,
    "retraining": create_distance_figure,
    "trade-off": create_tradeoff_figure,
    "independence": create_independence_figure,
    "interference": create_interference_figure,
    "layer-jaccard": create_layer_jaccard_figure,
}


def render_plots(findings: Findings, formats: Sequence[str]) -> dict[str, ImagesByFormat]:
    """Return the images of each figure for which `findings` has data, by plot name."""
    images_by_name = {
        name: render_figure(partial(create_figure, findings), formats)
        for name, create_figure in _FIGURE_FACTORIES.items()
    }
    return {name: images for name, images in images_by_name.items() if images}


def render_figure(
    create_figure: Callable[[], Figure | None], formats: Sequence[str] = ("png",)
) -> ImagesByFormat:
    """Call `create_figure` under `RC_PARAMS`, and encode the figure in each of `formats`.

    Return an empty dictionary if `create_figure` returns None.
    """
    images = {}
    with matplotlib.rc_context(RC_PARAMS):
        figure = create_figure()
        if figure is None:
            return {}
        for image_format in formats:
            buffer = io.BytesIO()
            figure.savefig(buffer, format=image_format, dpi=130)
            images[image_format] = buffer.getvalue()
            figure.set_layout_engine("none")  # Later formats reuse the layout of the first.
    return images
