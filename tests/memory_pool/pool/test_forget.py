"""Tests of `MemoryModel.forget`, and of the empty slots that a purge leaves."""

import copy
import json
import random
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from evals import UserError
from eviction import Ledger, Policy
from tests.support.memory_checkpoints import CHECKPOINT_NAMES, save_checkpoints
from tests.support.memory_models import (
    SINK_TOKEN_IDS,
    assert_tensors_close,
    create_random_token_ids,
    load_memory_model,
)
from tests.support.memory_oracle import MemoryOracle

FORMAT_1_DIRECTORY = Path(__file__).parents[2] / "format-1"
PROMPT = create_random_token_ids(5, 99) % 200


@pytest.fixture(scope="module")
def checkpoint_directory(tmp_path_factory):
    return save_checkpoints(tmp_path_factory.mktemp("checkpoints"))


@dataclass
class StatefulPolicy(Policy):
    """Depends on all state that a replay must reproduce: ids, ages, counters and policy state."""

    call_count: int = 0

    def score(self, pool):
        self.call_count += 1
        random_sum = pool.state("seen").add_(pool.random())
        return (pool.write_id * 7 + pool.age + pool.writes + self.call_count) % 5 + random_sum


def create_passages(count):
    return [create_random_token_ids(6 + seed % 5, seed) % 200 for seed in range(count)]


def write_passages(memory, passages):
    for passage in passages:
        memory.write(passage)


def load_with_passages(model_directory, passages, policy="random", **options):
    memory = load_memory_model(model_directory, policy, **options)
    write_passages(memory, passages)
    return memory


def read_header(pool_path):
    return json.loads(safe_open(pool_path, "pt").metadata()["forgetlab.pool"])


@pytest.mark.parametrize(
    "policy", ["random", "age:noise=0.3:correlation=0.5", "attention", "surprise", StatefulPolicy()]
)
def test_exact_forget_matches_pool_without_passage(get_tiny_model_path, policy):
    model_path = get_tiny_model_path()
    passages = create_passages(8)
    retained_passages = passages[:2] + passages[3:5] + passages[6:]
    memory = load_with_passages(model_path, passages, copy.deepcopy(policy), pool_rows=40)
    control = load_with_passages(model_path, retained_passages, copy.deepcopy(policy), pool_rows=40)
    assert not torch.allclose(memory.logits(PROMPT), control.logits(PROMPT), atol=1e-3)

    memory.forget(5)
    memory.forget(2, exact=True)
    assert_tensors_close(memory.logits(PROMPT), control.logits(PROMPT))

    next_passage = create_random_token_ids(9, 50)
    assert memory.write(next_passage) == 8
    assert control.write(next_passage) == 6
    assert_tensors_close(memory.logits(PROMPT), control.logits(PROMPT))
    assert torch.equal(memory.ledger.write_id == 7, control.ledger.write_id == 5)


@pytest.mark.parametrize("name", CHECKPOINT_NAMES)
def test_exact_forget_matches_trained_pool_without_passage(checkpoint_directory, name):
    passages = create_passages(7)
    memory = load_with_passages(checkpoint_directory / name, passages)
    control = load_with_passages(checkpoint_directory / name, passages[:1] + passages[2:])
    memory.forget(1, exact=True)
    assert_tensors_close(memory.logits(PROMPT), control.logits(PROMPT))


# After 8 writes under fifo, M+ has write 2 in its long-term store, write 4 staged and write 6 in
# its pool.
@pytest.mark.parametrize(
    ("name", "write_id"), [*((name, 6) for name in CHECKPOINT_NAMES), ("mplus", 2), ("mplus", 4)]
)
def test_purged_trained_pool_matches_oracle(checkpoint_directory, tmp_path, name, write_id):
    memory = load_memory_model(checkpoint_directory / name, "fifo")
    oracle = MemoryOracle(checkpoint_directory / name)
    for token_ids in create_passages(8):
        memory.write(token_ids)
        oracle.write(token_ids)
    logits_before = oracle.compute_logits(PROMPT)
    oracle.purge_write(write_id)
    expected = oracle.compute_logits(PROMPT)
    assert not torch.allclose(expected, logits_before, atol=1e-2)

    memory.forget(write_id)
    assert_tensors_close(memory.logits(PROMPT), expected)
    memory.save(tmp_path / "pool")
    restored = load_memory_model(checkpoint_directory / name, "fifo")
    restored.restore(tmp_path / "pool")
    assert_tensors_close(restored.logits(PROMPT), expected)


