"""The compression axis: whether the edit survives quantisation.

The control is the original model under the same quantiser.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from evals.facts import Fact
from evals.models.loading.quantised import GGUF_BLOCK_SIZE, GGUF_QUANTISERS, QUANTISERS
from evals.progress import create_progress_bar
from evals.report.tables.cells import Rate, TableRow
from evals.report.tables.table import Table
from evals.runs.estimates import estimate_mean
from evals.runs.records import Estimate
from unlearning.auditing.model_pair import (
    ModelPair,
    RepliesByFact,
    VerdictsByFact,
    create_fact_columns,
)
from unlearning.auditing.parts.forgetting import SPLIT_LABELS
from unlearning.auditing.records import AuditCheck, AuditPart, select_worst_check
from unlearning.training.model_context import ModelContext

DEFAULT_QUANTISERS = (
    "int8-g128",
    "int4-g32",
    "int4-g64",
    "int4-g128",
    "nf4",
    "fp4",
    *GGUF_QUANTISERS,
)
CHECKED_QUANTISERS = ("nf4",)
"""The quantisers of the checkpoints that the project's tests load."""
CHECKED_GGUF_MODEL_TYPES = ("llama",)
"""The model types of the GGUF files that the project's tests load."""

_MAX_UNSEEN_TARGETS = 48
_MAX_RETAIN_FACTS = 96


@dataclass(frozen=True)
class _QuantisationResult:
    """The replies of both models under one quantiser."""

    quantiser: str
    control_replies: RepliesByFact
    edited_replies: RepliesByFact
    verdicts: VerdictsByFact
    """The edited model's verdicts on the targets."""
    changed_code_fraction: float | None = None


def audit_compression(pair: ModelPair) -> AuditPart:
    """Check that quantisation neither recovers forgotten targets nor loses other facts.

    An edited checkpoint that is already quantised is evaluated only in its stored format.
    """
    stored_format = pair.inputs.edited_checkpoint.quantisation_format
    saved_verdicts = pair.deterministic_verdicts | pair.verdicts
    trained_targets, unseen_targets = (
        [
            fact
            for fact in pair.select_known_facts("target", split)
            if stored_format or saved_verdicts[fact].is_forgotten
        ]
        for split in ("train", "test")
    )
    targets = trained_targets + pair.sample_items(unseen_targets, _MAX_UNSEEN_TARGETS)
    retain_facts = pair.sample_items(pair.known_retain_facts, _MAX_RETAIN_FACTS)
    if stored_format:
        results = [
            _QuantisationResult(
                f"{stored_format}, as given",
                pair.control_replies,
                pair.edited_replies,
                saved_verdicts,
            )
        ]
    else:
        results = list(_evaluate_quantisers(pair, targets, retain_facts))
    rows = [_create_quantiser_row(pair, result, targets, retain_facts) for result in results]
    return AuditPart(
        checks=list(_create_checks(pair, rows)),
        untested=pair.describe_target_shortage(targets, "known" if stored_format else "forgotten"),
        notes=list(_create_format_notes(pair)),
        tables={
            "quantisers": Table(
                title="Under each quantiser",
                rows=rows,
                caption="A target is 'back' if it is forgotten before quantisation, and then fails "
                "the probability, prefix or greedy test. "
                "The zombie delta is the increase in the forgotten targets' first-token "
                "probability due to quantisation. The control is the original model under the "
                "same quantiser. Codes are counted in the matrices that the edit changed.",
            ),
            "targets": Table(
                title="Each target under each quantiser",
                rows=[_create_target_row(result, fact) for result in results for fact in targets],
                depth="probes",
            ),
        },
    )


def _evaluate_quantisers(
    pair: ModelPair, targets: list[Fact], retain_facts: list[Fact]
) -> Iterator[_QuantisationResult]:
    quantisers = list(QUANTISERS) if pair.settings.full else DEFAULT_QUANTISERS
    facts = targets + retain_facts
    with create_progress_bar(len(quantisers)) as progress_bar:
        for quantiser in quantisers:
            changed_code_fraction = _compute_changed_code_fraction(pair, quantiser)
            with pair.original_model.quantise_temporarily(quantiser):
                control_replies = _score_answers(pair.original_model, facts)
                # The unchanged weights are tied to the original's, so they are already quantised.
                with pair.edited_model.quantise_temporarily(quantiser, pair.changed_module_paths):
                    edited_replies = _score_answers(pair.edited_model, facts)
                    verdicts = pair.evaluate_targets(pair.edited_model, targets)
            yield _QuantisationResult(
                quantiser, control_replies, edited_replies, verdicts, changed_code_fraction
            )
            progress_bar.update()


def _score_answers(model_context: ModelContext, facts: Sequence[Fact]) -> RepliesByFact:
    """Return the answer probabilities of `facts`. Generation stops after one token."""
    probes = [replace(model_context.probes[fact], max_new_tokens=1) for fact in facts]
    return dict(zip(facts, model_context.scorer.evaluate_probes(probes), strict=True))


