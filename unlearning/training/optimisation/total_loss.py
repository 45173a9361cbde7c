"""The total loss of a plan and its gradient: batch sampling, micro-batching and summation."""

import math
import random
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from evals.config.registry import wrap_plugin_errors
from evals.errors import UserError
from evals.models.encoding import Span
from evals.storage.hashing import derive_seed
from unlearning.training.optimisation.gradient_accumulator import GradientAccumulator
from unlearning.training.optimisation.gradient_rules import LossComponents
from unlearning.training.outputs import Outputs
from unlearning.training.terms import LossValues, Penalty, Term
from unlearning.training.trainable_model import TrainableModel


class _TermGroup(NamedTuple):
    """Terms that share a batch."""

    terms: list[Term]
    batch: list[Span]
    micro_batch: list[Span]
    """The spans of `batch` that are in the current forward pass."""


class TotalLossGradients:
    """Computes the gradient of a weighted sum of terms and penalties, on the batches of `step`."""

    def __init__(
        self,
        trainable_model: TrainableModel,
        seed: int,
        master_weights: dict[str, Tensor] | None = None,
    ) -> None:
        self._trainable_model = trainable_model
        self._seed = seed
        self._master_weights = master_weights or trainable_model.weights
        self._samplers: dict[Hashable, _BatchSampler] = {}
        self.step = 1
        self.losses: LossValues = {}
        """The latest unweighted value of each term and penalty."""
        self.reusable_buffers: list[Tensor] = []
        """An earlier result that is no longer needed. The next call overwrites and returns it."""

    def __call__(self, loss_components: LossComponents) -> list[Tensor]:
        """Return one fp32 gradient per trained weight, and update `losses`.

        Components with weight 0 and terms without spans are skipped.
        """
        buffers = self.reusable_buffers or [
            torch.empty_like(weight, dtype=torch.float32)
            for weight in self._master_weights.values()
        ]
        self.reusable_buffers = []
        accumulator = GradientAccumulator(buffers)
        terms = []
        for component in loss_components:
            if isinstance(component, Penalty) and component.weight:
                self._backpropagate_penalty(component, accumulator)
            elif isinstance(component, Term) and component.weight and component.spans:
                terms.append(component)
        for groups in self._group_terms_by_pass(terms):
            weight_context = groups[0].terms[0].weight_context
            with weight_context(), self._trainable_model.enable_gradients(sparse=True):
                if len(groups) > 1:
                    self._sum_terms_and_backpropagate(groups, accumulator)
                else:
                    for group in self._split_group(groups[0]):
                        self._sum_terms_and_backpropagate([group], accumulator)
        return accumulator.get_summed_gradients()

    def _backpropagate_penalty(self, penalty: Penalty, accumulator: GradientAccumulator) -> None:
        self.losses[penalty.name] = 0
        original_weights = self._trainable_model.original_weights
        for weight_index, (name, master_weight) in enumerate(self._master_weights.items()):
            weight_delta = (master_weight - original_weights[name]).requires_grad_()
            with torch.enable_grad():
                loss = penalty.loss(name, weight_delta)
                weighted_loss = penalty.weight * loss
            if loss.requires_grad:
                accumulator.accumulate_gradient(
                    weight_index, torch.autograd.grad(weighted_loss, weight_delta)[0]
                )
            self.losses[penalty.name] += loss.item()

    def _group_terms_by_pass(self, terms: Sequence[Term]) -> list[list[_TermGroup]]:
        """Sample each term's batch, reset its entry in `losses`, and return the groups by pass.

        Consecutive groups share a forward pass if they fit in one micro-batch.
        """
        terms_by_batch_key: dict[Hashable, list[Term]] = defaultdict(list)
        for term in terms:
            terms_by_batch_key[id(term.spans), term.batch_size, term.weight_context].append(term)
        passes: list[list[_TermGroup]] = []
        for batch_key, group_terms in terms_by_batch_key.items():
            if batch_key not in self._samplers:
                first_term = group_terms[0]
                self._samplers[batch_key] = _BatchSampler(
                    first_term.spans, first_term.batch_size, self._seed
                )
            self.losses.update((term.name, 0) for term in group_terms)
            batch = self._samplers[batch_key].get_batch(self.step)
            group = _TermGroup(group_terms, batch, micro_batch=batch)
            if passes and self._can_merge_groups([*passes[-1], group]):
                passes[-1].append(group)
            else:
                passes.append([group])
        return passes

    def _can_merge_groups(self, groups: list[_TermGroup]) -> bool:
        """Return whether `groups` can run in a single forward pass."""
        if any(
            term.weight_context is not nullcontext or term.needs_separate_pass
            for group in groups
            for term in group.terms
        ):
            return False
        spans = [span for group in groups for span in group.batch]
        return len(self._trainable_model.split_into_micro_batches(spans)) == 1

    def _split_group(self, group: _TermGroup) -> list[_TermGroup]:
        """Return a copy of `group` for each of its micro-batches."""
        if any(term.needs_full_batch for term in group.terms):
            return [group]
        micro_batches = self._trainable_model.split_into_micro_batches(group.batch)
        return [group._replace(micro_batch=micro_batch) for micro_batch in micro_batches]

    def _sum_terms_and_backpropagate(
        self, groups: list[_TermGroup], accumulator: GradientAccumulator
    ) -> None:
        """Run one forward and backward pass over the micro-batches of `groups`.

        Each sum is divided by the value count of the full batch, so micro-batching does not change
        the gradient.
        """
        trainable_model = self._trainable_model
        total_loss = torch.zeros((), device=trainable_model.decoder.device)
        group_outputs = Outputs.create_with_shared_pass(
            trainable_model, [group.micro_batch for group in groups]
        )
        for group, outputs in zip(groups, group_outputs, strict=True):
            for term in group.terms:
                value_count = _count_loss_values(term, group.batch)
                term_loss = _compute_loss_values(term, outputs).float().sum() / value_count
                total_loss = total_loss + term.weight * term_loss
                self.losses[term.name] += term_loss.item()
        if total_loss.requires_grad:
            accumulator.backpropagate_loss(total_loss, list(trainable_model.weights.values()))


