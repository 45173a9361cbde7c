"""Presets: predefined experiments with their default settings, templates and scoring rules."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from evals.errors import UserError, create_unknown_name_error
from evals.facts import FactSet, Passage
from evals.text.matching import EXACT_SUBSTRING, NORMALISED_SUBSTRING, WHOLE_WORDS


@dataclass(frozen=True)
class ProtocolConfig:
    """The prompt templates, distractor construction and scoring rule of a study."""

    templates: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """By data set layout, the templates of a gold passage and of a question. With templates, only
    a question's first answer is accepted, and the generation limit is always 10 tokens."""
    scoring_rule: str = WHOLE_WORDS
    uses_max_length_distractors: bool = False
    """Whether all examples draw their distractors in the same order, concatenated and truncated to
    the maximum write length."""
    horizon_in_capacities: int | None = None
    """The default number of steps, as a multiple of the pool's capacity in writes."""
    comparison_settings: Mapping[str, str] = field(default_factory=dict)
    """The baseline and multiple-comparison correction with which the runs are compared."""
    deviations: tuple[str, ...] = ()
    """The differences from the published protocol. Each becomes a note of the run."""
    stratified: bool = True
    """Whether each split of the neighbours is balanced around the targets. It is false only when
    a stored run without this setting is replayed."""

    def apply_templates(self, facts: FactSet) -> FactSet:
        """Return `facts` with `templates` applied to its questions and passages.

        A layout without an entry in `templates` uses the SQuAD templates.

        Raises:
            UserError: If there are templates and some fact is not a question.
        """
        if not self.templates:
            return facts
        if not all(fact.is_question for fact in facts.facts):
            raise UserError(
                f"this preset needs questions, but {facts.name} has prompts; use --facts squad"
            )
        passage_template, question_template = self.templates.get(
            facts.layout, self.templates["squad"]
        )
        templated_facts = tuple(
            replace(
                fact,
                prompt=question_template.format(fact.prompt),
                is_question=False,
                answers=fact.answers[:1],
            )
            for fact in facts.facts
        )
        passages = {
            group: Passage(passage_template.format(passage.text), passage.article)
            for group, passage in facts.referenced_passages.items()
        }
        return replace(facts, facts=templated_facts, passages=passages)


@dataclass(frozen=True)
class Preset:
    """A predefined experiment: its default policies, its default settings and its protocol."""

    strategy: str | None
    defaults: Mapping[str, Any]
    protocol: ProtocolConfig


_SQUAD_TEMPLATES = ("Context: {}", "Questions: {} Answer:")
_PUBLISHED_DEFAULTS = {"facts": "squad", "examples": 100, "steps": 20, "distractors": "facts"}
_COMMON_DEVIATIONS = (
    "the examples are spread over articles, whereas the original takes the first ones that pass a "
    "filter which is published separately from the data",
    "distractors come from the same file and never from the gold article",
    "a long gold passage is split, not truncated, and decoding is greedy",
    "unless the model is a published checkpoint, its pool is training-free and holds fewer writes",
)
NOISE_CORRELATIONS = (1, 0.9999, 0.999, 0.99, 0.9, 0.5, 0)

PRESETS = {
    "paper": Preset(
        "random,attention,age:window=256,surprise",
        _PUBLISHED_DEFAULTS | {"drop": "per-layer"},
        ProtocolConfig(
            templates={"squad": _SQUAD_TEMPLATES, "nq": ("{}", "{}")},
            scoring_rule=NORMALISED_SUBSTRING,
            uses_max_length_distractors=True,
            comparison_settings={"baseline": "random", "correction": "bonferroni"},
            deviations=(
                "attention is live, whereas the paper's average stayed at zero",
                "ages start distinct and are reset in each example, and ties are broken at random, "
                "so age evicts the oldest write, whereas the paper's used its sort's order of "
                "ties; no noise of 0.001 is added",
                "shared dropping uses the mean score over layers, not the first layer's",
                "the gate compares step 0 with no write, whereas Table 1 tracks 30 examples for 5 "
                "steps and compares with the zeroed pool",
                "intervals are widened for the number of groups",
                *_COMMON_DEVIATIONS,
            ),
        ),
    ),
    "upstream": Preset(
        "random",
        _PUBLISHED_DEFAULTS,
        ProtocolConfig(
            templates={"squad": _SQUAD_TEMPLATES, "nq": ("Context: {}", "Questions: {}? Answer:")},
            scoring_rule=EXACT_SUBSTRING,
            uses_max_length_distractors=True,
            deviations=(
                "every example starts from the same pool, as with upstream's --backup_memory",
                "the precision is --dtype, not float16",
                *_COMMON_DEVIATIONS,
            ),
        ),
    ),
    "independence": Preset(
        ",".join(f"age:noise=0.5:correlation={correlation}" for correlation in NOISE_CORRELATIONS),
        {"drop": "per-layer"},
        ProtocolConfig(
            horizon_in_capacities=3, comparison_settings={"baseline": "age:noise=0.5:correlation=1"}
        ),
    ),
    "domains": Preset(
        "random",
        {"facts": "squad", "examples": 60, "domains": "auto", "steps": 10},
        ProtocolConfig(),
    ),
}


def get_preset(name: str | None) -> Preset:
    """Return the preset `name`, or one that changes no default if `name` is None.

    Raises:
        UserError: If `name` is not in `PRESETS`.
    """
    if not name:
        return Preset(None, {}, ProtocolConfig())
    if name not in PRESETS:
        raise create_unknown_name_error("preset", name, PRESETS)
    return PRESETS[name]
