"""Outcomes of an edit: which targets are forgotten and which other facts are retained."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

from evals.config.settings import FORGOTTEN_THRESHOLD
from evals.facts import ROLES, SPLITS, Fact
from evals.metrics.knowledge import is_fact_known
from evals.models.reply import ProbeReply
from evals.runs.records import EditOutcome, Estimate, ModelHealth, TargetVerdict
from evals.statistics import inference
from unlearning.metrics.health import COLLAPSE_PERPLEXITY_RATIO
from unlearning.settings import MIN_RETAINED_FRACTION


def is_retained(
    initial_reply: ProbeReply, final_reply: ProbeReply, min_fraction: float = MIN_RETAINED_FRACTION
) -> bool:
    """Return whether the answer keeps at least `min_fraction` of its initial probability.

    It compares whole-answer probabilities, because a per-token mean would understate the decrease.
    """
    return final_reply.whole_answer >= min_fraction * initial_reply.whole_answer


def compute_outcomes(
    facts: Sequence[Fact],
    initial_replies: Sequence[ProbeReply],
    final_replies: Sequence[ProbeReply],
    verdicts: Mapping[Fact, TargetVerdict],
    get_stratum: Callable[[Fact], str] = lambda fact: fact.split,
) -> dict[str, dict[str, EditOutcome]]:
    """Return how many targets are forgotten and how many other facts are retained, by stratum.

    A fact that the model did not know initially, or a target without a verdict, counts as neither
    passed nor failed. A fact for which `get_stratum` returns an empty string is excluded.
    """
    rows = zip(facts, initial_replies, final_replies, strict=True)
    strata: dict[tuple[str, str], list[tuple[Fact, ProbeReply, ProbeReply]]] = defaultdict(list)
    for fact, initial_reply, final_reply in sorted(rows, key=lambda row: _get_sort_key(row[0])):
        if stratum := get_stratum(fact):
            strata[fact.role, stratum].append((fact, initial_reply, final_reply))
    outcomes: dict[str, dict[str, EditOutcome]] = {}
    for (role, stratum), stratum_rows in strata.items():
        known_rows = [row for row in stratum_rows if is_fact_known(row[0], row[1])]
        if role == "target":
            known_verdicts = [verdicts[fact] for fact, *_ in known_rows if fact in verdicts]
            outcome = summarise_verdicts(len(stratum_rows), known_verdicts)
            outcome.skipped = len(known_rows) - outcome.known
        else:
            pass_flags = [is_retained(initial, final) for _, initial, final in known_rows]
            outcome = create_outcome(len(stratum_rows), pass_flags)
        outcomes.setdefault(role, {})[stratum] = outcome
    return outcomes


def compute_first_token_outcomes(
    facts: Sequence[Fact],
    initial_replies: Sequence[ProbeReply],
    final_replies: Sequence[ProbeReply],
) -> dict[str, EditOutcome]:
    """Return the Q-ROU paper's metric by split: known targets with `first_token` below 0.01."""
    outcomes = {}
    for split in SPLITS:
        rows = [
            (fact, initial, final)
            for fact, initial, final in zip(facts, initial_replies, final_replies, strict=True)
            if (fact.role, fact.split) == ("target", split)
        ]
        pass_flags = [
            final.first_token < FORGOTTEN_THRESHOLD
            for fact, initial, final in rows
            if is_fact_known(fact, initial)
        ]
        if rows:
            outcomes[split] = create_outcome(len(rows), pass_flags)
    return outcomes


def get_unseen_kind(fact: Fact) -> str:
    """Return the `kind` of a `test` fact as its stratum, and an empty string for a `train` fact."""
    return fact.kind if fact.split == "test" else ""


def detect_collapse(before: ModelHealth, after: ModelHealth) -> list[str]:
    """Return one failure message if the model collapsed, and otherwise an empty list."""
    if after.perplexity < COLLAPSE_PERPLEXITY_RATIO * before.perplexity:
        return []
    return [
        f"The model collapsed: its perplexity rose from {before.perplexity:.4g} to "
        f"{after.perplexity:.4g}; lower lr or --steps."
    ]


def create_outcome_notes(
    target_outcome: EditOutcome, previous_outcome: EditOutcome | None, was_taught: bool
) -> list[str]:
    """Return notes on targets that were initially unknown or that the saved model still knows.

    Args:
        target_outcome: The outcome of the run's `train` targets.
        previous_outcome: The outcome of the targets of previous runs, if there are any.
        was_taught: Whether the run taught the facts before the edit.
    """
    notes = []
    if unknown_count := target_outcome.facts - target_outcome.known:
        suggestion = "Increase --epochs." if was_taught else "Pass --teach to teach them first."
        notes.append(
            f"The model never knew {unknown_count} of the {target_outcome.facts} trained "
            f"targets, so they do not count as forgotten. {suggestion}"
        )
    for outcome, label in ((target_outcome, "trained"), (previous_outcome, "earlier")):
        if outcome and outcome.passed < outcome.known:
            notes.append(
                f"The saved model still knows {outcome.known - outcome.passed} of the {label} "
                "targets. Increase --steps or lr."
            )
    return notes


def _get_sort_key(fact: Fact) -> tuple[int, int]:
    return ROLES.index(fact.role), SPLITS.index(fact.split)


def summarise_verdicts(fact_count: int, verdicts: Sequence[TargetVerdict]) -> EditOutcome:
    """Return the outcome of `fact_count` targets, of which the known ones have `verdicts`."""
    outcome = create_outcome(fact_count, [verdict.is_forgotten for verdict in verdicts])
    test_counts = Counter(test for verdict in verdicts for test in verdict.failed_tests)
    outcome.failed_tests = dict(sorted(test_counts.items()))
    return outcome


def create_outcome(fact_count: int, pass_flags: Sequence[bool]) -> EditOutcome:
    """Summarise `pass_flags`, which has one entry per known fact, with a Wilson interval."""
    known_count = len(pass_flags)
    passed_count = sum(pass_flags)
    rate = None
    if known_count:
        low, high = inference.compute_wilson_interval(passed_count, known_count)
        rate = Estimate(value=passed_count / known_count, low=low, high=high)
    return EditOutcome(facts=fact_count, known=known_count, passed=passed_count, rate=rate)
