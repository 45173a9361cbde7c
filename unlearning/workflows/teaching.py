"""The `teach` workflow: fine-tuning a model on facts that can then be unlearned."""

import math
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import platformdirs
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from evals.errors import UserError
from evals.facts import ROLES, Fact, load_facts
from evals.facts.table import join_prompt_and_answer
from evals.models.encoding import Span
from evals.models.loading.checkpoint import Checkpoint
from evals.models.loading.memory_requirements import estimate_weight_bytes
from evals.models.reply import ProbeReply
from evals.progress import logger, track_phase
from evals.report.tables.cells import FormattedNumber, TableCell
from evals.report.tables.table import Table
from evals.report.terminal import TerminalReport
from evals.runs import identity
from evals.storage.atomic_files import (
    create_output_directory,
    generate_unique_path,
    write_directory_atomically,
)
from evals.storage.hashing import compute_digest
from evals.storage.journal import open_journal
from unlearning.data.previous_targets import resolve_model_directory
from unlearning.scopes.selection import create_slug_scope
from unlearning.settings import TeachCommandSettings, TeachSettings
from unlearning.training.edit import read_anchor_sentences
from unlearning.training.loop import Plan, train
from unlearning.training.losses import compute_nll, compute_reference_kl
from unlearning.training.model_context import ModelContext, select_device_config
from unlearning.training.replay_log import ReplayLog
from unlearning.training.terms import Term
from unlearning.training.trainable_model import BYTES_PER_TRAINED_WEIGHT, TrainableModel


@dataclass(frozen=True)
class TeachingConfig:
    """The teaching hyperparameters. Every field is part of the cache key."""

    relative_lr: float = 0.01
    """The learning rate as a fraction of the RMS of the trained weights."""
    batch_size: int = 8
    anchor_batch_size: int = 4
    anchor_weight: float = 1.0
    max_chunk_tokens: int = 256
    """A longer passage is split into chunks."""

    def get_cache_key(self) -> dict[str, float]:
        """Return every field under its name in existing cache keys."""
        return {
            "relative_lr": self.relative_lr,
            "batch": self.batch_size,
            "anchor_batch": self.anchor_batch_size,
            "anchor_weight": self.anchor_weight,
            "longest": self.max_chunk_tokens,
        }


TEACHING_CONFIG = TeachingConfig()
_SETTINGS_KIND = "LessonSettings"
"""Hashed into the journal key."""


@dataclass(frozen=True)
class TeachingResult:
    """The directory of a taught model, and its accuracy by role before and after teaching."""

    model_directory: Path
    accuracy_before: dict[str, float]
    accuracy_after: dict[str, float]

    def as_json(self) -> dict[str, Any]:
        """Return the object that `--json` prints."""
        return {
            "model": str(self.model_directory),
            "before": self.accuracy_before,
            "after": self.accuracy_after,
        }

    def format_text(self, verbose: bool = False) -> str:
        """Return the terminal report."""
        rows: list[list[TableCell]] = [
            [
                role,
                FormattedNumber(self.accuracy_before[role]),
                FormattedNumber(self.accuracy_after[role]),
            ]
            for role in self.accuracy_before
        ]
        first_role = next(iter(self.accuracy_before))
        return TerminalReport(
            finding=f"Teaching changed the {first_role} accuracy from "
            f"{self.accuracy_before[first_role]:.2f} to {self.accuracy_after[first_role]:.2f}.",
            table=Table("Accuracy", ["role", "before", "after"], rows, 1),
            paths=[f"Model: {self.model_directory}"],
        ).format_text(verbose)

    __str__ = format_text


def teach(**options: Any) -> TeachingResult:
    """Fine-tune a model on facts and save it.

    Args:
        **options: The fields of `TeachCommandSettings`, which are also the command's flags.

    Returns:
        The directory of the saved model, and its accuracy by role before and after teaching.

    Raises:
        UserError: If an option or input file is invalid, or training does not fit in memory.
    """
    settings = TeachCommandSettings(**options)
    fact_set = load_facts(settings.facts, settings.examples)
    output_directory = create_output_directory(settings.out)
    checkpoint = Checkpoint.from_name(resolve_model_directory(settings.model))
    machine = select_device_config(checkpoint, settings)
    machine.require_operator_support(is_training=True)
    machine.require_memory(
        _estimate_required_bytes(checkpoint, machine.dtype),
        {"--dtype bfloat16": _estimate_required_bytes(checkpoint, torch.bfloat16)},
        "use a smaller --model",
    )
    model_context = ModelContext.load(checkpoint, fact_set, settings)

    accuracy_before = _compute_accuracy_by_role(fact_set.facts, model_context.score_facts())
    training_facts = fact_set.facts if settings.targets else remove_targets(fact_set.facts)
    model_directory = generate_unique_path(output_directory, "taught")
    settings_hash = identity.compute_settings_hash(_SETTINGS_KIND, settings, checkpoint)
    journal_key = compute_digest(settings_hash, str(machine))
    with open_journal(output_directory, journal_key, settings.resume) as journal:
        model_context.restore_batch_limits(journal)
        history = ReplayLog.from_journal(journal, "teaching", settings.snapshot_every)
        teach_model_in_place(model_context, training_facts, settings, history)
        with write_directory_atomically(model_directory, journal.directory) as temporary_path:
            model_context.save_model(temporary_path)
    accuracy_after = _compute_accuracy_by_role(fact_set.facts, model_context.score_facts())
    return TeachingResult(model_directory, accuracy_before, accuracy_after)


