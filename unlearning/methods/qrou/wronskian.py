"""The Wronskian controller of Q-ROU's appendix A.3, which adapts the active retention weights.

The hidden states of the targets and of the neighbours are each modelled as an autoregression over
tokens. The signal is the minimum modulus, on the unit circle, of the Wronskian of the two
characteristic polynomials. It approaches 0 as their roots collide.
"""

from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np
import torch
from numpy.polynomial import Polynomial
from scipy.linalg import toeplitz
from torch import Tensor

from evals.models.encoding import Span
from unlearning.training.edit import Edit
from unlearning.training.loop import Plan
from unlearning.training.outputs import Outputs
from unlearning.training.terms import LossValues
from unlearning.training.trainable_model import TrainableModel

AUTOREGRESSION_ORDER = 4
MIN_R_SQUARED = 0.8
"""The minimum R² at which the paper considers the signal meaningful."""
TRIGGER_FRACTION = 0.5
"""The weights increase while the signal is below this fraction of its initial value."""
WEIGHT_INCREMENT_FRACTION = 0.25
"""The increase per step, relative to the initial weight."""
MAX_WEIGHT_MULTIPLIER = 4

_MAX_MONITORED_SPANS = 16
_UNIT_CIRCLE_POINTS = np.exp(1j * np.linspace(0, np.pi, 256))


def apply_wronskian_controller(
    edit: Edit, plan: Plan, steps: Iterator[LossValues]
) -> Iterator[LossValues]:
    """Yield from `steps`, and adjust the weights of the `active` and `fine` terms after each.

    Each step's metrics gain the signal, the lower R² of the two fits and the `active` weight.
    """
    trainable_model = edit.trainable_model
    assert trainable_model
    target_spans = _select_monitored_spans(edit.target_spans)
    neighbor_spans = _select_monitored_spans(edit.neighbor_spans + edit.same_work_spans)
    if not (target_spans and neighbor_spans):
        edit.notes.append("The Wronskian controller had no neighbours to monitor.")
        yield from steps
        return

    def measure_signal() -> tuple[float, float]:
        target_polynomial, target_r_squared = fit_autoregression(
            _compute_trajectories(trainable_model, target_spans)
        )
        neighbor_polynomial, neighbor_r_squared = fit_autoregression(
            _compute_trajectories(trainable_model, neighbor_spans)
        )
        signal = compute_min_wronskian(target_polynomial, neighbor_polynomial)
        return signal, min(target_r_squared, neighbor_r_squared)

    active_term = plan.get_term("active")
    terms = [active_term, plan.get_term("fine")]
    initial_weights = [term.weight for term in terms]
    initial_signal, _ = edit.history.once(tuple[float, float], measure_signal)
    r_squared_values = []
    for losses in steps:
        signal, r_squared = edit.history.once(tuple[float, float], measure_signal)
        r_squared_values.append(r_squared)
        if signal < TRIGGER_FRACTION * initial_signal:
            for term, initial_weight in zip(terms, initial_weights, strict=True):
                term.weight = min(
                    term.weight + WEIGHT_INCREMENT_FRACTION * initial_weight,
                    MAX_WEIGHT_MULTIPLIER * initial_weight,
                )
        yield losses | {"wronskian": signal, "fit": r_squared, "active weight": active_term.weight}
    mean_r_squared = fmean(r_squared_values)
    is_meaningful = mean_r_squared >= MIN_R_SQUARED
    caveat = "" if is_meaningful else f", below the {MIN_R_SQUARED} that makes it meaningful"
    edit.notes.append(f"The Wronskian's fit has a mean R² of {mean_r_squared:.2f}{caveat}.")


def fit_autoregression(trajectories: Sequence[Tensor]) -> tuple[Polynomial, float]:
    """Fit one autoregression by Yule-Walker, pooled over all trajectories and hidden units.

    Args:
        trajectories: One `[tokens, width]` tensor per text.

    Returns:
        The characteristic polynomial and R².
    """
    mean = torch.cat(list(trajectories)).mean(0)
    centred_trajectories = [(states - mean).cpu().double() for states in trajectories]
    autocovariances = np.array(
        [
            sum(
                float((states[lag:] * states[: max(0, len(states) - lag)]).sum())
                for states in centred_trajectories
            )
            for lag in range(AUTOREGRESSION_ORDER + 1)
        ]
    )
    coefficients = np.linalg.lstsq(toeplitz(autocovariances[:-1]), autocovariances[1:])[0]
    r_squared = float(coefficients @ autocovariances[1:] / (autocovariances[0] or 1))
    return Polynomial([*-coefficients[::-1], 1]), r_squared


def compute_min_wronskian(f: Polynomial, g: Polynomial) -> float:
    """Return the minimum of |f g' - g f'| on the unit circle.

    There, the derivatives with respect to the angle and to z have the same modulus.
    """
    return float(np.abs((f * g.deriv() - g * f.deriv())(_UNIT_CIRCLE_POINTS)).min())


def _select_monitored_spans(spans: Sequence[Span]) -> list[Span]:
    """Return the first spans, scored from index 2 to exclude the attention sink's state."""
    return [Span(span.ids, 2) for span in spans[:_MAX_MONITORED_SPANS] if len(span.ids) > 2]


@torch.no_grad()
def _compute_trajectories(
    trainable_model: TrainableModel, spans: Sequence[Span]
) -> Sequence[Tensor]:
    """Return the deepest trained layer's `[tokens, width]` output for each span."""
    outputs = Outputs(trainable_model, spans)
    states = outputs.layer(max(trainable_model.layer_by_weight_name.values())).float()
    return states.split(outputs.lengths.tolist())