def test_purge_masks_rows_and_preserves_positions(get_tiny_model_path, load_reference_model):
    passages = [create_random_token_ids(7, 1), create_random_token_ids(9, 2)]
    memory = load_with_passages(get_tiny_model_path(), passages, empty=True)
    memory.forget(0)
    text = torch.cat([SINK_TOKEN_IDS, *passages, PROMPT])
    mask = torch.full((22, 22), -torch.inf).triu(1)
    mask[17:, 1:8] = -torch.inf  # Only the prompt: the second passage was written before the purge.
    expected = load_reference_model()(text[None], attention_mask=mask[None, None]).logits[0, -5:]
    assert_tensors_close(memory.logits(PROMPT), expected)


def test_next_write_ignores_purged_rows_and_reuses_their_slots(get_tiny_model_path):
    first_passage = create_random_token_ids(7, 1)
    purged_passage = create_random_token_ids(9, 2)
    last_passage = create_random_token_ids(9, 3)
    memory = load_with_passages(get_tiny_model_path(), [first_passage, purged_passage], empty=True)
    memory.forget(1)
    memory.write(last_passage)
    control = load_with_passages(get_tiny_model_path(), [first_passage, last_passage], empty=True)
    assert_tensors_close(memory.logits(PROMPT), control.logits(PROMPT))


@pytest.mark.parametrize("name", [None, *CHECKPOINT_NAMES])
def test_state_is_independent_of_purged_last_passage(
    get_tiny_model_path, checkpoint_directory, tmp_path, name
):
    model_directory = checkpoint_directory / name if name else get_tiny_model_path()
    options = {} if name else {"pool_rows": 30}

    def write_and_purge(passage_seed):
        """Return the saved header and tensors, and the logits after 3 more writes."""
        passages = [*create_passages(2), create_random_token_ids(8, passage_seed) % 200]
        memory = load_with_passages(model_directory, passages, "fifo", **options)
        memory.forget(2)
        memory.save(tmp_path / "pool")
        header = read_header(tmp_path / "pool")
        tensors = copy.deepcopy(load_file(tmp_path / "pool"))
        write_passages(memory, create_passages(3))
        return header, tensors, memory.logits(PROMPT)

    first_header, first_tensors, first_logits = write_and_purge(70)
    second_header, second_tensors, second_logits = write_and_purge(71)
    assert first_header == second_header
    assert all(torch.equal(tensor, second_tensors[key]) for key, tensor in first_tensors.items())
    assert torch.equal(first_logits, second_logits)


def test_purge_removes_rows_from_long_term_store(checkpoint_directory):
    memory = load_with_passages(checkpoint_directory / "mplus", create_passages(9), "fifo")
    write_ids = memory._pool.long_term_store.write_id
    purged_id = write_ids[write_ids >= 0].tolist()[0]
    assert not (memory.ledger.write_id == purged_id).any()

    memory.forget(purged_id)
    store = memory._pool.long_term_store
    assert not store.alive[write_ids == purged_id].any()
    assert store.alive[write_ids > purged_id].all()
    # After compaction, the long-term rows are the last ones before the single sink row.
    long_term_hidden = memory._pool.row_store.rows.hidden[:, -1 - write_ids.shape[1] : -1]
    assert not long_term_hidden[write_ids == purged_id].any()

    for write_id in range(9):
        memory.forget(write_id)
    write_passages(memory, create_passages(4))
    assert memory.logits(PROMPT).isfinite().all()