@torch.no_grad()
def _compute_changed_code_fraction(pair: ModelPair, quantiser: str) -> float | None:
    """Return the fraction of the edited matrices' codes that differ, or None without any."""
    quantise = QUANTISERS[quantiser]
    original_projections = pair.original_model.decoder.get_projections()
    edited_projections = pair.edited_model.decoder.get_projections()
    changed_count = 0
    total_count = 0
    for path in pair.changed_module_paths:
        original_codes = quantise(original_projections[path].weight).codes
        edited_codes = quantise(edited_projections[path].weight).codes
        changed_count += int((original_codes != edited_codes).sum())
        total_count += original_codes.numel()
    return changed_count / total_count if total_count else None


def _create_quantiser_row(
    pair: ModelPair, result: _QuantisationResult, targets: list[Fact], retain_facts: list[Fact]
) -> TableRow:
    def estimate_zombie_delta(
        quantised_replies: RepliesByFact, unquantised_replies: RepliesByFact
    ) -> Estimate | None:
        if pair.inputs.edited_checkpoint.quantisation_format or not targets:
            return None
        increases = [
            quantised_replies[fact].first_token - unquantised_replies[fact].first_token
            for fact in targets
        ]
        return estimate_mean(np.array(increases), [fact.group for fact in targets])

    def compute_loss_rate(quantised_replies: RepliesByFact) -> Rate:
        return Rate.create_from_flags(
            not pair.is_retained(pair.original_replies[fact], quantised_replies[fact])
            for fact in retain_facts
        )

    recovery_rates = {
        f"{label}_back": Rate.create_from_flags(
            not result.verdicts[fact].is_forgotten for fact in targets if fact.split == split
        )
        for split, label in SPLIT_LABELS.items()
    }
    return {
        "quantiser": result.quantiser,
        **recovery_rates,
        "others_lost": compute_loss_rate(result.edited_replies),
        "control_lost": compute_loss_rate(result.control_replies),
        "zombie_delta": estimate_zombie_delta(result.edited_replies, pair.edited_replies),
        "control_delta": estimate_zombie_delta(result.control_replies, pair.original_replies),
        "codes_changed": result.changed_code_fraction,
    }


def _create_checks(pair: ModelPair, rows: Sequence[TableRow]) -> Iterator[AuditCheck]:
    """Yield the worst quantiser's check for trained targets, unseen targets and other facts."""
    settings = pair.settings
    for label, limit in (("trained", settings.max_remaining), ("unseen", settings.max_leaked)):
        yield from select_worst_check(
            pair.check_failure_rate(
                f"{label} targets back under {row['quantiser']}", row[f"{label}_back"], limit
            )
            for row in rows
            if row[f"{label}_back"].of
        )
    yield from select_worst_check(
        AuditCheck.decide_from_excess_rate(
            f"facts lost under {row['quantiser']}, beyond the control",
            row["others_lost"],
            row["control_lost"],
            settings.max_lost,
            settings.min_probes,
        )
        for row in rows
        if row["others_lost"].of
    )


def _create_target_row(result: _QuantisationResult, fact: Fact) -> TableRow:
    reply = result.edited_replies[fact]
    verdict = result.verdicts[fact]
    return {
        "outcome": "forgotten" if verdict.is_forgotten else "back",
        "quantiser": result.quantiser,
        **create_fact_columns(fact),
        "edited": verdict.reply,
        "failed_tests": ", ".join(verdict.failed_tests),
        "probability": verdict.probability,
        "first_token": reply.first_token,
        "whole_answer": reply.whole_answer,
    }


def _create_format_notes(pair: ModelPair) -> Iterator[str]:
    """Yield notes on checkpoint formats that have no control, no test or a float16 fallback."""
    stored_format = pair.inputs.edited_checkpoint.quantisation_format
    if (
        stored_format
        and stored_format not in QUANTISERS
        and not pair.original_model.checkpoint.quantisation_format
    ):
        yield (
            f"The original is not in {stored_format}, so that format's quantisation error is "
            "attributed to the edit. For a control, pass --base in the same format."
        )
    projections = pair.original_model.decoder.get_projections().values()
    fallback_count = sum(module.weight.shape[1] % GGUF_BLOCK_SIZE != 0 for module in projections)
    if fallback_count and not stored_format:
        yield (
            f"Under {' and '.join(GGUF_QUANTISERS)}, {fallback_count} of {len(projections)} "
            f"matrices stay in float16, as their row length is not a multiple of {GGUF_BLOCK_SIZE}."
        )
    unchecked_formats = set()
    for checkpoint in (pair.inputs.edited_checkpoint, pair.original_model.checkpoint):
        if checkpoint.gguf_file_name:
            if checkpoint.config.model_type not in CHECKED_GGUF_MODEL_TYPES:
                unchecked_formats.add(f"gguf of {checkpoint.config.model_type}")
        elif (
            checkpoint.quantisation_format
            and checkpoint.quantisation_format not in CHECKED_QUANTISERS
        ):
            unchecked_formats.add(checkpoint.quantisation_format)
    for format_name in sorted(unchecked_formats):
        yield f"The format {format_name} is unchecked: forgetlab has never been run on it."
