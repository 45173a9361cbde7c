"""Tests of saving and restoring a pool."""

import pytest
import torch

from evals import UserError
from eviction import Policy
from tests.support.memory_models import create_random_token_ids, load_memory_model


@pytest.mark.parametrize("empty", [False, True])
def test_restored_pool_matches_original_after_more_writes(get_tiny_model_path, tmp_path, empty):
    class DecayingSurprisal(Policy):
        def score(self, pool):
            return pool.surprisal / (pool.age + 2) + pool.random()

    model_path = get_tiny_model_path()
    original = load_memory_model(model_path, DecayingSurprisal(), pool_rows=30, empty=empty)
    restored = load_memory_model(model_path, DecayingSurprisal())
    for iteration in range(8):
        original.save(tmp_path / "pool")
        restored.restore(tmp_path / "pool")
        for offset in range(2):
            passage = create_random_token_ids(7, iteration % 3 + offset)
            assert original.write(passage) == restored.write(passage)
        assert torch.equal(original.logits("Now"), restored.logits("Now"))
    assert [path.name for path in tmp_path.iterdir()] == ["pool"]


def test_restore_rejects_invalid_file_and_does_not_modify_pool(get_tiny_model_path, tmp_path):
    memory = load_memory_model(get_tiny_model_path())
    pool_path = tmp_path / "pool"
    initial_logits = memory.logits("Still")
    load_memory_model(get_tiny_model_path("qwen3")).save(pool_path)
    with pytest.raises(UserError, match="other weights"):
        memory.restore(pool_path)

    memory.save(pool_path)
    valid_content = pool_path.read_bytes()
    for content, message in (
        (valid_content.replace(b'format\\": 2', b'format\\": 3'), "format 3, newer"),
        (valid_content[:-9], "not a saved pool"),
        ((get_tiny_model_path() / "model.safetensors").read_bytes(), "not a saved pool"),
    ):
        pool_path.write_bytes(content)
        with pytest.raises(UserError, match=message):
            memory.restore(pool_path)
    assert torch.equal(memory.logits("Still"), initial_logits)