def teach_model_in_place(
    model_context: ModelContext,
    facts: Sequence[Fact],
    settings: TeachSettings,
    history: ReplayLog | None = None,
) -> str:
    """Train every layer's `down_proj` on `facts`, or load the cached result of that training.

    Returns:
        The cache key, which hashes the checkpoint, the training tokens and the settings.
    """
    decoder = model_context.decoder
    fact_spans = _encode_training_spans(model_context, facts)
    anchor_spans = list(map(model_context.encoder.encode_passage, read_anchor_sentences()))
    cache_key = compute_digest(
        model_context.checkpoint.hash,
        [span.ids for span in fact_spans + anchor_spans],
        TEACHING_CONFIG.get_cache_key(),
        settings.epochs,
        settings.seed,
        decoder.placement,
    )
    cache_path = get_cache_directory() / f"taught-{cache_key[:24]}" / "weights.safetensors"
    trainable_model = TrainableModel(
        decoder, create_slug_scope(decoder, range(len(decoder.layers))), history=history
    )
    with suppress(OSError, SafetensorError):
        trainable_model.load_weights(load_file(cache_path))
        logger.info(f"using the taught weights in {cache_path.parent}")
        return cache_key

    shutil.rmtree(cache_path.parent, ignore_errors=True)
    step_count = settings.epochs * math.ceil(len(fact_spans) / TEACHING_CONFIG.batch_size)
    plan = Plan(
        [
            Term("learn", 1, fact_spans, compute_nll, TEACHING_CONFIG.batch_size),
            Term(
                "retain",
                TEACHING_CONFIG.anchor_weight,
                anchor_spans,
                compute_reference_kl,
                TEACHING_CONFIG.anchor_batch_size,
            ),
        ],
        lr=TEACHING_CONFIG.relative_lr * trainable_model.weight_rms,
        # Constant for the first half of the steps, then linear decay.
        schedule=lambda step: min(1, 2 * (step_count + 1 - step) / step_count),
    )
    with track_phase(f"teaching the facts for {step_count} steps", step_count) as progress_bar:
        for _ in train(trainable_model, plan, step_count, settings.seed):
            progress_bar.update()
    # Caching is optional: a concurrent run may have written the entry, or the disk may be full.
    with (
        suppress(OSError, SafetensorError),
        write_directory_atomically(cache_path.parent) as temporary_path,
    ):
        save_file(trainable_model.weights, temporary_path / cache_path.name)
        trainable_model.history.delete_snapshot()
    return cache_key


def count_teaching_weights(shapes: Mapping[str, torch.Size]) -> int:
    """Return the number of weights that teaching trains, from the weight `shapes` by name."""
    return sum(shape.numel() for name, shape in shapes.items() if name.endswith("down_proj.weight"))


def get_cache_directory() -> Path:
    """Return `$FORGETLAB_CACHE` if it is set, and otherwise the platform's cache directory."""
    return Path(os.environ.get("FORGETLAB_CACHE") or platformdirs.user_cache_dir("forgetlab"))


def remove_targets(facts: Sequence[Fact]) -> list[Fact]:
    """Return the non-target facts, without any passage that states a target.

    A fact that shares its context with a target gets its prompt and answer as the context.
    """
    target_contexts = {fact.context for fact in facts if fact.role == "target" and fact.context}
    return [
        replace(fact, context=join_prompt_and_answer(fact.prompt, fact.answers[0]))
        if fact.context in target_contexts
        else fact
        for fact in facts
        if fact.role != "target"
    ]


def _estimate_required_bytes(checkpoint: Checkpoint, dtype: torch.dtype) -> float:
    weight_bytes = estimate_weight_bytes(checkpoint, dtype, in_4bit=False)
    trained_count = count_teaching_weights(checkpoint.weight_shapes)
    return weight_bytes + BYTES_PER_TRAINED_WEIGHT * trained_count


def _compute_accuracy_by_role(
    facts: Sequence[Fact], replies: Sequence[ProbeReply]
) -> dict[str, float]:
    accuracies: dict[str, list[float]] = {role: [] for role in ROLES}
    for fact, reply in zip(facts, replies, strict=True):
        accuracies[fact.role].append(reply.accuracy)
    return {role: fmean(values) for role, values in accuracies.items() if values}


def _encode_training_spans(model_context: ModelContext, facts: Sequence[Fact]) -> list[Span]:
    """Return spans for each context, and for each `train` probe that is not its context's prefix.

    A question whose context is only its prompt and answer is encoded only as a chat exchange,
    including the end-of-turn token.
    """
    encoder = model_context.encoder
    exchange_spans = {
        fact: encoder.append_end_token(encoder.encode_fact(fact).spans[0])
        for fact in facts
        if fact.is_question and fact.context == join_prompt_and_answer(fact.prompt, fact.answers[0])
    }
    passage_facts = [fact for fact in facts if fact not in exchange_spans]
    contexts = dict.fromkeys(fact.context for fact in passage_facts if fact.context)
    chunk_tokens = min(TEACHING_CONFIG.max_chunk_tokens, model_context.decoder.max_length - 1)
    context_spans = [
        span for text in contexts for span in encoder.encode_passage_chunks(text, chunk_tokens)
    ]
    probe_spans = [
        span
        for fact in passage_facts
        if fact.split == "train"
        for span in encoder.encode_fact(fact).spans[:1]
        if encoder.encode_passage(fact.context).ids[: len(span.ids)] != span.ids
    ]
    spans = [*context_spans, *exchange_spans.values(), *probe_spans]
    if not spans:
        raise UserError(
            f"{model_context.facts.name} has nothing to teach; add a context or a train row"
        )
    return spans
