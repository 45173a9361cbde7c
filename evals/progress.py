"""Log messages and progress bars, on stderr."""

import logging
import sys
from functools import cache
from typing import NoReturn, override

from tqdm import tqdm


class _StderrHandler(logging.Handler):
    """Writes each record to the current `sys.stderr`, above any active progress bar."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


class _LazyLogger(logging.LoggerAdapter[logging.Logger]):
    """Calls `configure_logger` before the first message, so that imports have no side effect."""

    @override
    def isEnabledFor(self, level: int) -> bool:
        configure_logger()
        return super().isEnabledFor(level)


logger = _LazyLogger(logging.getLogger("forgetlab"))


@cache
def configure_logger() -> None:
    """Set the `forgetlab` logger to INFO and add a stderr handler, once per process.

    A level or a handler that the application has set on that logger is kept.
    """
    base_logger = logger.logger
    if base_logger.level == logging.NOTSET:
        base_logger.setLevel(logging.INFO)
    if not base_logger.handlers:
        base_logger.addHandler(_StderrHandler())
        base_logger.propagate = False


def track_phase(description: str, total: float) -> tqdm[NoReturn]:
    """Log `description` once, and return a progress bar over `total` units of work."""
    logger.info(description)
    return create_progress_bar(total)


def create_progress_bar(total: float) -> tqdm[NoReturn]:
    """Return a transient bar that is drawn only if stderr is a terminal and INFO is enabled."""
    return tqdm(
        total=total,
        disable=not (sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)),
        leave=False,
        smoothing=0,
        mininterval=0.2,
        bar_format="{percentage:3.0f}% |{bar:32}| {elapsed} elapsed, {remaining} remaining",
    )
