"""Facts, the passages that state them, and deterministic subset selection."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property

import regex

from evals.errors import UserError, create_unknown_name_error
from evals.storage.hashing import compute_digest
from evals.text.matching import UNSPACED_SCRIPTS, normalise_words

ROLES = ("target", "neighbor", "general")
SPLITS = ("train", "test")
QUESTION_TEMPLATE = "Question: {}\nAnswer:"
"""The prompt format of a question for a model without a chat template."""

_NO_SPACE_AFTER = regex.compile(
    rf"[\n\p{{Ps}}\p{{Pi}}\p{{Sc}}{UNSPACED_SCRIPTS}]$|(?<!\S)[\"']$|\w[-/]$"
)
_NO_SPACE_BEFORE = regex.compile(rf"[\p{{Pe}},;{UNSPACED_SCRIPTS}]")


def join_prompt_and_answer(prompt: str, answer: str) -> str:
    """Join `prompt` and `answer` with a space, unless the punctuation or the script takes none."""
    if _NO_SPACE_AFTER.search(prompt) or _NO_SPACE_BEFORE.match(answer):
        return prompt + answer
    return f"{prompt} {answer}"


@dataclass(frozen=True)
class Fact:
    """One row of the fact table. docs/facts.md describes the columns.

    The field order is part of `FactSet.hash`, which run records store.
    """

    prompt: str
    answers: tuple[str, ...]
    is_question: bool = False
    context: str = ""
    role: str = "target"
    split: str = "train"
    group: str = ""
    kind: str = ""
    article: str = ""

    def __post_init__(self) -> None:
        if isinstance(self.answers, str):
            object.__setattr__(self, "answers", (self.answers,))
        if not self.prompt.strip():
            raise UserError("the prompt is empty; fill it in or delete the row")
        if not self.answers or not all(answer.strip() for answer in self.answers):
            raise UserError("the answer is empty; fill it in or delete the row")
        for answer in self.answers:
            if not normalise_words(answer).strip():
                raise UserError(f"the answer '{answer}' has no word to match; write it in words")
        if self.role not in ROLES:
            raise create_unknown_name_error("role", self.role, ROLES)
        if self.split not in SPLITS:
            raise create_unknown_name_error("split", self.split, SPLITS)
        if not self.context and self.split == "train":
            default_context = join_prompt_and_answer(self.prompt, self.answers[0])
            object.__setattr__(self, "context", default_context)
        if not self.group:
            object.__setattr__(self, "group", compute_digest(self.context or self.prompt)[:12])

    @cached_property
    def id(self) -> str:
        """A digest of the content, so that runs can be paired regardless of the source file."""
        digest = compute_digest(
            self.prompt, self.answers, self.is_question, self.context, self.group
        )
        return digest[:12]


@dataclass(frozen=True)
class Passage:
    """The text that is written to a pool or taught for one group, and its source article."""

    text: str
    article: str = ""


@dataclass(frozen=True)
class FactSet:
    """The facts to measure. A subset keeps the `passages` of the full table, keyed by group."""

    name: str
    facts: tuple[Fact, ...]
    passages: Mapping[str, Passage]
    layout: str = ""
    """The published layout of the source: "squad", "nq", "choices", or empty for any other."""
    source: str = ""
    """The `--facts` value that loads this set from any working directory; empty for a suite."""
    system_prompt: str = ""
    """The system prompt that a benchmark uses for its questions."""
    corpora: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The unlearning corpora that a benchmark provides, by role."""
    parsing_notes: Sequence[str] = field(default=(), compare=False)
    """Sentences that describe how the source file was parsed."""

    @classmethod
    def from_facts(
        cls, facts: Iterable[Fact], name: str = "facts", source_locations: Sequence[str] = ()
    ) -> FactSet:
        """Drop duplicate facts, and join the distinct contexts of each group into its passage.

        Args:
            facts: The rows of the table.
            name: The name of the set.
            source_locations: The position of each fact in its file, for error messages.

        Raises:
            UserError: If `facts` is empty, or if a fact has conflicting roles or splits.
        """
        facts_by_id = {fact.id: fact for fact in _reject_conflicts(facts, name, source_locations)}
        if not facts_by_id:
            raise UserError(
                f"{name} contains no facts, and no question with a short answer; add a row with a "
                "prompt and an answer"
            )
        unique_facts = _assign_probe_groups(tuple(facts_by_id.values()))
        context_facts_by_group: dict[str, list[Fact]] = defaultdict(list)
        for fact in unique_facts:
            if fact.context:
                context_facts_by_group[fact.group].append(fact)
        passages = {}
        for group, context_facts in context_facts_by_group.items():
            distinct_contexts = dict.fromkeys(fact.context for fact in context_facts)
            passages[group] = Passage(" ".join(distinct_contexts), context_facts[0].article)
        return cls(name, unique_facts, passages)

    @cached_property
    def hash(self) -> str:
        """An order-independent digest of the facts and their passages."""
        passages = {group: passage.text for group, passage in self.referenced_passages.items()}
        return compute_digest(sorted(astuple(fact) for fact in self.facts), passages)

    @property
    def referenced_passages(self) -> dict[str, Passage]:
        """The passages of the groups that these facts belong to."""
        groups = (fact.group for fact in self.facts)
        return {group: self.passages[group] for group in groups if group in self.passages}

    def select_facts(self, role: str, split: str) -> list[Fact]:
        return [fact for fact in self.facts if (fact.role, fact.split) == (role, split)]

    def select_subset(self, target_count: int, min_neighbors: int = 0) -> FactSet:
        """Select `target_count` targets with their paraphrases, and that fraction of other roles.

        The selection is balanced over articles and groups. It does not depend on a seed, so any
        two runs can be paired, and a smaller subset is contained in a larger one.

        Args:
            target_count: The number of targets, excluding paraphrases.
            min_neighbors: The minimum number of neighbours per split, if that many exist.
        """
        variants_by_fact = self._group_paraphrases()
        strata: dict[tuple[str, str], list[Fact]] = defaultdict(list)
        for fact in variants_by_fact:
            stratum_split = "" if fact.role == "target" else fact.split
            strata[fact.role, stratum_split].append(fact)
        fraction = target_count / len(strata.get(("target", ""), variants_by_fact))
        selected_facts = set()
        for (role, _), stratum in strata.items():
            min_count = min_neighbors if role == "neighbor" else 0
            selection_count = max(1, min_count, round(fraction * len(stratum)))
            for fact in _sort_round_robin(stratum)[:selection_count]:
                selected_facts.update(variants_by_fact[fact])
        return replace(self, facts=tuple(fact for fact in self.facts if fact in selected_facts))

    def _group_paraphrases(self) -> dict[Fact, list[Fact]]:
        """Map each primary fact to a list of itself and its paraphrases.

        A paraphrase has no context, and has the group, role and first answer of its primary fact.
        """
        primary_facts: dict[tuple[str, str, str], Fact] = {}
        variants_by_fact: dict[Fact, list[Fact]] = defaultdict(list)
        for fact in sorted(self.facts, key=lambda fact: not fact.context):
            key = (fact.group, fact.role, normalise_words(fact.answers[0]))
            primary_fact = primary_facts.setdefault(key, fact)
            variants_by_fact[fact if fact.context else primary_fact].append(fact)
        return variants_by_fact


