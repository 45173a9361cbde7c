"""The fields that MemoryLLM and M+ add to a Llama configuration."""

from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from evals.errors import UserError
from evals.models.loading.checkpoint import Checkpoint

_REQUIRED_MPLUS_FIELDS = {
    "ltm_initial_size",
    "selector_hidden_dim",
    "update_ltm_frequency",
    "decay_frequency",
    "initial_rf_when_moving_stm_to_ltm",
}


class CheckpointLoraConfig(BaseModel):
    """The `lora_config` entry of config.json, with peft's field names."""

    r: PositiveInt
    lora_alpha: float
    target_modules: list[str] | None = None


class PoolConfig(BaseModel):
    """The pool-related entries of config.json, with the published checkpoints' field names."""

    num_tokens: PositiveInt
    num_blocks: PositiveInt
    max_position_embeddings: PositiveInt
    add_bos_embedding: bool
    drop_memory_per_layer: bool = False
    lora_config: CheckpointLoraConfig | None = None
    add_decoder_lora: bool = False
    rope_parameters: dict[str, Any]
    interpolate_position_ids: bool = False

    num_ltm_blocks: NonNegativeInt = 0
    # Only M+ uses the remaining fields, and it must set those in `_REQUIRED_MPLUS_FIELDS`.
    ltm_initial_size: PositiveInt = 1
    selector_hidden_dim: PositiveInt = 1
    num_selector_layers: Literal[1, 2] = 1
    add_encoder_retriever: bool = False
    update_ltm_mode: Literal["immediate"] = "immediate"
    update_ltm_frequency: PositiveInt = 1
    decay_frequency: float = 0
    initial_rf_when_moving_stm_to_ltm: float = 0

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> PoolConfig:
        """Return the validated pool configuration of `checkpoint`.

        Raises:
            UserError: If a field is missing, invalid or unsupported.
        """

        def create_error(field_name: object, problem: str) -> UserError:
            return UserError(
                f"model {checkpoint.name}: '{field_name}' in config.json {problem}; "
                "use the published configuration"
            )

        try:
            config = cls.model_validate(checkpoint.config.to_dict())
        except ValidationError as error:
            details = error.errors()[0]
            problem = f"is invalid ({details['msg'].lower()})"
            raise create_error(details["loc"][0], problem) from None
        missing_fields = _REQUIRED_MPLUS_FIELDS - config.model_fields_set
        if config.num_ltm_blocks and missing_fields:
            raise create_error(min(missing_fields), "is missing")
        if config.pool_rows <= 0:
            raise create_error("num_ltm_blocks", "must be less than 'num_blocks'")
        if config.max_input_length <= 1 + config.num_blocks * config.num_tokens:
            raise create_error(
                "rope_scaling", "is dynamic, so a row's RoPE angles would vary with input length"
            )
        return config

    @property
    def pool_rows(self) -> int:
        """The number of rows in each layer of the short-term pool."""
        return (self.num_blocks - self.num_ltm_blocks) * self.num_tokens

    @property
    def retrieved_rows(self) -> int:
        """The number of rows per layer that a read retrieves from the long-term store."""
        return self.num_ltm_blocks * self.num_tokens

    @property
    def max_input_length(self) -> int:
        """The maximum number of positions: the BOS row, the pool and the backbone's context."""
        if self.rope_parameters["rope_type"] == "dynamic":
            return self.max_position_embeddings  # Dynamic RoPE is unscaled up to this length.
        return 1 + self.num_blocks * self.num_tokens + self.max_position_embeddings

    @property
    def effective_rope_parameters(self) -> dict[str, Any]:
        """`rope_parameters`, with the 7B's position interpolation expressed as linear scaling."""
        if not self.interpolate_position_ids or self.rope_parameters["rope_type"] != "default":
            return self.rope_parameters
        factor = max(1.0, (self.num_blocks + 1) * self.num_tokens / self.max_position_embeddings)
        return self.rope_parameters | {"rope_type": "linear", "factor": factor}
