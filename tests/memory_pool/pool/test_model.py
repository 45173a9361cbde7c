"""Tests of `MemoryModel` writes and reads, against a reference transformers model."""

import pytest
import torch
from transformers import DynamicCache

from evals import UserError
from tests.conftest import POOL_FAMILY_CONFIGS
from tests.support.memory_models import (
    SINK_TOKEN_IDS,
    assert_tensors_close,
    create_random_token_ids,
    load_memory_model,
)


@pytest.mark.parametrize("family", POOL_FAMILY_CONFIGS)
def test_passages_in_empty_pool_match_concatenated_text(
    get_tiny_model_path, load_reference_model, family
):
    memory = load_memory_model(get_tiny_model_path(family), empty=True)
    segments = [SINK_TOKEN_IDS]
    prompt = create_random_token_ids(6, 0)
    for write_id in range(2):
        segments.append(create_random_token_ids(20, write_id + 1))
        assert memory.write(segments[-1]) == write_id
        output = load_reference_model(family)(torch.cat([*segments, prompt])[None])
        assert_tensors_close(memory.logits(prompt), output.logits[0, -6:])


def test_pool_after_evictions_matches_kv_cache_rotated_by_slot(
    get_tiny_model_path, load_reference_model
):
    """The reference stores rows in lists. There are enough writes to compact the row store."""
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    model = load_reference_model()
    memory = load_memory_model(get_tiny_model_path(), empty=True, pool_rows=24)

    def run_reference(token_ids, prefix_rows):
        """Return the logits and new rows. Rows are one list of (key, value) pairs per layer."""
        cache = DynamicCache()
        for layer_index, layer_rows in enumerate(prefix_rows):
            keys, values = (
                torch.stack(vectors, 1)[None] for vectors in zip(*layer_rows, strict=True)
            )
            rope_tables = model.model.rotary_emb(keys, torch.arange(len(layer_rows))[None])
            cache.update(apply_rotary_pos_emb(keys, keys, *rope_tables)[1], values, layer_index)
        output = model(token_ids[None], cache=cache, output_hidden_states=True)
        new_rows = []
        for layer, hidden in zip(model.model.layers, output.hidden_states, strict=False):
            normalised_hidden = layer.input_layernorm(hidden[0])
            keys = layer.self_attn.k_proj(normalised_hidden).view(-1, 2, 8)
            values = layer.self_attn.v_proj(normalised_hidden).view(-1, 2, 8)
            new_rows.append(list(zip(keys, values, strict=True)))
        return output.logits[0], new_rows

    _, sink_rows = run_reference(SINK_TOKEN_IDS, [])
    prompt = create_random_token_ids(5, 99)
    rows_by_write = []
    for seed, length in enumerate([10, 9, 11, 7, 24, 3, 12]):
        passage = create_random_token_ids(length, seed)
        previous_rows = rows_by_write[-1] if rows_by_write else [[]] * 4
        write_prefix = [sink + rows for sink, rows in zip(sink_rows, previous_rows, strict=True)]
        rows_by_write.append(run_reference(passage, write_prefix)[1])
        memory.write(passage)

        origins = torch.stack([memory.ledger.write_id, memory.ledger.position], -1).tolist()
        pool_rows = [
            sink_rows[layer]
            + [rows_by_write[write_id][layer][position] for write_id, position in layer_origins]
            for layer, layer_origins in enumerate(origins)
        ]
        expected_logits, _ = run_reference(prompt, pool_rows)
        assert_tensors_close(memory.logits(prompt), expected_logits)


def test_reads_do_not_modify_pool(get_tiny_model_path):
    memory = load_memory_model(get_tiny_model_path(), "attention", pool_rows=40)
    control = load_memory_model(get_tiny_model_path(), "attention", pool_rows=40)
    for seed in range(4):
        memory.logits("A question")
        memory.generate("Another")
        memory.write(create_random_token_ids(9, seed))
        control.write(create_random_token_ids(9, seed))
    assert torch.equal(memory.logits("Now"), control.logits("Now"))


def test_generate_matches_greedy_decoding_of_logits(get_tiny_model_path):
    memory = load_memory_model(get_tiny_model_path())
    token_ids = [40, 41]
    for _ in range(6):
        token_ids.append(int(memory.logits(token_ids)[-1].argmax()))
    assert memory.generate(token_ids[:2], 6) == memory.tokenizer.decode(token_ids[2:])


@pytest.mark.parametrize(
    ("passage", "message"),
    [
        ("", "empty"),
        (create_random_token_ids(9, 0), "pool of 8 rows is smaller than one write of 9"),
        (torch.tensor([[3, 4]]), "1-D"),
        (torch.tensor([600]), "0 to 599"),
    ],
)
def test_invalid_write_raises_and_does_not_modify_pool(get_tiny_model_path, passage, message):
    memory = load_memory_model(get_tiny_model_path(), pool_rows=8)
    initial_logits = memory.logits("Still")
    with pytest.raises(UserError, match=message):
        memory.write(passage)
    assert torch.equal(memory.logits("Still"), initial_logits)


def test_unsupported_family_error_names_family(get_tiny_model_path):
    with pytest.raises(UserError, match="'gemma' family"):
        load_memory_model(get_tiny_model_path("gemma"))


def test_4bit_logits_approximate_float32_logits(get_tiny_model_path):
    model_path = get_tiny_model_path("qwen2")
    float32_logits = load_memory_model(model_path, load_in_4bit=False, pool_rows=8).logits("Now")
    nf4_logits = load_memory_model(model_path, load_in_4bit=True, pool_rows=8).logits("Now")
    assert 0 < (float32_logits - nf4_logits).norm() < 0.5 * float32_logits.norm()
