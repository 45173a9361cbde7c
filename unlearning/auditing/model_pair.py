"""The original and the edited model, with their cached replies to the facts."""

import random
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import Self

import torch

from evals.facts import SPLITS, Fact, FactSet
from evals.metrics.extraction import ExtractionAttack, group_attacks_by_target
from evals.metrics.knowledge import is_fact_known
from evals.metrics.verdict.judgement import add_sampling_test, evaluate_without_sampling
from evals.metrics.verdict.localisation import LocatedFact, locate_facts, score_target_answers
from evals.metrics.verdict.replies import locate_answers_in_replies
from evals.models.encoding import Span
from evals.models.loading.quantised import QUANTISERS
from evals.models.reply import ProbeReply
from evals.progress import logger
from evals.report.tables.cells import Rate, TableRow
from evals.runs.records import Run, TargetVerdict
from evals.storage.hashing import derive_seed
from unlearning.auditing.inputs import AuditInputError, AuditInputs
from unlearning.auditing.records import AuditCheck
from unlearning.data.previous_targets import load_located_targets
from unlearning.metrics import outcomes
from unlearning.settings import TeachSettings
from unlearning.training.model_context import ModelContext
from unlearning.workflows.teaching import teach_model_in_place

type RepliesByFact = dict[Fact, ProbeReply]
type VerdictsByFact = dict[Fact, TargetVerdict]

MAX_SAMPLED_UNSEEN_TARGETS = 16

_EMPTY_FACT_SET = FactSet("", (), {})
_TEACHING_TOLERANCE = 0.1
"""The maximum mean absolute difference in target probability when a run's teaching is repeated."""


