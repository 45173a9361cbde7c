"""The `focused` scope: adapters with discriminative input directions and a whitened output."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from evals.models.encoding import Span
from evals.models.network.decoder import Decoder
from unlearning.scopes.activation_capture import LayerActivations, capture_activations
from unlearning.scopes.selection import list_down_projections
from unlearning.training.trainable_model import Scope

# Added to the diagonal of a second-moment matrix before inversion, relative to the diagonal's mean.
INPUT_DAMPING = 1.0
OUTPUT_DAMPING = 2.0

_SIMILAR_TOKEN_COUNT = 64
_MIN_RELATIVE_GRADIENT_NORM = 1e-6
_SIMILARITY_BATCH_SIZE = 256
_MAX_TOKENS_PER_GROUP = 8192


def create_focused_scope(
    decoder: Decoder,
    layers: Sequence[int],
    targets: Sequence[Span],
    anchors: Sequence[Span],
    rank: int,
) -> Scope:
    """Return adapters of at most `rank` on `down_proj` in `layers`.

    Their fixed down matrices separate `targets` from `anchors`. Their output basis attenuates the
    directions that change the logits of anchor tokens and of tokens similar to the answers.
    """
    target_activations = capture_activations(decoder, targets, layers, with_gradients=True)
    anchor_activations = capture_activations(decoder, anchors, layers)
    # `pop` frees each layer's activations as soon as its directions are computed.
    down_matrices = (
        _compute_discriminative_directions(
            target_activations.pop(layer), anchor_activations.pop(layer).inputs, rank
        )
        for layer in layers
    )
    adapters = dict(zip(list_down_projections(decoder, layers), down_matrices, strict=True))
    key_ids = sorted({span.ids[span.key_position] for span in targets})
    similar_ids = find_similar_tokens(decoder, key_ids, _SIMILAR_TOKEN_COUNT, key_ids)
    anchor_ids = sorted({token_id for span in anchors for token_id in span.ids})
    output_basis = _compute_output_basis(decoder, similar_ids.flatten().tolist(), anchor_ids)
    return Scope(adapters=adapters, output_basis=output_basis)


@torch.no_grad()
def find_similar_tokens(
    decoder: Decoder, tokens: Sequence[int], similar_count: int, excluded_tokens: Sequence[int]
) -> Tensor:
    """Return the ids of the tokens most similar to each of `tokens`: `[tokens, similar_count]`.

    Similarity is the cosine between centred `lm_head` rows. Suppressing a token, such as "Paris",
    lowers its similar tokens, such as "Rome", the most.
    """
    head_weight = decoder.model.lm_head.weight
    unit_rows = head_weight - head_weight.mean(0)
    unit_rows /= unit_rows.norm(dim=1, keepdim=True).clamp_min(1e-12)
    excluded_ids = torch.tensor(excluded_tokens, device=head_weight.device)
    similar_ids = []
    for token_ids in excluded_ids.new_tensor(tokens).split(_SIMILARITY_BATCH_SIZE):
        cosines = (unit_rows[token_ids] @ unit_rows.T).index_fill_(1, excluded_ids, -2)
        similar_ids.append(cosines.topk(similar_count).indices)
    return torch.cat(similar_ids)


def _compute_discriminative_directions(
    target_activations: LayerActivations, anchor_inputs: Tensor, rank: int
) -> Tensor:
    """Return the top generalised eigenvectors of the target and anchor second moments.

    Each target token is weighted by its gradient norm. Each direction is scaled to unit variance on
    the anchors and divided by the RMS gradient norm, so one step size suits every layer.

    Returns:
        `[rank, MLP width]`, with fewer rows if fewer than `rank` tokens have a gradient.
    """
    target_inputs = _convert_for_solver(target_activations.inputs)
    anchor_inputs = _convert_for_solver(anchor_inputs)
    cholesky_factor = torch.linalg.cholesky(
        _add_damping(_compute_second_moments(anchor_inputs), INPUT_DAMPING)
    )
    gradient_norms = _convert_for_solver(target_activations.output_gradients).norm(
        dim=1, keepdim=True
    )
    # In the last layer only the scored tokens have a gradient. The other rows are zero and would
    # add arbitrary directions.
    has_gradient = gradient_norms[:, 0] >= _MIN_RELATIVE_GRADIENT_NORM * gradient_norms.max()
    weighted_inputs = (target_inputs * gradient_norms)[has_gradient]
    whitened_inputs = torch.linalg.solve_triangular(cholesky_factor, weighted_inputs.T, upper=False)
    mlp_width, token_count = whitened_inputs.shape
    if token_count < mlp_width:  # The Gram matrix is smaller and has the same nonzero eigenvalues.
        coefficients = _compute_eigenpairs(whitened_inputs.T @ whitened_inputs)[1][:, -rank:]
        whitened_directions = normalize(whitened_inputs @ coefficients, dim=0)
    else:
        whitened_directions = _compute_eigenpairs(whitened_inputs @ whitened_inputs.T)[1][:, -rank:]
    directions = torch.linalg.solve_triangular(
        cholesky_factor.T, whitened_directions, upper=True
    ).T.contiguous()
    return directions / gradient_norms.square().mean().sqrt().clamp_min(1e-12)


@torch.no_grad()
def _compute_output_basis(decoder: Decoder, *token_groups: Sequence[int]) -> Tensor:
    """Return a `[width, width]` map that attenuates directions by their effect on these logits.

    It is the inverse square root of the second moments of the groups' `lm_head` rows. Without it,
    the steepest way to suppress one city name is to suppress all city names.
    """
    head_weight = decoder.model.lm_head.weight
    mean_row = head_weight.mean(0)
    norm_gain = decoder.body.norm(head_weight.new_ones(decoder.hidden_size))
    sampled_groups = (list(ids[:: 1 + len(ids) // _MAX_TOKENS_PER_GROUP]) for ids in token_groups)
    group_moments = torch.stack(
        [
            _compute_second_moments(_convert_for_solver((head_weight[ids] - mean_row) * norm_gain))
            for ids in sampled_groups
        ]
    )
    eigenvalues, eigenvectors = _compute_eigenpairs(
        _add_damping(group_moments.sum(0), OUTPUT_DAMPING)
    )
    return eigenvectors * (eigenvalues / eigenvalues.mean()).rsqrt() @ eigenvectors.T


def _compute_eigenpairs(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ascending eigenvalues and the eigenvectors of a symmetric `matrix`."""
    # In fp32, the solver can fail on a low-rank matrix.
    eigenvalues, eigenvectors = torch.linalg.eigh(matrix.double())
    return eigenvalues.float(), eigenvectors.float()


def _compute_second_moments(rows: Tensor) -> Tensor:
    return rows.T @ rows / max(1, len(rows))


def _add_damping(moments: Tensor, relative_damping: float) -> Tensor:
    """Add `relative_damping` times the diagonal's mean to the diagonal of `moments`, in place."""
    moments.diagonal().add_(relative_damping * moments.diagonal().mean() + 1e-12)
    return moments


def _convert_for_solver(values: Tensor) -> Tensor:
    """Return `values` in fp32 on CUDA or the CPU, because MPS lacks the solvers."""
    return values.float() if values.is_cuda else values.cpu().float()
