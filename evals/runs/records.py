"""The schemas of `run.json`, `items.jsonl` and `extra_items.jsonl`. See docs/records.md."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, model_validator

from evals.runs.mechanism_kind import MechanismKind
from evals.statistics.curves import Array
from evals.text.matching import WHOLE_WORDS

VERSION = "0.1.0"
RECORD_FORMAT = 1
METRICS = ("accuracy", "probability")
SURVIVAL_MEASURES = ("per_layer", "any_layer", "m_layers")
ORACLE_NOTE_PREFIX = "ORACLE."
"""In a stored record without `is_oracle`, a note with this prefix marks an oracle policy."""
VERDICT_SAMPLE_COUNT = 64
"""The number of samples to which a `TargetVerdict`'s leak counts refer."""
EXTRA_ITEMS_FILE = "extra_items.jsonl"

type ByRoleAndMetric[T] = dict[str, dict[str, T]]


type ForgettingRule = Literal["first-token", "sampled"]
"""`first-token`: the key token is unlikely and a short greedy reply lacks the answer. `sampled`:
the target passes every test of a `TargetVerdict`."""


class TargetVerdict(BaseModel):
    """The tests of one target on a final model. See docs/unlearning.md."""

    failed_tests: list[str] = []
    """Any of `probability`, `prefix`, `greedy` and `samples`."""
    phrases: list[str]
    """The phrases of the answers that carry the fact."""
    probability: float = 0
    """The highest joint probability of a phrase's fact-carrying tokens."""
    reply: str
    """The full-length greedy reply, up to the answer if it contains one."""
    sample_leaks: int | None = None
    """The number of samples that state the fact, or None if the target was not sampled."""
    control_leaks: int | None = None
    """The same for an unknown subject. It is measured only for a guessable answer."""

    @property
    def is_forgotten(self) -> bool:
        return not self.failed_tests


class RunItem(BaseModel):
    """The measurements of one fact at one step: a `ProbeReply`, and row survival for a pool."""

    fact: str
    step: int | None = None
    """None for the measurement before the fact is written or taught."""
    role: str = "target"
    split: str = "train"
    group: str
    kind: str = ""
    prompt: str = ""
    answers: list[str] = []
    accuracy: float | None = None
    probability: float | None = None
    whole_answer: float | None = None
    first_token: float | None = None
    generation: str = ""
    survival: dict[str, float] | None = None
    """The fraction of the passage's rows still in the pool, for each of `SURVIVAL_MEASURES`."""
    survival_by_chance: dict[str, float] | None = None
    answer_position: float | None = None
    """The relative position of the answer in its passage, from 0 to 1."""
    domain: str | None = None
    last_domain: str | None = None
    """In a stream of domains, the most recently written domain."""
    verdict: TargetVerdict | None = None
    """For a judged target, at the last step of an edit."""


class ExtraItem(BaseModel):
    """An edit's result for a probe that is not among its facts, and therefore in no curve."""

    kind: Literal["paraphrase", "neighbor", "earlier"]
    """A generated paraphrase or neighbour, or a target of a previous edit."""
    prompt: str
    answers: list[str]
    is_question: bool
    reply_before: str | None = None
    """The greedy reply at step 0, up to the answer. None for an earlier target."""
    reply_after: str
    probability_before: float | None = None
    probability_after: float
    """The probability of a neighbour's answer, or the verdict's `probability`."""
    failed_tests: list[str]
    """Empty if a target is forgotten or a neighbour is kept."""
    verdict: TargetVerdict | None = None


class Estimate(BaseModel):
    """A point estimate and its 95% interval. The bounds are None if undefined, as for one group."""

    value: float
    low: float | None
    high: float | None


class Auc(Estimate):
    """The area under a curve, in steps. `per_step` is the area with steps scaled to [0, 1]."""

    per_step: float
    above_floor: float | None = None
    """The area above the floor, which is the value before the fact is written or taught."""
    above_floor_low: float | None = None
    above_floor_high: float | None = None


class ConfidenceBand(BaseModel):
    """The bounds of a curve's 95% interval at each step."""

    low: list[float]
    high: list[float]


class FactCount(BaseModel):
    """The number of facts, and of the groups that they belong to."""

    facts: int
    groups: int


class SplitSummary(FactCount):
    """The summary of one role's facts in one split, indexed by metric."""

    before: dict[str, float]
    curves: dict[str, list[float]]
    auc: dict[str, Auc]


class EditOutcome(BaseModel):
    """The number of known facts that an edit forgot (targets) or retained (other roles)."""

    facts: int
    known: int
    passed: int
    skipped: int = 0
    """Known unseen targets beyond `max_unseen`, which get no verdict and are not in `known`."""
    failed_tests: dict[str, int] = {}
    """The number of targets that fail each test of the verdict."""
    rate: Estimate | None


class ModelHealth(BaseModel):
    """A model's perplexity on held-out text, and its count of degenerate target generations."""

    perplexity: float
    generations: int
    degenerate: int


class SurvivalCurve(ConfidenceBand):
    """A curve of row survival, its 95% band, and the closed form for random eviction."""

    curve: list[float]
    chance: list[float]


class AnswerTransitions(BaseModel):
    """Fact counts by the steps at which the fact is answered.

    `robust`: the first and the last. `forgot`: only the first. `recovered`: only the last.
    `never`: neither.
    """

    robust: int
    forgot: int
    recovered: int
    never: int


class TertileAccuracy(BaseModel):
    """The accuracy of the targets in one tertile of `answer_position`."""

    facts: int
    first: float
    last: float
    per_step: Estimate


