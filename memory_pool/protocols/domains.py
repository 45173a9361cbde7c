"""Domain streams: the gold passage is followed by one stage of distractors per other domain."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import islice

from evals.errors import UserError, create_unknown_name_error
from evals.facts import Fact, FactSet, Passage
from evals.storage.hashing import derive_seed
from memory_pool.protocols.examples import (
    PassageJoiner,
    RetentionExample,
    create_gold_examples,
    iterate_distractors,
)

MAX_DEFAULT_DOMAINS = 6
"""The number of largest domains that are selected when `--domains` lists no names."""

_DOMAIN_COLUMNS = ("article", "kind")


class DomainPartition:
    """A partition of a fact set's groups into domains.

    Args:
        fact_set: The complete fact set, before any subset is selected.
        domain_spec: `auto`, a column name (`article` or `kind`), or comma-separated domain names.
            `auto` uses `kind` if that column has several values, and `article` otherwise.

    Raises:
        UserError: If a domain name is unknown, or there are fewer than two domains.
    """

    def __init__(self, fact_set: FactSet, domain_spec: str) -> None:
        self.fact_set = fact_set
        domain_maps = {
            column: _map_groups_to_domains(fact_set, column) for column in _DOMAIN_COLUMNS
        }
        group_counts = {
            column: Counter(domain_by_group.values())
            for column, domain_by_group in domain_maps.items()
        }
        if domain_spec in ("auto", *_DOMAIN_COLUMNS):
            default_column = "kind" if len(group_counts["kind"]) > 1 else "article"
            column = default_column if domain_spec == "auto" else domain_spec
            self.names = [name for name, _ in group_counts[column].most_common(MAX_DEFAULT_DOMAINS)]
        else:
            self.names = list(dict.fromkeys(name.strip() for name in domain_spec.split(",")))
            column = "kind" if self.names[0] in group_counts["kind"] else "article"
            for name in self.names:
                if name not in group_counts[column]:
                    valid_names = ["auto", *_DOMAIN_COLUMNS, *islice(group_counts[column], 20)]
                    raise create_unknown_name_error("domain", name, valid_names)
        if len(self.names) < 2:
            raise UserError(
                f"{fact_set.name} has fewer than two domains; specify the kind or article column"
            )
        self.domain_by_group = {
            group: name for group, name in domain_maps[column].items() if name in self.names
        }

    def select_facts(self, example_count: int | None) -> FactSet:
        """Select about `example_count` targets, an equal number per domain, or all if None."""
        selected_facts: list[Fact] = []
        for name in self.names:
            domain_facts = tuple(
                fact for fact in self.fact_set.facts if self.domain_by_group.get(fact.group) == name
            )
            subset = replace(self.fact_set, facts=domain_facts)
            if example_count:
                subset = subset.select_subset(-(-example_count // len(self.names)))
            selected_facts += subset.facts
        return replace(self.fact_set, facts=tuple(selected_facts))

    @property
    def passages(self) -> list[Passage]:
        """The passages of all selected domains."""
        return [self.fact_set.passages[group] for group in self.domain_by_group]

    def compute_stage_boundaries(self, step_count: int) -> list[int]:
        """Return 0 and the last step of each stage, for about `step_count` steps in total."""
        stage_count = len(self.names) - 1
        stage_length = max(1, round(step_count / stage_count))
        return [stage * stage_length for stage in range(stage_count + 1)]

    def create_examples(
        self, facts: FactSet, stage_length: int, seed: int, join_passages: PassageJoiner
    ) -> list[RetentionExample]:
        """Create the gold examples, and append `stage_length` distractors per other domain.

        The order of the stages rotates between the examples of a domain, so that no interfering
        domain is confounded with the lag.
        """
        passages_by_domain: dict[str, list[Passage]] = defaultdict(list)
        for group, domain in self.domain_by_group.items():
            passages_by_domain[domain].append(self.fact_set.passages[group])
        examples = []
        example_counts: Counter[str] = Counter()
        for example in create_gold_examples(facts):
            gold_domain = self.domain_by_group[example.group]
            other_domains = [name for name in self.names if name != gold_domain]
            rotation = example_counts[gold_domain] % len(other_domains)
            example_counts[gold_domain] += 1
            passages = list(example.passages)
            domains = [gold_domain]
            for domain in other_domains[rotation:] + other_domains[:rotation]:
                order_seed = derive_seed(seed, "distractors", example.group, domain)
                distractors = iterate_distractors(
                    facts, example, passages_by_domain[domain], order_seed
                )
                passages += islice(join_passages(distractors), stage_length)
                domains += [domain] * stage_length
            examples.append(replace(example, passages=passages, domains=domains))
        return examples


def _map_groups_to_domains(fact_set: FactSet, column: str) -> dict[str, str]:
    """Map each group to the first non-empty `column` value among its facts with a context."""
    domain_by_group: dict[str, str] = {}
    for fact in fact_set.facts:
        if fact.context and (domain := getattr(fact, column)):
            domain_by_group.setdefault(fact.group, domain)
    return domain_by_group
