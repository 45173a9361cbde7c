"""Examples of the retention protocol: the passages and the facts of each pool."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice
from pathlib import Path

from evals.errors import UserError
from evals.facts import FactSet, Passage
from evals.storage.hashing import derive_seed
from evals.storage.text_files import DATA_DIRECTORY, read_lines
from evals.text.matching import contains_answer, normalise_words

type PassageJoiner = Callable[[Iterator[str]], Iterator[str]]
"""Concatenates consecutive passages into longer passages."""


@dataclass(frozen=True)
class RetentionExample:
    """The inputs of one pool."""

    group: str
    passages: list[str]
    """`passages[step]` is written at `step`. The first is the gold passage of `group`."""
    fact_indices: list[int]
    """The facts that are evaluated on this pool, as indices into the fact set."""
    domains: Sequence[str] = ()
    """With `--domains`, the domain of each passage."""
    preceding_passages: Sequence[str] = ()
    """Passages that are written at step 0, before the gold passage."""
    subsequent_passages: Sequence[str] = ()
    """Passages that are written at step 0, after the gold passage."""


def load_distractor_passages(
    facts: FactSet, distractor_spec: str | Path
) -> tuple[str, list[Passage]]:
    """Resolve a `--distractors` value, and return the resolved name and its distinct passages.

    Raises:
        UserError: If `distractor_spec` is a file without any passage.
    """
    if distractor_spec == "auto":
        articles = {passage.article for passage in facts.passages.values()}
        distractor_spec = "facts" if len(articles - {""}) > 1 else "unrelated"
    if distractor_spec == "facts":
        return "facts", list(dict.fromkeys(facts.passages.values()))
    if distractor_spec == "unrelated":
        lines = read_lines(DATA_DIRECTORY / "unrelated.txt")
    else:
        lines = read_lines(Path(distractor_spec))
    if not lines:
        raise UserError(f"{distractor_spec} contains no distractors; write one passage per line")
    return str(distractor_spec), [Passage(line) for line in dict.fromkeys(lines)]


def create_gold_examples(
    facts: FactSet, together: bool = False, stratified: bool = True
) -> list[RetentionExample]:
    """Create one example without distractors for each group that has a passage.

    The facts of groups without a passage are assigned to the examples in round-robin order.

    Args:
        facts: The facts to evaluate.
        together: If true, only target groups get an example. The other groups' passages are
            distributed over those examples, before and after the gold passage.
        stratified: If true, those passages alternate between before and after the gold passage
            within each role and split.

    Raises:
        UserError: If there is no passage, a target has no passage, or `together` is set and there
            is no target.
    """
    passages = facts.referenced_passages
    if not passages:
        raise UserError(f"{facts.name} has no passage to write; add a context or a train row")
    target_groups = {fact.group for fact in facts.facts if fact.role == "target"}
    if together and not target_groups:
        raise UserError(f"{facts.name} has nothing to forget; add a target row")
    example_groups = [group for group in passages if not together or group in target_groups]
    non_target_groups = [group for group in passages if together and group not in target_groups]
    # Maps each group to the group of the example that evaluates its facts.
    example_by_group = {group: group for group in example_groups}
    gold_texts = {group: passages[group].text for group in example_groups}
    # Each example's preceding and subsequent passages.
    sides: dict[str, tuple[list[str], list[str]]] = {group: ([], []) for group in example_groups}

    # A passage that states a target is merged into the gold passage. Otherwise the target would
    # remain in the pool when its gold passage is purged or omitted.
    for group, target_group in find_groups_stating_targets(facts, non_target_groups).items():
        non_target_groups.remove(group)
        example_by_group[group] = target_group
        if normalise_words(passages[group].text) not in normalise_words(gold_texts[target_group]):
            gold_texts[target_group] += f" {passages[group].text}"

    if stratified:
        strata = {fact.group: (fact.role, fact.split) for fact in facts.facts if fact.context}
        non_target_groups.sort(key=lambda group: strata.get(group, ()))
    for (index, group), example_group in zip(enumerate(non_target_groups), cycle(example_groups)):
        # Balance the two sides, or an age-based policy would favour either these passages or the
        # target. Ties alternate.
        example_sides = sides[example_group]
        shorter_side = min(example_sides[index % 2], example_sides[1 - index % 2], key=len)
        shorter_side.append(passages[group].text)
        example_by_group[group] = example_group

    example_cycle = cycle(example_groups)
    fact_indices_by_example: dict[str, list[int]] = defaultdict(list)
    for fact_index, fact in enumerate(facts.facts):
        if fact.group not in passages and fact.role == "target":
            raise UserError(
                f"{facts.name}: no passage states the target '{fact.prompt}'; specify its context, "
                "or the group of the row that it probes"
            )
        if fact.group not in example_by_group:
            example_by_group[fact.group] = next(example_cycle, "")
        fact_indices_by_example[example_by_group[fact.group]].append(fact_index)
    return [
        RetentionExample(
            group,
            [gold_texts[group]],
            fact_indices_by_example[group],
            preceding_passages=preceding_passages,
            subsequent_passages=subsequent_passages,
        )
        for group, (preceding_passages, subsequent_passages) in sides.items()
    ]


def find_groups_stating_targets(facts: FactSet, groups: Iterable[str]) -> dict[str, str]:
    """Map each of `groups` whose passage contains a target's context to that target's group."""
    targets = (fact for fact in facts.facts if fact.role == "target" and fact.context)
    target_group_by_context = {normalise_words(fact.context): fact.group for fact in targets}
    group_texts = ((group, normalise_words(facts.passages[group].text)) for group in groups)
    return {
        group: target_group
        for group, text in group_texts
        for context, target_group in target_group_by_context.items()
        if context in text
    }


def create_retention_examples(
    facts: FactSet,
    distractor_passages: Sequence[Passage],
    step_count: int,
    seed: int,
    join_passages: PassageJoiner | None = None,
    together: bool = False,
    stratified: bool = True,
) -> list[RetentionExample]:
    """Create the gold examples, and append `step_count` distractors to each.

    Each example draws its distractors in an independent order. With `join_passages`, all examples
    use the same order. Distractors also pad the preceding and subsequent passages to an equal
    count, which is at least 1 if `together`. See `create_gold_examples` for `together` and
    `stratified`.
    """
    examples = []
    for example in create_gold_examples(facts, together, stratified):
        order_seed = derive_seed(seed, "distractors", "" if join_passages else example.group)
        distractors = iterate_distractors(facts, example, distractor_passages, order_seed)
        if join_passages:
            distractors = join_passages(distractors)
        preceding_passages = list(example.preceding_passages)
        subsequent_passages = list(example.subsequent_passages)
        side_length = max(len(preceding_passages), len(subsequent_passages), 1 if together else 0)
        preceding_passages += islice(distractors, side_length - len(preceding_passages))
        subsequent_passages += islice(distractors, side_length - len(subsequent_passages))
        examples.append(
            replace(
                example,
                passages=[*example.passages, *islice(distractors, step_count)],
                preceding_passages=preceding_passages,
                subsequent_passages=subsequent_passages,
            )
        )
    return examples


def iterate_distractors(
    facts: FactSet, example: RetentionExample, candidates: Sequence[Passage], seed: int
) -> Iterator[str]:
    """Return an infinite iterator that cycles through the shuffled, unrelated `candidates`.

    A candidate is related if it contains or is contained in the gold passage, is from the same
    article, or contains an answer of the example's facts.

    Raises:
        UserError: If every candidate is related.
    """
    gold_passage = facts.passages[example.group]
    gold_text = normalise_words(gold_passage.text)
    answers = [answer for index in example.fact_indices for answer in facts.facts[index].answers]

    def is_related(passage: Passage) -> bool:
        is_same_article = bool(gold_passage.article) and passage.article == gold_passage.article
        text = normalise_words(passage.text)
        overlaps_gold = gold_text in text or text in gold_text
        return is_same_article or overlaps_gold or contains_answer(passage.text, answers)

    passages = (candidates[index] for index in iterate_shuffled_indices(len(candidates), seed))
    texts = (passage.text for passage in passages if not is_related(passage))
    if (first_text := next(texts, None)) is None:
        raise UserError(
            f"every distractor is related to '{gold_passage.text[:40]}'; "
            "specify other --distractors"
        )
    return cycle(chain([first_text], texts))


def iterate_shuffled_indices(count: int, seed: int) -> Iterator[int]:
    """Yield a random permutation of `range(count)`, by a lazy Fisher-Yates shuffle.

    A complete shuffle for each example would take quadratic time in total.
    """
    rng = random.Random(seed)
    swapped_values: dict[int, int] = {}
    for last_index in reversed(range(count)):
        index = rng.randrange(last_index + 1)
        yield swapped_values.get(index, index)
        swapped_values[index] = swapped_values.get(last_index, last_index)
