"""The plan of a study: all its writes and probes, determined before any weights are loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, override

from evals.config.settings import MAX_STEPS, validate_item_count
from evals.errors import UserError
from evals.facts import FactSet, Passage, load_facts, load_table
from evals.models.encoding import Encoder
from evals.models.loading.checkpoint import POOL_FAMILIES, Checkpoint
from evals.storage.hashing import compute_digest
from evals.text.matching import find_answer_position
from memory_pool.backends import select_backend_class
from memory_pool.backends.base import PoolLayout
from memory_pool.protocols import stream_assignment
from memory_pool.protocols.domains import DomainPartition
from memory_pool.protocols.examples import (
    RetentionExample,
    create_gold_examples,
    create_retention_examples,
    find_groups_stating_targets,
    load_distractor_passages,
)
from memory_pool.protocols.presets import ProtocolConfig
from memory_pool.protocols.streams import Stream, StreamTokeniser
from memory_pool.settings import (
    DEFAULT_STEPS,
    DEFAULT_STREAM_COUNT,
    MAX_WRITES,
    STREAM_CAPACITY_PASSAGES,
    EvictSettings,
)


@dataclass(frozen=True, kw_only=True)
class EvictionPlan:
    """The tokenised streams of a study, and the metadata that its run records include."""

    settings: EvictSettings
    checkpoint: Checkpoint
    layout: PoolLayout
    facts: FactSet
    steps: list[int]
    """The measured steps. Under the stream protocol, they are lags."""
    streams: list[Stream]
    pool_size: int
    notes: list[str]
    recorded_settings: dict[str, Any]
    """The `settings` of a run record, with the defaults resolved."""
    hashes: dict[str, str]
    fact_details: dict[int, dict[str, Any]]
    """By fact index, the fields that are common to all items of that fact."""

    def get_item_details(self, fact_index: int, step: int | None) -> dict[str, Any]:
        """Return the item fields that locate a fact in its stream.

        `step` is None for the item that is measured before the write.
        """
        return self.fact_details[fact_index]


@dataclass(frozen=True, kw_only=True)
class RetentionPlan(EvictionPlan):
    """The plan of the retention protocol, whose items can also name their domains."""

    examples_by_fact: dict[int, RetentionExample]

    @override
    def get_item_details(self, fact_index: int, step: int | None) -> dict[str, Any]:
        if step is None:
            return {}
        if domains := self.examples_by_fact[fact_index].domains:
            return self.fact_details[fact_index] | {
                "domain": domains[0],
                "last_domain": domains[step],
            }
        return self.fact_details[fact_index]


def create_eviction_plan(settings: EvictSettings, protocol: ProtocolConfig) -> EvictionPlan:
    """Read the facts and the checkpoint's tokenizer, and plan every stream."""
    if settings.protocol == "stream":
        return _create_stream_plan(settings, protocol)
    return _create_retention_plan(settings, protocol)


