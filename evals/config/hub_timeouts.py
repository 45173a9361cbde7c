"""Limits on the Hugging Face hub's timeouts."""

from collections.abc import Iterator
from contextlib import contextmanager

MAX_TIMEOUT_SECONDS = 86_400

_TIMEOUT_CONSTANTS = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")


@contextmanager
def clamp_hub_timeouts() -> Iterator[None]:
    """Limit the hub's two timeouts to `MAX_TIMEOUT_SECONDS` until the block exits.

    The hub's HTTP client raises `OverflowError` for a timeout above 2**31 ms. The environment
    variables override the timeout arguments of the hub's functions, so no argument can prevent it.
    """
    from huggingface_hub import constants

    previous_timeouts = {name: getattr(constants, name) for name in _TIMEOUT_CONSTANTS}
    for name, timeout in previous_timeouts.items():
        setattr(constants, name, min(timeout, MAX_TIMEOUT_SECONDS))
    try:
        yield
    finally:
        for name, timeout in previous_timeouts.items():
            setattr(constants, name, timeout)
