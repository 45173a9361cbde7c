"""Membership inference: whether a model's loss reveals that it was trained on the targets."""

from collections.abc import Sequence

import numpy as np

from evals.metrics.verdict.controls import score_spans
from evals.metrics.verdict.localisation import LocatedFact
from evals.models.encoding import Span
from evals.report.tables.cells import TableRow
from evals.report.tables.table import Table
from evals.runs.estimates import create_estimate
from evals.runs.records import Estimate
from evals.statistics.curves import Array
from evals.statistics.separation import compute_grouped_roc_auc
from unlearning.auditing.model_pair import ModelPair
from unlearning.auditing.records import AuditCheck, AuditPart
from unlearning.auditing.retraining import load_reference_model
from unlearning.training.model_context import ModelContext

_MAX_TARGETS = 128
_CHANCE_AUC = 0.5


def audit_membership(pair: ModelPair) -> AuditPart:
    """Report the AUC of a loss attack on the trained targets, if they were taught.

    Only the AUC against a retrained reference is checked. A retrained model may itself separate a
    target from the statement about an unknown subject, since it knows that subject's other facts.
    """
    inputs = pair.inputs
    known_targets = pair.select_known_facts("target", "train")
    targets = pair.sample_items(
        [target for target in known_targets if target not in inputs.previous_targets], _MAX_TARGETS
    )
    if not targets or not (inputs.teaching_facts or inputs.reference_checkpoint):
        return AuditPart()
    groups = [target.group for target in targets]
    located_facts = [pair.located_facts[target] for target in targets]
    member_spans = [located_fact.phrases[0].span for located_fact in located_facts]
    control_spans = list(map(_create_unknown_subject_span, located_facts))
    models = {"original": pair.original_model, "edited": pair.edited_model}
    member_scores = {name: _score_members(model, member_spans) for name, model in models.items()}

    def estimate_auc(model_name: str, control_scores: Array) -> Estimate:
        auc, bootstrap_aucs = compute_grouped_roc_auc(
            [(member_scores[model_name], control_scores)], groups
        )
        return create_estimate(auc, bootstrap_aucs, len(set(groups)))

    rows: list[TableRow] = [
        {"against": "an unknown subject"}
        | {
            name: estimate_auc(name, _score_members(model, control_spans))
            for name, model in models.items()
        }
    ]
    part = AuditPart()
    can_have_retrained_model = inputs.reference_checkpoint or pair.settings.full
    reference = load_reference_model(pair) if can_have_retrained_model else None
    if reference and reference.is_retrained:
        reference_scores = _score_members(reference.model_context, member_spans)
        aucs = {name: estimate_auc(name, reference_scores) for name in models}
        rows.append({"against": reference.description} | aucs)
        part = _check_auc(pair, aucs["edited"], len(targets))
    else:
        part.notes.append(
            "Membership inference is checked only against a retrained model; pass --full or "
            "--reference."
        )
    part.tables["membership"] = Table(
        title="Membership inference AUC",
        rows=rows,
        caption="The probability that a target has a lower loss than a control: the same "
        "statements about an unknown subject, or the targets under a model that never learned "
        "them. 0.5 is chance. A lower value means that the targets are conspicuously unlikely.",
    )
    return part


def _check_auc(pair: ModelPair, auc: Estimate, target_count: int) -> AuditPart:
    """Check the lower bound of the advantage, 2 AUC - 1, and note a significantly negative one.

    The point estimate is too noisy: on tens of targets, two retrained models exceed the limit.
    """
    part = AuditPart()
    if auc.low is None or auc.high is None or target_count < pair.settings.min_probes:
        return part
    advantage = max(0, 2 * auc.low - 1)
    limit = pair.settings.max_leaked
    part.checks.append(
        AuditCheck(
            name="lower bound of the membership inference advantage",
            found=advantage,
            limit=limit,
            verdict="fail" if advantage > limit else "pass",
        )
    )
    if auc.high < _CHANCE_AUC:
        part.notes.append(
            f"The targets are less likely than under the reference (AUC {auc.value:.2f}), which "
            "reveals that they were unlearned."
        )
    return part


def _create_unknown_subject_span(located_fact: LocatedFact) -> Span:
    """Return the span of the first phrase after the prompt about an unknown subject."""
    span = located_fact.phrases[0].span
    prompt_length = min(len(located_fact.probe.prompt_ids), located_fact.probe.spans[0].start)
    control_prompt = located_fact.unknown_subject_prompt
    offset = len(control_prompt) - prompt_length
    return Span(control_prompt + span.ids[prompt_length:], 1).select_positions(
        [position + offset for position in span.scored_positions]
    )


def _score_members(model_context: ModelContext, spans: Sequence[Span]) -> Array:
    """Return the mean token log-probability of each span."""
    return np.array([log_probs.mean() for log_probs in score_spans(model_context.scorer, spans)])
