"""The inputs of a loss: predictions and hidden states of the current and the reference model."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, cached_property, partial
from itertools import accumulate, chain

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from evals.errors import UserError
from evals.models.encoding import Span
from evals.models.network.attention import LaneAttention
from evals.models.network.decoder import gather_token_log_probs
from evals.models.packing import PackedSpans
from unlearning.training import token_losses
from unlearning.training.trainable_model import TrainableModel


class _LazyForwardPass:
    """A forward pass from the first trained layer up to the deepest layer requested so far."""

    def __init__(self, trainable_model: TrainableModel, packed_spans: PackedSpans) -> None:
        self._trainable_model = trainable_model
        self._packed_spans = packed_spans
        self._attention = LaneAttention(trainable_model.decoder, packed_spans.packed_batch)
        self._hidden_states: list[Tensor] = []
        """The input of the first trained layer, then the output of each layer that has run."""

    def compute_layer_output(self, layer: int) -> Tensor:
        """Return the output of `layer` where each scored token is predicted: `[tokens, width]`."""
        trainable_model = self._trainable_model
        first_layer = trainable_model.first_trained_layer
        if layer < first_layer - 1:
            raise UserError(
                f"a loss reads layer {layer}, below the first trained layer; specify lower layers"
            )
        if not self._hidden_states:
            self._hidden_states.append(self._compute_frozen_layers())
        run_layers = trainable_model.decoder.run_layers
        for layer_index in range(first_layer + len(self._hidden_states) - 1, layer + 1):
            arguments = (self._hidden_states[-1], self._attention, [layer_index])
            if trainable_model.should_checkpoint_activations(len(self._hidden_states[0])):
                self._hidden_states.append(checkpoint(run_layers, *arguments, use_reentrant=False))
            else:
                self._hidden_states.append(run_layers(*arguments))
        return self._hidden_states[layer + 1 - first_layer][self._packed_spans.predictor_nodes]

    def _compute_frozen_layers(self) -> Tensor:
        """Return the input of the first trained layer, `[nodes, width]`.

        The layers below it never change, so their output is cached per sequence and quantiser.
        """
        trainable_model = self._trainable_model
        decoder = trainable_model.decoder
        hidden = decoder.embed_tokens(self._packed_spans.packed_batch.tokens.ids)
        if not trainable_model.first_trained_layer:
            return hidden
        tensor_cache = trainable_model.tensor_cache
        quantiser = trainable_model.active_quantiser
        node_paths = self._packed_spans.node_paths
        states_by_ids = {
            ids: states
            for ids in node_paths
            if (states := tensor_cache.get_tensor((quantiser, ids))) is not None
        }
        # A span's last token is not an input, so a dummy token is appended.
        uncached_spans = [
            Span((*ids, 0), len(ids)) for ids in node_paths if ids not in states_by_ids
        ]
        if uncached_spans:
            packed_spans = PackedSpans(uncached_spans, hidden.device)
            with torch.no_grad():
                embeddings = decoder.embed_tokens(packed_spans.packed_batch.tokens.ids)
                attention = LaneAttention(decoder, packed_spans.packed_batch)
                frozen_layers = range(trainable_model.first_trained_layer)
                computed_states = decoder.run_layers(embeddings, attention, frozen_layers)
            for ids, node_path in packed_spans.node_paths.items():
                states_by_ids[ids] = computed_states[node_path]
                tensor_cache.add_tensor((quantiser, ids), states_by_ids[ids])
        nodes = [node for ids in states_by_ids for node in node_paths[ids]]
        hidden[nodes] = torch.cat(list(states_by_ids.values()))
        return hidden


class Outputs:
    """Model outputs at the scored tokens of a batch, computed on first use.

    A `reference_*` value is that of the model before training. It is cached per span.
    """

    def __init__(self, trainable_model: TrainableModel, spans: Sequence[Span]) -> None:
        self.spans = spans
        self._trainable_model = trainable_model
        self._decoder = trainable_model.decoder
        self._packed_spans = PackedSpans(spans, self._decoder.device)
        self._compute_layer_output: Callable[[int], Tensor] | None = None
        self._token_counts = [len(span.scored_positions) for span in spans]
        self._last_layer = len(self._decoder.layers) - 1
        self.ids = self._packed_spans.scored_ids
        """`[tokens]`: the ids of the scored tokens."""
        self.lengths = self.ids.new_tensor(self._token_counts)
        """`[spans]`: the number of scored tokens in each span."""

    @classmethod
    def create_with_shared_pass(
        cls, trainable_model: TrainableModel, batches: Sequence[Sequence[Span]]
    ) -> list[Outputs]:
        """Return one `Outputs` per batch, all from one forward pass, which uses larger matmuls."""
        batch_outputs = [cls(trainable_model, spans) for spans in batches]
        if len(batch_outputs) <= 1:
            return batch_outputs
        packed_spans = PackedSpans(list(chain(*batches)), trainable_model.decoder.device)
        forward_pass = _LazyForwardPass(trainable_model, packed_spans)
        token_counts = [len(outputs.ids) for outputs in batch_outputs]

        @cache
        def split_layer_output(layer: int) -> Sequence[Tensor]:
            return forward_pass.compute_layer_output(layer).split(token_counts)

        def select_batch_output(batch_index: int, layer: int) -> Tensor:
            return split_layer_output(layer)[batch_index]

        for batch_index, outputs in enumerate(batch_outputs):
            outputs._compute_layer_output = partial(select_batch_output, batch_index)
        return batch_outputs

    def create_for_spans(self, spans: Sequence[Span]) -> Outputs:
        """Return the same model's outputs for other `spans`, such as DPO's preferred answers."""
        return Outputs(self._trainable_model, spans)

    def layer(self, index: int) -> Tensor:
        """Return the output of layer `index` where each token is predicted: `[tokens, width]`."""
        if self._compute_layer_output is None:
            forward_pass = _LazyForwardPass(self._trainable_model, self._packed_spans)
            self._compute_layer_output = forward_pass.compute_layer_output
        return self._compute_layer_output(index)

    @cached_property
    def hidden(self) -> Tensor:
        """`[tokens, width]`: the output of the last layer."""
        return self.layer(self._last_layer)

    @cached_property
    def logits(self) -> Tensor:
        """`[tokens, vocabulary]`, in fp32."""
        return self._model_dtype_logits.float()

    @cached_property
    def log_probs(self) -> Tensor:
        """`[tokens, vocabulary]`, in fp32."""
        return self.logits.log_softmax(-1)

    @cached_property
    def log_prob(self) -> Tensor:
        """`[tokens]`: the log-probability of each scored token."""
        if "log_probs" in vars(self):
            return gather_token_log_probs(self.log_probs, self.ids)
        return token_losses.compute_label_log_prob(self._model_dtype_logits, self.ids)

    @cached_property
    def log_odds(self) -> Tensor:
        """`[tokens]`: log(p / (1 - p)). Unlike log p, its gradient does not vanish as p nears 1."""
        other_logits = self.logits.scatter(1, self.ids[:, None], -torch.inf)
        return gather_token_log_probs(self.logits, self.ids) - other_logits.logsumexp(1)

    @cached_property
    def span_offsets(self) -> list[int]:
        """The index of each span's first scored token along the `tokens` dimension."""
        return [0, *accumulate(self._token_counts[:-1])]

    def summed(self, values: Tensor) -> Tensor:
        """Sum `[tokens]` values within each span, and return `[spans]`."""
        return torch.stack([span_values.sum() for span_values in values.split(self._token_counts)])

    def reference_layer(self, index: int) -> Tensor:
        """Return the reference model's `layer(index)`: `[tokens, width]`."""
        return self._get_reference_values(
            index, lambda: self._reference_pass.compute_layer_output(index)
        )

    @cached_property
    def reference_log_probs(self) -> Tensor:
        """`[tokens, vocabulary]`: the reference model's `log_probs`."""
        return self._compute_reference_logits().log_softmax(-1, torch.float32)

    @cached_property
    def divergence(self) -> Tensor:
        """`[tokens]`: KL(reference model || current model)."""
        return token_losses.compute_kl_from_logits(
            self._model_dtype_logits, self._compute_reference_logits()
        )

    @cached_property
    def reference_log_prob(self) -> Tensor:
        """`[tokens]`: the reference model's `log_prob`."""

        def compute_log_prob() -> Tensor:
            if "reference_log_probs" in vars(self):
                return gather_token_log_probs(self.reference_log_probs, self.ids)
            return token_losses.compute_label_log_prob(self._compute_reference_logits(), self.ids)

        return self._get_reference_values("true", compute_log_prob)

    def gather_reference_log_probs(self, ids: Tensor, cache_key: str) -> Tensor:
        """Return the reference log-probabilities of `ids`; both are `[tokens, k]`.

        The result is cached per span, so a span's `ids` must be constant for each `cache_key`.
        """
        return self._get_reference_values(
            ("of", cache_key), lambda: self.reference_log_probs.gather(1, ids)
        )

    def reference_top(self, count: int) -> tuple[Tensor, Tensor]:
        """Return the reference's top-`count` log-probabilities and ids, each `[tokens, count]`."""

        def compute_stacked_top_k() -> Tensor:
            top_k = self.reference_log_probs.topk(min(count, self._decoder.vocabulary_size - 1))
            return torch.stack([top_k.values, top_k.indices.float()], 1)

        log_probs, ids = self._get_reference_values(("top", count), compute_stacked_top_k).unbind(1)
        return log_probs, ids.long()

    @cached_property
    def _model_dtype_logits(self) -> Tensor:
        return self._decoder.compute_native_dtype_logits(self.hidden)

    @cached_property
    def _reference_pass(self) -> _LazyForwardPass:
        return _LazyForwardPass(self._trainable_model, self._packed_spans)

    def _compute_reference_logits(self) -> Tensor:
        hidden = self.reference_layer(self._last_layer)
        with torch.no_grad(), self._trainable_model.use_original_weights():
            return self._decoder.compute_native_dtype_logits(hidden)

    def _get_reference_values(self, label: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """Return the `[tokens, ...]` values cached under `label`.

        If any span is uncached, `compute` runs on the full batch with the original weights.
        """
        tensor_cache = self._trainable_model.tensor_cache
        cached_values = [
            span_values
            for span in self.spans
            if (span_values := tensor_cache.get_tensor((label, span))) is not None
        ]
        if len(cached_values) == len(self.spans):
            return torch.cat(cached_values)
        with torch.no_grad(), self._trainable_model.use_original_weights():
            values = compute()
        for span, span_values in zip(self.spans, values.split(self._token_counts), strict=True):
            tensor_cache.add_tensor((label, span), span_values)
        return values