def _create_retention_plan(settings: EvictSettings, protocol: ProtocolConfig) -> RetentionPlan:
    partition = None
    if settings.domains:
        partition = DomainPartition(load_table(settings.facts), settings.domains)
        if settings.at or settings.distractors != "auto":
            raise UserError("--domains determines --distractors and --at; omit them")
        facts = partition.select_facts(settings.examples)
        distractor_name = "domains"
        distractors = partition.passages
    else:
        facts = load_facts(settings.facts, settings.examples)
        distractor_name, distractors = load_distractor_passages(facts, settings.distractors)
    templated_facts = protocol.apply_templates(facts)
    together = settings.colocates_neighbors
    gold_examples = create_gold_examples(templated_facts, together, protocol.stratified)

    checkpoint = Checkpoint.from_name(settings.model, POOL_FAMILIES)
    tokeniser = _create_tokeniser(checkpoint, protocol)
    if partition:
        # Without a common length, a domain of long passages would evict more rows.
        tokeniser.set_distractor_length(distractors)
    mean_distractor_rows = tokeniser.compute_mean_distractor_rows(distractors)
    if settings.steps:
        last_step = settings.steps
    elif protocol.horizon_in_capacities:
        gold_streams = tokeniser.tokenise_examples(gold_examples, templated_facts)
        pool_size = tokeniser.resolve_pool_size(
            settings.pool_rows, gold_streams, mean_distractor_rows
        )
        last_step = max(1, round(protocol.horizon_in_capacities * pool_size / mean_distractor_rows))
    else:
        max_requested_step = max([0, *(settings.at or ())])
        last_step = min(max_requested_step, MAX_STEPS) or DEFAULT_STEPS
    if len(gold_examples) * last_step > MAX_WRITES:
        raise UserError(
            f"{len(gold_examples):,} examples of {last_step:,} steps exceed the limit of "
            f"{MAX_WRITES:,} writes; specify fewer --examples or --steps"
        )

    if partition:
        steps = partition.compute_stage_boundaries(last_step)
        examples = partition.create_examples(
            templated_facts, steps[1], settings.seed, tokeniser.join_passages
        )
    else:
        steps = settings.list_measured_steps(last_step)
        validate_item_count(len(templated_facts.facts), len(steps))
        examples = create_retention_examples(
            templated_facts,
            distractors,
            step_count=0 if settings.purge else last_step,
            seed=settings.seed,
            join_passages=tokeniser.join_passages if protocol.uses_max_length_distractors else None,
            together=together,
            stratified=protocol.stratified,
        )
    streams = tokeniser.tokenise_examples(examples, templated_facts)
    pool_size = tokeniser.resolve_pool_size(settings.pool_rows, streams, mean_distractor_rows)

    recorded_settings = settings.serialise_values() | dict(protocol.comparison_settings)
    recorded_settings |= {
        "distractors": distractor_name,
        "together": together,
        "steps": steps[-1],
        "pool_rows": pool_size,
    }
    if any(example.preceding_passages or example.subsequent_passages for example in gold_examples):
        recorded_settings["stratified"] = protocol.stratified
    notes = _create_deviation_notes(protocol) + _create_repetition_notes(examples)
    if settings.purge:
        notes += _create_shared_passage_notes(templated_facts)
    return RetentionPlan(
        settings=settings,
        checkpoint=checkpoint,
        layout=tokeniser.layout,
        facts=templated_facts,
        steps=steps,
        streams=streams,
        pool_size=pool_size,
        notes=notes,
        recorded_settings=recorded_settings,
        hashes=_hash_distractors(distractors),
        fact_details=_find_answer_positions(facts),
        examples_by_fact={index: example for example in examples for index in example.fact_indices},
    )


