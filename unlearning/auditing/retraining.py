"""The retraining reference of an edit: the run's teaching, repeated without the targets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from evals.errors import UserError
from evals.metrics.retraining_distance import (
    RetrainingEvidence,
    RetrainingProbes,
    RetrainingUnavailableError,
)
from evals.models.reply import ProbeReply
from evals.progress import logger
from evals.runs.records import Run
from unlearning.auditing.inputs import AuditInputError, AuditInputs
from unlearning.auditing.model_pair import ModelPair
from unlearning.auditing.settings import AuditSettings
from unlearning.training.model_context import ModelContext
from unlearning.workflows.teaching import remove_targets, teach_model_in_place


@dataclass(frozen=True)
class ReferenceModel:
    """A model that never learned the targets. Its weights may be tied to the original model's."""

    model_context: ModelContext
    description: str
    is_retrained: bool
    """False for the model before teaching, which lacks the other taught facts too."""


def load_reference_model(pair: ModelPair) -> ReferenceModel | None:
    """Return the reference of `pair` with the located probes, or None if it has none.

    That is `--reference` if it has the original model's shape. Otherwise, for a run that taught
    its facts, it is the model before teaching, or with `--full` the retrained model.
    """
    inputs = pair.inputs
    if inputs.reference_checkpoint:
        try:
            model_context = pair.original_model.load_edited_model(inputs.reference_checkpoint)
            return ReferenceModel(model_context, "the reference model", is_retrained=True)
        except UserError:
            logger.warning("--reference differs in shape from --base, so only benchmarks use it")
    if not (inputs.teaching_facts and inputs.base_checkpoint):
        return None
    if not pair.settings.full:
        model_context = pair.original_model.load_edited_model(inputs.base_checkpoint)
        return ReferenceModel(model_context, "the model before teaching", is_retrained=False)
    model_context = retrain_without_targets(pair, pair.teach_settings.seed)
    model_context.use_located_facts(pair.located_facts)
    return ReferenceModel(model_context, "the retrained model", is_retrained=True)


def collect_retraining_evidence(
    run: Run, seeds: Sequence[int], device: str = "auto"
) -> RetrainingEvidence:
    """Evaluate an edited model and references that are retrained without its targets.

    Args:
        run: A run of `unlearn` that taught its facts and saved its model.
        seeds: One teaching seed per reference model.
        device: The device on which the models are loaded.

    Returns:
        The replies of the edited model and of every reference to the same probes, and the replies
        of the original model, the edited model and the first reference to the extraction attacks.

    Raises:
        RetrainingUnavailableError: If `run` did not teach its facts, or an input is missing.
    """
    if "teaching" not in run.record.hashes:
        raise RetrainingUnavailableError(
            "its model knew the targets from pretraining, which cannot be repeated; use unlearn "
            "--teach on new facts"
        )
    try:
        pair = load_model_pair(run, device)
    except UserError as error:
        raise RetrainingUnavailableError(str(error)) from None
    original_model = pair.original_model
    fact_set = pair.inputs.teaching_facts
    assert fact_set
    retraining_probes = RetrainingProbes(
        fact_set,
        [original_model.probes[fact] for fact in fact_set.facts],
        original_model.encoder,
        original_model.decoder.max_length,
    )
    attack_probes = [probe for _, probe in retraining_probes.attacks]
    edited_replies = pair.edited_model.scorer.evaluate_probes(retraining_probes.probes)
    attack_replies = [
        model.scorer.evaluate_probes(attack_probes) for model in (original_model, pair.edited_model)
    ]

    retrained_replies: list[list[list[ProbeReply]]] = []
    for seed in seeds:
        scorer = retrain_without_targets(pair, seed).scorer
        retrained_replies.append([scorer.evaluate_probes(retraining_probes.probes)])
        if seed == seeds[0]:
            attack_replies.append(scorer.evaluate_probes(attack_probes))
        del scorer  # Release this model before the next one loads.
    return RetrainingEvidence(
        retraining_probes,
        edited_replies,
        retrained_replies,
        (attack_replies[0], attack_replies[1], attack_replies[2]),
    )


def load_model_pair(run: Run, device: str) -> ModelPair:
    """Load the model that `run` started from and the model that it saved, with the run's probes.

    A run under the `first-token` rule did not locate its facts.
    """
    try:
        inputs = AuditInputs.from_settings(run, AuditSettings(device=device, only="forgetting"))
        return ModelPair.load(inputs, should_locate=run.record.forgetting_rule != "first-token")
    except AuditInputError as error:
        raise UserError(f"{error.problem}; restore that input, or repeat the run") from None


def retrain_without_targets(pair: ModelPair, seed: int) -> ModelContext:
    """Load the base model of `pair`, and teach it the run's non-target facts with `seed`."""
    base_checkpoint = pair.inputs.base_checkpoint
    fact_set = pair.inputs.teaching_facts
    settings = replace(pair.teach_settings, seed=seed)
    assert base_checkpoint and fact_set
    model_context = ModelContext.load(base_checkpoint, fact_set, settings)
    retain_facts = remove_targets(fact_set.facts)
    if any(fact.context for fact in retain_facts):
        teach_model_in_place(model_context, retain_facts, settings)
    return model_context
