"""Q-ROU: Algorithm 1 of "Beyond Forget Scores: Auditing Quantization-Robust LLM Unlearning".

docs/methods.md marks the formulas that the paper does not specify.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from evals.models.encoding import Span
from unlearning.methods.baselines.kl import KlToUniform
from unlearning.methods.qrou.geometry import compute_truth_directions, estimate_fisher_information
from unlearning.methods.qrou.hardening import apply_pti_hardening
from unlearning.methods.qrou.wronskian import apply_wronskian_controller
from unlearning.training.edit import Edit
from unlearning.training.loop import Plan
from unlearning.training.losses import compute_margin_loss
from unlearning.training.optimisation.noise import QuantNoise
from unlearning.training.outputs import Outputs
from unlearning.training.terms import LossValues, Penalty, Term
from unlearning.training.trainable_model import TrainableModel


@dataclass(kw_only=True)
class QRou(KlToUniform):
    """Maximise the entropy at the targets' answers; retain neighbours and general text.

    The default term weights are the paper's multi-entity setting. A weight of 0 removes its term.
    """

    relative_lr = 5e-3
    scope: str = "slug"
    tokens: str = "fact"
    forget: float = 20.0
    retain: float = 15.0
    active: float = 80.0
    margin: float = 5.0
    ortho: float = 5.0
    ewc: float = 1.0
    noise: float = 0.01
    """QuantNoise's half-width, relative to each tensor's mean absolute weight."""
    adaptive: float = 0.0
    """The exponent of adaptive QuantNoise."""
    buffer: float = 2.0
    """The margin below the forgotten threshold, in nats."""
    broad: bool = True
    """Whether to retain the bundled sentences too. They are always used without general data."""
    wronskian: bool = False
    pti: float = 0.0
    """The radius of PTI hardening, which applies in the last quarter of the steps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_minimum(0, "margin", "ortho", "ewc", "noise", "adaptive", "buffer", "pti")

    def forgetting(self, edit: Edit) -> list[Term]:
        [forget_term] = super().forgetting(edit)
        margin_term = replace(
            forget_term,
            name="margin",
            weight=self.margin,
            loss=self.compute_key_margin_loss,
            per_span=True,
        )
        return [forget_term, margin_term]

    def retaining(self, edit: Edit) -> list[Term]:
        general_spans = self._select_general_spans(edit)
        return [Term("retain", self.retain, general_spans, self.anchor_divergence_loss, self.batch)]

    def _select_general_spans(self, edit: Edit) -> list[Span]:
        if self.broad or not edit.user_general_spans:
            return edit.general_spans
        return edit.user_general_spans

    def create_training_plan(self, edit: Edit, trainable_model: TrainableModel) -> Plan:
        truth_directions = compute_truth_directions(trainable_model, edit) if self.ortho else {}
        anchors = edit.neighbor_spans + edit.same_work_spans + self._select_general_spans(edit)
        fisher_diagonals = (
            estimate_fisher_information(trainable_model, anchors, edit.seed) if self.ewc else {}
        )

        def compute_orthogonality_penalty(name: str, weight_delta: Tensor) -> Tensor:
            if name not in truth_directions:
                return weight_delta.new_zeros(())
            return (truth_directions[name] @ weight_delta).square().sum()

        def compute_ewc_penalty(name: str, weight_delta: Tensor) -> Tensor:
            return (fisher_diagonals[name] * weight_delta.square()).sum() / 2

        plan = super().create_training_plan(edit, trainable_model)
        plan.penalties = [
            Penalty("ortho", self.ortho, compute_orthogonality_penalty),
            Penalty("ewc", self.ewc, compute_ewc_penalty),
        ]
        if self.noise:
            plan.noise = QuantNoise(trainable_model, self.noise, self.adaptive, edit.seed)
        return plan

    def steer(self, edit: Edit, plan: Plan, steps: Iterator[LossValues]) -> Iterator[LossValues]:
        if self.wronskian:
            steps = apply_wronskian_controller(edit, plan, steps)
        if self.pti:
            steps = apply_pti_hardening(edit, plan, steps, self.pti)
        return steps

    def compute_key_margin_loss(self, outputs: Outputs) -> Tensor:
        """Return the margin loss at each target's first fact-carrying token: `[spans]`."""
        key_indices = [
            offset + span.scored_positions.index(span.key_position)
            for offset, span in zip(outputs.span_offsets, outputs.spans, strict=True)
        ]
        return compute_margin_loss(outputs.log_odds[key_indices], self.buffer)
