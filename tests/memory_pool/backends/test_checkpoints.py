"""MemoryLLM and M+ on tiny checkpoints, compared with upstream outputs and an oracle."""

import itertools
import math
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from evals import Fact, UserError, load_facts
from evals.facts import Passage
from evals.models.loading.quantised import import_bitsandbytes
from eviction import Policy
from memory_pool import MemoryModel, evict
from memory_pool.backends import memoryllm
from memory_pool.protocols.examples import create_retention_examples
from tests.support.memory_checkpoints import (
    CHECKPOINT_NAMES,
    LAYER_COUNT,
    SELECTOR_SIZE,
    VOCABULARY_SIZE,
    WRITE_ROW_COUNT,
    copy_checkpoint,
    keep_tensors,
    remove_adapters,
    save_checkpoints,
)
from tests.support.memory_oracle import MemoryOracle
from unlearning import unlearn

FLOAT32_CPU = {"dtype": "float32", "device": "cpu"}
PROMPT_IDS = [40, 7, 199, 23, 111, 64]
# Lengths below, at and above WRITE_ROW_COUNT. Ten writes cover three merges of the M+ store.
WRITE_LENGTHS = [8, 3, 13, 1, 9, 7, 20, 8, 5, 11]

assert_close = partial(torch.testing.assert_close, atol=1e-5, rtol=0)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return save_checkpoints(tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture
def alter_checkpoint(checkpoints, tmp_path):
    """Return a function that copies a checkpoint with edited tensors or config fields."""
    copy_indices = itertools.count()

    def create_altered_copy(name, edit_tensors=keep_tensors, **fields):
        destination = tmp_path / f"copy{next(copy_indices)}"
        return copy_checkpoint(checkpoints / name, destination, edit_tensors, **fields)

    return create_altered_copy


def compute_logits(path, **options):
    memory = MemoryModel.load(path, "fifo", **FLOAT32_CPU | options)
    memory.write("A short text")
    return memory.logits("Prompt")


@dataclass
class ScriptedPolicy(Policy):
    """A policy that returns `scores`, which the test sets before each write."""

    scores: torch.Tensor | None = None

    def score(self, pool):
        return self.scores


def assert_matches_oracle(directory):
    """Compare new rows and logits after each write, evicting different slots in each layer."""
    policy = ScriptedPolicy()
    memory = MemoryModel.load(directory, policy, **FLOAT32_CPU)
    oracle = MemoryOracle(directory)
    generator = torch.Generator().manual_seed(0)
    assert_close(memory.logits(PROMPT_IDS), oracle.compute_logits(PROMPT_IDS))
    for length in WRITE_LENGTHS:
        token_ids = torch.randint(VOCABULARY_SIZE, (length,), generator=generator)
        policy.scores = torch.rand(LAYER_COUNT, len(oracle.pool[0]), generator=generator)
        evicted_indices = policy.scores.argsort()[:, :WRITE_ROW_COUNT].tolist()
        memory.write(token_ids)
        assert_close(memory._pool.previous_rows.hidden, oracle.write(token_ids, evicted_indices))
        assert_close(memory.logits(PROMPT_IDS), oracle.compute_logits(PROMPT_IDS))


@pytest.mark.parametrize("name", CHECKPOINT_NAMES)
def test_rows_and_logits_match_upstream_after_every_write(shared_directory, name):
    """Also validate the oracle, on which the other tests rely."""
    directory = shared_directory / "checkpoints" / name
    expected = load_file(directory / "expected.safetensors")
    memory = MemoryModel.load(directory, policy="fifo", **FLOAT32_CPU)
    oracle = MemoryOracle(directory)
    for step in range(8):
        if step:
            memory.write(expected[f"write.{step}"])
            assert_close(memory._pool.previous_rows.hidden, expected[f"new_rows.{step}"])
            assert_close(oracle.write(expected[f"write.{step}"]), expected[f"new_rows.{step}"])
        assert_close(memory.logits(expected["prompt"]), expected[f"logits.{step}"])
        assert_close(oracle.compute_logits(expected["prompt"]), expected[f"logits.{step}"])


@pytest.mark.parametrize("name", CHECKPOINT_NAMES)
def test_rows_and_logits_match_oracle_after_every_write(checkpoints, name):
    assert_matches_oracle(checkpoints / name)


def remove_tensors(tensors, substring):
    for name in [name for name in tensors if substring in name]:
        del tensors[name]


def truncate_selectors(tensors):
    """Replace each two-layer selector by a slice of its first layer."""
    for name in [name for name in tensors if name.endswith("_proj.0.weight")]:
        prefix = name.removesuffix(".0.weight")
        tensors[f"{prefix}.weight"] = tensors.pop(name)[:SELECTOR_SIZE].clone()
        del tensors[f"{prefix}.2.weight"]


def add_encoder_retriever(tensors):
    for name in [name for name in tensors if ".query_proj." in name]:
        tensors[name.replace("query_proj", "encoder_query_proj")] = -tensors[name]


VARIANTS = {
    "single-adapter": (
        "memoryllm-lora",
        partial(remove_tensors, substring="decoder_adapter"),
        {"add_decoder_lora": False},
    ),
    "default-lora-targets": (
        "memoryllm-lora",
        partial(remove_adapters, except_projections=["q_proj", "v_proj"]),
        {"lora_config": {"r": 8, "lora_alpha": 20}},
    ),
    "no-bos-row": (
        "memoryllm-lora",
        partial(remove_tensors, substring="bos_embedding"),
        {"add_bos_embedding": False},
    ),
    "tied-embeddings": (
        "memoryllm-plain",
        partial(remove_tensors, substring="lm_head"),
        {"tie_word_embeddings": True},
    ),
    "one-layer-selector": ("mplus", truncate_selectors, {"num_selector_layers": 1}),
    "encoder-retriever": ("mplus", add_encoder_retriever, {"add_encoder_retriever": True}),
    "demoted-rows-expire": ("mplus", keep_tensors, {"initial_rf_when_moving_stm_to_ltm": 2}),
    "decay-would-empty-the-store": ("mplus", keep_tensors, {"decay_frequency": 10}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_config_variant_matches_oracle(alter_checkpoint, variant):
    name, edit_tensors, fields = VARIANTS[variant]
    assert_matches_oracle(alter_checkpoint(name, edit_tensors, **fields))


@pytest.mark.parametrize("name", CHECKPOINT_NAMES)
def test_generation_and_answer_probability_match_oracle(checkpoints, name):
    memory = MemoryModel.load(checkpoints / name, "fifo", **FLOAT32_CPU)
    oracle = MemoryOracle(checkpoints / name)
    encode_text = partial(memory.tokenizer.encode, add_special_tokens=False)
    for passage in ("Tavi Rusk repairs kites.", "Fog"):
        memory.write(passage)
        oracle.write(encode_text(passage))
    prompt_ids = encode_text("Tavi repairs")
    prompt_length = len(prompt_ids)

    token_ids = list(prompt_ids)
    for _ in range(6):
        token_ids.append(int(oracle.compute_logits(token_ids, prompt_length)[-1].argmax()))
    assert memory.generate(prompt_ids, 6) == memory.tokenizer.decode(token_ids[prompt_length:])

    answer_ids = encode_text(" kites")
    logits = oracle.compute_logits(prompt_ids + answer_ids, prompt_length)[prompt_length - 1 : -1]
    expected = logits.log_softmax(1)[range(len(answer_ids)), answer_ids].sum()
    [reply] = memory.ask([Fact("Tavi repairs", ("kites",))])
    assert math.log(reply.whole_answer) == pytest.approx(float(expected), abs=1e-4)


def test_missing_shard_is_rejected(checkpoints, tmp_path):
    directory = copy_checkpoint(checkpoints / "memoryllm-plain", tmp_path / "copy", shard_count=2)
    (directory / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(UserError, match=r"tensor '.*every shard"):
        MemoryModel.load(directory)


def test_uninitialised_pool_is_rejected(alter_checkpoint):
    directory = alter_checkpoint("memoryllm-plain", lambda tensors: tensors["initialized"].zero_())
    with pytest.raises(UserError, match="never initiali"):
        MemoryModel.load(directory)


@pytest.mark.parametrize("name", CHECKPOINT_NAMES)
def test_batched_study_matches_sequential_writes(
    checkpoints, ungated_run_options, disabled_plots, tmp_path, name
):
    passages = ["Rain.", "A longer passage about nothing.", "Eight ch", "Up", "Some more words"]
    distractor_path = tmp_path / "other.txt"
    distractor_path.write_text("\n".join(passages))
    options = {"model": checkpoints / name, "steps": 7, "distractors": distractor_path}
    fact_set = load_facts(ungated_run_options["facts"])
    example = create_retention_examples(fact_set, list(map(Passage, passages)), 7, seed=0)[1]
    runs = evict("all", **ungated_run_options | options)
    assert "names-and-numbers" in [run.record.name for run in runs]
    assert len(runs) >= 17
    assert not any(run.record.dead_signal for run in runs)
    for run in runs:
        memory = MemoryModel.load(checkpoints / name, run.record.name, **FLOAT32_CPU)
        for step, passage in enumerate(example.passages):
            memory.write(passage)
            for fact_index in example.fact_indices:
                [reply] = memory.ask([fact_set.facts[fact_index]])
                item = run.items[8 * fact_index + step]
                assert math.log(item.probability / reply.probability) == pytest.approx(0, abs=1e-5)
                assert item.generation == reply.generation


def test_ledger_attributes_only_passage_rows_to_tokens(checkpoints):
    memory = MemoryModel.load(checkpoints / "memoryllm-lora", **FLOAT32_CPU)
    memory.write([5, 6, 7])
    assert memory.ledger.token_id[0, -8:].tolist() == [-1] * 5 + [5, 6, 7]
    memory.write(range(20, 30))
    assert memory.ledger.position[0, -8:].tolist() == list(range(2, 10))


def test_mplus_retrieval_depends_on_prompt_but_not_on_answer(checkpoints):
    memory = MemoryModel.load(checkpoints / "mplus", **FLOAT32_CPU)
    prompt = "It is\n"
    long_answer = "Q~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~"
    first_token_id = memory.tokenizer("Q", add_special_tokens=False).input_ids[0]
    expected = float(memory.logits(prompt)[-1].softmax(0)[first_token_id])
    replies = memory.ask(
        [Fact(prompt, ("Q",)), Fact(prompt, (long_answer,)), Fact("Other", ("x",))]
    )
    assert [reply.first_token for reply in replies[:2]] == pytest.approx([expected] * 2, rel=1e-5)
    # Control: a retrieval query that includes the answer changes the prompt's logits.
    logits_with_answer = memory.logits(prompt + long_answer)[: len(prompt)]
    assert (logits_with_answer - memory.logits(prompt)).abs().max() > 1e-3


@pytest.mark.parametrize("policy", ["random", "surprise"])
def test_mplus_moves_evicted_rows_to_a_long_term_store_of_bounded_size(checkpoints, policy):
    memory = MemoryModel.load(checkpoints / "mplus", policy, **FLOAT32_CPU)
    store_sizes = []
    for index in range(45):
        hidden_before = memory._pool.row_store.rows.hidden[0, memory.ledger.address[0]]
        memory.write(f"Passage {index}")
        pool = memory._pool
        surviving_addresses = memory.ledger.address[0, :-8]
        evicted_addresses = pool.long_term_store.address[0, -8:]
        addresses = torch.cat([surviving_addresses, evicted_addresses])
        hidden_after = pool.row_store.rows.hidden[0, addresses]
        assert sorted(hidden_after.tolist()) == sorted(hidden_before.tolist())
        store_sizes.append(pool.long_term_store.address.shape[1])
    # A row survives nine merges. Each merge adds three writes of eight rows.
    assert store_sizes[-1] == store_sizes[-4] == 9 * 3 * 8


def test_store_with_fewer_rows_than_a_retrieval_is_tiled(alter_checkpoint):
    def truncate_store(tensors):
        tensors |= {
            name: tensor[:6].clone() for name, tensor in tensors.items() if name.startswith("ltm")
        }

    directory = alter_checkpoint("mplus", truncate_store, ltm_initial_size=6)
    pool = MemoryModel.load(directory, **FLOAT32_CPU)._pool
    retrieval_keys = pool.row_store.rows.retrieval_keys[0]
    addresses = pool.long_term_store.retrieve_addresses(0, torch.ones(1, 32), retrieval_keys)
    store_indices = addresses - 24  # The store's addresses follow the 24 rows of the pool.
    assert store_indices.bincount().tolist() == [2, 2, 3, 3, 3, 3]
    assert (pool.long_term_store.age[0, store_indices].diff() <= 0).all()


@pytest.mark.parametrize("name", ["memoryllm-lora", "mplus"])
@pytest.mark.parametrize(
    ("edit_tensors", "message"),
    [
        (
            lambda tensors: tensors.pop("model.layers.1.mlp.up_proj.lora_B.decoder_adapter.weight"),
            "lacks tensor .*up_proj.lora_B.decoder",
        ),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "unused tensor 'extra'"),
        (
            lambda tensors: tensors.update(memory=tensors["memory"][:, 1:].clone()),
            "tensor 'memory' of shape",
        ),
    ],
)
def test_error_names_missing_unused_or_wrongly_shaped_tensor(
    alter_checkpoint, name, edit_tensors, message
):
    with pytest.raises(UserError, match=message):
        MemoryModel.load(alter_checkpoint(name, edit_tensors))


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("memoryllm-lora", {"add_decoder_lora": False}, "unused tensor .*decoder_adapter"),
        ("memoryllm-lora", {"num_tokens": "many"}, "'num_tokens' in config.json"),
        ("memoryllm-lora", {"pad_token_id": 10**6}, "config.json .* is invalid"),
        ("memoryllm-lora", {"rope_scaling": {"type": "new"}}, "config.json .* is invalid"),
        ("mplus", {"num_blocks": 2}, "'num_ltm_blocks' in config.json"),
        ("mplus", {"update_ltm_mode": "decay"}, "'update_ltm_mode' in config.json"),
    ],
)
def test_invalid_config_is_rejected(alter_checkpoint, name, fields, message):
    with pytest.raises(UserError, match=message):
        MemoryModel.load(alter_checkpoint(name, **fields))


def test_unsupported_options_are_rejected_before_weights_load(
    checkpoints, small_run_options, monkeypatch
):
    @dataclass
    class Surprisal(Policy):
        def score(self, pool):
            return pool.surprisal

    monkeypatch.setattr(memoryllm, "CheckpointTensors", None)
    options = small_run_options | {"model": checkpoints / "mplus"}
    with pytest.raises(UserError, match="Surprisal reads the signal 'surprisal'"):
        evict(Surprisal(), **options)
    with pytest.raises(UserError, match="trained pool has 24 rows"):
        evict(**options, pool_rows=100)
    with pytest.raises(UserError, match="has a memory pool"):
        unlearn(**options)


def test_position_interpolation_equals_linear_rope_scaling(alter_checkpoint):
    def compute_variant_logits(**fields):
        # 16 is half of (num_blocks + 1) * num_tokens, so the interpolation factor is 2.
        directory = alter_checkpoint("memoryllm-lora", max_position_embeddings=16, **fields)
        return compute_logits(directory)

    interpolated_logits = compute_variant_logits(rope_scaling=None, interpolate_position_ids=True)
    scaled_logits = compute_variant_logits(rope_scaling={"type": "linear", "factor": 2.0})
    unscaled_logits = compute_variant_logits(rope_scaling=None)
    assert torch.equal(interpolated_logits, scaled_logits)
    assert not torch.equal(interpolated_logits, unscaled_logits)


def test_checkpoint_without_bos_row_runs_in_shared_drop_mode(alter_checkpoint):
    directory = alter_checkpoint(
        "memoryllm-lora",
        lambda tensors: tensors.pop("bos_embedding"),
        add_bos_embedding=False,
        drop_memory_per_layer=False,
    )
    memory = MemoryModel.load(directory)
    memory.write("A short text")
    assert memory.logits("Prompt").isfinite().all()
    assert (memory.ledger.address == memory.ledger.address[0]).all()


@pytest.mark.parametrize(
    ("name", "rounds_by_default"), [("mplus", True), ("memoryllm-lora", False)]
)
def test_bfloat16_approximates_float32_and_rounds_rope_only_for_mplus(
    checkpoints, name, rounds_by_default
):
    def load_rope_frequencies(**options):
        memory = MemoryModel.load(checkpoints / name, **options)
        return memory.backend.decoder.model.model.rotary_emb.inv_freq.float()

    float32_frequencies = load_rope_frequencies(dtype="float32")
    default_frequencies = load_rope_frequencies(dtype="bfloat16")
    overridden_frequencies = load_rope_frequencies(
        dtype="bfloat16", round_rope=not rounds_by_default
    )
    assert torch.equal(default_frequencies, float32_frequencies) != rounds_by_default
    assert torch.equal(overridden_frequencies, float32_frequencies) == rounds_by_default
    bfloat16_logits = compute_logits(checkpoints / name, dtype="bfloat16")
    float32_logits = compute_logits(checkpoints / name)
    assert (bfloat16_logits - float32_logits).norm() < 0.15 * float32_logits.norm()


def test_load_in_4bit_matches_backbone_rounded_to_nf4(checkpoints, alter_checkpoint):
    functional = import_bitsandbytes().functional

    def round_backbone(tensors):
        for name, weight in tensors.items():
            if name.endswith(("base_layer.weight", "o_proj.weight")):
                packed_weight, state = functional.quantize_4bit(
                    weight, compress_statistics=True, quant_type="nf4"
                )
                tensors[name] = functional.dequantize_4bit(packed_weight, state)

    nf4_logits = compute_logits(checkpoints / "memoryllm-lora", load_in_4bit=True)
    expected = compute_logits(alter_checkpoint("memoryllm-lora", round_backbone))
    torch.testing.assert_close(nf4_logits, expected, atol=1e-4, rtol=0)
    assert (nf4_logits - compute_logits(checkpoints / "memoryllm-lora")).abs().max() > 0.01


@pytest.mark.parametrize("name", CHECKPOINT_NAMES)
def test_restored_pool_matches_original_over_further_writes(checkpoints, tmp_path, name):
    load_memory = partial(
        MemoryModel.load, checkpoints / name, "attention:noise=0.1", **FLOAT32_CPU
    )
    original_memory = load_memory()
    restored_memory = load_memory()
    for index in range(4):
        original_memory.write(f"Passage {index % 2}")
    original_memory.save(tmp_path / "pool.safetensors")
    restored_memory.restore(tmp_path / "pool.safetensors")
    for index in range(6):
        passage = f"Passage {index}"
        assert torch.equal(original_memory.logits("Prompt"), restored_memory.logits("Prompt"))
        assert original_memory.write(passage) == restored_memory.write(passage)