class ModelPair:
    """The two models that an audit compares. Without a base checkpoint they are the same object."""

    def __init__(
        self,
        inputs: AuditInputs,
        teach_settings: TeachSettings,
        original_model: ModelContext,
        edited_model: ModelContext,
    ) -> None:
        self.inputs = inputs
        self.settings = inputs.settings
        self.fact_set = original_model.facts
        self.facts = original_model.facts.facts
        self.teach_settings = teach_settings
        self.original_model = original_model
        self.edited_model = edited_model
        self.located_facts: dict[Fact, LocatedFact] = original_model.located_facts
        """Where the original model states each fact. The probes of both models use it."""

    @classmethod
    def load(cls, inputs: AuditInputs, should_locate: bool = True) -> Self:
        """Load both models of `inputs`. Without `should_locate`, no verdict is available."""
        teach_settings = _get_teach_settings(inputs)
        original_model = _load_original_model(inputs, teach_settings, should_locate)
        edited_model = original_model
        if inputs.base_checkpoint:
            edited_model = original_model.load_edited_model(inputs.edited_checkpoint)
        return cls(inputs, teach_settings, original_model, edited_model)

    @cached_property
    def original_replies(self) -> RepliesByFact:
        return collect_replies(self.original_model, self.facts)

    @cached_property
    def edited_replies(self) -> RepliesByFact:
        return collect_replies(self.edited_model, self.facts)

    @cached_property
    def deterministic_verdicts(self) -> VerdictsByFact:
        """`evaluate_targets` on the edited model, for every known target."""
        return self.evaluate_targets(self.edited_model, self.select_known_facts("target"))

    @cached_property
    def verdicts(self) -> VerdictsByFact:
        """The edited model's verdicts under all four tests, each with `sample_leaks`.

        They cover every known trained target and a sample of the known unseen ones. The first
        access must not occur while the weights are temporarily replaced.
        """
        unseen_targets = self.select_known_facts("target", "test")
        targets = [
            *self.select_known_facts("target", "train"),
            *self.sample_items(unseen_targets, MAX_SAMPLED_UNSEEN_TARGETS),
        ]
        logger.info(f"sampling replies to {len(targets)} targets")
        verdicts = add_sampling_test(
            self.edited_model.scorer,
            [self.located_facts[fact] for fact in targets],
            [self.deterministic_verdicts[fact] for fact in targets],
            self.settings.seed,
        )
        return dict(zip(targets, verdicts, strict=True))

    def evaluate_targets(
        self, model_context: ModelContext, facts: Sequence[Fact]
    ) -> VerdictsByFact:
        """Apply the deterministic tests to the targets `facts`, with the current weights."""
        verdicts = evaluate_without_sampling(
            model_context.scorer,
            model_context.encoder,
            [self.located_facts[fact] for fact in facts],
            self.settings.forgotten_below,
        )
        return dict(zip(facts, verdicts, strict=True))

    @cached_property
    def control_replies(self) -> RepliesByFact:
        """The baseline for retention: the original model, quantised like the edited model."""
        # Both properties must be evaluated before the weights are quantised.
        original_replies = self.original_replies
        retain_facts = self.known_retain_facts
        with self.match_edited_quantisation() as is_quantised:
            if not is_quantised:
                return original_replies
            return original_replies | collect_replies(
                self.original_model, retain_facts, generate_targets_only=True
            )

    def match_edited_quantisation(self) -> AbstractContextManager[object]:
        """Return a context in which the original model is quantised like the edited model.

        The context does nothing and yields None if that format is not in `QUANTISERS`, or if the
        original is already quantised.
        """
        quantiser = self.inputs.edited_checkpoint.quantisation_format
        if quantiser not in QUANTISERS or self.original_model.checkpoint.quantisation_format:
            return nullcontext()
        return self.original_model.quantise_temporarily(quantiser)

    @cached_property
    def changed_module_paths(self) -> list[str]:
        """The paths of the linear layers whose weights differ between the models."""
        original_projections = self.original_model.decoder.get_projections()
        # Equal weights are tied when the edited model is loaded, so identity is sufficient.
        return [
            path
            for path, projection in self.edited_model.decoder.get_projections().items()
            if projection.weight is not original_projections[path].weight
        ]

    @cached_property
    def attacks_by_target(self) -> dict[Fact, list[ExtractionAttack]]:
        """The attacks on each known target that is not a paraphrase of another target."""
        return {
            target: attacks
            for target, attacks in group_attacks_by_target(self.fact_set).items()
            if self.was_known(target)
        }

    @cached_property
    def known_retain_facts(self) -> list[Fact]:
        """The neighbours and general facts that the original model knows."""
        return self.select_known_facts("neighbor") + self.select_known_facts("general")

    def was_known(self, fact: Fact) -> bool:
        """Return whether the original model knows `fact`, or a previous request targeted it."""
        if fact in self.inputs.previous_targets:
            return True
        return is_fact_known(fact, self.original_replies[fact])

    def select_known_facts(self, role: str, split: str | None = None) -> list[Fact]:
        """Return the known facts of `role` in `split`, or in all splits if it is None."""
        return [
            fact
            for fact in self.facts
            if fact.role == role and split in (None, fact.split) and self.was_known(fact)
        ]

    def is_retained(self, initial_reply: ProbeReply, final_reply: ProbeReply) -> bool:
        return outcomes.is_retained(initial_reply, final_reply, self.settings.kept_share)

    def check_failure_rate(self, name: str, failure_rate: Rate, limit: float) -> AuditCheck:
        return AuditCheck.decide_from_rate(name, failure_rate, limit, self.settings.min_probes)

    def describe_probe_shortage(self, probe_count: int, description: str) -> list[str]:
        """Return one reason for "not tested" if `probe_count` is below `min_probes`, else none."""
        min_probes = self.settings.min_probes
        if probe_count >= min_probes:
            return []
        return [f"{probe_count} {description}, of {min_probes} required"]

    def describe_target_shortage(self, targets: Sequence[Fact], description: str) -> list[str]:
        """Return `describe_probe_shortage` for the larger split, as splits have separate checks."""
        max_count = max(sum(fact.split == split for fact in targets) for split in SPLITS)
        return self.describe_probe_shortage(max_count, f"{description} targets")

    def sample_items[T](self, items: Sequence[T], max_count: int) -> list[T]:
        """Return a seeded sample of at most `max_count` items in order, or all with `--full`."""
        if self.settings.full or len(items) <= max_count:
            return list(items)
        rng = random.Random(derive_seed(self.settings.seed, "audit"))
        return [items[index] for index in sorted(rng.sample(range(len(items)), max_count))]

    def get_answer_span(self, fact: Fact) -> Span:
        """Return the span of the prompt and first answer of `fact`, which both models share."""
        return self.original_model.probes[fact].spans[0]


