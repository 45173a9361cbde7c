"""Each private PyTorch operator equals its public fallback."""

import pytest
import torch
from torch.testing import assert_close

from evals.models.network import private_ops


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("missing_operator", [None, "ONEDNN_LINEAR", "_REORDER_WEIGHT"])
def test_linear_equals_the_matrix_product(monkeypatch, missing_operator, is_packed, has_bias):
    if missing_operator:
        monkeypatch.setattr(private_ops, missing_operator, None)
        assert not private_ops.can_pack_weights(torch.float32)
    torch.manual_seed(0)
    inputs = torch.randn(5, 16)
    weight = torch.randn(24, 16)
    bias = torch.randn(24) if has_bias else None
    expected = inputs @ weight.T + (bias if has_bias else 0)
    if is_packed:
        weight = private_ops.pack_weight(weight, 64)
    assert_close(private_ops.apply_linear(inputs, weight, bias), expected)


@pytest.mark.parametrize("is_missing", [False, True])
def test_silu_gradient_equals_autograd(monkeypatch, is_missing):
    if is_missing:
        monkeypatch.setattr(private_ops, "_SILU_BACKWARD", None)
    inputs = torch.linspace(-20, 20, 81, requires_grad=True)
    output_gradient = torch.linspace(-1, 2, 81)
    [expected] = torch.autograd.grad(torch.nn.functional.silu(inputs), inputs, output_gradient)
    assert_close(private_ops.compute_silu_gradient(output_gradient, inputs.detach()), expected)


def test_bfloat16_fallback_accepts_no_cpu_that_onednn_rejects(monkeypatch):
    is_supported = private_ops.can_pack_weights(torch.bfloat16)
    monkeypatch.setattr(private_ops, "_IS_BFLOAT16_SUPPORTED", None)
    assert is_supported or not private_ops.can_pack_weights(torch.bfloat16)


def test_find_operator_returns_none_for_a_missing_operator():
    assert private_ops.find_operator("mkldnn", "_missing_operator") is None
