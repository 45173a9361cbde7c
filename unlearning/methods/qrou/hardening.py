"""PTI hardening: keeps the targets forgotten after a small step of simulated fine-tuning."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

import torch

from unlearning.training.edit import Edit
from unlearning.training.loop import Plan
from unlearning.training.losses import compute_nll
from unlearning.training.optimisation.total_loss import TotalLossGradients
from unlearning.training.terms import LossValues, Term

_REFERENCE_WEIGHT_RMS = 0.02
"""The weight RMS at which `radius` applies unscaled."""


def apply_pti_hardening(
    edit: Edit, plan: Plan, steps: Iterator[LossValues], radius: float
) -> Iterator[LossValues]:
    """Yield from `steps`; in the last quarter, add each forget term at displaced weights.

    The displacement has norm `radius`, scaled by the weight RMS. Its direction is steepest descent
    on a proxy loss, which cycles through neighbours, all anchors and instructions.
    """
    trainable_model = edit.trainable_model
    assert trainable_model
    proxy_datasets = (
        edit.neighbor_spans + edit.same_work_spans,
        edit.anchor_spans,
        edit.instruction_spans,
    )
    proxy_terms = [Term("proxy", 1, spans, compute_nll) for spans in proxy_datasets if spans]
    proxy_loss = TotalLossGradients(trainable_model, edit.seed)
    displacement_norm = radius * trainable_model.weight_rms / _REFERENCE_WEIGHT_RMS
    first_hardened_index = edit.steps * 3 // 4

    def displace_weights() -> AbstractContextManager[None]:
        """Return the weight context for the current `step_index` of the loop below."""
        cycle_index, proxy_index = divmod(step_index - first_hardened_index, len(proxy_terms))
        proxy_loss.step = cycle_index + 1
        gradients = proxy_loss([proxy_terms[proxy_index]])
        step_size = displacement_norm / max(float(torch.nn.utils.get_total_norm(gradients)), 1e-12)
        return trainable_model.swap_weights(
            (weight, weight.detach() - step_size * gradient)
            for weight, gradient in zip(trainable_model.weights.values(), gradients, strict=True)
        )

    hardened_terms = [
        replace(term, name=f"hardened {term.name}", weight_context=displace_weights)
        for term in plan.terms
        if term.is_forget_loss
    ]
    for step_index in range(edit.steps):
        if step_index == first_hardened_index:
            plan.terms = [*plan.terms, *hardened_terms]
        yield next(steps)
    yield from steps  # Runs the code after the wrapped generator's last yield.
