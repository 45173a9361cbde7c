"""Tokenisation of examples into streams, and selection of the pool size."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from statistics import fmean

import numpy as np

from evals.facts import Fact, FactSet, Passage
from evals.models.encoding import DEFAULT_MAX_NEW_TOKENS, Encoder, Probe, TokenIds
from eviction.ledger import require_pool_capacity
from memory_pool.backends.base import PoolLayout
from memory_pool.protocols.examples import RetentionExample
from memory_pool.protocols.presets import ProtocolConfig
from memory_pool.protocols.stream_assignment import StreamAssignment
from memory_pool.settings import DEFAULT_CAPACITY_PASSAGES

_MAX_LENGTH_SAMPLE_SIZE = 1000
"""The maximum number of passages from which a mean length is estimated."""


@dataclass(frozen=True)
class Stream:
    """The tokenised writes and probes of one pool."""

    writes: list[tuple[int, TokenIds]]
    """The step and tokens of each write. A long passage is several writes with the same step."""
    probes: dict[int, Probe]
    """The probes by fact index."""
    gold_fact_indices: list[int]
    """The facts that the gold passage states. `probes` can include other facts."""
    gold_write_indices: range
    """The indices of the gold passage in `writes`."""
    is_target: bool
    """Whether the gold passage states a target."""
    seed_salt: str = ""
    """Makes the random evictions of streams with identical distractors independent."""
    write_step_by_fact: Mapping[int, int] = field(default_factory=dict)
    """Under the stream protocol, the step at which each fact's passage is written."""
    answer_ids_by_step: Callable[[int], Sequence[TokenIds]] = lambda step: ()
    """Returns the tokenisations of the answers in a step's passages, for the oracle signal."""

    def get_write_indices(self, step: int) -> range:
        """Return the indices in `writes` that belong to `step`."""
        write_steps = [write_step for write_step, _ in self.writes]
        return range(bisect_left(write_steps, step), bisect_right(write_steps, step))

    def is_last_write_of_step(self, write_index: int) -> bool:
        return (
            write_index + 1 == len(self.writes)
            or self.writes[write_index + 1][0] > self.writes[write_index][0]
        )

    def copy_without_target(self) -> Stream:
        """Return the stream without its gold passage if that states a target, else unchanged."""
        if not self.is_target:
            return self
        writes = [
            write for index, write in enumerate(self.writes) if index not in self.gold_write_indices
        ]
        return replace(self, writes=writes, gold_write_indices=range(0))


