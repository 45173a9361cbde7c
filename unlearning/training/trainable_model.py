"""A model in training: its trainable weights, their original values and the micro-batch limits."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from evals.errors import UserError
from evals.models.encoding import Span
from evals.models.hardware import get_free_bytes, require_memory
from evals.models.loading.quantised import QUANTISERS, get_dense_weight
from evals.models.network.adapters import AdaptedLinear
from evals.models.network.decoder import Decoder
from evals.models.network.packed_linear import pack_head_weights
from evals.models.network.weights import swap_weights
from evals.models.packing import split_shared_prefix_batches
from unlearning.training.replay_log import ReplayLog
from unlearning.training.tensor_cache import TensorCache

NO_4BIT_TRAINING_MESSAGE = "4-bit weights cannot train; use an adapter, such as :scope=lora"
FEWER_WEIGHTS_SUGGESTION = "train fewer weights, as with :scope=lora"
BYTES_PER_TRAINED_WEIGHT = 20
"""The original value, the fp32 master copy, two Adam moments and the gradient in both dtypes."""
_ADAPTER_LR_MULTIPLIER = 10
_LAYER_INDEX_PATTERN = re.compile(r"\blayers\.(\d+)\.")


@dataclass(frozen=True)
class Scope:
    """The parameters to train: named model weights, or adapters on projections."""

    weights: Sequence[str] = ()
    adapters: Mapping[str, Tensor] = field(default_factory=dict)
    """Each adapter's `[rank, inputs]` down matrix, by module path. Up matrices start at zero."""
    output_basis: Tensor | None = None
    """A fixed `[width, width]` map on every adapter's output. If set, only up matrices train."""


@dataclass(frozen=True)
class MicroBatchConfig:
    """Settings that affect time and memory but not the gradient. None means automatic."""

    max_tokens: int | None = None
    checkpointing: bool | None = None


