"""Tests of the signals that a pool provides to policies, against a reference transformers model."""

from dataclasses import dataclass, field

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from eviction import Policy
from eviction.policies.content_based.names_and_numbers import compute_token_importance
from memory_pool import MemoryModel
from memory_pool.pool import signals
from tests.conftest import get_tiny_tokenizer
from tests.support.memory_models import (
    SINK_TOKEN_IDS,
    assert_tensors_close,
    create_random_token_ids,
    load_memory_model,
)


@dataclass
class RecordingPolicy(Policy):
    """Evicts at random, and records the latest value of each signal in `signal_names`."""

    signal_names: tuple
    recorded_signals: dict = field(default_factory=dict)

    def score(self, pool):
        self.recorded_signals.update({name: getattr(pool, name) for name in self.signal_names})
        return pool.random()


def test_hidden_attention_and_surprisal_match_reference(get_tiny_model_path, load_reference_model):
    policy = RecordingPolicy(
        ("hidden", "incoming_hidden", "attention", "surprisal", "values", "age", "token_id")
    )
    memory = load_memory_model(get_tiny_model_path(), policy, empty=True, pool_rows=12)
    first_passage = create_random_token_ids(12, 1)
    second_passage = create_random_token_ids(5, 2)
    memory.write(first_passage)
    memory.write(second_passage)

    text = torch.cat([SINK_TOKEN_IDS, first_passage, second_passage])
    output = load_reference_model()(text[None], output_hidden_states=True, output_attentions=True)
    hidden = torch.cat(output.hidden_states[:-1])
    attention = torch.cat(output.attentions)[:, :, 13:, 1:13].mean(2)
    surprisal = torch.nn.functional.cross_entropy(
        output.logits[0, :12], first_passage, reduction="none"
    )
    actual = policy.recorded_signals
    assert_tensors_close(actual["hidden"], hidden[:, 1:13])
    assert_tensors_close(actual["incoming_hidden"], hidden[:, 13:])
    assert_tensors_close(actual["attention"], attention)
    assert_tensors_close(actual["surprisal"], surprisal.expand(4, -1))
    assert actual["values"].shape == (4, 12, 2, 8)
    assert not actual["age"].any()
    assert torch.equal(actual["token_id"], first_passage.expand(4, -1))


def test_rereading_queries_and_rotated_keys_match_reference(
    get_tiny_model_path, load_reference_model, monkeypatch
):
    monkeypatch.setattr(signals, "_QUERY_POSITION_COUNT", 1)
    policy = RecordingPolicy(("rereading", "incoming_queries", "keys_as_read"))
    memory = load_memory_model(get_tiny_model_path(), policy, empty=True, pool_rows=12)
    first_passage = create_random_token_ids(12, 1)
    second_passage = create_random_token_ids(5, 2)
    memory.write(first_passage)
    memory.write(second_passage)

    def compute_reference_attention(next_passage):
        text = torch.cat([SINK_TOKEN_IDS, first_passage, next_passage])
        return torch.cat(load_reference_model()(text[None], output_attentions=True).attentions)

    actual = policy.recorded_signals
    rereading = compute_reference_attention(first_passage)[:, :, 13:, 1:13].mean(2)
    assert_tensors_close(actual["rereading"], rereading)
    first_token_weights = compute_reference_attention(second_passage)[:, :, 13, 1:13]
    keys = actual["keys_as_read"].repeat_interleave(2, 2)
    scores = torch.einsum("lhd,lrhd->lhr", actual["incoming_queries"][:, 0], keys) / 8**0.5
    assert_tensors_close(scores.softmax(-1), first_token_weights.log().softmax(-1))


def test_row_surprisal_is_constant_across_evictions(get_tiny_model_path):
    policy = RecordingPolicy(("surprisal", "write_id", "position"))
    memory = load_memory_model(get_tiny_model_path(), policy, pool_rows=25)
    surprisal_by_row = {}
    for seed in range(12):
        memory.write(create_random_token_ids(7, seed))
        columns = [policy.recorded_signals[name].flatten().tolist() for name in policy.signal_names]
        for surprisal, write_id, position in zip(*columns, strict=True):
            assert surprisal_by_row.setdefault((write_id, position), surprisal) == surprisal
    assert len(set(surprisal_by_row.values())) > 90


