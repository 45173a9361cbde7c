"""`qrou-guarded`: this project's default method, which needs no tuning. See docs/methods.md."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

from torch import Size

from evals.models.encoding import Probe, Span
from evals.progress import logger
from unlearning.methods.gradient_method import GradientMethod
from unlearning.methods.guarded.dataset import GuardedDataset, generate_dataset
from unlearning.methods.guarded.losses import GuardedLoss
from unlearning.methods.guarded.validation import GuardedValidator, select_layers_by_logit_lens
from unlearning.methods.method import ResourceEstimate
from unlearning.training.edit import Edit
from unlearning.training.loop import Plan, calibrate_learning_rate, train
from unlearning.training.terms import LossValues, Term
from unlearning.training.trainable_model import TrainableModel

_FIRST_STEP_NATS = 3.0
_ESTIMATED_GENERATED_TOKENS = 40_000
_QUANTISER_NAMES = ("int4-g32", "nf4")
_VALIDATION_INTERVAL_STEPS = 8
_DECAY_STEPS = 16
_MIN_FORGOTTEN_FRACTION = 0.9
_MIN_RETAINED_FRACTION = 0.98
_MIN_VALIDATION_SPANS = 16
# The constant-rate phase ends when the mean `push` loss, in nats, falls below these values.
_STOP_LOSS_IF_VALIDATED = 0.3
_STOP_LOSS = 0.15
_RETAIN_WEIGHT_GROWTH = 1.5
_RETAIN_MULTIPLIER_LIMIT = 4
"""The retain weights stop growing once their cumulative multiplier reaches this value."""
_TARGET_STEPS_PER_EPOCH = 16
"""For a large request, the batch size grows so that an epoch takes about this many steps."""


@dataclass(kw_only=True)
class GuardedQRou(GradientMethod):
    """Suppress the answers' first tokens in generated paraphrases; retain all else."""

    source = "This project"
    steps: int = 80
    scope: str = "focused"
    rank: int = 128
    batch: int = 24
    buffer: float = 4.5
    """The margin below the forgotten threshold, in nats."""
    drop: float = 6.0
    """The minimum decrease from a target's initial log-probability, in nats."""
    hold: float = 3.0
    """The initial weight of the retain terms."""
    rounding: bool = True
    """Whether to validate under INT4 and NF4, and to train there on any target that recovers."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_minimum(0, "buffer", "drop", "hold")

    def estimate_resources(self, shapes: Mapping[str, Size]) -> ResourceEstimate:
        return replace(
            super().estimate_resources(shapes),
            texts_per_step=4 * self.batch,
            setup_token_count=_ESTIMATED_GENERATED_TOKENS,
            needs_nf4=self.rounding,
        )

    def select_default_layers(self, edit: Edit) -> list[int]:
        return select_layers_by_logit_lens(edit, edit.target_spans)

    def run(self, edit: Edit) -> Iterator[LossValues]:
        logger.info("generating paraphrases of the targets, and anchor texts")
        dataset = generate_dataset(edit)
        forget_spans = dataset.forget_spans
        trainable_model = self.prepare_trainable_model(edit, forget_spans, dataset.anchor_spans)
        lr = self.lr or calibrate_learning_rate(trainable_model, forget_spans, _FIRST_STEP_NATS)
        return _GuardedTrainer(self, edit, dataset, trainable_model, lr).run_steps()


class _GuardedTrainer:
    """Runs the two phases of a `qrou-guarded` edit.

    The first uses a constant learning rate until the paraphrases are forgotten. The second decays
    it, in cycles, until no target recovers with or without quantisation.
    """

    def __init__(
        self,
        method: GuardedQRou,
        edit: Edit,
        dataset: GuardedDataset,
        trainable_model: TrainableModel,
        lr: float,
    ) -> None:
        self._edit = edit
        self._dataset = dataset
        self._base_lr = lr
        self._completed_steps = 0
        self._retain_multiplier = 1.0

        key_ids = [token_id for span in dataset.forget_spans for token_id in span.scored_ids]
        key_ids += dataset.key_by_subject_span.values()
        guarded_loss = GuardedLoss(edit, key_ids, method.buffer, method.drop)
        self._validator = GuardedValidator(edit, trainable_model, guarded_loss)

        batch_size = max(method.batch, len(dataset.forget_spans) // _TARGET_STEPS_PER_EPOCH)
        forget_terms, self._retain_terms = _create_terms(
            dataset, guarded_loss, method.hold, batch_size
        )
        if trainable_model.is_4bit:
            edit.notes.append("Validation used only the 4-bit backbone, not the saved weights.")
        quantisers = _QUANTISER_NAMES if method.rounding and not trainable_model.is_4bit else ()
        self._repair_terms = _create_repair_terms(
            trainable_model, quantisers, guarded_loss, batch_size
        )
        terms = [*forget_terms, *self._retain_terms, *self._repair_terms]
        self._plan = Plan(terms, lr, rule=method.create_gradient_rule(edit), betas=(0.8, 0.99))
        self._steps = train(trainable_model, self._plan, edit.steps, edit.seed)
        edit.resolved_parameters |= {"lr": lr, "wordings": len(dataset.forget_spans)}

    def run_steps(self) -> Iterator[LossValues]:
        yield from self._run_constant_phase()
        yield from self._run_decay_phase()
        self._validate_and_adjust_weights()  # Records the final validation metrics.

    def _run_constant_phase(self) -> Iterator[LossValues]:
        max_steps = self._edit.steps - min(_DECAY_STEPS, self._edit.steps // 3)
        while self._completed_steps < max_steps:
            step_count = min(_VALIDATION_INTERVAL_STEPS, max_steps - self._completed_steps)
            mean_forget_loss = 0.0
            for losses in self._run_schedule([1.0] * step_count):
                mean_forget_loss += losses["push"] / _VALIDATION_INTERVAL_STEPS
                yield losses
            is_validated = self._validate_and_adjust_weights()
            if mean_forget_loss < (_STOP_LOSS_IF_VALIDATED if is_validated else _STOP_LOSS):
                break

    def _run_decay_phase(self) -> Iterator[LossValues]:
        target_probes = self._dataset.target_probes
        has_failures = self._update_repair_terms(target_probes + self._dataset.chat_probes)
        peak_multiplier = 1.0
        while self._completed_steps < self._edit.steps:
            step_count = min(_DECAY_STEPS, self._edit.steps - self._completed_steps)
            yield from self._run_schedule(
                [peak_multiplier * (1 - step / step_count) for step in range(step_count)]
            )
            has_failures = self._update_repair_terms(target_probes)
            if not has_failures:
                break
            peak_multiplier = 0.5
        if has_failures:
            self._edit.notes.append(
                "The step limit was reached before every target was forgotten with a margin, "
                "with and without quantisation."
            )

    def _run_schedule(self, lr_multipliers: list[float]) -> Iterator[LossValues]:
        """Run one step at each multiple of the base learning rate."""
        for lr_multiplier in lr_multipliers:
            self._plan.lr = lr_multiplier * self._base_lr
            self._completed_steps += 1
            yield next(self._steps)

    def _validate_and_adjust_weights(self) -> bool:
        """Record the validation metrics, and increase the retain weights if retention is too low.

        Returns:
            Whether there are enough validation paraphrases, and enough of them are forgotten.
        """
        dataset = self._dataset
        forgotten_fraction, retained_fraction = self._edit.history.once(
            tuple[float | None, float | None],
            lambda: (
                self._validator.measure_forgotten_fraction(dataset.validation_forget_spans),
                self._validator.measure_retained_fraction(dataset.validation_anchor_spans),
            ),
        )
        span_count = len(dataset.validation_forget_spans)
        self._edit.resolved_parameters["validation"] = {
            "wordings": span_count,
            "forgotten": forgotten_fraction,
            "kept": retained_fraction,
        }
        if (
            retained_fraction is not None
            and retained_fraction < _MIN_RETAINED_FRACTION
            and self._retain_multiplier < _RETAIN_MULTIPLIER_LIMIT
        ):
            self._retain_multiplier *= _RETAIN_WEIGHT_GROWTH
            for term in self._retain_terms:
                term.weight *= _RETAIN_WEIGHT_GROWTH
        return (
            span_count >= _MIN_VALIDATION_SPANS
            and (forgotten_fraction or 0) >= _MIN_FORGOTTEN_FRACTION
        )

    def _update_repair_terms(self, probes: list[Probe]) -> bool:
        """Add to each repair term the spans that fail in its context; return whether any did."""
        has_failures = False
        for term in self._repair_terms:
            failing_spans = self._edit.history.once(
                list[Span], partial(self._find_failing_spans, term, probes)
            )
            has_failures |= bool(failing_spans)
            term.spans = list(dict.fromkeys([*term.spans, *failing_spans]))
        return has_failures

    def _find_failing_spans(self, term: Term, probes: list[Probe]) -> list[Span]:
        """Return the margin violations and leaks under `term.weight_context`.

        Under a quantiser, only the target probes are checked for leaks, whatever `probes` holds.
        """
        if term.weight_context is not nullcontext:
            probes = self._dataset.target_probes
        with term.weight_context():
            violations = self._validator.find_margin_violations(self._dataset.required_forget_spans)
            return violations + self._validator.find_leaks(probes)


def _create_terms(
    dataset: GuardedDataset, guarded_loss: GuardedLoss, retain_weight: float, batch_size: int
) -> tuple[list[Term], list[Term]]:
    """Return the forget terms and the retain terms.

    Terms with the same list of spans and batch size share a forward pass.
    """
    forget_spans = dataset.forget_spans
    subject_spans = list(dataset.key_by_subject_span)
    generic_spans = dataset.generic_anchor_spans
    text_batch_size = max(1, batch_size // 4)
    answer_batch_size = 2 * text_batch_size

    forget_loss = guarded_loss.compute_forget_loss
    subject_loss = partial(
        guarded_loss.compute_subject_forget_loss, key_by_span=dataset.key_by_subject_span
    )
    forget_terms = [
        Term("push", 1, forget_spans, forget_loss, batch_size, is_forget_loss=True),
        Term("throughout", 0.5, subject_spans, subject_loss, text_batch_size, is_forget_loss=True),
    ]

    non_key_drift = guarded_loss.compute_top_token_drift
    full_drift = partial(guarded_loss.compute_top_token_drift, include_keys=True)
    similar_token_drift = guarded_loss.compute_similar_token_drift
    key_drift = guarded_loss.compute_key_drift
    retain_terms = [
        Term("subject", retain_weight, subject_spans, non_key_drift, text_batch_size),
        Term("related", retain_weight, dataset.related_spans, non_key_drift, text_batch_size),
        Term("broad", retain_weight, generic_spans, full_drift, text_batch_size),
        Term("own", retain_weight, dataset.user_retain_spans, full_drift, text_batch_size),
        Term(
            "answers",
            retain_weight / 3,
            dataset.retain_answer_spans,
            guarded_loss.compute_answer_retain_loss,
            answer_batch_size,
            per_span=True,
        ),
        Term("alternatives", retain_weight / 2, forget_spans, non_key_drift, batch_size),
        Term("lookalikes", retain_weight / 4, forget_spans, similar_token_drift, batch_size),
        Term("contrast", retain_weight / 3, dataset.contrast_spans, full_drift, answer_batch_size),
        Term("unmoved", retain_weight / 10, generic_spans, key_drift, text_batch_size),
    ]
    return forget_terms, retain_terms


def _create_repair_terms(
    trainable_model: TrainableModel,
    quantisers: tuple[str, ...],
    guarded_loss: GuardedLoss,
    batch_size: int,
) -> list[Term]:
    """Return an initially empty forget term for the unquantised model and for each quantiser."""
    weight_contexts = {"unrounded": nullcontext} | {
        quantiser: partial(trainable_model.quantise_temporarily, quantiser)
        for quantiser in quantisers
    }
    return [
        Term(
            f"repair {name}",
            0.5,
            [],
            guarded_loss.compute_threshold_loss,
            batch_size,
            is_forget_loss=True,
            weight_context=weight_context,
        )
        for name, weight_context in weight_contexts.items()
    ]
