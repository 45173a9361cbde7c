"""A training-free memory pool for any supported causal language model.

A row is the key (before RoPE) and value of one token in one layer. Unlike a trained MemoryLLM,
the model reads the pool as ordinary text from which some tokens are missing.
"""

from collections.abc import Sequence
from functools import cache, cached_property, partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from evals.errors import UserError
from evals.models.encoding import Encoder, TokenIds
from evals.models.hardware import choose_devices
from evals.models.loading.checkpoint import Checkpoint, get_context_length
from evals.models.network.attention import LaneAttention, Prefix
from evals.models.network.decoder import Decoder
from evals.models.network.packed_linear import pack_linear_weights
from evals.models.packing import PackedBatch
from evals.storage.text_files import DATA_DIRECTORY, read_lines
from memory_pool.backends.base import MAX_WRITE_TOKENS, Backend, InitialPool, PoolLayout
from memory_pool.settings import DEFAULT_CAPACITY_PASSAGES, TRAINING_FREE_POLICY, PoolSettings
from memory_pool.storage.rows import EncodedPassage, RowStore, RowTensors


class TrainingFree(Backend):
    """A backend that runs the model on `[sink; previous rows; passage]` to get a passage's rows."""

    name = "TrainingFree"

    def __init__(self, checkpoint: Checkpoint, decoder: Decoder, sink_token_id: int) -> None:
        super().__init__(checkpoint, decoder)
        self._encoder = Encoder(checkpoint.tokenizer, add_bos=False)
        self._sink_token_id = sink_token_id

    @property
    def sink_rows(self) -> RowTensors:
        return self._sink_rows_and_output[0]

    @cached_property
    def _sink_rows_and_output(self) -> tuple[RowTensors, Tensor]:
        """The rows of the sink token, and the last layer's output for it."""
        return self._compute_rows([(self._sink_token_id,)], None)

    @classmethod
    def load_backend(cls, checkpoint: Checkpoint, settings: PoolSettings) -> TrainingFree:
        if settings.round_rope:
            raise UserError("--round-rope applies only to MemoryLLM and M+ checkpoints; omit it")
        device = str(choose_devices(settings.device)[0])  # A pool cannot span several devices.
        decoder = Decoder.from_checkpoint(checkpoint, device, settings.dtype, settings.load_in_4bit)
        pack_linear_weights(decoder)
        return cls(checkpoint, decoder, _select_sink_token(checkpoint, decoder))

    @classmethod
    def read_layout(cls, checkpoint: Checkpoint) -> PoolLayout:
        context_length = get_context_length(checkpoint.config)
        return PoolLayout(
            layer_count=checkpoint.config.num_hidden_layers,
            context_length=context_length - 1,  # The sink occupies one position.
            max_write_tokens=min(MAX_WRITE_TOKENS, context_length // 4),
            default_policy=TRAINING_FREE_POLICY,
        )

    def create_initial_pool(self, pool_size: int) -> InitialPool:
        """Return a pool that contains the filler text, repeated to `pool_size` tokens."""
        filler_text = " ".join(read_lines(DATA_DIRECTORY / "filler.txt"))
        filler_ids = self._encoder.tokenise_text(filler_text)
        token_ids = (filler_ids * (pool_size // len(filler_ids) + 1))[-pool_size:]
        [encoded_filler] = self.encode_passages([token_ids], [self.sink_rows[:0]])
        block_count = min(DEFAULT_CAPACITY_PASSAGES, pool_size)
        return InitialPool(encoded_filler.rows, token_ids, block_count, encoded_filler.surprisal)

    def encode_passages(
        self, passages: Sequence[TokenIds], previous_rows: Sequence[RowTensors]
    ) -> list[EncodedPassage]:
        row_store = RowStore(self.sink_rows, sum(map(len, previous_rows)))
        layer_count = len(self.decoder.layers)
        previous_addresses = []
        for rows in previous_rows:
            offsets = torch.arange(len(rows), device=self.decoder.device)
            previous_addresses.append((row_store.add_rows(rows) + offsets).expand(layer_count, -1))
        new_rows, outputs = self._compute_rows(passages, row_store.build_prefix(previous_addresses))

        encoded_passages = []
        boundaries = pairwise(accumulate(map(len, passages), initial=0))
        for passage, (start, end) in zip(passages, boundaries, strict=True):
            get_surprisal = cache(partial(self._compute_surprisal, passage, outputs[start:end]))
            encoded_passages.append(
                EncodedPassage(passage, new_rows[start:end], passage, get_surprisal)
            )
        return encoded_passages

    @torch.no_grad()
    def _compute_rows(
        self, passages: Sequence[TokenIds], prefix: Prefix | None
    ) -> tuple[RowTensors, Tensor]:
        """Return the concatenated rows of `passages`, and the last layer's `[tokens, width]`."""
        packed_batch = PackedBatch([[passage] for passage in passages], self.decoder.device)
        attention = LaneAttention(self.decoder, packed_batch, prefix)
        layer_tensors: list[tuple[Tensor, Tensor, Tensor]] = []

        def capture_and_attend(
            layer: int, hidden: Tensor, queries: Tensor, keys: Tensor, values: Tensor
        ) -> Tensor:
            layer_tensors.append((keys, values, hidden))
            return attention(layer, hidden, queries, keys, values)

        outputs = self.decoder.run_layers(
            self.decoder.embed_tokens(packed_batch.tokens.ids), capture_and_attend
        )
        keys, values, hidden = map(torch.stack, zip(*layer_tensors, strict=True))
        return RowTensors(keys, values, hidden, retrieval_keys=hidden[..., :0]), outputs

    @torch.no_grad()
    def _compute_surprisal(self, passage: TokenIds, outputs: Tensor) -> Tensor:
        """Return the surprisal of each token of `passage`, from the last layer's `outputs`.

        The first token is predicted from the sink, because a passage starts a new text.
        """
        _, sink_output = self._sink_rows_and_output
        predictor_states = torch.cat([sink_output, outputs[:-1]])
        token_ids = torch.tensor(passage, device=predictor_states.device)
        log_probs, _ = self.decoder.score_next_tokens(predictor_states, token_ids)
        return -log_probs


def _select_sink_token(checkpoint: Checkpoint, decoder: Decoder) -> int:
    """Return the id of the attention sink: a model fails if its first token is evicted."""
    candidates = (
        checkpoint.tokenizer.bos_token_id,
        decoder.model.config.bos_token_id,
        checkpoint.tokenizer.eos_token_id,
    )
    token_id = next((candidate for candidate in candidates if candidate is not None), None)
    if token_id is None:
        raise UserError(
            "the tokenizer has no BOS or EOS token to use as the attention sink; define either"
        )
    return token_id