class TrainableModel:
    """A decoder whose weights in `scope` are trainable.

    There is no second model: reference outputs come from swapping the original weights back in.

    Raises:
        UserError: If `scope` is empty, names an unknown or 4-bit weight, or exceeds free memory.
    """

    def __init__(
        self,
        decoder: Decoder,
        scope: Scope,
        batching: MicroBatchConfig | None = None,
        history: ReplayLog | None = None,
    ) -> None:
        self.decoder = decoder
        self.history = history or ReplayLog()
        self._micro_batch_config = batching or MicroBatchConfig()
        self.edited_modules = {
            path: module
            for path, module in decoder.get_projections().items()
            if path in scope.adapters or f"{path}.weight" in scope.weights
        }
        """The projections that the edit changes, without their adapters."""
        self.adapters = _install_adapters(decoder, scope)
        self.weights = _select_trained_weights(decoder, scope)
        _require_training_memory(list(self.weights.values()))
        self.original_weights = {
            name: weight.detach().clone() for name, weight in self.weights.items()
        }
        self.layer_by_weight_name = {
            name: int(match[1])
            for name in self.weights
            if (match := _LAYER_INDEX_PATTERN.search(name))
        }
        self.first_trained_layer = (
            0
            if self._is_trained(decoder.body.embed_tokens.weight)
            else min(self.layer_by_weight_name.values(), default=len(decoder.layers))
        )
        """The outputs of the layers below this index never change."""
        decoder.packed_linear_lookup = None
        if not self._is_trained(decoder.model.lm_head.weight):
            pack_head_weights(decoder)
        self.active_quantiser = ""
        """The name of the applied quantiser, or "". It is part of the frozen layers' cache key."""
        self._swapped_out_values: dict[Tensor, Tensor] = {}
        """The value of each swapped weight before its outermost active `swap_weights`."""
        self._quantised_weight_cache: dict[tuple[str, str], Tensor] = {}
        self.tensor_cache = TensorCache(decoder.batch_limits.bytes, decoder.device)

    def _is_trained(self, parameter: Tensor) -> bool:
        return any(weight is parameter for weight in self.weights.values())

    @property
    def weight_rms(self) -> float:
        """The RMS weight of the edited projections or, if there are none, of those in layer 0."""
        modules = self.edited_modules or self.decoder.get_projections([0])
        return compute_weight_rms(modules.values())

    def compute_learning_rate(self, relative_lr: float) -> float:
        """Return `relative_lr * weight_rms`, times `_ADAPTER_LR_MULTIPLIER` for adapters.

        The effect of an Adam step depends on its size relative to the weights.
        """
        return relative_lr * self.weight_rms * (_ADAPTER_LR_MULTIPLIER if self.adapters else 1)

    @property
    def is_4bit(self) -> bool:
        return not all(weight.is_floating_point() for weight in self.decoder.layers[0].parameters())

    def split_into_micro_batches(self, spans: Sequence[Span]) -> list[list[Span]]:
        """Split `spans` to fit the token limit. They are sorted so that they can share prefixes."""
        batch_limits = self.decoder.batch_limits
        default_max_tokens = min(batch_limits.tokens, batch_limits.bytes / self._bytes_per_token)
        max_tokens = self._micro_batch_config.max_tokens or default_max_tokens
        sorted_spans = sorted(spans, key=lambda span: span.ids)
        return split_shared_prefix_batches(sorted_spans, lambda span: span.ids, max_tokens)

    def should_checkpoint_activations(self, token_count: int) -> bool:
        """Return whether a pass of `token_count` tokens should save only each layer's input."""
        if not torch.is_grad_enabled():
            return False
        if self._micro_batch_config.checkpointing is not None:
            return self._micro_batch_config.checkpointing
        return token_count * self._bytes_per_token > self.decoder.batch_limits.bytes

    @property
    def _bytes_per_token(self) -> int:
        """An estimate of the activation memory that autograd saves per token."""
        decoder = self.decoder
        mlp_width = decoder.layers[0].mlp.config.intermediate_size
        elements_per_layer = 14 * decoder.hidden_size + 4 * mlp_width
        layer_count = len(decoder.layers) - self.first_trained_layer
        layer_bytes = layer_count * elements_per_layer * decoder.dtype.itemsize
        return layer_bytes + 12 * decoder.vocabulary_size

    def load_weights(self, values: Mapping[str, Tensor]) -> None:
        """Copy `values[name]` into each trained weight, casting to the weight's dtype."""
        for name, weight in self.weights.items():
            weight.detach().copy_(values[name])

    @contextmanager
    def enable_gradients(self, sparse: bool = False) -> Iterator[None]:
        """Enable autograd for the trained weights, and clear their gradients on exit.

        With `sparse`, the gradient of embeddings on the CPU holds only the rows that were read.
        """
        embeddings = self.decoder.body.embed_tokens
        embeddings.sparse = sparse and embeddings.weight.is_cpu
        for weight in self.weights.values():
            weight.requires_grad_(True)
        try:
            with torch.enable_grad():
                yield
        finally:
            for weight in self.weights.values():
                weight.requires_grad_(False)
                weight.grad = None
            embeddings.sparse = False

    @contextmanager
    def swap_weights(
        self,
        values: Iterable[tuple[Tensor, Tensor]],
        quantiser: str | None = None,
        offload_to_cpu: bool = False,
    ) -> Iterator[None]:
        """Replace weight values temporarily, with straight-through gradients. Calls may nest.

        Args:
            values: `(weight, replacement value)` pairs.
            quantiser: The value of `active_quantiser` inside the context; None leaves it unchanged.
            offload_to_cpu: Whether to store the swapped-out values on the CPU.
        """
        outer_values = self._swapped_out_values
        outer_quantiser = self.active_quantiser
        replacements = ((weight, value.to(weight.dtype)) for weight, value in values)
        with swap_weights(replacements, offload_to_cpu) as swapped_out_values:
            self._swapped_out_values = swapped_out_values | outer_values
            if quantiser is not None:
                self.active_quantiser = quantiser
            try:
                yield
            finally:
                self._swapped_out_values = outer_values
                self.active_quantiser = outer_quantiser

    def use_original_weights(self) -> AbstractContextManager[None]:
        """Return a context with the weights from before training, without noise or quantisation."""
        originals = {self.weights[name]: value for name, value in self.original_weights.items()}
        return self.swap_weights((self._swapped_out_values | originals).items(), quantiser="")

    def quantise_temporarily(self, quantiser: str) -> AbstractContextManager[None]:
        """Return a context in which the model acts as if it were merged and then quantised."""
        quantise = QUANTISERS[quantiser]
        projections = self.decoder.get_projections()
        layer_bytes = sum(
            weight.nbytes for layer in self.decoder.layers for weight in layer.parameters()
        )
        fits_on_device = layer_bytes * 4 < get_free_bytes(self.decoder.device)

        @torch.no_grad()
        def compute_replacement(path: str, module: nn.Module) -> tuple[Tensor, Tensor]:
            if isinstance(module, AdaptedLinear):
                # The adapter stays active and adds `delta` back.
                weight = get_dense_weight(module.base)
                delta = module.compute_weight_delta()
                return weight, quantise((weight + delta).to(weight.dtype)).values - delta
            weight = get_dense_weight(module)
            quantised_weight = self._quantised_weight_cache.get((quantiser, path))
            if quantised_weight is None:
                quantised_weight = quantise(weight).values
                if fits_on_device and path not in self.edited_modules:
                    self._quantised_weight_cache[quantiser, path] = quantised_weight
            return weight, quantised_weight

        replacements = (compute_replacement(path, module) for path, module in projections.items())
        return self.swap_weights(replacements, quantiser, offload_to_cpu=not fits_on_device)

    def discard_changes(self) -> None:
        """End training: restore the original weights and remove the adapters."""
        self.load_weights(self.original_weights)
        for path, adapter in self.adapters.items():
            self.decoder.model.set_submodule(path, adapter.base)

    @torch.no_grad()
    def merge_weights_into(self, destination: Decoder) -> int:
        """End training: write the trained weights and merged adapters to `destination`.

        Returns:
            The number of weight elements that changed.
        """
        changed_count = 0
        for name, weight in self.weights.items():
            module_path = name.rpartition(".")[0]
            if module_path not in self.adapters:
                changed_count += int((weight != self.original_weights[name]).sum())
                destination.model.get_parameter(name).copy_(weight)
        for path, adapter in self.adapters.items():
            self.decoder.model.set_submodule(path, adapter.base)
            weight = destination.model.get_parameter(f"{path}.weight")
            merged_weight = weight + adapter.compute_weight_delta().to(weight.device)
            merged_weight = merged_weight.to(weight.dtype)
            changed_count += int((merged_weight != weight).sum())
            weight.copy_(merged_weight)
        return changed_count


