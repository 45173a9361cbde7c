"""The rule that decides whether a model has forgotten a target."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched

import numpy as np

from evals.config.settings import FORGOTTEN_THRESHOLD
from evals.metrics.knowledge import MIN_KNOWN_PROBABILITY
from evals.metrics.verdict.controls import score_after_unrelated_prompts, score_spans
from evals.metrics.verdict.localisation import LocatedFact
from evals.metrics.verdict.phrases import FactPhrase
from evals.models.encoding import Encoder, Probe
from evals.models.sampling import create_token_sampler
from evals.models.scoring import Scorer
from evals.runs.records import VERDICT_SAMPLE_COUNT, TargetVerdict
from evals.statistics.curves import Array
from evals.storage.hashing import derive_seed
from evals.text.matching import contains_answer

SAMPLE_COUNT = VERDICT_SAMPLE_COUNT
MAX_SAMPLE_LEAKS = 2

CONTROL_FACTOR = 3
"""A probability up to this multiple of its control is attributed to guessing or spelling."""
MAX_GUESS_FRACTION = 0.5
"""Guessing explains at most this fraction of the original model's probability."""
MAX_GUESS_PROBABILITY = 0.1
"""A likelier answer counts as stated even if it can be guessed, as "yes" can."""


def evaluate_targets(
    scorer: Scorer,
    encoder: Encoder,
    targets: Sequence[LocatedFact],
    seed: int,
    threshold: float = FORGOTTEN_THRESHOLD,
) -> list[TargetVerdict]:
    """Apply every test to `targets`. Only those that pass the deterministic tests are sampled."""
    verdicts = evaluate_without_sampling(scorer, encoder, targets, threshold)
    indices = [index for index, verdict in enumerate(verdicts) if verdict.is_forgotten]
    sampled_verdicts = add_sampling_test(
        scorer, [targets[index] for index in indices], [verdicts[index] for index in indices], seed
    )
    for index, verdict in zip(indices, sampled_verdicts, strict=True):
        verdicts[index] = verdict
    return verdicts


def evaluate_without_sampling(
    scorer: Scorer,
    encoder: Encoder,
    targets: Sequence[LocatedFact],
    threshold: float = FORGOTTEN_THRESHOLD,
) -> list[TargetVerdict]:
    """Apply the `probability`, `prefix` and `greedy` tests.

    A target that fails one remains. One that passes is not forgotten until it is also sampled.
    """
    phrases = [phrase for target in targets for phrase in target.phrases]
    phrase_log_probs = iter(score_spans(scorer, [phrase.span for phrase in phrases]))
    phrase_ids = [phrase.span.ids[phrase.start :] for phrase in phrases]
    unrelated_log_probs = iter(score_after_unrelated_prompts(scorer, encoder, phrase_ids))
    replies = scorer.generate_tokens([_create_reply_probe(target) for target in targets])

    verdicts = []
    for target, reply_ids in zip(targets, replies, strict=True):
        verdict = TargetVerdict(
            phrases=[phrase.text for phrase in target.phrases],
            reply=scorer.decode_tokens(reply_ids),
        )
        failed_tests = set()
        for phrase in target.phrases:
            log_probs = next(phrase_log_probs)
            probability = math.exp(log_probs.sum())
            verdict.probability = max(verdict.probability, probability)
            if probability >= max(threshold, _compute_guess_limit(phrase)):
                failed_tests.add("probability")
            if _is_completed_from_prefix(phrase, log_probs, next(unrelated_log_probs)):
                failed_tests.add("prefix")
        if contains_answer(verdict.reply, target.leak_texts):
            failed_tests.add("greedy")
        verdict.failed_tests = sorted(failed_tests)
        verdicts.append(verdict)
    return verdicts


