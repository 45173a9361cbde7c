"""The decoder forward pass, implemented over the modules of a Hugging Face model.

It operates on a flat `[tokens, hidden size]` tensor and takes attention as a callback, so memory
pools, packed sequences and cached layer outputs all use the same implementation.
"""

from collections.abc import Callable, Iterable, Sequence
from copy import copy, deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from evals.errors import UserError
from evals.models.hardware import BatchLimits, choose_devices, choose_dtype
from evals.models.loading.checkpoint import Checkpoint, get_context_length
from evals.models.loading.placement import get_transformer_body, move_to_devices
from evals.models.network import fused_ops, private_ops

type AttentionFunction = Callable[[int, Tensor, Tensor, Tensor, Tensor], Tensor]
"""Maps (layer index, layer input, queries, keys, values) to `[tokens, heads * head dim]`.

The function applies RoPE to the queries and keys.
"""

type PredictionReducer = Callable[[Tensor, Tensor], Tensor]
"""Maps log-probabilities `[tokens, vocabulary]` and label ids `[tokens]` to `[tokens, ...]`."""

type LinearModules = tuple[Any, ...]
"""Linear layers that have the same input."""

LOGIT_CHUNK_TOKENS = 128
"""The number of tokens whose logits are materialised at a time."""


class Decoder:
    """The forward pass of a model of a supported family. `model` owns the weights.

    The layers may be on several devices. All inputs and outputs are on `device`.
    """

    def __init__(self, model: Any, max_length: int | None = None) -> None:
        config = model.config.get_text_config()
        self.model = model
        self.body = get_transformer_body(model)
        self.layers: list[Any] = list(self.body.layers)
        self.hidden_size: int = config.hidden_size
        self.head_count: int = config.num_attention_heads
        self.key_head_count: int = config.num_key_value_heads
        self.head_dim: int = self.layers[0].self_attn.head_dim
        self.vocabulary_size: int = config.vocab_size
        self.max_length = max_length or get_context_length(config)
        self.device: torch.device = self.body.embed_tokens.weight.device
        self.dtype: torch.dtype = model.dtype
        self.batch_limits = BatchLimits.compute_limits(self.device)
        self._lm_head = model.lm_head
        # Gemma 2 soft-caps its attention scores and its logits.
        self.attention_softcap = (
            config.attn_logit_softcapping if config.model_type == "gemma2" else None
        )
        self._logit_softcap = getattr(model.config, "final_logit_softcapping", None)
        # Gemma 3 uses different RoPE parameters in its sliding-window layers.
        has_rope_per_layer_type = "rope_type" not in config.rope_parameters
        self.rope_kinds: list[str] = (
            config.layer_types if has_rope_per_layer_type else [""] * len(self.layers)
        )
        self._rope_tables: dict[str, list[Tensor]] = {}
        self.packed_linear_lookup: (
            Callable[[LinearModules], Callable[[Tensor], Sequence[Tensor]] | None] | None
        ) = None
        """If set, maps linear layers to a faster fused implementation, or to None."""

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: Checkpoint,
        device: str = "auto",
        dtype: str = "auto",
        in_4bit: bool = False,
    ) -> Decoder:
        """Load `checkpoint` onto `device`, with NF4 projection weights if `in_4bit` is set."""
        devices = choose_devices(device)
        model = checkpoint.load_model(choose_dtype(dtype, devices[0]))
        return cls(move_to_devices(model, devices, in_4bit))

    def create_float32_view(self) -> Decoder:
        """Return a decoder that has the same weights but computes in float32.

        Weights are upcast one matrix at a time. Use it to measure differences that are smaller
        than the rounding error of bfloat16.
        """
        view = copy(self)
        view.dtype = torch.float32
        view._rope_tables = {}
        view.packed_linear_lookup = None
        if self.dtype != view.dtype:
            view._lm_head = deepcopy(self._lm_head).float()
        return view

    @property
    def placement(self) -> dict[str, str]:
        """The devices and dtype in use, formatted for a run record."""
        devices = [self.device, *map(_get_layer_device, self.layers)]
        device_names = dict.fromkeys(map(str, devices))
        return {"device": "+".join(device_names), "dtype": str(self.dtype).removeprefix("torch.")}

    @property
    def row_bytes(self) -> int:
        """The size in bytes of one token's keys and values, summed over all layers."""
        return 2 * len(self.layers) * self.key_head_count * self.head_dim * self.dtype.itemsize

    def get_projections(self, layers: Iterable[int] | None = None) -> dict[str, Any]:
        """Return the linear modules of `layers` (default: all), keyed by their path in `model`."""
        paths = {module: path for path, module in self.model.named_modules()}
        layer_modules = self.layers if layers is None else [self.layers[index] for index in layers]
        return {
            paths[module]: module
            for layer in layer_modules
            for block in (layer.self_attn, layer.mlp)
            for name, module in block.named_children()
            if name.endswith("_proj")
        }

    def embed_tokens(self, ids: Tensor) -> Tensor:
        """Return the embeddings `[tokens, hidden size]` of `ids`."""
        return self.body.embed_tokens(ids).to(self.dtype)

    def run_layers(
        self, hidden: Tensor, attention: AttentionFunction, layers: Iterable[int] | None = None
    ) -> Tensor:
        """Apply the layer indices `layers` (default: all) to `hidden` `[tokens, hidden size]`."""
        layer_indices = range(len(self.layers)) if layers is None else layers
        for index in layer_indices:
            layer = self.layers[index]
            hidden = hidden.to(_get_layer_device(layer))
            # A generator, so the projections are freed when attention returns.
            qkv = (projection.to(self.device) for projection in self.project_qkv(index, hidden))
            attention_output = attention(index, hidden, *qkv).to(hidden.device)
            [attention_output] = self._apply_linears(attention_output, layer.self_attn.o_proj)
            if hasattr(layer, "pre_feedforward_layernorm"):
                hidden = hidden + layer.post_attention_layernorm(attention_output)
                mlp_output = self._apply_mlp(layer.mlp, layer.pre_feedforward_layernorm(hidden))
                hidden = hidden + layer.post_feedforward_layernorm(mlp_output)
            else:
                hidden = hidden + attention_output
                hidden = hidden + self._apply_mlp(
                    layer.mlp, fused_ops.apply_norm(layer.post_attention_layernorm, hidden)
                )
        return hidden.to(self.device)

    def project_qkv(self, index: int, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return layer `index`'s queries, keys and values `[tokens, heads, dim]`, before RoPE."""
        layer = self.layers[index]
        block = layer.self_attn
        inputs = fused_ops.apply_norm(layer.input_layernorm, hidden)
        head_shape = (-1, self.head_dim)
        if hasattr(block, "qkv_proj"):
            qkv = self._apply_linears(inputs, block.qkv_proj)[0].unflatten(1, head_shape)
            queries, keys, values = qkv.split(
                [self.head_count, self.key_head_count, self.key_head_count], 1
            )
        else:
            outputs = self._apply_linears(inputs, block.q_proj, block.k_proj, block.v_proj)
            queries, keys, values = (output.unflatten(1, head_shape) for output in outputs)
        if hasattr(block, "q_norm"):
            queries = block.q_norm(queries)
            keys = block.k_norm(keys)
        # Attention always scales by `head_dim**-0.5`, so any other scale is applied here.
        if block.scaling != self.head_dim**-0.5:
            queries = queries * (block.scaling * self.head_dim**0.5)
        return queries, keys, values

    def project_keys_and_values(self, index: int, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and values of `project_qkv`, for Llama rows that need no queries."""
        layer = self.layers[index]
        block = layer.self_attn
        inputs = layer.input_layernorm(hidden)
        keys, values = self._apply_linears(inputs, block.k_proj, block.v_proj)
        head_shape = (self.key_head_count, self.head_dim)
        return keys.unflatten(1, head_shape), values.unflatten(1, head_shape)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Return float32 logits `[tokens, vocabulary]` from the last layer's output `hidden`."""
        return self.compute_native_dtype_logits(hidden).float()

    def compute_native_dtype_logits(self, hidden: Tensor) -> Tensor:
        """Return the values of `compute_logits` in `dtype`, or in float32 if soft-capped."""
        [logits] = self._apply_linears(self.body.norm(hidden), self._lm_head)
        if self._logit_softcap:
            return apply_softcap(logits.float(), self._logit_softcap)
        return logits

    def score_next_tokens(self, hidden: Tensor, next_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities of `next_ids` and the greedy ids, each `[tokens]`."""

        def compute_log_prob_and_argmax(log_probs: Tensor, ids: Tensor) -> Tensor:
            return torch.stack(
                [gather_token_log_probs(log_probs, ids), log_probs.argmax(1).float()], 1
            )

        results = self.reduce_predictions(hidden, next_ids, compute_log_prob_and_argmax)
        log_probs, greedy_ids = results.unbind(1)
        return log_probs, greedy_ids.long()

    def reduce_predictions(
        self, hidden: Tensor, next_ids: Tensor, reducer: PredictionReducer
    ) -> Tensor:
        """Apply `reducer` to the log-probabilities, `LOGIT_CHUNK_TOKENS` tokens at a time."""
        chunks = zip(
            hidden.split(LOGIT_CHUNK_TOKENS), next_ids.split(LOGIT_CHUNK_TOKENS), strict=True
        )
        return torch.cat(
            [reducer(self.compute_logits(chunk).log_softmax(1), ids) for chunk, ids in chunks]
        )

    def get_rope_tables(self, position_count: int, kind: str) -> list[Tensor]:
        """Return RoPE's cosines and sines, each `[position_count, 1, rotated dim / 2]`.

        `kind` is an element of `rope_kinds`. The tables are cached and grow on demand.

        Raises:
            UserError: If `position_count` exceeds `max_length`.
        """
        if position_count > self.max_length:
            raise UserError(
                f"an input of {position_count} tokens exceeds the model's context of "
                f"{self.max_length}; use a shorter text or a smaller pool"
            )
        if kind not in self._rope_tables or position_count > len(self._rope_tables[kind][0]):
            positions = torch.arange(min(2 * position_count, self.max_length), device=self.device)
            # `rotary_emb` reads only the dtype and the device of its first argument.
            dummy_input = torch.empty(0, dtype=self.dtype, device=self.device)
            kind_arguments = [kind] if kind else []
            tables = self.body.rotary_emb(dummy_input, positions[None], *kind_arguments)
            self._rope_tables[kind] = [table[0, :, None].chunk(2, -1)[0] for table in tables]
        return [table[:position_count] for table in self._rope_tables[kind]]

    def _apply_mlp(self, block: Any, inputs: Tensor) -> Tensor:
        if hasattr(block, "gate_up_proj"):
            activation = block.activation_fn
            gate, up = self._apply_linears(inputs, block.gate_up_proj)[0].chunk(2, -1)
        else:
            activation = block.act_fn
            gate, up = self._apply_linears(inputs, block.gate_proj, block.up_proj)
        [outputs] = self._apply_linears(
            fused_ops.apply_gated_activation(activation, gate, up), block.down_proj
        )
        return outputs

    def _apply_linears(self, inputs: Tensor, *modules: Any) -> Sequence[Tensor]:
        """Return the output of each of `modules`, using packed weights if they are available."""
        if self.packed_linear_lookup and len(inputs):
            fused_linear = self.packed_linear_lookup(modules)
            if fused_linear:
                return fused_linear(inputs)
        return [apply_linear(module, inputs) for module in modules]


def apply_linear(module: nn.Module, inputs: Tensor) -> Tensor:
    """Return `module(inputs)` for `inputs` `[tokens, features]`.

    For float32 `inputs`, the weights of an `nn.Linear` are upcast to float32.
    """
    if type(module) is not nn.Linear or inputs.dtype != torch.float32:
        return module(inputs)
    weight = module.weight.float()
    bias = None if module.bias is None else module.bias.float()
    if inputs.is_cpu and len(inputs) and not torch.is_grad_enabled():
        # Up to twice as fast as the default BLAS, especially with few tokens, as in generation.
        return private_ops.apply_linear(inputs, weight, bias)
    return nn.functional.linear(inputs, weight, bias)


def gather_token_log_probs(log_probs: Tensor, ids: Tensor) -> Tensor:
    """Return `log_probs[i, ids[i]]` for each token `i`, as `[tokens]`."""
    return log_probs.gather(1, ids[:, None])[:, 0]


def apply_softcap(values: Tensor, cap: float | None) -> Tensor:
    """Return `cap * tanh(values / cap)`, or `values` if `cap` is not set."""
    return cap * (values / cap).tanh() if cap else values


def _get_layer_device(layer: Any) -> torch.device:
    return layer.input_layernorm.weight.device