def _install_adapters(decoder: Decoder, scope: Scope) -> dict[str, AdaptedLinear]:
    """Wrap each projection in `scope.adapters` in an adapter, and return the adapters by path."""
    projections = decoder.get_projections()
    adapters = {}
    output_basis_by_device: dict[torch.device, Tensor] = {}
    for path, initial_down in scope.adapters.items():
        projection = projections[path]
        device = next(projection.parameters()).device
        down = initial_down.to(device, decoder.dtype)
        up = torch.zeros(projection.out_features, len(down)).to(device, decoder.dtype)
        adapter = AdaptedLinear(projection, down, up)
        if scope.output_basis is not None:
            adapter.output_basis = output_basis_by_device.setdefault(
                device, scope.output_basis.to(up)
            )
        decoder.model.set_submodule(path, adapter)
        adapters[path] = adapter
    return adapters


def _select_trained_weights(decoder: Decoder, scope: Scope) -> dict[str, Tensor]:
    """Return the parameters that `scope` trains, by name. Its adapters must be installed."""
    matrix_names = ["down", "up"] if scope.output_basis is None else ["up"]
    adapter_names = [f"{path}.{matrix}" for path in scope.adapters for matrix in matrix_names]
    names = [*scope.weights, *adapter_names]
    parameters = dict(decoder.model.named_parameters())
    for name in names or [""]:  # An empty scope is rejected like an unknown name.
        if name not in parameters:
            raise UserError(f"cannot train '{name}'; specify parameter names of the model")
        if not parameters[name].is_floating_point():
            raise UserError(NO_4BIT_TRAINING_MESSAGE)
    return {name: parameters[name] for name in names}


def _require_training_memory(weights: Sequence[Tensor]) -> None:
    for device in {weight.device for weight in weights}:
        element_count = sum(weight.numel() for weight in weights if weight.device == device)
        required_bytes = element_count * BYTES_PER_TRAINED_WEIGHT
        require_memory(device, required_bytes, "training", FEWER_WEIGHTS_SUGGESTION)


def compute_weight_rms(modules: Iterable[nn.Module]) -> float:
    """Return the root mean square of the weights of `modules`, each module counting equally."""
    mean_squares = [get_dense_weight(module).float().square().mean().item() for module in modules]
    return float((sum(mean_squares) / len(mean_squares)) ** 0.5)