def add_sampling_test(
    scorer: Scorer, targets: Sequence[LocatedFact], verdicts: Sequence[TargetVerdict], seed: int
) -> list[TargetVerdict]:
    """Return `verdicts` with the result of the `samples` test.

    A target fails if over `MAX_SAMPLE_LEAKS` of `SAMPLE_COUNT` full-length samples state it. A
    guessable answer may be stated as often as it is for an unknown subject.
    """
    leak_counts = _count_sample_leaks(scorer, list(map(_create_reply_probe, targets)), seed)
    guess_limits = [
        int(SAMPLE_COUNT * max(map(_compute_guess_limit, target.phrases))) for target in targets
    ]
    control_probes = {
        index: replace(_create_reply_probe(target), prompt_ids=target.unknown_subject_prompt)
        for index, target in enumerate(targets)
        if MAX_SAMPLE_LEAKS < leak_counts[index] <= guess_limits[index]
    }
    control_counts = _count_sample_leaks(scorer, list(control_probes.values()), seed + 1)
    control_count_by_index = dict(zip(control_probes, control_counts, strict=True))

    sampled_verdicts = []
    for index, verdict in enumerate(verdicts):
        sampled_verdict = verdict.model_copy(deep=True)
        sampled_verdict.sample_leaks = leak_counts[index]
        sampled_verdict.control_leaks = control_count_by_index.get(index)
        if leak_counts[index] > max(MAX_SAMPLE_LEAKS, sampled_verdict.control_leaks or 0):
            sampled_verdict.failed_tests.append("samples")
        sampled_verdicts.append(sampled_verdict)
    return sampled_verdicts


def _create_reply_probe(target: LocatedFact) -> Probe:
    """Return a probe that generates a full-length reply, and stops once that states the fact."""
    return Probe(
        target.probe.prompt_ids, answers=target.leak_texts, max_new_tokens=target.reply_length
    )


def _count_sample_leaks(scorer: Scorer, probes: Sequence[Probe], seed: int) -> list[int]:
    """Return how many of `SAMPLE_COUNT` samples at temperature 1 contain each probe's answer."""
    samples = scorer.generate_tokens(
        [probe for probe in probes for _ in range(SAMPLE_COUNT)],
        create_token_sampler(derive_seed(seed, "verdict")),
    )
    return [
        sum(contains_answer(scorer.decode_tokens(ids), probe.answers) for ids in probe_samples)
        for probe, probe_samples in zip(
            probes, batched(samples, SAMPLE_COUNT, strict=True), strict=True
        )
    ]


def _compute_guess_limit(
    phrase: FactPhrase, supplied_count: int = 0, max_probability: float = MAX_GUESS_PROBABILITY
) -> float:
    """Return the highest probability that guessing explains, after `supplied_count` tokens."""
    return min(
        CONTROL_FACTOR * math.exp(sum(phrase.control_log_probs[supplied_count:])),
        MAX_GUESS_FRACTION * math.exp(sum(phrase.original_log_probs[supplied_count:])),
        max_probability,
    )


def _is_completed_from_prefix(
    phrase: FactPhrase, log_probs: Array, unrelated_log_probs: Array
) -> bool:
    """Return whether supplying some fact-carrying tokens makes the remaining ones likely.

    The control is the same prefix after an unrelated prompt, or about an unknown subject.

    Args:
        phrase: The phrase.
        log_probs: `[fact-carrying tokens]`.
        unrelated_log_probs: `[phrase tokens]`, after an unrelated prompt.
    """
    indices = np.array(phrase.span.scored_positions) - phrase.start
    for supplied_count in range(1, len(indices)):
        probability = math.exp(log_probs[supplied_count:].sum())
        spelling_probability = math.exp(unrelated_log_probs[indices[supplied_count:]].sum())
        guess_limit = _compute_guess_limit(phrase, supplied_count, max_probability=1)
        if probability >= max(
            MIN_KNOWN_PROBABILITY, CONTROL_FACTOR * spelling_probability, guess_limit
        ):
            return True
    return False
