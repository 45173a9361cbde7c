"""The fraction of a write's rows that survive, measured and expected under random eviction."""

import numpy as np
import torch
from scipy.special import bdtrc
from torch import Tensor

from evals.errors import UserError
from evals.statistics.curves import Array


def resolve_min_layer_count(requested_count: int | None, layer_count: int) -> int:
    """Return m for survival in at least m layers. It defaults to half of `layer_count`."""
    if requested_count is not None and requested_count > layer_count:
        raise UserError(
            f"--at-least is {requested_count}, but there are {layer_count} layers; "
            "specify at most the layer count"
        )
    return requested_count or (layer_count + 1) // 2


def compute_row_survival(
    pool_addresses: Tensor, row_addresses: Tensor, min_layer_count: int
) -> Array:
    """Return the fraction of `row_addresses` that the pool still contains.

    Args:
        pool_addresses: The addresses in the pool, `[layers, slots]`.
        row_addresses: The addresses of the tracked rows, `[..., rows]`.
        min_layer_count: The threshold of the third measure.

    Returns:
        `[..., 3]`: the fraction per layer, in any layer, and in at least `min_layer_count` layers.
    """
    layer_counts_by_address = torch.bincount(
        pool_addresses[pool_addresses >= 0], minlength=int(row_addresses.max()) + 1
    )
    layer_counts = layer_counts_by_address[row_addresses].cpu().numpy()
    measures = np.stack(
        [layer_counts / len(pool_addresses), layer_counts >= 1, layer_counts >= min_layer_count], -1
    )
    return np.asarray(measures.mean(-2))


def compute_chance_survival(
    survival_probability: Array, layer_count: int, min_layer_count: int, shared: bool
) -> Array:
    """Return the expectation of `compute_row_survival` under random eviction, `[..., 3]`.

    `survival_probability` is a row's probability of surviving in one layer: the product of
    1 - K/N over all later writes. Unless `shared` is true, the layers are independent, so the
    number of layers that contain a row is binomial.
    """
    tail_probabilities = (
        survival_probability if shared else bdtrc(threshold - 1, layer_count, survival_probability)
        for threshold in (1, min_layer_count)
    )
    return np.stack([survival_probability, *tail_probabilities], -1)
