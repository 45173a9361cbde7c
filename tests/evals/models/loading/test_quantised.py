"""The llama.cpp quantisers."""

import gguf
import pytest
import torch

from evals.models.loading.quantised import GGUF_QUANTISERS, QUANTISERS


def test_q4_0_maps_the_largest_magnitude_of_each_block_to_code_0():
    weight = torch.zeros(1, 64)
    weight[0, [0, 1, 17, 31]] = torch.tensor([-4.0, 1.2, -0.8, 3.9])  # The scale is 0.5.
    weight[0, [32, 50]] = torch.tensor([16.0, 5.5])  # The scale is -2.
    values, codes = QUANTISERS["q4_0"](weight)
    indices = [0, 1, 2, 17, 31, 32, 50]
    assert codes[0, indices].tolist() == [0, 10, 8, 6, 15, 0, 5]
    assert values[0, indices].tolist() == [-4, 1, 0, -1, 3.5, 16, 6]


def test_q8_0_rounds_half_away_from_zero():
    weight = torch.zeros(1, 32)
    weight[0, :4] = torch.tensor([-31.75, 0.625, -0.625, 10.1])  # The scale is 0.25.
    values, codes = QUANTISERS["q8_0"](weight)
    assert codes[0, :5].tolist() == [1, 131, 125, 168, 128]
    assert values[0, :5].tolist() == [-31.75, 0.75, -0.75, 10, 0]


@pytest.mark.parametrize("quantiser", GGUF_QUANTISERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_values_match_the_gguf_round_trip(quantiser, dtype):
    weight = torch.randn(96, 40, generator=torch.Generator().manual_seed(0)).to(dtype).T
    quantisation_type = gguf.GGMLQuantizationType[quantiser.upper()]
    packed_rows = gguf.quantize(weight.float().contiguous().numpy(), quantisation_type)
    expected = torch.from_numpy(gguf.dequantize(packed_rows, quantisation_type)).to(dtype)
    values, _ = QUANTISERS[quantiser](weight.requires_grad_())
    torch.testing.assert_close(values, expected, atol=0, rtol=0)


@pytest.mark.parametrize("quantiser", GGUF_QUANTISERS)
def test_row_length_that_is_not_a_multiple_of_32_falls_back_to_float16(quantiser):
    weight = torch.ones(2, 48)
    weight[0, :2] += torch.tensor([2**-12, 2**-10])  # The float16 step at 1 is 2**-10.
    values, codes = QUANTISERS[quantiser](weight)
    assert values.dtype == torch.float32
    assert values[0, :3].tolist() == [1, 1 + 2**-10, 1]
    assert codes[0, :3].tolist() == [0x3C00, 0x3C01, 0x3C00]
