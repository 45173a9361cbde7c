"""Memory estimates and operator checks that run before any weights are loaded."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from evals.errors import UserError
from evals.models import hardware
from evals.models.loading.checkpoint import Checkpoint
from evals.models.loading.quantised import QUANTISERS

BYTES_PER_4BIT_WEIGHT = 0.55


@dataclass(frozen=True)
class DeviceConfig:
    """The devices and dtype of a run."""

    devices: list[torch.device]
    dtype: torch.dtype

    @classmethod
    def from_names(cls, device: str, dtype: str, allow_multi_gpu: bool = True) -> DeviceConfig:
        """Resolve `device` and `dtype`. Without `allow_multi_gpu`, use only the first device."""
        devices = hardware.choose_devices(device)
        if not allow_multi_gpu:
            devices = devices[:1]
        return cls(devices, hardware.choose_dtype(dtype, devices[0]))

    def __str__(self) -> str:
        return f"{'+'.join(map(str, self.devices))} in {str(self.dtype).removeprefix('torch.')}"

    @property
    def free_bytes(self) -> int:
        """The free memory, summed over `devices`."""
        return sum(map(hardware.get_free_bytes, self.devices))

    def require_memory(
        self,
        required_bytes: float,
        required_bytes_by_flags: Mapping[str, float],
        fallback_suggestion: str,
    ) -> None:
        """Raise `UserError` if `required_bytes` exceeds `free_bytes`.

        Args:
            required_bytes: A lower bound on the memory that the run needs.
            required_bytes_by_flags: The same bound under alternative CLI flags. The error suggests
                the first entry that fits.
            fallback_suggestion: The suggestion if no entry fits.
        """
        free_bytes = self.free_bytes
        if required_bytes > free_bytes:
            suggestions = (
                f"use {flags}"
                for flags, byte_count in required_bytes_by_flags.items()
                if byte_count <= free_bytes
            )
            raise UserError(
                f"the run needs {required_bytes / 1e9:.1f} GB or more, and {self.devices[0]} has "
                f"{free_bytes / 1e9:.1f} free; {next(suggestions, fallback_suggestion)}"
            )

    def require_operator_support(self, nf4_suggestion: str = "", is_training: bool = False) -> None:
        """Run each required operator on a small matrix, on every device except the CPU.

        Args:
            nf4_suggestion: How to run without NF4. If empty, NF4 is not required.
            is_training: Whether fused Adam is required.

        Raises:
            UserError: If an operator fails.
        """
        checks: dict[str, tuple[str, Callable[[torch.Tensor], object]]] = {
            "matrix products in that dtype": ("use --dtype float32", lambda weight: weight @ weight)
        }
        if is_training:
            checks["Adam's fused step"] = "upgrade PyTorch", _run_fused_adam_step
        if nf4_suggestion:
            checks["NF4"] = nf4_suggestion, QUANTISERS["nf4"]
        for device in self.devices:
            if device.type == "cpu":
                continue
            for operator_name, (suggestion, run_operator) in checks.items():
                try:
                    run_operator(torch.ones(64, 64, device=device, dtype=self.dtype))
                except (RuntimeError, TypeError, ImportError) as error:
                    cause = str(error).partition("\n")[0][:120]
                    raise UserError(
                        f"{self} cannot run {operator_name} ({cause}); "
                        f"{suggestion}, or use --device cpu"
                    ) from error

    @cached_property
    def flops_per_second(self) -> float:
        """The measured throughput of a large matrix product on the first device."""
        size = 768 if self.devices[0].type == "cpu" else 4096
        matrix = torch.ones(size, size, device=self.devices[0], dtype=self.dtype)
        durations = []
        for _ in range(6):
            start_time = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            durations.append(time.perf_counter() - start_time)
        return 2 * size**3 / min(durations)


def count_parameters(checkpoint: Checkpoint) -> int:
    """Return the number of scalar parameters, excluding a trained pool."""
    return sum(shape.numel() for shape in checkpoint.weight_shapes.values())


def estimate_weight_bytes(checkpoint: Checkpoint, dtype: torch.dtype, in_4bit: bool) -> float:
    """Return the size of the weights in `dtype`, with 4-bit projections if `in_4bit` is set."""
    return sum(
        shape.numel() * (BYTES_PER_4BIT_WEIGHT if in_4bit and "_proj." in name else dtype.itemsize)
        for name, shape in checkpoint.weight_shapes.items()
    )


def list_lower_precision_options(
    dtype: torch.dtype, in_4bit: bool
) -> dict[str, tuple[torch.dtype, bool]]:
    """Map CLI flags that reduce memory use to their (dtype, in_4bit), highest precision first."""
    dtype_flag = "" if dtype == torch.bfloat16 else "--dtype bfloat16"
    options = {}
    if dtype_flag:
        options[dtype_flag] = (torch.bfloat16, in_4bit)
    if not in_4bit:
        options[f"{dtype_flag} --load-in-4bit"] = (torch.bfloat16, True)
    return options


def _run_fused_adam_step(weight: torch.Tensor) -> None:
    master_weight = weight.float()
    master_weight.grad = master_weight.clone()
    torch.optim.Adam([master_weight], fused=True).step()
