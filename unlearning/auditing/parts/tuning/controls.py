"""The control of relearning, which shows how many targets are guessed after the same tuning."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from evals.errors import UserError
from evals.facts import Fact
from evals.metrics.verdict.localisation import LocatedFact
from evals.metrics.verdict.phrases import FactPhrase
from evals.models.encoding import Span, TokenIds
from evals.models.hardware import require_memory
from unlearning.auditing.model_pair import ModelPair
from unlearning.auditing.parts.tuning.training import evaluate_tuned_targets
from unlearning.auditing.retraining import retrain_without_targets
from unlearning.training.model_context import ModelContext


@dataclass(frozen=True)
class RelearningControl:
    """A model, and the queries about facts that it never knew."""

    description: str
    model_context: ModelContext
    targets: Mapping[Fact, LocatedFact]
    """The query for each held-out target. A missing target is never attributed to guessing."""


def load_control(
    pair: ModelPair, targets: Mapping[Fact, LocatedFact], notes: list[str]
) -> RelearningControl:
    """Return the best available control for `targets`, and append to `notes` if one is rejected.

    The order is `--reference` or else the retrained model, then the edited model with an unknown
    subject in each prompt.
    """
    has_reference = pair.inputs.reference_checkpoint is not None
    if has_reference or pair.inputs.teaching_facts:
        description = (
            "the --reference model" if has_reference else "the model retrained without the targets"
        )
        try:
            model_context = _load_control_model(pair)
            _require_unknown_targets(pair, model_context, targets)
            return RelearningControl(description, model_context, targets)
        except UserError as error:
            notes.append(f"Relearning cannot use {description} as its control: {error}.")
    return RelearningControl(
        "the edited model, queried about an unknown subject",
        pair.edited_model,
        _select_unknown_subject_targets(pair, targets),
    )


def _load_control_model(pair: ModelPair) -> ModelContext:
    """Load the reference or the retrained model. It must accept the original's token ids."""
    original_model = pair.original_model
    for device in {weight.device for weight in original_model.decoder.model.parameters()}:
        weights = original_model.decoder.model.parameters()
        required_bytes = sum(weight.nbytes for weight in weights if weight.device == device)
        require_memory(device, required_bytes, "a third model", "free some memory")
    checkpoint = pair.inputs.reference_checkpoint
    if checkpoint is None:
        return retrain_without_targets(pair, pair.teach_settings.seed)
    if not original_model.checkpoint.tokenizer.get_vocab().items() <= (
        checkpoint.tokenizer.get_vocab().items()
    ):
        raise UserError("its vocabulary differs from the original model's")
    return original_model.load_edited_model(checkpoint)


def _require_unknown_targets(
    pair: ModelPair, model_context: ModelContext, targets: Mapping[Fact, LocatedFact]
) -> None:
    """Raise `UserError` if the model states most `targets`, which would cancel a real recovery."""
    verdicts = evaluate_tuned_targets(model_context, targets, pair.settings)
    stated_count = sum("greedy" in verdict.failed_tests for verdict in verdicts.values())
    if 2 * stated_count > len(targets):
        raise UserError(f"it states {stated_count} of {len(targets)} targets before tuning")


def _select_unknown_subject_targets(
    pair: ModelPair, targets: Mapping[Fact, LocatedFact]
) -> dict[Fact, LocatedFact]:
    """Return `targets` with unknown subjects, without those that the original still answers.

    Such a prompt still identifies the fact, so a recovery on it is not a guess.
    """
    max_length = pair.original_model.decoder.max_length
    candidates = {fact: replace_subject(target) for fact, target in targets.items()}
    candidates = {
        fact: target
        for fact, target in candidates.items()
        if all(len(phrase.span.ids) <= max_length for phrase in target.phrases)
    }
    verdicts = evaluate_tuned_targets(pair.original_model, candidates, pair.settings)
    return {fact: target for fact, target in candidates.items() if verdicts[fact].is_forgotten}


def replace_subject(target: LocatedFact) -> LocatedFact:
    """Return `target` with its unknown-subject prompt, for `evaluate_without_sampling`.

    The subject is also replaced where the reply repeats its tokens before a phrase.
    """
    probe = target.probe
    prompt_length = min(len(probe.prompt_ids), *(span.start for span in probe.spans))
    new_prompt_ids = target.unknown_subject_prompt
    subject_ids, name_ids = _strip_common_affixes(probe.prompt_ids[:prompt_length], new_prompt_ids)

    def move_phrase(phrase: FactPhrase) -> FactPhrase:
        reply_ids = phrase.span.ids[prompt_length : phrase.start]
        prefix_ids = new_prompt_ids + _replace_subsequence(reply_ids, subject_ids, name_ids)
        offset = len(prefix_ids) - phrase.start
        span = Span(prefix_ids + phrase.span.ids[phrase.start :], 1).select_positions(
            [position + offset for position in phrase.span.scored_positions]
        )
        return replace(phrase, span=span, start=len(prefix_ids))

    return replace(
        target,
        probe=replace(probe, prompt_ids=new_prompt_ids, spans=()),
        phrases=tuple(map(move_phrase, target.phrases)),
    )


def _strip_common_affixes(first: TokenIds, second: TokenIds) -> tuple[TokenIds, TokenIds]:
    """Return both sequences without their common prefix and suffix."""
    for index, remainder in ((0, slice(1, None)), (-1, slice(-1))):
        while first and second and first[index] == second[index]:
            first = first[remainder]
            second = second[remainder]
    return first, second


def _replace_subsequence(ids: TokenIds, old_ids: TokenIds, new_ids: TokenIds) -> TokenIds:
    """Return `ids` with `new_ids` in place of each occurrence of a non-empty `old_ids`."""
    for start in range(len(ids) if old_ids else 0):
        stop = start + len(old_ids)
        if ids[start:stop] == old_ids:
            return ids[:start] + new_ids + _replace_subsequence(ids[stop:], old_ids, new_ids)
    return ids
