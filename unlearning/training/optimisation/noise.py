"""QuantNoise: weight noise in the forward pass that simulates quantisation error."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from evals.storage.hashing import derive_seed
from unlearning.training.trainable_model import TrainableModel

_MAX_ADAPTIVE_SCALE = 4


class QuantNoise:
    """Uniform noise on the weights of the edited projections. 4-bit projections get none.

    Args:
        trainable_model: The model whose `edited_modules` are perturbed.
        relative_half_width: The half-width, relative to each projection's mean absolute weight.
        exponent: If nonzero, each element's noise is scaled by `(v / mean(v)) ** exponent`, at most
            `_MAX_ADAPTIVE_SCALE`, where v is Adam's second moment. A projection with an adapter has
            no moments, so its noise is not scaled.
        seed: The run's seed.
    """

    def __init__(
        self,
        trainable_model: TrainableModel,
        relative_half_width: float,
        exponent: float,
        seed: int,
    ) -> None:
        self._exponent = exponent
        self._device = trainable_model.decoder.device
        self.generator = torch.Generator(self._device).manual_seed(derive_seed(seed, "noise"))
        self._half_widths: dict[Tensor, float] = {
            module.weight: relative_half_width * module.weight.float().abs().mean().item()
            for module in trainable_model.edited_modules.values()
            if type(module) is nn.Linear
        }

    def __call__(self, second_moments: Mapping[Tensor, Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield `(weight, noisy value)` pairs for `TrainableModel.swap_weights`."""
        for weight, half_width in self._half_widths.items():
            noise = torch.empty(weight.shape, device=self._device)
            noise.uniform_(-half_width, half_width, generator=self.generator)
            noise = noise.to(weight.device)
            if self._exponent and weight in second_moments:
                second_moment = second_moments[weight]
                relative_moment = second_moment / second_moment.mean().clamp_min(1e-30)
                noise *= relative_moment.pow_(self._exponent).clamp_max_(_MAX_ADAPTIVE_SCALE)
            yield weight, noise.add_(weight.detach())
