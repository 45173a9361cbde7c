"""The settings of `limits`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evals.config.settings import (
    Settings,
    create_device_setting,
    create_output_setting,
    create_setting,
)

PAPER_VOCABULARY_SIZE = 128_256
PAPER_RESIDUAL_KLS = (0.01, 1e-4)


def _create_float_setting(
    default: float | None, help_text: str, minimum: float = 1e-100, maximum: float = 1e100
) -> Any:
    return create_setting(default, help_text, type=float, value_range=(minimum, maximum))


def _create_int_setting(
    default: int | None, help_text: str, minimum: int = 1, maximum: int = 10**9
) -> Any:
    return create_setting(default, help_text, type=int, value_range=(minimum, maximum))


@dataclass(frozen=True, kw_only=True)
class LimitsSettings(Settings):
    """The settings of `limits`: the forget-only bounds first, then the inputs of Q-ROU's."""

    deletions: int | None = _create_int_setting(
        None, "Number of points in a request.  [default: the learner's]", 1, 50
    )
    size: int | None = _create_int_setting(
        None, "Maximum number of points in a sample.  [default: --deletions + 2]", 2, 100
    )
    choices: int = _create_int_setting(
        4, "Propositions: number of values of each hidden variable.", 2, 20
    )
    requests: int = _create_int_setting(
        3, "Propositions: number of requests, and of points in each.", 1, 10
    )
    alpha: float = _create_float_setting(2.0, "Order of the Rényi divergence.", 1.01, 100)
    epsilon: float = _create_float_setting(0.1, "The unlearner's Rényi divergence guarantee.", 0)
    eta: float = _create_float_setting(
        0.001, "Probability that an empty request changes a discrete model.", 0, 1
    )
    disagreement: float = _create_float_setting(
        0.0, "Probability that two retrained models differ.", 0, 1
    )
    sigma: float = _create_float_setting(
        0.01, "Standard deviation of the noise that an empty request adds to a continuous model."
    )
    radius: float = _create_float_setting(
        0.25, "Distance within which a continuous model counts as recovered."
    )

    probability: float | None = _create_float_setting(
        None, "Margin: a target's first-token probability.", 0, 1
    )
    perturbation: float | None = _create_float_setting(
        None, "Margin: change in log-probability under quantisation.", 0
    )
    norm: float | None = _create_float_setting(None, "Rotation: operator norm of the matrix.")
    change: float | None = _create_float_setting(None, "Rotation: operator norm of the update.", 0)
    gap: float | None = _create_float_setting(
        None, "Rotation: gap in the matrix's squared singular values.", 0
    )
    rank: int = _create_int_setting(1, "Rotation: dimension of the subspace measured on a run.")
    residual: float | None = _create_float_setting(
        None, "Fano: KL to uniform.  [default: the run's, or the paper's two values]", 1e-100, 100
    )
    vocabulary: int | None = _create_int_setting(
        None, "Fano: vocabulary size.  [default: the run's, or the paper's]", 300
    )
    queries: int = _create_int_setting(16, "Fano: number of attacker queries.")
    success: float = _create_float_setting(
        0.5, "Fano: success probability for which to compute the query budget.", 0, 1
    )
    distance: float | None = _create_float_setting(
        None, "Gaussian: distance to the retrained weights.", 0
    )
    noise: float | None = _create_float_setting(
        None, "Gaussian: half-width of the noise.  [default: QuantNoise's]"
    )
    delta: float = _create_float_setting(1e-5, "Gaussian: failure probability delta.", 1e-100, 1)
    device: str = create_device_setting()
    out: str | Path = create_output_setting()
