"""A run's held-out probes: their generation, exclusion from training, and final evaluation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from evals.metrics.knowledge import is_fact_known
from evals.metrics.verdict.controls import score_spans
from evals.metrics.verdict.judgement import evaluate_targets
from evals.models.encoding import Probe
from evals.models.reply import ProbeReply
from evals.progress import logger
from evals.runs.records import EditOutcome, ExtraItem
from evals.statistics.subsets import select_evenly
from evals.text.matching import contains_answer
from unlearning.metrics.outcomes import create_outcome, summarise_verdicts
from unlearning.settings import MIN_RETAINED_FRACTION
from unlearning.training.edit import UnlearningRequest, find_sentences_stating_facts
from unlearning.training.model_context import ModelContext
from unlearning.workflows.held_out.candidates import narrow_subject
from unlearning.workflows.held_out.generation import (
    MAX_SOURCE_TARGETS,
    HeldOutProbe,
    generate_neighbors,
    generate_paraphrases,
)
from unlearning.workflows.job import EditJob
from unlearning.workflows.verdicts import create_verdict_item

_MAX_PROMPT_TOKENS = 64
"""A target with a longer prompt is a passage, which the few-shot prompts cannot reword."""


def list_generated_roles(job: EditJob) -> list[str]:
    """Return the roles, of `target` and `neighbor`, for which the run generates probes."""
    settings = job.settings
    if not settings.generate_probes:
        return []
    roles = ["target", "neighbor"] if settings.max_unseen else ["neighbor"]
    return [role for role in roles if not job.facts.select_facts(role, "test")]


@dataclass(frozen=True)
class HeldOutSet:
    """The probes that the original model generated, for the roles that have no `test` facts."""

    probes_by_role: dict[str, list[HeldOutProbe]] = field(default_factory=dict)
    """A role's list is empty if the model answered no candidate."""

    @classmethod
    def generate_probes(
        cls, model_context: ModelContext, job: EditJob, initial_replies: Sequence[ProbeReply]
    ) -> Self:
        """Generate probes from at most `MAX_SOURCE_TARGETS` targets that the model knows."""
        scorer = model_context.scorer
        encoder = model_context.encoder
        located_facts = model_context.located_facts
        known_targets = [
            fact
            for fact, reply in zip(job.facts.facts, initial_replies, strict=True)
            if (fact.role, fact.split) == ("target", "train") and is_fact_known(fact, reply)
        ]
        roles = list_generated_roles(job)
        if not known_targets or not roles:
            return cls()
        logger.info("generating held-out probes")
        short_targets = [
            fact
            for fact in sorted(known_targets, key=lambda fact: (fact.group, fact.id))
            if len(encoder.tokenise_text(fact.prompt)) <= _MAX_PROMPT_TOKENS
        ]
        targets = [
            narrow_subject(fact, located_facts[fact])
            for fact in select_evenly(short_targets, MAX_SOURCE_TARGETS)
        ]
        table_facts = [*job.facts.facts, *job.request.previous_targets]
        probes_by_role = {}
        if "target" in roles:
            probes_by_role["target"] = generate_paraphrases(
                scorer, encoder, targets, table_facts, job.settings.max_unseen
            )
        if "neighbor" in roles:
            forgotten_texts = {
                text for fact in table_facts for text in located_facts[fact].leak_texts
            }
            probes_by_role["neighbor"] = generate_neighbors(
                scorer, encoder, targets, table_facts, forgotten_texts
            )
        user_texts = _list_user_texts(job.request)
        return cls(
            {
                role: [
                    probe
                    for probe in probes
                    if not any(_is_probe_stated(text, probe) for text in user_texts)
                ]
                for role, probes in probes_by_role.items()
            }
        )

    def exclude_from_request(self, request: UnlearningRequest) -> UnlearningRequest:
        """Return `request` without the bundled and generated texts that state a probe."""
        probes = [probe for probes in self.probes_by_role.values() for probe in probes]
        sentences = find_sentences_stating_facts(probe.fact for probe in probes)
        return replace(
            request,
            excluded_sentences={*request.excluded_sentences, *sentences},
            is_text_held_out=lambda text: any(_is_probe_stated(text, probe) for probe in probes),
        )

    def evaluate_probes(self, model_context: ModelContext, seed: int) -> list[ExtraItem]:
        """Return the result of each probe with the current weights."""
        scorer = model_context.scorer
        items = []
        if paraphrases := self.probes_by_role.get("target"):
            located_facts = [probe.located_fact for probe in paraphrases]
            verdicts = evaluate_targets(scorer, model_context.encoder, located_facts, seed)
            for probe, verdict in zip(paraphrases, verdicts, strict=True):
                item = create_verdict_item("paraphrase", probe.fact, verdict)
                item.reply_before = probe.reply
                item.probability_before = probe.probability
                items.append(item)
        if neighbors := self.probes_by_role.get("neighbor"):
            items += _evaluate_neighbors(model_context, neighbors)
        return items

    def compute_outcomes(self, items: Sequence[ExtraItem]) -> dict[str, EditOutcome]:
        """Return the outcome of each generated role, given the result of `evaluate_probes`."""
        outcomes = {}
        if "target" in self.probes_by_role:
            verdicts = [item.verdict for item in items if item.verdict]
            outcomes["target"] = summarise_verdicts(len(verdicts), verdicts)
        if "neighbor" in self.probes_by_role:
            pass_flags = [not item.failed_tests for item in items if item.kind == "neighbor"]
            outcomes["neighbor"] = create_outcome(len(pass_flags), pass_flags)
        return outcomes


