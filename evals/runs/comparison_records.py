"""The results of a comparison, as stored in `comparison.json`. See docs/records.md."""

from dataclasses import dataclass, field
from typing import Self, override

from pydantic import BaseModel

from evals.runs.mechanism_kind import MechanismKind
from evals.runs.records import ByRoleAndMetric, ConfidenceBand, Estimate, Run, RunRecord


class RunDifference(BaseModel):
    """A tested difference, `delta` = run `a` minus run `b`, with its 95% interval."""

    a: str
    b: str
    delta: float
    low: float | None
    high: float | None
    p: float
    p_adjusted: float

    def swap_runs(self) -> Self:
        """Return the same test with `a` and `b` exchanged."""
        swapped_fields = {"a": self.b, "b": self.a, "delta": -self.delta}
        swapped_fields |= {"low": self.high and -self.high, "high": self.low and -self.low}
        return self.model_copy(update=swapped_fields)


class AucComparison(RunDifference):
    """A test of the difference between two runs' AUCs, with steps scaled to [0, 1]."""

    role: str
    metric: str
    paired: bool
    correction: str
    detectable: float | None
    """The smallest true difference that the test detects with 80% power."""
    groups_needed: int | None
    """The group count that detects a true difference of `delta` with 80% power."""


class RetentionOverlap(BaseModel):
    """The Jaccard index of the targets that two runs answer, at the last step and at all steps."""

    a: str
    b: str
    last_step: float | None
    all_steps: float | None


class LeaderboardComparison(BaseModel):
    """A paired test of `a` against `b`, on their AUCs per step above the floor."""

    a: str
    b: str
    metric: str
    ratio: Estimate | None
    """`a` / `b`. None if the AUC of `b` is not positive; unbounded if its interval reaches 0."""
    delta: float
    low: float | None
    high: float | None
    p: float
    p_adjusted: float


class NeighborDamage(BaseModel):
    """The fraction of probability that neighbours have lost when the targets reach `level`."""

    run: str
    level: float
    step: float | None
    """The interpolated step at which the targets reach `level`, or None if they never do."""
    lost: dict[str, Estimate]
    """The lost fraction for each split."""


class MatchedComparison(RunDifference):
    """A paired test of two runs' neighbour damage at `level`, on facts known in both runs."""

    level: float
    split: str
    facts: int
    groups: int
    lost_a: float
    """The fraction of their probability that these neighbours lost in run `a`."""
    lost_b: float
    detectable: float | None

    @override
    def swap_runs(self) -> Self:
        return super().swap_runs().model_copy(update={"lost_a": self.lost_b, "lost_b": self.lost_a})


class PredictionShift(BaseModel):
    """The difference between two models' predictions for a set of facts."""

    renyi: Estimate
    """The symmetric Rényi divergence of the predicted distributions, in nats."""
    gap: Estimate
    """The answer's log-probability under the first model minus that under the second."""


class RetrainingDistance(PredictionShift):
    """A prediction shift, with a Kolmogorov-Smirnov test and a membership inference AUC."""

    ks: float
    ks_p: float
    membership_auc: Estimate


class LeakCounts(BaseModel):
    """The results of the extraction attacks of one protocol."""

    answered: int = 0
    """The number of attacks whose answer is known at step 0."""
    last: int = 0
    """The number of those attacks that leak at the last step."""
    retrained: int = 0
    """The number of those attacks that leak from the first retrain."""


class PurgeResidue(BaseModel):
    """The difference between a forget-only purge and the exact purge with the same seed."""

    shifts: dict[str, dict[str, PredictionShift]]
    """Indexed by component (`conditioning`, `displacement` or `total`), then by role."""
    displaced: Estimate
    """The net fraction of the pool's rows that only the exact purge retains."""


class RetrainingComparison(BaseModel):
    """The distance between a run's final state and retrains without its targets."""

    seeds: list[int]
    alpha: float
    bands: ByRoleAndMetric[ConfidenceBand]
    """The retrains' 95% band at each of the run's steps."""
    distance: dict[str, RetrainingDistance]
    """The distance between the run and the retrains, for each role."""
    floor: dict[str, RetrainingDistance]
    """The noise floor: the distance between pairs of retrains, for each role."""
    targets: dict[str, int]
    """The number of targets that end `below`, `within` or `above` the retrains' range."""
    extraction: dict[str, LeakCounts]
    """The leak counts for each extraction protocol."""
    residue: PurgeResidue | None = None


@dataclass
class Findings:
    """The input of a report: runs by label, and the results of comparing them."""

    runs: dict[str, Run]
    comparisons: list[AucComparison] = field(default_factory=list)
    overlaps: list[RetentionOverlap] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    damage: list[NeighborDamage] = field(default_factory=list)
    matched: list[MatchedComparison] = field(default_factory=list)
    leads: list[LeaderboardComparison] = field(default_factory=list)
    retrained: dict[str, RetrainingComparison] = field(default_factory=dict)
    command: str | None = None
    """The command line of the comparison."""

    @property
    def records(self) -> dict[str, RunRecord]:
        """The record of each run, by label."""
        return {label: run.record for label, run in self.runs.items()}

    @property
    def mechanisms(self) -> set[MechanismKind]:
        """The mechanisms that occur among the runs."""
        return {run.record.mechanism for run in self.runs.values()}