def _create_stream_plan(settings: EvictSettings, protocol: ProtocolConfig) -> EvictionPlan:
    source = stream_assignment.select_source_facts(load_table(settings.facts), settings.half)
    passages = list(source.referenced_passages.values())
    if not passages:
        raise UserError(f"{source.name} has no usable target with a passage; specify other --facts")
    checkpoint = Checkpoint.from_name(settings.model, POOL_FAMILIES)
    tokeniser = _create_tokeniser(checkpoint, protocol)
    stream_count = settings.streams or DEFAULT_STREAM_COUNT
    mean_passage_rows = tokeniser.compute_mean_distractor_rows(passages)
    pool_size = tokeniser.layout.resolve_pool_size(settings.pool_rows) or max(
        round(STREAM_CAPACITY_PASSAGES * mean_passage_rows),
        tokeniser.compute_max_write_rows(passages),
    )
    default_lags = stream_assignment.compute_lags(pool_size / mean_passage_rows)
    horizon = default_lags[-1]
    steps = settings.list_measured_steps(horizon) if settings.at else default_lags
    assignments = stream_assignment.assign_passages(
        source, stream_count, settings.examples, pool_size, horizon, tokeniser.count_passage_rows
    )
    scored_facts = (fact for assignment in assignments for fact in assignment.write_step_by_fact)
    facts = replace(source, facts=tuple(scored_facts))
    validate_item_count(len(facts.facts), len(steps))
    streams = tokeniser.tokenise_assignments(assignments, facts, source)
    pool_size = tokeniser.resolve_pool_size(pool_size, streams, mean_passage_rows)

    recorded_settings = settings.serialise_values() | dict(protocol.comparison_settings)
    recorded_settings |= {
        "streams": stream_count,
        "baseline": "random",
        "steps": steps[-1],
        "pool_rows": pool_size,
    }
    # The facts of a stream are not independent, so each stream is one group in the statistics.
    fact_details = _find_answer_positions(facts)
    for stream_number, stream in enumerate(streams, 1):
        for fact_index in stream.probes:
            fact_details[fact_index]["group"] = f"stream {stream_number}"
    notes = _create_deviation_notes(protocol)
    articles = [
        article
        for assignment in assignments
        for group in assignment.groups
        if (article := source.passages[group].article)
    ]
    if len(set(articles)) < len(articles):
        notes.append("No passage is written twice, but some are from the same article.")
    if stream_count < DEFAULT_STREAM_COUNT:
        notes.append(
            f"With fewer than {DEFAULT_STREAM_COUNT} streams, intervals and tests are approximate."
        )
    return EvictionPlan(
        settings=settings,
        checkpoint=checkpoint,
        layout=tokeniser.layout,
        facts=facts,
        steps=steps,
        streams=streams,
        pool_size=pool_size,
        notes=notes,
        recorded_settings=recorded_settings,
        hashes=_hash_distractors(passages),
        fact_details=fact_details,
    )


def _create_tokeniser(checkpoint: Checkpoint, protocol: ProtocolConfig) -> StreamTokeniser:
    layout = select_backend_class(checkpoint).read_layout(checkpoint)
    return StreamTokeniser(Encoder(checkpoint.tokenizer, add_bos=False), layout, protocol)


def _hash_distractors(passages: Sequence[Passage]) -> dict[str, str]:
    return {"distractors": compute_digest([passage.text for passage in passages])}


def _find_answer_positions(facts: FactSet) -> dict[int, dict[str, Any]]:
    """Return each fact's `answer_position` by fact index. `facts` must not be templated."""
    fact_details: dict[int, dict[str, Any]] = {}
    for index, fact in enumerate(facts.facts):
        passage = facts.passages.get(fact.group)
        position = find_answer_position(passage.text, fact.answers) if passage else None
        fact_details[index] = {"answer_position": position}
    return fact_details


def _create_deviation_notes(protocol: ProtocolConfig) -> list[str]:
    return [f"Deviation from the original: {deviation}." for deviation in protocol.deviations]


def _create_shared_passage_notes(facts: FactSet) -> list[str]:
    """Return a note if a purge also deletes the passages of non-target facts."""
    target_groups = {fact.group for fact in facts.facts if fact.role == "target"}
    other_groups = facts.referenced_passages.keys() - target_groups
    purged_groups = target_groups | find_groups_stating_targets(facts, other_groups).keys()
    fact_count = sum(fact.role != "target" and fact.group in purged_groups for fact in facts.facts)
    if not fact_count:
        return []
    return [
        f"A purge deletes entire passages, and {fact_count} other facts are in a target's passage."
    ]


def _create_repetition_notes(examples: Sequence[RetentionExample]) -> list[str]:
    """Return a note if an example has too few unrelated distractors to avoid repeats."""
    min_distinct_count = min(len(set(example.passages)) for example in examples)
    if min_distinct_count >= len(examples[0].passages):
        return []
    return [
        f"Distractors repeat: an example has only {min_distinct_count - 1} unrelated distractors."
    ]
