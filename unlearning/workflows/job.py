"""The inputs of `unlearn`, read and validated before any weights are loaded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from evals.config.settings import DEFAULT_SUITE
from evals.errors import UserError
from evals.facts import Fact, FactSet, load_facts
from evals.facts.layouts import CHOICES
from evals.models.encoding import Encoder
from evals.models.loading.checkpoint import Checkpoint
from evals.storage.hashing import compute_digest
from evals.text.matching import normalise_words
from unlearning.data.documents import (
    create_cloze_facts,
    find_fact_word_ranges,
    read_conversations,
    read_passages,
    split_into_passages,
)
from unlearning.data.previous_targets import load_previous_targets, resolve_model_directory
from unlearning.metrics.health import read_held_out_texts
from unlearning.settings import UnlearnSettings
from unlearning.training.edit import UnlearningRequest, find_sentences_stating_facts

MAX_FACT_EVALUATIONS = 1200
"""The limit on facts times measured steps. Without `--at`, a larger run skips steps evenly."""

_MIN_MEASURED_STEPS = 4


@dataclass(frozen=True)
class EditJob:
    """The data to forget, retain and measure, and the checkpoint to edit."""

    settings: UnlearnSettings
    """The settings with the defaults of `facts` and `teach` resolved."""
    should_teach: bool
    facts: FactSet
    """The facts to measure, including the cloze facts derived from documents."""
    perplexity_texts: Sequence[str]
    checkpoint: Checkpoint
    request: UnlearningRequest
    hashes: dict[str, str]

    @classmethod
    def from_settings(cls, settings: UnlearnSettings) -> Self:
        """Read and validate the facts, the texts and the checkpoint's configuration."""
        forget_texts = read_passages(settings.forget_text)
        retain_texts = read_passages(settings.retain_text)
        _require_disjoint_texts(forget_texts, retain_texts)
        conversations = read_conversations(settings.retain_chat)
        perplexity_texts = read_passages(settings.perplexity_text) or read_held_out_texts()
        source = settings.facts or (None if forget_texts else DEFAULT_SUITE)
        should_teach = source == DEFAULT_SUITE if settings.teach is None else settings.teach
        resolved_settings = replace(settings, facts=source or "", teach=should_teach)

        source_set = load_facts(source, settings.examples) if source else None
        source_facts = source_set.facts if source_set else ()
        if source_set:
            forget_texts = forget_texts or split_into_passages(source_set.corpora.get("target", ()))
            if not retain_texts:
                excluded_texts = set(forget_texts)
                general_texts = split_into_passages(source_set.corpora.get("general", ()))
                retain_texts = [text for text in general_texts if text not in excluded_texts]
            if forget_texts and source_set.layout == CHOICES:
                # With a corpus to train on, multiple-choice questions are for evaluation only.
                source_facts = tuple(
                    replace(fact, split="test", context="") for fact in source_facts
                )
        fact_set = _add_cloze_facts(source_set, source_facts, forget_texts, retain_texts)
        if not fact_set.select_facts("target", "train"):
            raise UserError(
                f"{fact_set.name} has nothing to forget; add a target row with split 'train'"
            )

        checkpoint = Checkpoint.from_name(resolve_model_directory(settings.model))
        if conversations and not checkpoint.tokenizer.chat_template:
            raise UserError(f"{settings.model} has no chat template; use --retain-text instead")
        for messages in conversations:  # Report an invalid conversation before the weights load.
            Encoder(checkpoint.tokenizer).encode_conversation(messages)
        # A prompt in the current request, in any role, overrides a previous request.
        current_prompts = {
            normalise_words(fact.prompt) for fact in fact_set.facts if fact.split == "train"
        }
        previous_targets = [
            fact
            for fact in load_previous_targets(settings.earlier, checkpoint)
            if normalise_words(fact.prompt) not in current_prompts
        ]
        request = UnlearningRequest(
            [fact for fact in source_facts if fact.split == "train"],
            forget_texts,
            retain_texts,
            conversations,
            previous_targets,
            find_sentences_stating_facts(fact for fact in source_facts if fact.split == "test"),
        )
        texts = [forget_texts, retain_texts, conversations]
        hashes = {"texts": compute_digest(texts)} if any(texts) else {}
        return cls(
            resolved_settings, should_teach, fact_set, perplexity_texts, checkpoint, request, hashes
        )

    def select_measured_steps(self, last_step: int) -> set[int]:
        """Return the steps at which the facts are scored during training.

        `last_step` is excluded, because it is measured on the weights as they are saved.
        """
        if self.settings.at:
            return set(self.settings.list_measured_steps(last_step)[:-1])
        step_count = max(_MIN_MEASURED_STEPS, MAX_FACT_EVALUATIONS // len(self.facts.facts))
        return set(range(0, last_step, math.ceil(last_step / step_count)))


def _require_disjoint_texts(forget_texts: Sequence[str], retain_texts: Sequence[str]) -> None:
    """Reject a passage in both lists, unless it has no fact words (a heading, for example)."""
    shared_texts = set(filter(find_fact_word_ranges, forget_texts)) & set(retain_texts)
    if shared_texts:
        raise UserError(
            f"'{min(shared_texts)[:40]}' is in both --forget-text and --retain-text; "
            "remove it from one"
        )


def _add_cloze_facts(
    source_set: FactSet | None,
    source_facts: Sequence[Fact],
    forget_texts: Sequence[str],
    retain_texts: Sequence[str],
) -> FactSet:
    """Return `source_facts` and the texts' cloze facts, with the metadata of `source_set`."""
    cloze_facts = create_cloze_facts(forget_texts, "target")
    cloze_facts += create_cloze_facts(retain_texts, "general")
    if source_set and not cloze_facts:
        fact_set = source_set
    else:
        fact_set = FactSet.from_facts([*source_facts, *cloze_facts], "the texts")
    if not source_set:
        return fact_set
    return replace(
        fact_set,
        source=source_set.source,
        system_prompt=source_set.system_prompt,
        parsing_notes=source_set.parsing_notes,
    )
