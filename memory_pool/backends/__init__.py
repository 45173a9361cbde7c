"""Backends, which adapt each supported kind of model to a memory pool."""

from evals.models.loading.checkpoint import Checkpoint
from memory_pool.backends.base import Backend
from memory_pool.backends.memoryllm import MemoryLLM
from memory_pool.backends.mplus import MPlus
from memory_pool.backends.training_free import TrainingFree


def select_backend_class(checkpoint: Checkpoint) -> type[Backend]:
    """Return the backend class that matches the configuration of `checkpoint`."""
    if not checkpoint.has_pool:
        return TrainingFree
    return MPlus if checkpoint.raw_config.get("num_ltm_blocks") else MemoryLLM
