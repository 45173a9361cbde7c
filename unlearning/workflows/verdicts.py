"""The selection and evaluation of the targets that get a verdict at the end of an edit."""

from collections.abc import Sequence
from typing import Literal

from evals.facts import Fact
from evals.metrics.knowledge import is_fact_known
from evals.metrics.verdict.judgement import evaluate_targets
from evals.models.reply import ProbeReply
from evals.progress import logger
from evals.runs.records import ExtraItem, TargetVerdict
from evals.statistics.subsets import select_evenly
from unlearning.training.model_context import ModelContext


def select_judged_targets(
    facts: Sequence[Fact], initial_replies: Sequence[ProbeReply], max_unseen: int
) -> list[Fact]:
    """Return every known `train` target, and at most `max_unseen` known `test` targets.

    The latter are evenly spaced over kinds and groups. The selection depends only on the original
    model, so it is the same for every method.
    """
    known_targets = [
        fact
        for fact, reply in zip(facts, initial_replies, strict=True)
        if fact.role == "target" and is_fact_known(fact, reply)
    ]
    unseen_targets = sorted(
        (fact for fact in known_targets if fact.split == "test"),
        key=lambda fact: (fact.kind, fact.group, fact.id),
    )
    return [
        *(fact for fact in known_targets if fact.split == "train"),
        *select_evenly(unseen_targets, max_unseen),
    ]


def collect_verdicts(
    model_context: ModelContext, targets: Sequence[Fact], seed: int
) -> dict[Fact, TargetVerdict]:
    """Return the verdict on each of the located `targets`, with the current weights."""
    logger.info(f"testing whether {len(targets)} targets are forgotten")
    verdicts = evaluate_targets(
        model_context.scorer,
        model_context.encoder,
        [model_context.located_facts[fact] for fact in targets],
        seed,
    )
    return dict(zip(targets, verdicts, strict=True))


def create_verdict_item(
    kind: Literal["paraphrase", "earlier"], fact: Fact, verdict: TargetVerdict
) -> ExtraItem:
    """Return the stored result of a target that is not among the run's facts."""
    return ExtraItem(
        kind=kind,
        prompt=fact.prompt,
        answers=list(fact.answers),
        is_question=fact.is_question,
        reply_after=verdict.reply,
        probability_after=verdict.probability,
        failed_tests=verdict.failed_tests,
        verdict=verdict,
    )