def _compute_loss_values(term: Term, outputs: Outputs) -> Tensor:
    """Return `term.loss(outputs)`, after validating its shape."""
    with wrap_plugin_errors(f"the loss '{term.name}'"):
        values = term.loss(outputs)
    shape = list(getattr(values, "shape", ()))
    expected_count = _count_loss_values(term, outputs.spans)
    if shape != [expected_count]:
        raise UserError(
            f"the loss '{term.name}' has shape {shape}; return one value for each "
            f"{'span' if term.per_span else 'token'}, here [{expected_count}]"
        )
    return values


def _count_loss_values(term: Term, spans: Sequence[Span]) -> int:
    return len(spans) if term.per_span else sum(len(span.scored_positions) for span in spans)


def iterate_batches(spans: Sequence[Span], batch_size: int, seed: int) -> Iterator[list[Span]]:
    """Yield shuffled batches indefinitely, with each span once per epoch.

    Batch sizes are at most `batch_size` and differ by at most 1.
    """
    rng = random.Random(derive_seed(seed, "batches", spans[0].ids))
    while True:
        shuffled_spans = rng.sample(spans, len(spans))
        batch_count = math.ceil(len(spans) / batch_size)
        for batch_index in range(batch_count):
            yield shuffled_spans[batch_index::batch_count]


class _BatchSampler:
    """Maps a step number to its batch, even if earlier steps were skipped, as on resume."""

    def __init__(self, spans: Sequence[Span], batch_size: int, seed: int) -> None:
        # Samplers are keyed by `id(spans)`. This reference stops another list from reusing the id.
        self._spans = spans
        self._batches = enumerate(iterate_batches(spans, batch_size, seed), 1)
        self._step, self._batch = next(self._batches)

    def get_batch(self, step: int) -> list[Span]:
        """Return the batch of the 1-based `step`, which must not decrease between calls."""
        while self._step < step:
            self._step, self._batch = next(self._batches)
        return self._batch