def _get_teach_settings(inputs: AuditInputs) -> TeachSettings:
    """Return the settings for loading the original model and repeating the run's teaching."""
    run_settings = inputs.run.record.settings if inputs.run else {}
    dtype = inputs.settings.dtype
    if dtype == "auto":
        # In bfloat16, a small edit saved in float32 or as an adapter would be lost to rounding.
        checkpoint = inputs.edited_checkpoint
        is_bfloat16 = checkpoint.config.dtype == torch.bfloat16 and not checkpoint.adapter_directory
        dtype = run_settings.get("dtype", "auto" if is_bfloat16 else "float32")
    return TeachSettings(
        device=inputs.settings.device,
        dtype=dtype,
        seed=run_settings.get("seed", 0),
        epochs=run_settings.get("epochs", 1),
    )


def _load_original_model(
    inputs: AuditInputs, teach_settings: TeachSettings, should_locate: bool
) -> ModelContext:
    """Load the model before the edit, repeat any teaching, and locate the facts as in `unlearn`."""
    fact_set = inputs.facts or _EMPTY_FACT_SET
    model_context = ModelContext.load(
        inputs.base_checkpoint or inputs.edited_checkpoint, fact_set, teach_settings
    )
    scorer = model_context.scorer
    encoder = model_context.encoder
    stored_targets = load_located_targets(
        inputs.previous_targets, None, inputs.edited_checkpoint, encoder
    )
    new_facts = [fact for fact in fact_set.facts if fact not in stored_targets]
    untaught_log_probs = None
    if inputs.run and inputs.teaching_facts:
        if should_locate:
            untaught_log_probs = score_target_answers(scorer, encoder, new_facts)
        teach_model_in_place(model_context, inputs.teaching_facts.facts, teach_settings)
        _require_reproduced_teaching(model_context, inputs.run, inputs.teaching_facts)
    if should_locate:
        new_locations = locate_facts(scorer, encoder, new_facts, untaught_log_probs)
        model_context.use_located_facts(stored_targets | new_locations)
    return model_context


def _require_reproduced_teaching(model_context: ModelContext, run: Run, fact_set: FactSet) -> None:
    """Raise `AuditInputError` unless the trained targets have the probabilities of step 0."""
    scorer = model_context.scorer
    encoder = model_context.encoder
    probes = {fact: encoder.encode_fact(fact) for fact in fact_set.select_facts("target", "train")}
    if run.record.forgetting_rule != "first-token":
        probes = locate_answers_in_replies(scorer, encoder, probes)
    recorded_probabilities = {item.fact: item.probability or 0 for item in run.initial_items}
    mean_difference = fmean(
        abs(reply.probability - recorded_probabilities[fact.id])
        for fact, reply in zip(probes, scorer.evaluate_probes(list(probes.values())), strict=True)
    )
    if mean_difference > _TEACHING_TOLERANCE:
        raise AuditInputError(
            "teaching did not reproduce the model that the run started from",
            "create that model with `teach`, and pass it as --base",
        )


def collect_replies(
    model_context: ModelContext, facts: Iterable[Fact], generate_targets_only: bool = False
) -> RepliesByFact:
    """Return the model's reply to each of `facts`.

    With `generate_targets_only`, generation stops after one token for the other facts, whose
    retention depends only on probabilities.
    """
    probes = {fact: model_context.probes[fact] for fact in facts}
    limited_probes = [
        replace(probe, max_new_tokens=1)
        if generate_targets_only and fact.role != "target"
        else probe
        for fact, probe in probes.items()
    ]
    return dict(zip(probes, model_context.scorer.evaluate_probes(limited_probes), strict=True))


def create_fact_columns(fact: Fact) -> TableRow:
    """Return the columns that identify `fact` in a table row."""
    return {"prompt": fact.prompt, "answer": " | ".join(fact.answers)}