class StreamTokeniser:
    """Converts examples to streams, for a protocol and within the limits of a pool layout."""

    def __init__(self, encoder: Encoder, layout: PoolLayout, protocol: ProtocolConfig) -> None:
        self.encoder = encoder
        self.layout = layout
        self.protocol = protocol
        self._tokenise_cached = cache(encoder.tokenise_text)
        self.distractor_length = (
            layout.max_write_tokens if protocol.uses_max_length_distractors else None
        )
        """If set, every distractor is truncated to this number of tokens."""

    def tokenise_examples(
        self, examples: Sequence[RetentionExample], facts: FactSet
    ) -> list[Stream]:
        """Create one stream for each example of the retention protocol."""
        return [self._tokenise_example(example, facts) for example in examples]

    def tokenise_assignments(
        self, assignments: Sequence[StreamAssignment], facts: FactSet, source: FactSet
    ) -> list[Stream]:
        """Create one stream for each assignment of the stream protocol.

        A stream's first scored passage serves as its gold passage for the sanity gate.

        Args:
            assignments: The passages and scored facts of each stream.
            facts: The scored facts, which define the fact indices.
            source: All facts and passages. The oracle signal includes the unscored facts.
        """
        index_by_fact = {fact: index for index, fact in enumerate(facts.facts)}
        facts_by_group: dict[str, list[Fact]] = defaultdict(list)
        for fact in source.facts:
            facts_by_group[fact.group].append(fact)

        def create_stream(assignment: StreamAssignment) -> Stream:
            write_steps = {
                index_by_fact[fact]: step for fact, step in assignment.write_step_by_fact.items()
            }
            gold_step = min(write_steps.values())
            stream = Stream(
                writes=[
                    (step, token_ids)
                    for step, group in enumerate(assignment.groups)
                    for token_ids in self._tokenise_passage(source.passages[group].text)
                ],
                probes={index: self._create_probe(facts.facts[index]) for index in write_steps},
                gold_fact_indices=[
                    index for index, step in write_steps.items() if step == gold_step
                ],
                gold_write_indices=range(0),
                is_target=True,
                write_step_by_fact=write_steps,
                answer_ids_by_step=lambda step: self._tokenise_answers(
                    facts_by_group[assignment.groups[step]]
                ),
            )
            return replace(stream, gold_write_indices=stream.get_write_indices(gold_step))

        return [create_stream(assignment) for assignment in assignments]

    def count_passage_rows(self, passage: str) -> int:
        """Count the rows of all writes of `passage`."""
        return sum(map(self.layout.count_write_rows, self._tokenise_passage(passage)))

    def compute_max_write_rows(self, passages: Sequence[Passage]) -> int:
        """Return the row count of the largest single write of `passages`."""
        return max(
            self.layout.count_write_rows(token_ids)
            for passage in passages
            for token_ids in self._tokenise_passage(passage.text)
        )

    def join_passages(self, texts: Iterator[str]) -> Iterator[str]:
        """Concatenate consecutive `texts` until each result has `distractor_length` tokens."""
        for text in texts:
            while len(self.encoder.tokenise_text(text)) < (self.distractor_length or 0):
                text += f" {next(texts)}"
            yield text

    def set_distractor_length(self, passages: Sequence[Passage]) -> None:
        """Set `distractor_length` to the mean length of `passages`, unless it is already set."""
        sample = _sample_passages(passages)
        mean_length = round(fmean(len(self._tokenise_cached(passage.text)) for passage in sample))
        if not self.distractor_length:
            self.distractor_length = min(mean_length, self.layout.max_write_tokens)

    def compute_mean_distractor_rows(self, passages: Sequence[Passage]) -> float:
        """Estimate the mean number of rows that a distractor from `passages` writes."""
        if self.distractor_length:
            return self.layout.write_rows or self.distractor_length
        sample = _sample_passages(passages)
        return fmean(self.count_passage_rows(passage.text) for passage in sample)

    def resolve_pool_size(
        self, requested_rows: int | None, streams: Sequence[Stream], mean_distractor_rows: float
    ) -> int:
        """Return the checkpoint's pool size, `requested_rows`, or a default that fits `streams`.

        The default is the larger of `DEFAULT_CAPACITY_PASSAGES` distractors and twice the tokens of
        step 0. It is limited by the context length, but is at least the largest write.

        Raises:
            UserError: If the largest write exceeds the pool, or the pool and the longest text
                exceed the context length.
        """
        layout = self.layout
        writes = [token_ids for stream in streams for _, token_ids in stream.writes]
        probe_lengths = [probe.max_length for stream in streams for probe in stream.probes.values()]
        max_write_rows = max(map(layout.count_write_rows, writes))
        max_text_length = max(*map(len, writes), *probe_lengths)
        pool_size = layout.resolve_pool_size(requested_rows)
        if pool_size is None:
            max_initial_tokens = max(
                sum(len(token_ids) for step, token_ids in stream.writes if step == 0)
                for stream in streams
            )
            preferred_size = max(
                round(DEFAULT_CAPACITY_PASSAGES * mean_distractor_rows), 2 * max_initial_tokens
            )
            max_size = layout.context_length - max_text_length
            pool_size = max(max_write_rows, min(preferred_size, max_size))
        require_pool_capacity(pool_size, max_write_rows)
        layout.require_context_fit(pool_size, max_text_length)
        return pool_size

    def _tokenise_example(self, example: RetentionExample, facts: FactSet) -> Stream:
        preceding_writes = self._create_initial_writes(example.preceding_passages)
        gold_writes = self._create_initial_writes(example.passages[:1])
        subsequent_writes = self._create_initial_writes(example.subsequent_passages)
        distractor_writes = [
            (step, token_ids)
            for step, passage in enumerate(example.passages[1:], 1)
            for token_ids in self._tokenise_passage(passage)
        ]
        fact_by_index = {index: facts.facts[index] for index in example.fact_indices}
        gold_fact_indices = [
            index for index, fact in fact_by_index.items() if fact.group == example.group
        ]
        gold_start = len(preceding_writes)
        return Stream(
            writes=preceding_writes + gold_writes + subsequent_writes + distractor_writes,
            probes={index: self._create_probe(fact) for index, fact in fact_by_index.items()},
            gold_fact_indices=gold_fact_indices,
            gold_write_indices=range(gold_start, gold_start + len(gold_writes)),
            is_target=any(fact_by_index[index].role == "target" for index in gold_fact_indices),
            seed_salt=example.group if self.protocol.uses_max_length_distractors else "",
            answer_ids_by_step=lambda step: (
                self._tokenise_answers(fact_by_index.values()) if step == 0 else []
            ),
        )

    def _create_initial_writes(self, passages: Sequence[str]) -> list[tuple[int, TokenIds]]:
        """Return the writes of `passages` at step 0, which are never truncated."""
        return [
            (0, token_ids)
            for passage in passages
            for token_ids in self._tokenise_passage(passage, truncate=False)
        ]

    def _tokenise_answers(self, facts: Iterable[Fact]) -> list[TokenIds]:
        """Tokenise each answer of `facts` with and without a leading space."""
        return [
            self._tokenise_cached(prefix + answer)
            for fact in facts
            for answer in fact.answers
            for prefix in (" ", "")
        ]

    def _tokenise_passage(self, passage: str, truncate: bool = True) -> list[TokenIds]:
        """Split `passage` evenly into writes of at most `max_write_tokens`.

        If `truncate` and `distractor_length` are set, return one truncated write instead.
        """
        token_ids = self._tokenise_cached(passage)
        if self.distractor_length and truncate:
            return [token_ids[: self.distractor_length]]
        write_count = -(-len(token_ids) // self.layout.max_write_tokens)
        return [tuple(chunk.tolist()) for chunk in np.array_split(token_ids, write_count)]

    def _create_probe(self, fact: Fact) -> Probe:
        probe = replace(self.encoder.encode_fact(fact), match_rule=self.protocol.scoring_rule)
        if self.protocol.templates:
            return replace(probe, max_new_tokens=DEFAULT_MAX_NEW_TOKENS)
        return probe


def _sample_passages(passages: Sequence[Passage]) -> Sequence[Passage]:
    """Return an evenly spaced sample of at most `_MAX_LENGTH_SAMPLE_SIZE` passages."""
    return passages[:: 1 + len(passages) // _MAX_LENGTH_SAMPLE_SIZE]
