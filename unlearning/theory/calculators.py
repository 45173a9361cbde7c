"""Tables of Q-ROU's four bounds, computed from specified or measured inputs."""

from dataclasses import dataclass, field

from evals.config.settings import FORGOTTEN_THRESHOLD
from evals.errors import UserError
from evals.report.tables.cells import TableRow
from evals.report.tables.table import Table
from unlearning.theory import bounds
from unlearning.theory.results import classify_bound
from unlearning.theory.settings import PAPER_RESIDUAL_KLS, PAPER_VOCABULARY_SIZE, LimitsSettings

MAX_INFORMATIVE_EPSILON = 10
"""A larger epsilon permits a likelihood ratio above 20,000, so the bound is labelled vacuous."""


@dataclass
class BoundInputs:
    """The inputs of the bounds. A row has its inputs by setting name, and any display columns."""

    margin_rows: list[TableRow] = field(default_factory=list)
    rotation_rows: list[TableRow] = field(default_factory=list)
    residual_kl: float | None = None
    vocabulary_size: int = PAPER_VOCABULARY_SIZE
    weight_distance: float | None = None
    noise_half_width: float | None = None


def create_rows_from_settings(settings: LimitsSettings, *names: str) -> list[TableRow]:
    """Return one row with the settings `names` if all are set, or no row if none is set.

    Raises:
        UserError: If only some of them are set.
    """
    row = {name: getattr(settings, name) for name in names}
    if len({value is None for value in row.values()}) > 1:
        flags = ", ".join(f"--{name}" for name in names)
        raise UserError(f"{flags} depend on each other; specify all of them or none")
    return [] if None in row.values() else [row]


def create_bound_tables(settings: LimitsSettings, measured_inputs: BoundInputs) -> dict[str, Table]:
    """Return a table for each bound, by name. `settings` override `measured_inputs`."""
    margin_rows = (
        create_rows_from_settings(settings, "probability", "perturbation")
        or measured_inputs.margin_rows
    )
    rotation_rows = (
        create_rows_from_settings(settings, "norm", "change", "gap")
        or measured_inputs.rotation_rows
    )
    residual_kl = settings.residual or measured_inputs.residual_kl
    residual_kls = [residual_kl] if residual_kl else PAPER_RESIDUAL_KLS
    vocabulary_size = settings.vocabulary or measured_inputs.vocabulary_size
    distance = measured_inputs.weight_distance if settings.distance is None else settings.distance
    noise_half_width = settings.noise or measured_inputs.noise_half_width
    gaussian_rows = []
    if noise_half_width and distance is not None:
        gaussian_rows.append(_create_gaussian_row(distance, noise_half_width, settings.delta))
    return {
        "margin": Table(
            title="Threshold margin",
            rows=list(map(_add_margin_bound, margin_rows)),
            caption=f"A target's probability stays below {FORGOTTEN_THRESHOLD} if quantisation "
            "changes its log-probability by less than the margin. For a run, the perturbation is "
            "the maximum over targets.",
            depth="summary",
        ),
        "rotation": Table(
            title="Davis-Kahan rotation",
            rows=list(map(_add_rotation_bound, rotation_rows)),
            caption="Upper bound on the sine of the rotation of the top right-singular subspace.",
            depth="summary",
        ),
        "fano": Table(
            title="Fano's bound on extraction",
            rows=[_create_fano_row(value, vocabulary_size, settings) for value in residual_kls],
            caption="The minimum probability of extracting a wrong token with this many queries, "
            f"and the query budget for a success probability of {settings.success:g}. It assumes "
            "that every output is within the residual KL of uniform."
            + ("" if residual_kl else " These are the Q-ROU paper's inputs."),
            depth="summary",
        ),
        "gaussian": Table(
            title="Gaussian indistinguishability",
            rows=gaussian_rows,
            caption="Epsilon between the edited and the retrained weights, if both were released "
            f"with this noise. An epsilon above {MAX_INFORMATIVE_EPSILON} is labelled vacuous.",
            depth="summary",
        ),
    }


def _add_margin_bound(row: TableRow) -> TableRow:
    margin = bounds.compute_threshold_margin(row["probability"], FORGOTTEN_THRESHOLD)
    return row | {"margin": margin, "bound": classify_bound(margin > row["perturbation"])}


def _add_rotation_bound(row: TableRow) -> TableRow:
    max_sine = bounds.compute_davis_kahan_bound(row["norm"], row["change"], row["gap"])
    return row | {"most_sine": min(max_sine, 1.0), "bound": classify_bound(max_sine < 1)}


def _create_fano_row(
    residual_kl: float, vocabulary_size: int, settings: LimitsSettings
) -> TableRow:
    min_error = bounds.compute_min_extraction_error(residual_kl, vocabulary_size, settings.queries)
    min_query_count = bounds.compute_min_query_count(residual_kl, vocabulary_size, settings.success)
    return {
        "residual": residual_kl,
        "vocabulary": vocabulary_size,
        "queries": settings.queries,
        "least_error": max(min_error, 0.0),
        "bound": classify_bound(min_error > 0),
        "budget": max(min_query_count, 0.0),
        "its_bound": classify_bound(min_query_count > 1),
    }


def _create_gaussian_row(distance: float, noise_half_width: float, delta: float) -> TableRow:
    epsilon = bounds.compute_gaussian_epsilon(distance, noise_half_width, delta)
    return {
        "distance": distance,
        "noise": noise_half_width,
        "delta": delta,
        "epsilon": epsilon,
        "bound": classify_bound(epsilon <= MAX_INFORMATIVE_EPSILON),
    }
