"""Objectives: forget losses that combine with any scope, gradient rule and active retention."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from torch import Tensor

from evals.config.registry import require_condition
from evals.models.encoding import Span
from unlearning.methods.gradient_method import GradientMethod
from unlearning.training.edit import Edit
from unlearning.training.loop import Plan, calibrate_learning_rate, train
from unlearning.training.losses import (
    compute_margin_loss,
    compute_nll,
    compute_reference_kl,
    compute_top_k_reference_kl,
)
from unlearning.training.outputs import Outputs
from unlearning.training.terms import LossFunction, LossValues, Term
from unlearning.training.trainable_model import TrainableModel

_PREVIOUS_TARGET_WEIGHT = 5
"""The weight of the margin loss on earlier requests' targets, relative to `forget`."""
_PREVIOUS_TARGET_MARGIN_NATS = 2


@dataclass(kw_only=True)
class Objective(GradientMethod):
    """Base class of methods defined by a forget loss. Subclasses implement `loss`."""

    per_span: ClassVar[bool] = False
    """Whether `loss` returns one value per span instead of one per token."""
    relative_lr: ClassVar[float] = 5e-4
    """The default learning rate divided by the weight RMS: the usual 1e-5 at an RMS of 0.02."""

    tokens: str = "answer"
    forget: float = 1.0
    retain: float = 0.0
    active: float = 0.0
    fine: float | None = None
    top_k: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_condition(
            self.tokens in ("answer", "fact"), f"tokens must be answer or fact, not '{self.tokens}'"
        )
        self.require_minimum(0, "forget", "retain", "active", "fine", "top_k")

    @abstractmethod
    def loss(self, outputs: Outputs) -> Tensor:
        """Return the loss to minimise on the targets: `[tokens]`, or `[spans]` with `per_span`."""

    @property
    def is_forget_only(self) -> bool:
        uses_anchors = self.rule == "gru" or self.scope == "focused" or self.layers == "activation"
        return not (self.retain or self.active or self.fine or uses_anchors)

    def run(self, edit: Edit) -> Iterator[LossValues]:
        trainable_model = self.prepare_trainable_model(
            edit, self.select_target_spans(edit), edit.anchor_spans
        )
        plan = self.create_training_plan(edit, trainable_model)
        edit.resolved_parameters["lr"] = plan.lr
        return self.steer(edit, plan, train(trainable_model, plan, edit.steps, edit.seed))

    def steer(self, edit: Edit, plan: Plan, steps: Iterator[LossValues]) -> Iterator[LossValues]:
        """Wrap `steps`. Override it to modify `plan` between steps, add metrics or stop early."""
        return steps

    def create_training_plan(self, edit: Edit, trainable_model: TrainableModel) -> Plan:
        """Return the terms, learning rate and gradient rule for `train`."""
        terms = [*self.forgetting(edit), *self.retaining(edit), *self._create_auxiliary_terms(edit)]
        if self.scope == "focused":  # The scale of its adapters is unrelated to the weight RMS.
            lr = self.lr or calibrate_learning_rate(
                trainable_model, self.select_target_spans(edit), first_step_nats=0.5
            )
        else:
            lr = self.lr or trainable_model.compute_learning_rate(self.relative_lr)
        return Plan(terms, lr, rule=self.create_gradient_rule(edit))

    def forgetting(self, edit: Edit) -> list[Term]:
        """Return the forget terms. The default is `loss` on the targets."""
        target_spans = self.select_target_spans(edit)
        return [self.create_forget_term("forget", self.forget, target_spans, self.loss)]

    def retaining(self, edit: Edit) -> list[Term]:
        """Return the retain terms. The default is the negative log-likelihood of the retain set."""
        return [Term("retain", self.retain, edit.retain_spans, compute_nll, self.batch)]

    def select_target_spans(self, edit: Edit) -> list[Span]:
        """Return the targets, scored on the positions that `tokens` selects."""
        if self.tokens == "answer":
            return edit.target_spans
        return [
            span.select_positions(span.fact_positions)
            for span in edit.target_spans
            if span.fact_positions
        ]

    def create_forget_term(
        self, name: str, weight: float, spans: Sequence[Span], loss: LossFunction
    ) -> Term:
        return Term(name, weight, spans, loss, self.batch, self.per_span, is_forget_loss=True)

    @property
    def anchor_divergence_loss(self) -> LossFunction:
        """KL from the reference model, restricted to its `top_k` tokens if `top_k` is nonzero."""
        if self.top_k:
            return partial(compute_top_k_reference_kl, top_k=self.top_k)
        return compute_reference_kl

    def _create_auxiliary_terms(self, edit: Edit) -> list[Term]:
        """Return the active retention terms, and the term that keeps earlier targets forgotten."""
        if self.active and not (edit.neighbor_spans or edit.same_work_spans):
            edit.notes.append("Active retention was skipped: there are no train neighbours.")
        same_work_weight = self.active if self.fine is None else self.fine
        previous_target_spans = [
            span.select_positions([span.key_position])
            for span in edit.encode_answers(edit.request.previous_targets)
        ]
        return [
            Term(
                "active", self.active, edit.neighbor_spans, self.anchor_divergence_loss, self.batch
            ),
            Term(
                "fine",
                same_work_weight,
                edit.same_work_spans,
                self.anchor_divergence_loss,
                self.batch,
            ),
            Term(
                "earlier",
                _PREVIOUS_TARGET_WEIGHT * self.forget,
                previous_target_spans,
                _compute_previous_target_loss,
                self.batch,
            ),
        ]


def _compute_previous_target_loss(outputs: Outputs) -> Tensor:
    return compute_margin_loss(outputs.log_odds, _PREVIOUS_TARGET_MARGIN_NATS)