@pytest.mark.parametrize("seed", range(8))
def test_empty_slots_are_refilled_before_live_rows_are_evicted(seed):
    @dataclass
    class PinEmptySlots(Policy):
        def score(self, pool):
            return torch.where(pool.token_id < 0, torch.inf, -torch.inf)

    rng = random.Random(seed)
    ledger = Ledger(3, 20, PinEmptySlots(), shared=seed % 2, seed=seed)
    ledger.fill_initial_rows(range(20), 4)
    for _ in range(30):
        if ledger.write_count and rng.random() < 0.4:
            ledger.purge_write(rng.randrange(ledger.write_count))
        live_row_counts = (ledger.address >= 0).sum(1)
        token_count = rng.randint(1, 9)
        passage = [rng.randrange(99) for _ in range(token_count)]
        ledger.evict_and_append(passage, 20 + ledger.rows_written)
        expected_counts = (live_row_counts + token_count).clamp_max(20)
        assert ledger.address.shape == (3, 20)
        assert (ledger.address >= 0).sum(1).tolist() == expected_counts.tolist()


@pytest.mark.parametrize("policy", ["fisher", "attention", "surprise", "hybrid"])
def test_signals_support_empty_slots(get_tiny_model_path, policy):
    memory = load_with_passages(get_tiny_model_path(), create_passages(4), policy, pool_rows=30)
    memory.forget(2)
    write_passages(memory, [create_random_token_ids(3, 0), create_random_token_ids(12, 1)])
    assert memory.logits(PROMPT).isfinite().all()


def test_restored_pool_preserves_empty_slots_and_replays_later_writes(
    get_tiny_model_path, tmp_path
):
    passages = create_passages(6)
    pool_path = tmp_path / "pool"
    original = load_with_passages(get_tiny_model_path(), passages[:4], pool_rows=40)
    original.forget(0, exact=True)
    original.forget(3)
    original.save(pool_path)

    memory = load_memory_model(get_tiny_model_path(), pool_rows=40)
    control = load_memory_model(get_tiny_model_path(), pool_rows=40)
    memory.restore(pool_path)
    control.restore(pool_path)
    assert_tensors_close(memory.logits(PROMPT), original.logits(PROMPT))
    assert [memory.write(passage) for passage in passages[4:]] == [4, 5]
    with pytest.raises(UserError, match="stores no passages to replay"):
        memory.forget(2, exact=True)

    memory.forget(2)
    memory.forget(4, exact=True)
    control.forget(2)
    write_passages(control, passages[5:])
    assert_tensors_close(memory.logits(PROMPT), control.logits(PROMPT))


def test_format_1_mplus_pool_loads_and_rejects_purge_of_restored_write(
    checkpoint_directory, tmp_path
):
    model_directory = checkpoint_directory / "mplus"
    pool_path = tmp_path / "pool"
    format_1_path = tmp_path / "old"
    original = load_with_passages(model_directory, create_passages(4))
    original.save(pool_path)
    header = read_header(pool_path) | {"format": 1}
    del header["ledger"]["digests"], header["ledger"]["skipped"]
    tensors = load_file(pool_path)
    del tensors["long_term.write_id"]
    save_file(tensors, format_1_path, {"forgetlab.pool": json.dumps(header)})

    restored = load_memory_model(model_directory)
    restored.restore(format_1_path)
    assert_tensors_close(restored.logits(PROMPT), original.logits(PROMPT))
    with pytest.raises(UserError, match="format 1"):
        restored.forget(0)
    restored.forget(restored.write(PROMPT))


def test_purge_clears_passage_digests_of_format_1_pool():
    memory = load_memory_model(FORMAT_1_DIRECTORY / "edit" / "model")
    memory.restore(FORMAT_1_DIRECTORY / "pool.safetensors")
    memory.forget(1)
    _, ledger_values = memory.ledger.export_state()
    assert not ledger_values["times_written"]


@pytest.mark.parametrize("write_id", [-1, 1, 0.0, "0", None, False])
def test_forget_rejects_invalid_write_id(get_tiny_model_path, write_id):
    memory = load_with_passages(get_tiny_model_path(), create_passages(1), empty=True)
    with pytest.raises(UserError, match="there is no write"):
        memory.forget(write_id)
