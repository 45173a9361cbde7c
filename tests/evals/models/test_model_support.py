"""End-to-end edits of each model family, chat models, PEFT adapters and 4-bit backbones."""

import copy
import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, Gemma3Config, Gemma3ForConditionalGeneration

from evals import UserError, load_facts
from evals.models.encoding import Encoder
from evals.models.loading.checkpoint import Checkpoint
from evals.models.network.decoder import Decoder
from evals.models.scoring import Scorer
from memory_pool import evict
from tests.conftest import (
    ALL_FAMILY_CONFIGS,
    compute_reference_log_probs,
    get_tiny_tokenizer,
    load_saved_model,
)
from unlearning import QRou, unlearn

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
    "<s>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def assert_record_matches_saved_model(run, facts_file):
    """Assert that the first fact's probability changed, and that the saved model reproduces it."""
    model = load_saved_model(run)
    encoder = Encoder(AutoTokenizer.from_pretrained(run.folder / "model"))
    initial_probability, *_, final_probability = run.array("whole_answer")[0]
    [span] = encoder.encode_fact(load_facts(facts_file).facts[0]).spans
    log_probs = compute_reference_log_probs(model, span)
    expected = log_probs[range(len(span.scored_ids)), span.scored_ids].sum().exp()
    assert final_probability == pytest.approx(float(expected), rel=1e-3)
    assert final_probability != initial_probability


@pytest.mark.parametrize("family", [*ALL_FAMILY_CONFIGS][1:])
def test_unlearn_supports_each_family(small_run_options, get_tiny_model_path, family):
    options = small_run_options | {"model": get_tiny_model_path(family), "steps": 2}
    [run] = unlearn("qrou-guarded:rounding=false", **options)
    assert run.record.status == "ok"
    assert run.array("first_token")[0, -1] < run.array("first_token")[0, 0]
    # The saved model loads with transformers' default attention, which omits Gemma 2's soft cap.
    if family != "gemma2":
        assert_record_matches_saved_model(run, small_run_options["facts"])


def test_unlearn_supports_gemma_3_with_vision_tower(
    small_run_options, load_reference_model, tmp_path
):
    vision_config = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 8,
        "patch_size": 4,
    }
    text_config = load_reference_model("gemma3_text").config.to_dict()
    config = Gemma3Config(
        text_config=text_config, vision_config=vision_config, mm_tokens_per_image=4
    )
    model_directory = tmp_path / "multimodal"
    Gemma3ForConditionalGeneration(config).save_pretrained(model_directory)
    get_tiny_tokenizer().save_pretrained(model_directory)
    [run] = unlearn("ga:lr=1e-3", **small_run_options | {"model": model_directory})
    assert_record_matches_saved_model(run, small_run_options["facts"])


def test_evict_rejects_gemma(ungated_run_options, get_tiny_model_path):
    with pytest.raises(UserError, match="'gemma2' family"):
        evict(**ungated_run_options | {"model": get_tiny_model_path("gemma2")})


@pytest.fixture
def chat_model_directory(get_tiny_model_path, tmp_path):
    model_directory = shutil.copytree(get_tiny_model_path(), tmp_path / "chat")
    tokenizer = copy.deepcopy(get_tiny_tokenizer())
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(model_directory)
    # Many published configs set `temperature` without `do_sample`.
    generation_config = {"eos_token_id": [1, 5], "temperature": 0.3}
    (model_directory / "generation_config.json").write_text(json.dumps(generation_config))
    return model_directory


def test_saved_model_preserves_chat_template_and_generation_config(
    small_run_options, chat_model_directory
):
    [run] = unlearn(**small_run_options | {"model": chat_model_directory})
    assert AutoTokenizer.from_pretrained(run.folder / "model").chat_template == CHAT_TEMPLATE
    generation_config = load_saved_model(run).generation_config
    assert generation_config.eos_token_id == [1, 5]
    assert generation_config.temperature == 0.3


def test_retain_chat_is_scored_from_first_assistant_turn(
    small_run_options, chat_model_directory, tmp_path
):
    messages = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    conversations_path = tmp_path / "conversations.jsonl"
    conversations_path.write_text(json.dumps({"conversations": messages}))
    scored_texts = []

    class RecordingQRou(QRou):
        def retaining(self, edit):
            scored_texts.append(edit.encoder.tokenizer.decode(edit.general_spans[0].scored_ids))
            return super().retaining(edit)

    options = small_run_options | {"retain_chat": conversations_path, "steps": 1}
    unlearn(RecordingQRou(ewc=0, ortho=0), **options | {"model": chat_model_directory})
    assert scored_texts == ["Hello</s>"]
    with pytest.raises(UserError, match="no chat template"):
        unlearn(**options)


@pytest.fixture
def peft_model(load_reference_model):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(copy.deepcopy(load_reference_model()), config).eval()


@pytest.fixture
def adapter_directory(peft_model, tmp_path):
    peft_model.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def test_adapter_is_merged_into_base_model(peft_model, adapter_directory, small_run_options):
    ids = (5, 6, 7)
    checkpoint = Checkpoint.from_name(adapter_directory)
    scorer = Scorer(Decoder.from_checkpoint(checkpoint, "cpu", "float32"), checkpoint.tokenizer)
    expected_logits = peft_model(torch.tensor([ids])).logits[0]
    torch.testing.assert_close(scorer.compute_logits(ids), expected_logits, atol=1e-4, rtol=0)
    assert checkpoint.hash != Checkpoint.from_name(small_run_options["model"]).hash
    [run] = unlearn("ga", **small_run_options | {"model": adapter_directory})
    assert_record_matches_saved_model(run, small_run_options["facts"])
    assert not list((run.folder / "model").glob("adapter*"))


@pytest.mark.parametrize(("is_pickled", "message"), [(False, "lacks tensor"), (True, "pickled")])
def test_incomplete_or_pickled_adapter_is_rejected(
    adapter_directory, small_run_options, is_pickled, message
):
    weights_path = adapter_directory / "adapter_model.safetensors"
    weights = load_file(weights_path)
    save_file({name: weight for name, weight in weights.items() if ".3." not in name}, weights_path)
    if is_pickled:
        weights_path.rename(weights_path.with_suffix(".bin"))
    with pytest.raises(UserError, match=message):
        unlearn(**small_run_options | {"model": adapter_directory})


@pytest.mark.parametrize("method", ["lora-ga", "qrou-guarded"])
def test_load_in_4bit_saves_unquantised_weights(small_run_options, load_reference_model, method):
    [run] = unlearn(f"{method}:layers=3", **small_run_options, load_in_4bit=True)
    assert_record_matches_saved_model(run, small_run_options["facts"])
    original_weights = load_reference_model().state_dict()
    saved_weights = load_saved_model(run).state_dict()
    changed_layers = {
        name.split(".")[2]
        for name, weight in original_weights.items()
        if not weight.equal(saved_weights[name])
    }
    assert changed_layers == {"3"}


def test_load_in_4bit_rejects_training_of_base_weights(small_run_options):
    with pytest.raises(UserError, match="scope=lora"):
        unlearn("qrou", **small_run_options, load_in_4bit=True)


@requires_cuda
@pytest.mark.parametrize("method", ["qrou-guarded", "qrou-pti:wronskian=true", "gru", "repbend"])
def test_unlearn_runs_on_cuda(small_run_options, method):
    [run] = unlearn(method, **small_run_options | {"device": "cuda"})
    assert_record_matches_saved_model(run, small_run_options["facts"])
