"""The base class of methods that use the shared training loop: scope, layers and gradient rule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Size

from evals.config.registry import require_condition
from evals.errors import UserError, create_unknown_name_error
from evals.models.encoding import Span
from unlearning.methods.method import Method, ResourceEstimate
from unlearning.scopes import selection
from unlearning.scopes.focused import create_focused_scope
from unlearning.training.edit import Edit
from unlearning.training.losses import compute_nll
from unlearning.training.optimisation.gradient_rules import (
    GRADIENT_RULE_NAMES,
    GradientRule,
    GruRule,
    SureRule,
    compute_summed_gradients,
)
from unlearning.training.terms import Term
from unlearning.training.trainable_model import (
    NO_4BIT_TRAINING_MESSAGE,
    Scope,
    TrainableModel,
)

_DEFAULT_BACKWARD_FRACTION = 0.4
"""Assumed when the layers are selected only after the model has been loaded."""


@dataclass(kw_only=True)
class GradientMethod(Method):
    """A method that trains a configurable scope with a configurable gradient rule."""

    has_hidden_state_loss: ClassVar[bool] = False
    """Whether `layers` also selects the layer at which the loss is computed."""

    scope: str = "all"
    layers: str = "auto"
    rank: int = 16
    rule: str = "plain"
    gru_share: float = 0.8
    sure_percentile: float = 90.0
    lr: float | None = None
    batch: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scope not in selection.SCOPE_NAMES:
            raise create_unknown_name_error("scope", self.scope, selection.SCOPE_NAMES)
        if self.rule not in GRADIENT_RULE_NAMES:
            raise create_unknown_name_error("rule", self.rule, GRADIENT_RULE_NAMES)
        self.require_minimum(1, "rank", "batch")
        require_condition(self.lr is None or self.lr > 0, f"lr must be over 0, not {self.lr}")
        require_condition(
            0 < self.gru_share <= 1, f"gru_share must be over 0 and at most 1, not {self.gru_share}"
        )
        require_condition(
            0 <= self.sure_percentile <= 100,
            f"sure_percentile must be between 0 and 100, not {self.sure_percentile}",
        )
        selection.parse_layer_list(self.layers)
        if self.scope == "all" and self.layers != "auto" and not self.has_hidden_state_loss:
            raise UserError("scope=all trains every layer; specify scope=slug, or omit layers")

    def validate_for_model(self, layer_count: int, in_4bit: bool) -> None:
        require_condition(
            not in_4bit or self.scope not in ("all", "slug"), NO_4BIT_TRAINING_MESSAGE
        )
        explicit_layers = selection.parse_layer_list(self.layers) or [0]
        require_condition(
            explicit_layers[-1] < layer_count,
            f"layers must be between 0 and {layer_count - 1}, not {self.layers}",
        )

    def estimate_resources(self, shapes: Mapping[str, Size]) -> ResourceEstimate:
        down_projection_sizes = [
            shape.numel() for name, shape in shapes.items() if name.endswith("down_proj.weight")
        ]
        layer_count = len(down_projection_sizes)
        explicit_layers = selection.parse_layer_list(self.layers)

        trained_weight_count = 0
        # A hidden-state loss trains only the weights below its layer, which is not yet known.
        if self.scope == "all" and not self.has_hidden_state_loss:
            trained_weight_count = sum(shape.numel() for shape in shapes.values())
        elif self.scope == "slug":
            requested_count = len(explicit_layers or ()) or selection.SLUG_LAYER_COUNT
            trained_weight_count = min(requested_count, layer_count) * down_projection_sizes[0]

        backward_fraction = _DEFAULT_BACKWARD_FRACTION
        if self.scope == "all" or (self.scope == "lora" and not explicit_layers):
            backward_fraction = 1
        elif explicit_layers:
            backward_fraction = 1 - explicit_layers[0] / layer_count

        texts_per_step = self.batch if self.is_forget_only else 2 * self.batch
        return ResourceEstimate(trained_weight_count, backward_fraction, texts_per_step)

    def select_default_layers(self, edit: Edit) -> list[int]:
        """Return the layers for `layers="auto"`."""
        return selection.select_qrou_layers(edit.decoder)

    def find_last_loss_layer(self, edit: Edit) -> int | None:
        """Return the deepest layer that a loss reads, or None if a loss reads the logits."""
        return None

    def resolve_layers(self, edit: Edit) -> list[int]:
        """Return the indices that `layers` selects, cached in `edit.resolved_parameters`."""
        if "layers" not in edit.resolved_parameters:
            layers = selection.parse_layer_list(self.layers)
            if self.layers == "auto":
                layers = self.select_default_layers(edit)
            edit.resolved_parameters["layers"] = layers or selection.select_layers_by_profiling(
                edit.decoder, edit.target_spans, edit.anchor_spans, self.layers
            )
        return list(edit.resolved_parameters["layers"])

    def prepare_trainable_model(
        self, edit: Edit, targets: Sequence[Span], anchors: Sequence[Span]
    ) -> TrainableModel:
        """Create the trainable model. Only `scope="focused"` uses `targets` and `anchors`."""
        return edit.create_trainable_model(self._create_scope(edit, targets, anchors))

    def _create_scope(self, edit: Edit, targets: Sequence[Span], anchors: Sequence[Span]) -> Scope:
        decoder = edit.decoder
        if self.scope == "all":
            return selection.create_full_scope(decoder, self.find_last_loss_layer(edit))
        uses_all_layers = self.scope == "lora" and self.layers == "auto"
        layers = list(range(len(decoder.layers))) if uses_all_layers else self.resolve_layers(edit)
        if self.scope == "slug":
            return selection.create_slug_scope(decoder, layers)
        if self.scope == "focused":
            return create_focused_scope(decoder, layers, targets, anchors, self.rank)
        if self.scope == "lora-slug":
            paths = selection.list_down_projections(decoder, layers)
        else:
            paths = list(decoder.get_projections(layers))
        return selection.create_lora_scope(decoder, paths, self.rank, edit.seed)

    def create_gradient_rule(self, edit: Edit) -> GradientRule:
        if self.rule == "gru":
            retain_term = Term("gru", 1, edit.retain_spans, compute_nll, self.batch)
            return GruRule(retain_term, self.gru_share)
        if self.rule == "sure":
            return SureRule(self.sure_percentile)
        return compute_summed_gradients