def test_unread_signals_are_not_computed(get_tiny_model_path, monkeypatch):
    memory = load_memory_model(get_tiny_model_path(), "age")
    monkeypatch.setattr(signals, "compute_mean_attention", None)
    monkeypatch.setattr(signals, "compute_masked_kl", None)
    monkeypatch.setattr(memory.backend.decoder, "score_next_tokens", None)
    assert memory.write("Nothing needs a second pass.") == 0


def test_attention_evictions_depend_on_passage_and_not_on_seed(get_tiny_model_path):
    def compute_surviving_addresses(passage_seed, seed):
        memory = load_memory_model(get_tiny_model_path(), "attention", pool_rows=40, seed=seed)
        memory.write(create_random_token_ids(9, passage_seed))
        assert memory.ledger.get_row_state("attention", "mean").min() > 0
        return memory.ledger.address

    baseline = compute_surviving_addresses(1, seed=0)
    assert torch.equal(baseline, compute_surviving_addresses(1, seed=1))
    assert not torch.equal(baseline, compute_surviving_addresses(2, seed=0))


def test_masked_kl_matches_reference_with_attention_mask(get_tiny_model_path, load_reference_model):
    divergences = []

    class MaskedKLRecorder(Policy):
        def score(self, pool):
            divergences.append(pool.masked_kl(blocks=3, tokens=4))
            return pool.slot

    memory = load_memory_model(get_tiny_model_path(), MaskedKLRecorder(), empty=True, pool_rows=12)
    first_passage = create_random_token_ids(12, 1)
    second_passage = create_random_token_ids(6, 2)
    memory.write(first_passage)
    memory.write(second_passage)

    def compute_log_probs(masked_slots):
        mask = torch.full((17, 17), -torch.inf).triu(1)
        mask[13:, masked_slots] = -torch.inf
        text = torch.cat([SINK_TOKEN_IDS, first_passage, second_passage[:4]])
        output = load_reference_model()(text[None], attention_mask=mask[None, None])
        return output.logits[0, 13:].log_softmax(-1)

    intact_log_probs = compute_log_probs(slice(0))
    masked_log_probs = torch.stack(
        [compute_log_probs(slice(start, start + 4)) for start in (1, 5, 9)]
    )
    expected = (intact_log_probs.exp() * (intact_log_probs - masked_log_probs)).sum(-1).mean(-1)
    assert_tensors_close(divergences[0], expected.repeat_interleave(4).expand(4, -1))


def test_masked_kl_does_not_modify_pool(get_tiny_model_path):
    class FifoWithMaskedKL(Policy):
        def score(self, pool):
            return 0 * pool.masked_kl(5, 8) + pool.slot

    memory = load_memory_model(get_tiny_model_path(), FifoWithMaskedKL(), pool_rows=40)
    control = load_memory_model(get_tiny_model_path(), "fifo", pool_rows=40)
    for seed in range(3):
        memory.write(create_random_token_ids(9, seed))
        control.write(create_random_token_ids(9, seed))
    assert torch.equal(memory.logits("Now"), control.logits("Now"))


def test_masked_kl_resolves_divergences_below_bfloat16_precision(get_tiny_model_path):
    divergences = []

    class MaskedKLRecorder(Policy):
        def score(self, pool):
            divergences.append(pool.masked_kl(pool.rows, 2)[0])
            return pool.slot

    for dtype in ("float32", "bfloat16"):
        memory = MemoryModel.load(
            get_tiny_model_path(), MaskedKLRecorder(), dtype=dtype, pool_rows=400
        )
        memory.write("One passage.")
    float32_quantile, bfloat16_quantile = (
        float(divergence.quantile(0.1)) for divergence in divergences if len(divergence) == 400
    )
    assert bfloat16_quantile == pytest.approx(float32_quantile, rel=0.2)


@given(st.lists(st.integers(-1, 599), max_size=30))
def test_token_texts_concatenate_to_prefix_of_decoded_text(token_ids):
    tokenizer = get_tiny_tokenizer()
    texts = signals.decode_token_texts(tokenizer, token_ids)
    valid_ids = [token_id for token_id in token_ids if token_id >= 0]
    assert len(compute_token_importance(texts)) == len(token_ids)
    assert tokenizer.decode(valid_ids, skip_special_tokens=True).startswith("".join(texts))