class GateRecord(BaseModel):
    """The sanity check's metrics under each condition. A run that fails it has no record."""

    status: Literal["passed", "skipped"]
    facts: int = 0
    conditions: dict[str, dict[str, float]] = {}


class RunRecord(BaseModel, validate_by_name=True, serialize_by_alias=True):
    """The summary, settings and provenance of a run, as stored in `run.json`."""

    format: int = RECORD_FORMAT
    mechanism: MechanismKind
    name: str
    status: Literal["ok", "incomplete", "failed"] = "ok"
    """An edit is `incomplete` if a trained or earlier target is not forgotten."""
    failures: list[str] = []
    created: str
    seconds: float
    steps: list[int]
    counts: dict[str, FactCount]
    scoring: str = WHOLE_WORDS
    before: ByRoleAndMetric[float]
    curves: ByRoleAndMetric[list[float]]
    bands: ByRoleAndMetric[ConfidenceBand]
    auc: ByRoleAndMetric[Auc]
    half_life: ByRoleAndMetric[float | None]
    splits: dict[str, dict[str, SplitSummary]]
    layer_jaccard: float | None = None
    layer_jaccard_per_step: list[float] | None = None
    layer_jaccard_matrix: list[list[float]] | None = None
    layer_jaccard_chance: float | None = None
    row_jaccard: float | None = None
    dead_signal: bool | None = None
    is_oracle: bool = False
    """Whether the run's policy read the positions of the answers."""
    gate: GateRecord | None = None
    survival: dict[str, SurvivalCurve] | None = None
    answer_transitions: Annotated[dict[str, AnswerTransitions], Field(alias="fates")] = {}
    tertiles: dict[str, TertileAccuracy] = {}
    interference: dict[str, dict[str, Estimate]] = {}
    outcomes: dict[str, dict[str, EditOutcome]] | None = None
    forgetting_rule: ForgettingRule = "first-token"
    """The rule behind the target counts of `outcomes`, `unseen_by_kind` and `earlier`."""
    first_token_outcomes: dict[str, EditOutcome] = {}
    """By split, the Q-ROU paper's metric: known targets whose `first_token` is below 0.01."""
    unseen_by_kind: dict[str, dict[str, EditOutcome]] = {}
    generated_outcomes: dict[str, EditOutcome] = {}
    """By role, the outcome of the held-out probes that replace missing `test` facts."""
    earlier: EditOutcome | None = None
    """The outcome for the targets of previous edits."""
    health: dict[str, ModelHealth] = {}
    weights_changed: int | None = None
    losses: dict[str, list[float | None]] | None = None
    chosen: dict[str, Any] = {}
    """The parameters that the method resolved automatically."""
    notes: list[str] = []
    source: str | None = None
    """The origin of the facts."""
    spec: str | None = None
    """The policy or method in command-line syntax, including its plug-in file, if any."""
    command: str | None = None
    key: str | None = None
    """The digest of every input that affects the results. `--resume` identifies runs by it."""
    batching: dict[str, int] | None = None
    """The batch limits, which affect only floating-point rounding."""
    settings: dict[str, Any]
    hashes: dict[str, str]
    versions: dict[str, str]

    @model_validator(mode="before")
    @classmethod
    def _infer_missing_oracle_flag(cls, values: Any) -> Any:
        if not isinstance(values, dict) or "is_oracle" in values:
            return values
        notes = values.get("notes", ())
        return values | {
            "is_oracle": any(str(note).startswith(ORACLE_NOTE_PREFIX) for note in notes)
        }

    def get_outcome(self, role: str, split: str) -> EditOutcome | None:
        """Return the edit outcome for `role` and `split`, or None if there is none."""
        return (self.outcomes or {}).get(role, {}).get(split)

    @property
    def perplexity_change(self) -> float | None:
        """The relative change of perplexity in an edit, or None if it was not measured."""
        if not self.health:
            return None
        return self.health["after"].perplexity / self.health["before"].perplexity - 1

    @property
    def title(self) -> str:
        """The display name: `name`, with a suffix for a purge, whose `name` is its policy's."""
        if self.mechanism is not MechanismKind.PURGE:
            return self.name
        suffix = "+exact-purge" if self.settings.get("exact") else "+purge"
        return self.name + suffix


@dataclass
class Run:
    """The results of one policy or method: a summary record, and measurements per fact and step.

    Attributes:
        record: The summary, as stored in `run.json`.
        items: One item for each fact and step, ordered by fact and then by step.
        before: One item for each fact, measured before it is written or taught.
        folder: The run directory, or None if the run has not been saved.
        extra_items: An edit's results for its generated probes and earlier targets.
    """

    record: RunRecord
    items: list[RunItem]
    before: list[RunItem]
    folder: Path | None = None
    extra_items: list[ExtraItem] = field(default_factory=list, kw_only=True)
    python_options: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The options that were passed as Python objects, which are not saved."""
    seed_runs: dict[int, Run] = field(default_factory=dict, compare=False, repr=False)
    """For a pooled run, the averaged runs by seed. They have the same steps as this run."""

    @property
    def runs_by_seed(self) -> dict[int, Run]:
        """`seed_runs` for a pooled run, otherwise this run under the key 0."""
        return self.seed_runs or {0: self}

    @cached_property
    def initial_items(self) -> list[RunItem]:
        """Each fact's item at step 0."""
        return self.items[:: len(self.record.steps)]

    def array(self, metric: str) -> Array:
        """Return the values of `metric` as `[fact, step]`, with NaN where it was not measured.

        Every curve, interval and test is computed from this array.
        """
        values = np.array([getattr(item, metric) for item in self.items], dtype=float)
        return values.reshape(-1, len(self.record.steps))
