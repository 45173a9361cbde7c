"""The assignment of layers to devices."""

import pytest

from evals import UserError
from evals.models.loading.placement import assign_layers_to_devices


def test_layers_use_second_device_only_if_first_is_too_small(load_reference_model):
    model = load_reference_model()
    model_bytes = sum(weight.nbytes for weight in model.parameters())
    assert assign_layers_to_devices(model, {0: model_bytes, 1: model_bytes}) == [0] * 4
    device_bytes = model_bytes * 9 // 10
    device_indices = assign_layers_to_devices(model, {0: device_bytes, 1: device_bytes})
    assert device_indices == sorted(device_indices)
    assert set(device_indices) == {0, 1}
    with pytest.raises(UserError, match="--load-in-4bit"):
        assign_layers_to_devices(model, {0: model_bytes // 2, 1: model_bytes // 4})
