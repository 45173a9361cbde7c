"""Selection of the runner that implements a study's settings."""

from memory_pool.runners.purge import ExactPurgeRunner, PurgeRunner
from memory_pool.runners.retention import RetentionRunner
from memory_pool.runners.stream_runner import StreamRunner
from memory_pool.settings import EvictSettings


def select_runner_class(settings: EvictSettings) -> type[RetentionRunner]:
    """Return the runner class for the `protocol`, `purge` and `exact` settings."""
    if settings.protocol == "stream":
        return StreamRunner
    if settings.exact:
        return ExactPurgeRunner
    if settings.purge:
        return PurgeRunner
    return RetentionRunner
