"""Scoped suppression of the log messages and progress bars of other libraries."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import transformers
from huggingface_hub import constants
from huggingface_hub.utils.tqdm import disable_progress_bars


@contextmanager
def suppress_logger_warnings(logger_name: str) -> Iterator[None]:
    """Set the level of the logger `logger_name` to ERROR until the block exits."""
    library_logger = logging.getLogger(logger_name)
    previous_level = library_logger.level
    library_logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        library_logger.setLevel(previous_level)


@contextmanager
def suppress_transformers_output() -> Iterator[None]:
    """Hide transformers' warnings, and its and the hub's progress bars, until the block exits."""
    with ExitStack() as stack:
        stack.enter_context(suppress_logger_warnings("transformers"))
        previous_hook = transformers.logging.set_tqdm_hook(_create_disabled_bar)
        stack.callback(transformers.logging.set_tqdm_hook, previous_hook)
        if constants.HF_HUB_DISABLE_PROGRESS_BARS is None:  # If it is set, it has priority.
            stack.enter_context(disable_progress_bars())
        yield


def _create_disabled_bar(
    factory: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    return factory(*arguments, **options | {"disable": True})