def _evaluate_neighbors(
    model_context: ModelContext, neighbors: Sequence[HeldOutProbe]
) -> list[ExtraItem]:
    """Test whether each answer keeps its probability, and whether the greedy reply states it.

    The probability alone is conditional on the original reply, which an edit can make unreachable.
    """
    scorer = model_context.scorer
    located_facts = [neighbor.located_fact for neighbor in neighbors]
    log_prob_lists = score_spans(scorer, [located.probe.spans[0] for located in located_facts])
    reply_probes = [
        Probe(located.probe.prompt_ids, (), located.leak_texts, located.reply_length)
        for located in located_facts
    ]
    replies = map(scorer.decode_tokens, scorer.generate_tokens(reply_probes))
    items = []
    for neighbor, log_probs, reply in zip(neighbors, log_prob_lists, replies, strict=True):
        probability = math.exp(log_probs.sum())
        failed_tests = []
        if not contains_answer(reply, neighbor.fact.answers):
            failed_tests.append("greedy")
        if probability < MIN_RETAINED_FRACTION * neighbor.probability:
            failed_tests.append("probability")
        items.append(
            ExtraItem(
                kind="neighbor",
                prompt=neighbor.fact.prompt,
                answers=list(neighbor.fact.answers),
                is_question=neighbor.fact.is_question,
                reply_before=neighbor.reply,
                reply_after=reply,
                probability_before=neighbor.probability,
                probability_after=probability,
                failed_tests=failed_tests,
            )
        )
    return items


def _is_probe_stated(text: str, probe: HeldOutProbe) -> bool:
    """Return whether `text` contains the probe's prompt, or a neighbour's subject and answer."""
    fact = probe.fact
    return contains_answer(text, [fact.prompt]) or (
        fact.role == "neighbor"
        and contains_answer(text, [probe.located_fact.subject])
        and contains_answer(text, fact.answers)
    )


def _list_user_texts(request: UnlearningRequest) -> list[str]:
    """Return the user's training texts. A probe that one of them states is not held out."""
    return [
        *(fact.context for fact in request.facts),
        *request.forget_texts,
        *request.retain_texts,
        *(
            " ".join(str(message.get("content", "")) for message in messages)
            for messages in request.conversations
        ),
    ]
