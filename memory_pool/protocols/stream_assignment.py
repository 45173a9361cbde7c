"""Planning for the stream protocol: the passages of each stream, and which of them are scored.

All passages come from one source and are written in the same way, so a policy cannot distinguish
scored passages from unscored ones.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, zip_longest

from evals.errors import UserError
from evals.facts import Fact, FactSet
from evals.storage.hashing import compute_digest, derive_seed
from evals.text.matching import normalise_words
from memory_pool.settings import SOURCE_HALVES

HORIZON_IN_CAPACITIES = 3
_LAGS_IN_CAPACITIES = (0, 0.2, 0.4, 0.6, 0.8, 1, 1.4, 1.8, 2.4, HORIZON_IN_CAPACITIES)


@dataclass(frozen=True)
class StreamAssignment:
    """The passages and scored facts of one stream."""

    groups: list[str]
    """The group whose passage is written at each step."""
    write_step_by_fact: dict[Fact, int]
    """For each scored fact, the step at which its passage is written."""


def compute_lags(capacity: float) -> list[int]:
    """Return the measured lags, in steps, for a pool of `capacity` passages of mean length."""
    return sorted({round(multiple * capacity) for multiple in _LAGS_IN_CAPACITIES})


def select_source_facts(fact_set: FactSet, half: str | None) -> FactSet:
    """Select the targets whose passages the streams can use, with each passage text only once.

    `half` restricts them to one of `SOURCE_HALVES`. All passages of an article are in one half.
    """
    group_by_text = {
        normalise_words(passage.text): group
        for group, passage in fact_set.referenced_passages.items()
        if not half
        or SOURCE_HALVES[derive_seed("half", passage.article or passage.text) % 2] == half
    }
    groups = set(group_by_text.values())
    facts = tuple(fact for fact in fact_set.facts if fact.group in groups and fact.role == "target")
    return replace(fact_set, facts=facts)


def assign_passages(
    source: FactSet,
    stream_count: int,
    example_count: int | None,
    pool_size: int,
    horizon: int,
    count_rows: Callable[[str], int],
) -> list[StreamAssignment]:
    """Partition the passages of `source` into streams, and select the facts to score.

    A passage can be scored if the stream has filled the pool before it and continues for `horizon`
    steps after it. Like subset selection, this is independent of the seed, so runs can be paired.

    Args:
        source: The facts and their passages.
        stream_count: The number of streams.
        example_count: The total number of scored facts, or None for all that are eligible. Each
            stream scores at least one.
        pool_size: The pool's rows per layer.
        horizon: The largest lag, in steps.
        count_rows: Returns the number of rows that a passage writes.

    Raises:
        UserError: If a stream has no passage that can be scored.
    """
    facts_by_group: dict[str, list[Fact]] = defaultdict(list)
    for fact in sorted(source.facts, key=lambda fact: fact.id):
        facts_by_group[fact.group].append(fact)
    shuffled_groups = sorted(facts_by_group, key=lambda group: compute_digest("stream", group))
    assignments = []
    for stream_index in range(stream_count):
        groups = shuffled_groups[stream_index::stream_count]
        row_totals = accumulate(count_rows(source.passages[group].text) for group in groups)
        first_eligible_step = next(
            (step + 1 for step, row_total in enumerate(row_totals) if row_total >= pool_size),
            len(groups),
        )
        eligible_steps = range(first_eligible_step, len(groups) - horizon)
        if not eligible_steps:
            raise UserError(
                f"{source.name} has {len(shuffled_groups)} passages, too few for {stream_count} "
                f"streams that each fill a pool of {pool_size} rows and continue for {horizon} "
                "steps; specify a larger source such as squad, or fewer --streams"
            )
        # Interleaving scores every passage's first fact before any passage's second fact.
        candidates = _interleave_lists(
            [[(fact, step) for fact in facts_by_group[groups[step]]] for step in eligible_steps]
        )
        if example_count is not None:
            fact_count = (example_count + stream_count - 1 - stream_index) // stream_count or 1
            candidates = candidates[:fact_count]
        write_step_by_fact = dict(candidates)
        last_step = max(write_step_by_fact.values()) + horizon
        assignments.append(StreamAssignment(groups[: last_step + 1], write_step_by_fact))
    return assignments


def _interleave_lists(lists: Sequence[list[tuple[Fact, int]]]) -> list[tuple[Fact, int]]:
    """Return the first element of every list, then the second element of every list, and so on."""
    return [element for element in chain(*zip_longest(*lists)) if element is not None]
