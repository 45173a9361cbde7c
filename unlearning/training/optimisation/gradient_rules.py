"""Gradient rules, which combine the gradients of a plan's losses into the optimiser's input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from unlearning.training.terms import Penalty, Term

GRADIENT_RULE_NAMES = ("plain", "gru", "sure")

type LossComponents = Sequence[Term | Penalty]


@dataclass(frozen=True)
class GradientRuleInput:
    """The input of a gradient rule at one step. Each list has one tensor per trained weight."""

    loss_components: LossComponents
    compute_gradients: Callable[[LossComponents], list[Tensor]]
    momenta: list[Tensor]
    """Adam's first moments; empty at the first step."""
    rule_state: list[Tensor] = field(default_factory=list)
    """Persistent state, which the rule fills at the first step and then updates in place."""


type GradientRule = Callable[[GradientRuleInput], list[Tensor]]


def compute_summed_gradients(rule_input: GradientRuleInput) -> list[Tensor]:
    """Return the gradient of the weighted sum of all losses. This is the `plain` rule."""
    return rule_input.compute_gradients(rule_input.loss_components)


@dataclass
class GruRule:
    """Project out the gradient component that opposes a moving average of the retain gradient.

    Wang et al., 2025, "GRU: Mitigating the Trade-off between Unlearning and Retention for LLMs".
    """

    retain_term: Term
    ema_weight: float = 0.8
    """The weight of the current retain gradient in the exponential moving average."""

    def __call__(self, rule_input: GradientRuleInput) -> list[Tensor]:
        retain_gradients = rule_input.compute_gradients([self.retain_term])
        averages = rule_input.rule_state
        if not averages:
            averages.extend(map(torch.zeros_like, retain_gradients))
        for average in averages:
            # `pop` frees each retain gradient before the total gradient is allocated.
            average.lerp_(retain_gradients.pop(0), self.ema_weight)
        gradients = rule_input.compute_gradients(rule_input.loss_components)
        dot_product = _compute_dot_product(gradients, averages)
        if dot_product < 0:
            squared_norm = _compute_dot_product(averages, averages)
            for gradient, average in zip(gradients, averages, strict=True):
                gradient.sub_(average, alpha=dot_product / squared_norm)
        return gradients


@dataclass
class SureRule:
    """Update only the weight rows whose forget gradient norm is at or above `percentile`.

    Zhang et al., 2025, "Catastrophic Failure of LLM Unlearning via Quantization".
    """

    percentile: float = 90

    def __call__(self, rule_input: GradientRuleInput) -> list[Tensor]:
        components = rule_input.loss_components
        gradients = rule_input.compute_gradients(
            [component for component in components if component.is_forget_loss]
        )
        saliencies = [gradient.reshape(len(gradient), -1).norm(dim=1) for gradient in gradients]
        row_saliencies = torch.cat([saliency.cpu() for saliency in saliencies])
        threshold = row_saliencies.quantile(self.percentile / 100).item()
        retain_gradients = rule_input.compute_gradients(
            [component for component in components if not component.is_forget_loss]
        )
        for gradient, retain_gradient, saliency in zip(
            gradients, retain_gradients, saliencies, strict=True
        ):
            gradient.add_(retain_gradient)
            gradient[saliency < threshold] = 0
        # Otherwise momentum would keep updating rows that were salient only in earlier steps.
        for momentum, saliency in zip(rule_input.momenta, saliencies, strict=False):
            momentum[saliency < threshold] = 0
        return gradients


def _compute_dot_product(left: Sequence[Tensor], right: Sequence[Tensor]) -> float:
    return sum((a * b).sum().item() for a, b in zip(left, right, strict=True))
