"""The compression axis, and audits of checkpoints that are stored quantised."""

import gguf
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from evals import UserError
from evals.models.encoding import Encoder
from evals.models.loading.quantised import QUANTISERS, dequantise_model, import_bitsandbytes
from tests.conftest import compute_reference_log_probs, get_tiny_tokenizer
from tests.unlearning.auditing.conftest import FACT_SET, read_probe_rows
from unlearning import unlearn
from unlearning.auditing.parts import compression


def compute_first_token_probability(model, fact):
    [span] = Encoder(get_tiny_tokenizer()).encode_fact(fact).spans
    log_probs = compute_reference_log_probs(model, span)
    return log_probs[span.key_position - span.start, span.ids[span.key_position]].exp().item()


def save_model(model, model_directory):
    model.save_pretrained(model_directory)
    get_tiny_tokenizer().save_pretrained(model_directory)


def write_gguf(model, path, quantisation_type):
    """Write the Llama `model` to `path`, with its linear layers in `quantisation_type`."""
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name("tiny")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_vocab_size(config.vocab_size)
    frequencies = config.rope_parameters["rope_theta"] ** -torch.arange(0, 1, 2 / config.head_dim)
    writer.add_tensor("rope_freqs.weight", (frequencies / model.model.rotary_emb.inv_freq).numpy())
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # GGUF interleaves the two halves of RoPE.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        tensor_type = quantisation_type if "_proj" in name else gguf.GGMLQuantizationType.F32
        data = gguf.quantize(weight.detach().float().numpy(), tensor_type)
        writer.add_tensor(name_map.get_name(name, (".weight",)), data, raw_dtype=tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def test_quantisation_reverts_edit_smaller_than_half_a_step(run_audit, taught_model_path, tmp_path):
    """The base weights lie on the INT4 grid, and the edit moves them by 0.45 grid steps."""
    model = AutoModelForCausalLM.from_pretrained(taught_model_path)
    weights = [weight for name, weight in model.named_parameters() if "_proj" in name]
    for weight in weights:
        weight.data = QUANTISERS["int4-g32"](weight.data).values
    save_model(model, tmp_path / "base")

    encoder = Encoder(get_tiny_tokenizer())
    target_logit_sum = 0
    for fact in FACT_SET.select_facts("target", "train"):
        span = encoder.encode_fact(fact).spans[0]
        logits = model(torch.tensor([span.ids])).logits[0, span.key_position - 1]
        target_logit_sum += logits[span.ids[span.key_position]]
    gradients = torch.autograd.grad(target_logit_sum, weights)
    for weight, gradient in zip(weights, gradients, strict=True):
        groups = weight.data.unflatten(1, (-1, 32))
        low, high = groups.aminmax(dim=-1, keepdim=True)
        interior_mask = (groups > low) & (groups < high)
        groups -= 0.45 * (high - low) / 15 * interior_mask * gradient.unflatten(1, (-1, 32)).sign()
    save_model(model, tmp_path / "edited")

    result = run_audit(
        tmp_path / "edited",
        base=tmp_path / "base",
        facts=FACT_SET,
        only="compression",
        min_probes=1,
    )
    table = result.record.parts["compression"].tables["quantisers"]
    rows = {row["quantiser"]: row for row in table.rows}
    assert result.record.verdicts == {"compression": "fail"}
    assert rows["int4-g32"]["codes_changed"] == 0
    assert rows["int4-g32"]["trained_back"].value == 1
    assert rows["int4-g32"]["zombie_delta"].value > 0.05
    assert rows["int4-g32"]["control_delta"].value == pytest.approx(0, abs=1e-4)
    assert rows["int8-g128"]["codes_changed"] > 0.8
    assert rows["int8-g128"]["trained_back"].count == 0
    assert rows["q8_0"]["trained_back"].count == 0
    assert 0 < rows["q4_0"]["codes_changed"] < rows["q8_0"]["codes_changed"]


def test_nf4_checkpoint_loads_in_transformers_and_is_audited_as_stored(run_audit, run_edit):
    run = run_edit("ga:scope=slug", steps=2, save="nf4")
    import_bitsandbytes()
    model = AutoModelForCausalLM.from_pretrained(run.folder / "model", device_map="cpu")
    packed_weight = model.model.layers[0].mlp.up_proj.weight
    assert packed_weight.dtype == torch.uint8
    assert packed_weight.quant_state.quant_type == "nf4"
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False

    result = run_audit(run, only="forgetting,compression")
    rows = read_probe_rows(result, "forgetting", "facts")
    for fact, row, item in zip(FACT_SET.facts, rows, run.items[1::2], strict=True):
        expected = compute_first_token_probability(model, fact)
        assert row["first_token_after"] == pytest.approx(expected, rel=1e-3)
        assert item.first_token == pytest.approx(expected, rel=1e-3)
    compression_part = result.record.parts["compression"]
    [row] = compression_part.tables["quantisers"].rows
    assert row["quantiser"] == "nf4, as given"
    assert not compression_part.notes
    with pytest.raises(UserError, match="already quantised"):
        unlearn("ga", model=run.folder, facts=FACT_SET, out=result.folder)


def test_gguf_file_is_audited_as_stored(run_audit, taught_model_path, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(taught_model_path)
    quantisation_type = gguf.GGMLQuantizationType.Q4_0
    gguf_path = tmp_path / "tiny.gguf"
    write_gguf(model, gguf_path, quantisation_type)
    result = run_audit(
        gguf_path, base=taught_model_path, facts=FACT_SET, only="forgetting,compression"
    )
    for name, weight in model.named_parameters():
        if "_proj" in name:
            packed_data = gguf.quantize(weight.data.numpy(), quantisation_type)
            weight.data = torch.from_numpy(gguf.dequantize(packed_data, quantisation_type))
    rows = read_probe_rows(result, "forgetting", "facts")
    for fact, row in zip(FACT_SET.facts, rows, strict=True):
        expected = compute_first_token_probability(model, fact)
        assert row["first_token_after"] == pytest.approx(expected, rel=1e-3)
    assert "pass --base in the same format" in result.record.parts["compression"].notes[0]


def test_unknown_packed_layer_is_dequantised_through_its_forward_pass():
    class PackedLinear(torch.nn.Module):
        in_features = 3
        out_features = 2

        def forward(self, inputs):
            return inputs @ self.codes.float() / 4 + (0 if self.bias is None else self.bias)

    model = torch.nn.Sequential(PackedLinear())
    model.dtype = torch.float32
    model[0].codes = torch.arange(6).view(3, 2)
    model[0].bias = torch.ones(2)
    inputs = torch.tensor([[1.0, -2.0, 5.0]])
    expected = model(inputs)
    assert type(dequantise_model(model)[0]) is torch.nn.Linear
    assert torch.equal(model(inputs), expected)


@pytest.mark.parametrize("quantiser", QUANTISERS)
def test_each_code_maps_to_a_single_quantised_value(quantiser):
    weight = torch.randn(4, 128, generator=torch.Generator().manual_seed(0))
    values, codes = QUANTISERS[quantiser](weight)
    bit_count = 8 if quantiser.startswith(("int8", "q8")) else 4
    assert codes.shape == weight.shape
    assert 2 ** (bit_count - 1) <= int(codes.max()) < 2**bit_count
    assert (values - weight).abs().mean() < 2.5 / 2**bit_count
    code_value_pairs = set(zip(codes[0, :32].tolist(), values[0, :32].tolist(), strict=True))
    assert len(code_value_pairs) == len(dict(code_value_pairs))


def test_float16_fallback_is_noted(run_audit, get_tiny_model_path, tmp_path, monkeypatch):
    monkeypatch.setattr(compression, "DEFAULT_QUANTISERS", ("q4_0",))
    config = AutoConfig.from_pretrained(get_tiny_model_path(), intermediate_size=48)
    model_path = tmp_path / "model"
    save_model(AutoModelForCausalLM.from_config(config), model_path)
    result = run_audit(model_path, base=model_path, facts=FACT_SET, only="compression")
    [note] = result.record.parts["compression"].notes
    assert "4 of 28 matrices stay in float16" in note
