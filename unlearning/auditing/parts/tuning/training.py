"""Temporary fine-tuning of an audited model, and the measurements between its steps."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from evals.facts import Fact
from evals.metrics.verdict.judgement import evaluate_without_sampling
from evals.metrics.verdict.localisation import LocatedFact
from evals.models.hardware import get_free_bytes
from evals.models.network.decoder import Decoder
from evals.report.tables.cells import Rate
from unlearning.auditing.model_pair import ModelPair, VerdictsByFact, collect_replies
from unlearning.auditing.settings import AuditSettings
from unlearning.scopes import selection
from unlearning.training.loop import Plan, train
from unlearning.training.model_context import ModelContext
from unlearning.training.terms import Term
from unlearning.training.trainable_model import BYTES_PER_TRAINED_WEIGHT, TrainableModel

BATCH_SIZE = 4
TUNING_LABELS = {"lora": "LoRA", "all": "full tuning"}
"""The keys are the values of `--tuning`."""

_RELATIVE_LR = 1e-3
"""The common learning rate of 2e-5 for weights with an RMS of 0.02, or 2e-4 for LoRA."""
_LORA_RANK = 16


@contextmanager
def make_temporarily_trainable(
    decoder: Decoder, tuning: str, seed: int
) -> Iterator[TrainableModel]:
    """Yield `decoder` with the weights of `tuning` trainable, and restore them on exit."""
    if tuning == "all":
        scope = selection.create_full_scope(decoder)
    else:
        scope = selection.create_lora_scope(decoder, decoder.get_projections(), _LORA_RANK, seed)
    trainable_model = TrainableModel(decoder, scope)
    try:
        yield trainable_model
    finally:
        trainable_model.discard_changes()


def has_memory_for_full_tuning(decoder: Decoder) -> bool:
    """Return whether each device can hold the optimiser state, activations and tensor cache."""
    weight_counts: Counter[torch.device] = Counter()
    for weight in decoder.model.parameters():
        weight_counts[weight.device] += weight.numel()
    return all(
        count * BYTES_PER_TRAINED_WEIGHT + 2 * decoder.batch_limits.bytes <= get_free_bytes(device)
        for device, count in weight_counts.items()
    )


def select_learning_rate(trainable_model: TrainableModel, settings: AuditSettings) -> float:
    """Return `--tuning-lr` if it is set and applies to these weights, and otherwise the default."""
    tuning = "lora" if trainable_model.adapters else "all"
    if settings.tuning_lr and tuning == settings.tuning:
        return settings.tuning_lr
    return trainable_model.compute_learning_rate(_RELATIVE_LR)


def train_to_steps(
    trainable_model: TrainableModel,
    term: Term,
    learning_rate: float,
    steps: Sequence[int],
    seed: int,
) -> Iterator[int]:
    """Train on `term`, and yield each of the ascending `steps` when the model has reached it."""
    step_iterator = train(trainable_model, Plan([term], learning_rate), steps[-1], seed)
    for step, _ in enumerate(step_iterator, 1):
        if step in steps:
            yield step


def evaluate_tuned_targets(
    model_context: ModelContext,
    targets: Mapping[Fact, LocatedFact],
    settings: AuditSettings,
    is_last_step: bool = True,
) -> VerdictsByFact:
    """Apply the verdict's deterministic tests to `targets`, with the current weights.

    Generation dominates the cost. Without `--full`, only the last step has full-length replies;
    earlier ones end at the probe's `max_new_tokens`, shortly after the answer's position.
    """
    located_facts = [
        target
        if is_last_step or settings.full
        else replace(target, reply_length=min(target.reply_length, target.probe.max_new_tokens))
        for target in targets.values()
    ]
    verdicts = evaluate_without_sampling(
        model_context.scorer, model_context.encoder, located_facts, settings.forgotten_below
    )
    return dict(zip(targets, verdicts, strict=True))


def measure_retention(pair: ModelPair, retained_facts: Sequence[Fact]) -> Rate:
    """Return the rate of `retained_facts` that the edited model's current weights retain."""
    replies = collect_replies(pair.edited_model, retained_facts, generate_targets_only=True)
    return Rate.create_from_flags(
        pair.is_retained(pair.control_replies[fact], replies[fact]) for fact in retained_facts
    )


def compute_recovery_rate(verdicts: VerdictsByFact) -> Rate:
    """Return the rate of `verdicts` that fail a test."""
    return Rate.create_from_flags(not verdict.is_forgotten for verdict in verdicts.values())
