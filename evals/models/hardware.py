"""Device and dtype selection, free-memory checks and batch size limits."""

from dataclasses import dataclass

import psutil
import torch

from evals.errors import UserError, create_unknown_name_error

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}

_MIN_TOKENS = 64
_MIN_BYTES = 1 << 24
_BYTES_PER_TOKEN = 1 << 19


def choose_devices(name: str) -> list[torch.device]:
    """Return the device `name`. For `auto`, return all CUDA devices, else MPS, else the CPU.

    Raises:
        UserError: If the device is not available on this machine.
    """
    available_names = ["cpu"]
    if torch.backends.mps.is_available():
        available_names.append("mps")
    cuda_names = []
    if torch.cuda.is_available():
        cuda_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        available_names += [*cuda_names, "cuda"]
    if name == "auto":
        return list(map(torch.device, cuda_names or available_names[-1:]))
    if name not in available_names:
        raise UserError(
            f"this machine has no device '{name}'; use --device {' or '.join(available_names)}"
        )
    return [torch.device(name)]


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """Return the dtype `name`.

    `auto` selects bfloat16 only if `device` supports it natively, because emulated bfloat16 is
    slower than float32.
    """
    if name in DTYPES:
        return DTYPES[name]
    if name != "auto":
        raise create_unknown_name_error("dtype", str(name), ["auto", *DTYPES])
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if is_native else torch.float32


def get_free_bytes(device: torch.device) -> int:
    """Return the allocatable bytes on `device`, including PyTorch's unused CUDA cache."""
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def require_memory(
    device: torch.device, required_bytes: float, description: str, suggestion: str
) -> None:
    """Raise `UserError` if `device` has fewer than `required_bytes` free.

    The message begins with `description`, which names the allocation, and ends with `suggestion`.
    """
    free_bytes = get_free_bytes(device)
    if required_bytes > free_bytes:
        raise UserError(
            f"{description} needs {required_bytes / 1e9:.1f} GB, "
            f"and {device} has {free_bytes / 1e9:.1f} free; {suggestion}"
        )


@dataclass(frozen=True)
class BatchLimits:
    """Size limits for one batch. They affect run time and memory use, never a result."""

    tokens: int
    """The maximum number of tokens in one forward pass."""
    bytes: int
    """The maximum size of a batch's keys and values. Reads and writes each have this limit."""

    @classmethod
    def compute_limits(cls, device: torch.device) -> BatchLimits:
        """Return the token and byte limits for one batch on `device`.

        The byte limit is halved until it is at most 25% of free memory or at most `_MIN_BYTES`,
        so small changes in free memory rarely change the batch size.
        """
        is_cuda = device.type == "cuda"
        max_tokens = 8192 if is_cuda else 1024
        byte_limit = 32 << 30 if is_cuda else 900 << 20
        available_bytes = get_free_bytes(device) // 4
        while byte_limit > max(available_bytes, _MIN_BYTES):
            byte_limit //= 2
        token_limit = min(max_tokens, byte_limit // _BYTES_PER_TOKEN)
        return cls(tokens=max(_MIN_TOKENS, token_limit), bytes=byte_limit)
