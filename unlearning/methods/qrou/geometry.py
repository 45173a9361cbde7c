"""The inputs of Q-ROU's weight penalties: Fisher information and truth directions."""

import random
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from evals.models.encoding import Span
from evals.models.network.attention import LaneAttention
from evals.models.packing import PackedBatch, split_into_batches
from evals.models.sampling import create_token_sampler
from evals.storage.hashing import derive_seed
from unlearning.training.edit import Edit, read_true_false_pairs
from unlearning.training.outputs import Outputs
from unlearning.training.trainable_model import TrainableModel

MAX_FISHER_TEXTS = 64
FISHER_BATCH_SIZE = 8

_RESIDUAL_WRITER_PATTERN = re.compile(r"\.(down|o)_proj\.(weight|up)$")


def estimate_fisher_information(
    trainable_model: TrainableModel, spans: Sequence[Span], seed: int
) -> dict[str, Tensor]:
    """Estimate the diagonal Fisher information per token for each trained weight, by name.

    Labels are sampled from the model. Their gradients are then independent with mean zero, so the
    square of a batch's summed gradient estimates the sum of the per-token squared gradients.
    """
    fisher_seed = derive_seed(seed, "fisher")
    sampled_spans = random.Random(fisher_seed).sample(spans, min(len(spans), MAX_FISHER_TEXTS))
    sample_tokens = create_token_sampler(fisher_seed)
    weights = trainable_model.weights
    squared_sums = {
        name: torch.zeros_like(weight, dtype=torch.float32) for name, weight in weights.items()
    }
    with trainable_model.enable_gradients():
        for batch in split_into_batches(sampled_spans, lambda span: 1, FISHER_BATCH_SIZE):
            log_probs = Outputs(trainable_model, batch).log_probs
            labels = sample_tokens(log_probs.detach())[:, None]
            gradients = torch.autograd.grad(log_probs.gather(1, labels).sum(), [*weights.values()])
            for squared_sum, gradient in zip(squared_sums.values(), gradients, strict=True):
                squared_sum += gradient.float().square()
    token_count = max(1, sum(len(span.scored_positions) for span in sampled_spans))
    return {name: squared_sum / token_count for name, squared_sum in squared_sums.items()}


@torch.no_grad()
def compute_truth_directions(trainable_model: TrainableModel, edit: Edit) -> dict[str, Tensor]:
    """Return a `[width]` unit vector for each trained weight that writes to the residual stream.

    The vector is the first principal component of the differences between true and false
    statements, at their last token and the output of the weight's layer.
    """
    decoder = trainable_model.decoder
    lanes = [
        [edit.encoder.encode_passage(text).ids for text in (true_statement, false_statement)]
        for true_statement, false_statement in read_true_false_pairs()
        if true_statement not in edit.request.excluded_sentences
    ]
    packed_batch = PackedBatch(lanes, decoder.device)
    last_nodes = torch.tensor(
        [
            [packed_batch.find_node_path(lane_index, ids)[-1] for ids in lane]
            for lane_index, lane in enumerate(lanes)
        ]
    )
    attention = LaneAttention(decoder, packed_batch)
    hidden = decoder.embed_tokens(packed_batch.tokens.ids)
    differences = []
    for layer in range(max(trainable_model.layer_by_weight_name.values(), default=0) + 1):
        hidden = decoder.run_layers(hidden, attention, [layer])
        true_states, false_states = hidden[last_nodes].float().unbind(1)
        differences.append(true_states - false_states)
    directions = {}
    for name, layer in trainable_model.layer_by_weight_name.items():
        if _RESIDUAL_WRITER_PATTERN.search(name):
            # The differences are not centred, because their common component is the signal.
            direction = torch.linalg.svd(differences[layer].cpu(), full_matrices=False).Vh[0]
            directions[name] = direction.to(trainable_model.weights[name].device)
    return directions
