"""Layer-Jaccard: the overlap between the rows that different layers evict."""

from torch import Tensor


def compute_layer_jaccard(eviction_mask: Tensor) -> float:
    """Return the mean Jaccard index over pairs of layers of a `[layers, rows]` mask."""
    return compute_off_diagonal_mean(compute_jaccard_matrix(eviction_mask))


def compute_jaccard_matrix(eviction_mask: Tensor) -> Tensor:
    """Return the Jaccard index, |A and B| / |A or B|, of each layer pair: `[layers, layers]`."""
    float_mask = eviction_mask.float()
    intersections = (float_mask @ float_mask.T).cpu().double()
    evicted_counts = intersections.diagonal()
    return intersections / (evicted_counts[:, None] + evicted_counts - intersections)


def compute_off_diagonal_mean(jaccard_matrix: Tensor) -> float:
    """Return the off-diagonal mean of a matrix with a unit diagonal, or 1 for a single layer."""
    layer_count = len(jaccard_matrix)
    if layer_count <= 1:
        return 1.0
    return (float(jaccard_matrix.sum()) - layer_count) / (layer_count * (layer_count - 1))


def compute_row_jaccard(evicted_addresses: Tensor) -> float:
    """Return Layer-Jaccard by address instead of by slot, from `[layers, evicted rows]`."""
    unique_addresses, indices = evicted_addresses.unique(return_inverse=True)
    address_mask = indices.new_zeros(len(evicted_addresses), len(unique_addresses))
    return compute_layer_jaccard(address_mask.scatter(1, indices, 1))


def compute_chance_jaccard(evicted_count: int, row_count: int) -> float:
    """Return K / (2N - K), the approximate Layer-Jaccard of independently evicting K of N rows."""
    return evicted_count / (2 * row_count - evicted_count)
