"""Process-wide configuration, which an application opts into. No import applies it."""

import ctypes
import logging
import os
import platform
import sys

from evals.progress import configure_logger

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_KERNEL_CACHE_VARIABLES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
_KERNEL_CACHE_CAPACITY = 128


def configure_process() -> None:
    """Configure glibc's allocator, the CPU kernel caches and logging for the whole process.

    The command line and Ray workers call this function. In Python, call it before the first
    forward pass. It changes time, memory use and log output, never a result. It imports neither
    PyTorch nor transformers, is idempotent, and keeps environment variables that are already set.
    """
    _configure_allocator()
    _limit_kernel_caches()
    _set_transformers_verbosity()
    configure_logger()


def _configure_allocator() -> None:
    """Make glibc keep up to 512 MB of freed memory for reuse.

    By default it unmaps each large tensor when it is freed, and the next one causes page faults.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    # Before version 2.35, glibc rejects an mmap threshold above 32 MB.
    if mallopt(_M_MMAP_THRESHOLD, 64 << 20) or mallopt(_M_MMAP_THRESHOLD, 32 << 20):
        mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def _limit_kernel_caches() -> None:
    """Limit the number of CPU kernels that oneDNN and PyTorch each cache.

    A kernel is compiled per input shape, and packed batches rarely repeat a shape. At the default
    capacity of 1,024 kernels, the two caches use almost 1 GB.
    """
    for variable in _KERNEL_CACHE_VARIABLES:
        os.environ.setdefault(variable, str(_KERNEL_CACHE_CAPACITY))


def _set_transformers_verbosity() -> None:
    """Make transformers log only errors, unless `TRANSFORMERS_VERBOSITY` is set."""
    if "TRANSFORMERS_VERBOSITY" in os.environ:
        return
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    if "transformers" in sys.modules:  # It reads the variable only when it is imported.
        logging.getLogger("transformers").setLevel(logging.ERROR)
