"""fp32 accumulation of gradients from backward passes that may use a lower precision."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

_CPU_CHUNK_ELEMENTS = 1 << 19


class GradientAccumulator:
    """Sums gradients into `buffers`, one fp32 tensor per weight, which may be uninitialised."""

    def __init__(self, buffers: list[Tensor]) -> None:
        self._buffers = buffers
        self._uninitialised_indices = set(range(len(buffers)))

    def get_summed_gradients(self) -> list[Tensor]:
        """Return the buffers, with zeros for each weight that received no gradient."""
        while self._uninitialised_indices:
            self._buffers[self._uninitialised_indices.pop()].zero_()
        return self._buffers

    def accumulate_gradient(self, weight_index: int, gradient: Tensor) -> None:
        """Add a dense or sparse `gradient` to the buffer at `weight_index`."""
        buffer = self._buffers[weight_index]
        is_uninitialised = weight_index in self._uninitialised_indices
        self._uninitialised_indices.discard(weight_index)
        if gradient.is_sparse:
            if is_uninitialised:
                buffer.zero_()
            buffer.add_(gradient.float())
        elif is_uninitialised:
            buffer.copy_(gradient)
        else:
            # On a CPU, `+=` first casts all of `gradient` to fp32. That allocation costs more than
            # the addition, so the sum is taken in chunks.
            chunk_rows = len(buffer)
            if buffer.is_cpu:
                chunk_rows = _CPU_CHUNK_ELEMENTS * len(buffer) // buffer.numel()
            chunk_rows = max(1, chunk_rows)
            chunks = zip(buffer.split(chunk_rows), gradient.split(chunk_rows), strict=True)
            for buffer_chunk, gradient_chunk in chunks:
                buffer_chunk += gradient_chunk

    def backpropagate_loss(self, loss: Tensor, weights: Sequence[Tensor]) -> None:
        """Accumulate the gradient of `loss` with respect to `weights`.

        A hook moves each `weight.grad` into its buffer as soon as it is computed, so the gradients
        are never all in memory at once.
        """

        def move_gradient(weight_index: int, weight: Tensor) -> None:
            assert weight.grad is not None
            self.accumulate_gradient(weight_index, weight.grad)
            weight.grad = None

        with ExitStack() as hooks:
            for weight_index, weight in enumerate(weights):
                hooks.enter_context(
                    weight.register_post_accumulate_grad_hook(partial(move_gradient, weight_index))
                )
            torch.autograd.backward(loss, inputs=weights)
