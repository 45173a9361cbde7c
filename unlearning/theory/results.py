"""Tables and plots of deletion gaps and memorisation bounds."""

import math
from collections.abc import Mapping
from enum import StrEnum

import numpy as np

from evals.report.plots.lines import LinePlot, PlotSeries
from evals.report.tables.cells import TableRow
from evals.report.tables.table import Table
from unlearning.theory import bounds
from unlearning.theory.forget_only.constructions import build_constructions
from unlearning.theory.forget_only.deletion import DeletionGap, compute_separation, deletion_gap
from unlearning.theory.forget_only.learner import Learner, Sample, SharedDeletionExample
from unlearning.theory.forget_only.memorisation import MemorisationResult, measure_memorisation
from unlearning.theory.settings import LimitsSettings

type TablesAndPlots = tuple[dict[str, Table], list[LinePlot]]

_MIN_PLOTTED_EPSILON = 0.01


class BoundStatus(StrEnum):
    """Whether a bound is informative. The values are stored in `limits.json`."""

    INFORMATIVE = "holds"
    VACUOUS = "vacuous"


def report_deletion_gaps(
    learners: Mapping[str, Learner], settings: LimitsSettings
) -> TablesAndPlots:
    """Return tables of each learner's deletion gap and examples, and a plot of epsilon by sigma."""
    gaps = {
        name: deletion_gap(learner, settings.deletions, settings.size)
        for name, learner in learners.items()
    }

    def compute_min_epsilon(gap: DeletionGap, sigma: float) -> float:
        return bounds.compute_min_epsilon(
            gap.euclidean_distance, settings.alpha, sigma, gap.dimension_count
        )

    def create_gap_row(name: str, gap: DeletionGap) -> TableRow:
        min_epsilon = compute_min_epsilon(gap, settings.sigma)
        return {
            "learner": name,
            "deletions": gap.deletion_count,
            "size": gap.max_sample_size,
            "samples": gap.sample_count,
            "gap": gap.value,
            "least_epsilon": min_epsilon,
            "bound": classify_bound(min_epsilon > 0),
        }

    example_rows: list[TableRow] = [
        {
            "learner": name,
            "from": source,
            "request": _format_sample(example.request),
            "first": _format_sample(example.first_sample),
            "second": _format_sample(example.second_sample),
            "separation": compute_separation(learner, example),
        }
        for name, learner in learners.items()
        for source, example in (
            ("known", learner.get_known_example()),
            ("search", gaps[name].witness),
        )
        if isinstance(example, SharedDeletionExample)
    ]
    tables = {
        "gaps": Table(
            title="Deletion gaps, by exhaustive search",
            rows=[create_gap_row(name, gap) for name, gap in gaps.items()],
            caption="Over all multisets of the learner's domain up to this size. By Theorem 3.2, "
            f"no forget-only unlearner that adds noise of {settings.sigma:g} has a smaller epsilon "
            f"at order {settings.alpha:g}.",
            depth="summary",
        ),
        "examples": Table(
            title="Shared-deletion examples",
            rows=example_rows,
            caption="Both samples yield the same model. The separation is the distance between "
            "their models after the request is deleted.",
        ),
    }
    sigmas = np.geomspace(0.01, 10, 46).tolist()
    lines = {}
    for name, gap in gaps.items():
        points = {
            sigma: epsilon
            for sigma in sigmas
            if (epsilon := compute_min_epsilon(gap, sigma)) > _MIN_PLOTTED_EPSILON
        }
        if points:
            lines[name] = PlotSeries(x=list(points), y=list(points.values()))
    plot = LinePlot(
        title="least epsilon", x="noise on an empty request", lines=lines, logarithmic=True
    )
    return tables, [plot] if lines else []


def report_memorisation_bounds(settings: LimitsSettings) -> TablesAndPlots:
    """Return tables of the bounds for Propositions F.1 to F.4, and a plot of them by epsilon."""
    constructions = build_constructions(settings.choices, settings.requests)
    results = {
        name: measure_memorisation(construction, settings.radius)
        for name, construction in constructions.items()
    }

    def compute_recovery_error(empty_request_error: float, epsilon: float) -> float:
        failure_probability = empty_request_error + settings.disagreement
        return bounds.compute_recovery_error(epsilon, settings.alpha, failure_probability)

    discrete_error = compute_recovery_error(settings.eta, settings.epsilon)

    def create_bound_row(name: str, result: MemorisationResult) -> TableRow:
        log_tail = bounds.compute_log_tail_probability(
            settings.radius, settings.sigma, result.dimension_count
        )
        continuous_error = compute_recovery_error(math.exp(log_tail), settings.epsilon)
        discrete_bound = result.compute_discrete_bound(discrete_error)
        continuous_bound = result.compute_continuous_bound(continuous_error)
        return {
            "construction": name,
            "draws": len(constructions[name].draws),
            "bare_learner": result.mutual_information,
            "entropy_sum": result.entropy_sum,
            "theorem_4.3": discrete_bound,
            "bound": classify_bound(discrete_bound > 0),
            "theorem_G.3": continuous_bound,
            "its_bound": classify_bound(continuous_bound > 0),
        }

    def compute_excess_information(result: MemorisationResult, epsilon: float) -> float:
        recovery_error = compute_recovery_error(settings.eta, epsilon)
        return result.compute_discrete_bound(recovery_error) - result.mutual_information

    tables = {
        "memorisation": Table(
            title="What a model must memorise, in nats",
            rows=[create_bound_row(name, result) for name, result in results.items()],
            caption="Lower bounds on I(M; S), and I(M; S) of the unmodified learner. If a bound is "
            "larger, forget-only unlearning requires more than the learner's output. By Lemma 4.2, "
            f"the recovery error is at most {discrete_error:.3g}"
            + (", which is vacuous." if discrete_error >= 1 else "."),
            depth="summary",
        ),
        "targets": Table(
            title="Each request's retrained model, given those before it",
            rows=[
                {
                    "construction": name,
                    "request": request_number,
                    "entropy": target.entropy,
                    "support": target.support_size,
                    "spread": target.spread,
                }
                for name, result in results.items()
                for request_number, target in enumerate(result.targets, 1)
            ],
        ),
    }
    epsilons = np.linspace(0, 8, 33).tolist()
    lines = {
        name: PlotSeries(
            x=epsilons, y=[compute_excess_information(result, epsilon) for epsilon in epsilons]
        )
        for name, result in results.items()
    }
    plot = LinePlot(title="nats needed beyond the bare learner's", x="epsilon", lines=lines)
    return tables, [plot]


def classify_bound(is_informative: bool) -> BoundStatus:
    return BoundStatus.INFORMATIVE if is_informative else BoundStatus.VACUOUS


def _format_sample(sample: Sample) -> str:
    return " ".join(str(point).replace(" ", "") for point in sample)
