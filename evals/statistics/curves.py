"""Summary statistics of decay curves: area under the curve and half-life."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[np.float64]


def compute_auc(values: Array, steps: Sequence[int]) -> Array:
    """Compute the trapezoidal area under `values`, `[..., steps]`, in units of steps."""
    return np.asarray(np.trapezoid(values, steps, axis=-1))


def compute_auc_per_step(values: Array, steps: Sequence[int]) -> Array:
    """Compute the area with `steps` scaled to [0, 1], which is the curve's mean value."""
    return compute_auc(values, steps) / (steps[-1] - steps[0])


def compute_half_life(curve: Array, steps: Sequence[int]) -> float | None:
    """Return the step at which `curve` first falls to half its initial value, or None if never."""
    return find_crossing_step(curve, steps, curve[0] / 2) if curve[0] > 0 else None


def find_crossing_step(curve: Array, steps: Sequence[int], level: float) -> float | None:
    """Return the step at which `curve` first falls to `level`, or None if it never does.

    `level` must be below `curve[0]`. The curve is interpolated linearly between `steps`.
    """
    crossed_indices = np.flatnonzero(curve <= level)
    if not len(crossed_indices):
        return None
    index = int(crossed_indices[0])
    segment_values = [curve[index], curve[index - 1]]
    segment_steps = [steps[index], steps[index - 1]]
    return float(np.interp(level, segment_values, segment_steps))
