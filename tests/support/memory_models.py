"""Tiny memory models and their inputs."""

import torch

from memory_pool import MemoryModel

SINK_TOKEN_IDS = torch.tensor([0])


def create_random_token_ids(count, seed):
    return torch.randint(2, 600, (count,), generator=torch.Generator().manual_seed(seed))


def load_memory_model(model_directory, policy="random", **options):
    return MemoryModel.load(model_directory, policy, device="cpu", dtype="float32", **options)


def assert_tensors_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