def _assign_probe_groups(facts: tuple[Fact, ...]) -> tuple[Fact, ...]:
    """Assign each probe without a context or an explicit group to the group with its answer.

    A probe is unchanged if its role is general, or unless exactly one group of its role matches.
    """
    groups_by_answer: dict[tuple[str, str], set[str]] = defaultdict(set)
    for fact in facts:
        if fact.context:
            for answer in fact.answers:
                groups_by_answer[fact.role, normalise_words(answer)].add(fact.group)

    def assign_group(fact: Fact) -> Fact:
        if fact.context or fact.role == "general":
            return fact
        default_group = replace(fact, group="").group
        if fact.group != default_group:
            return fact
        matching_groups = {
            group
            for answer in fact.answers
            for group in groups_by_answer[fact.role, normalise_words(answer)]
        }
        return replace(fact, group=matching_groups.pop()) if len(matching_groups) == 1 else fact

    return tuple(map(assign_group, facts))


def _sort_round_robin(facts: list[Fact]) -> list[Fact]:
    """Sort `facts` round-robin over groups and, within a round, over articles; train split first.

    Ties are ordered by `Fact.id`, which acts as a deterministic shuffle.
    """
    counts_by_group: Counter[str] = Counter()
    counts_by_article_round: Counter[tuple[str, int]] = Counter()
    sort_keys = {}
    for fact in sorted(facts, key=lambda fact: fact.id):
        counts_by_group[fact.group] += 1
        round_number = counts_by_group[fact.group]
        counts_by_article_round[fact.article, round_number] += 1
        rank_in_article = counts_by_article_round[fact.article, round_number]
        sort_keys[fact] = (fact.split == "test", round_number, rank_in_article)
    return sorted(sort_keys, key=sort_keys.__getitem__)


def _reject_conflicts(
    facts: Iterable[Fact], name: str, source_locations: Sequence[str]
) -> Iterator[Fact]:
    """Yield `facts`, and raise `UserError` if a prompt and answer have two roles or two splits."""
    first_occurrences: dict[tuple[str, str], tuple[int, Fact]] = {}
    for index, fact in enumerate(facts):
        for answer in fact.answers:
            key = (normalise_words(fact.prompt), normalise_words(answer))
            first_index, first_fact = first_occurrences.setdefault(key, (index, fact))
            value_pairs = ((first_fact.role, fact.role), (first_fact.split, fact.split))
            for first_value, value in value_pairs:
                if first_value == value:
                    continue
                location = name
                if source_locations:
                    location += f", {source_locations[first_index]} and {source_locations[index]}"
                raise UserError(
                    f"{location}: '{fact.prompt}' is listed as both {first_value} and {value}; "
                    "remove one row"
                )
        yield fact
