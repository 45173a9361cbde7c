"""Low-rank adapters (LoRA) for frozen linear layers."""

import torch
from torch import Tensor, nn

from evals.models.network.decoder import apply_linear


class AdaptedLinear(nn.Module):
    """Computes `base(x) + scale * up @ down @ x`.

    `down` is `[rank, inputs]` and `up` is `[outputs, rank]`. The adapter is not merged into the
    base weight, because a bfloat16 weight would round the update.
    """

    def __init__(self, base: nn.Module, down: Tensor, up: Tensor, scale: float = 1.0) -> None:
        super().__init__()
        self.base = base
        self.scale = scale
        self.down = nn.Parameter(down, requires_grad=False)
        self.up = nn.Parameter(up, requires_grad=False)
        self.output_basis: Tensor | None = None
        """If set, the up-projection is `output_basis @ up`."""

    def forward(self, inputs: Tensor) -> Tensor:
        down, up = self._compute_factors(inputs.dtype)
        base_outputs = apply_linear(self.base, inputs)
        addmm = base_outputs.addmm if base_outputs.requires_grad else base_outputs.addmm_
        return addmm(inputs @ down.T, up.T, alpha=self.scale)

    def compute_weight_delta(self) -> Tensor:
        """Return the adapter's update to the base weight, `[outputs, inputs]` in float32."""
        down, up = self._compute_factors(torch.float32)
        return (self.scale * up @ down).detach()

    def _compute_factors(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the down-projection and the up-projection in `dtype`."""
        down = self.down.to(dtype)
        up = self.up.to(dtype)
        if self.output_basis is not None:
            up = self.output_basis.to(dtype) @ up
        return down, up
