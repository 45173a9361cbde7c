"""Resolution, validation and loading of Hugging Face checkpoints.

Remote code is never executed, and pickled weights are never loaded.
"""

import json
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from evals.config.hub_timeouts import clamp_hub_timeouts
from evals.config.settings import DEFAULT_MODEL
from evals.errors import UserError
from evals.models.loading.library_output import suppress_transformers_output
from evals.models.loading.quantised import dequantise_model, import_bitsandbytes
from evals.progress import logger
from evals.storage.hashing import compute_digest, compute_file_digest

POOL_FAMILIES = ("llama", "qwen2", "qwen3", "mistral", "phi3")
SUPPORTED_FAMILIES = (*POOL_FAMILIES, "gemma", "gemma2", "gemma3_text", "gemma3")

_ADAPTER_CONFIG_FILE = "adapter_config.json"
_ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
_METADATA_PATTERNS = [
    "*config.json",
    "*token*.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.jinja",
    _ADAPTER_WEIGHTS_FILE,
]
"""The small files, which are downloaded before the model's weights."""
_WEIGHTS_PATTERN = "model*.safetensors"
_WEIGHTS_INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint of a supported family. Its weights are downloaded on first use."""

    name: str
    directory: Path
    is_on_hub: bool
    adapter_directory: Path | None = None
    """The directory of a PEFT adapter, which `load_model` merges into the weights."""
    gguf_file_name: str | None = None
    """For a GGUF checkpoint, the name of its file in `directory`."""

    @classmethod
    def from_name(
        cls,
        name: str | Path,
        families: Sequence[str] = SUPPORTED_FAMILIES,
        allow_quantised: bool = False,
    ) -> Checkpoint:
        """Resolve and validate a checkpoint without loading its weights.

        Args:
            name: A hub id, a model or PEFT adapter directory, or a GGUF file.
            families: The accepted values of `model_type` in the configuration.
            allow_quantised: Whether to accept quantised weights, which can be evaluated but not
                edited.

        Raises:
            UserError: If the checkpoint is missing or is not accepted.
        """
        path = Path(name).expanduser()
        if path.suffix.lower() == ".gguf" and not path.is_dir():
            _require_gguf_support(path)
            checkpoint = cls(str(name), path.parent, is_on_hub=False, gguf_file_name=path.name)
        else:
            is_on_hub = not path.is_dir()
            directory = _download_snapshot(str(name), _METADATA_PATTERNS) if is_on_hub else path
            if (directory / _ADAPTER_CONFIG_FILE).is_file():
                base_name = _read_base_model_name(directory, str(name))
                base_checkpoint = cls.from_name(base_name, families, allow_quantised)
                return replace(base_checkpoint, adapter_directory=directory)
            checkpoint = cls(str(name), directory, is_on_hub)
        family = checkpoint.raw_config.get("model_type")
        if family not in families and not checkpoint.has_pool:
            raise UserError(
                f"model {name} is of the '{family}' family, which is not supported; "
                f"use one of these families: {', '.join(families)}"
            )
        if checkpoint.quantisation_format and not allow_quantised:
            raise UserError(
                f"model {name} is already quantised; specify the unquantised checkpoint"
            )
        return checkpoint

    @property
    def has_pool(self) -> bool:
        """Whether the model is a MemoryLLM or an M+."""
        return {"num_blocks", "num_tokens"} <= self.raw_config.keys()

    @property
    def quantisation_format(self) -> str:
        """The weight format, such as nf4, gguf or gptq. Empty if the weights are unquantised."""
        quantisation_config = self.raw_config.get("quantization_config") or {}
        if quantisation_config.get("load_in_4bit"):
            return str(quantisation_config.get("bnb_4bit_quant_type", "fp4"))
        if self.gguf_file_name:
            return "gguf"
        if quantisation_config:
            return str(quantisation_config.get("quant_method", "quantised"))
        return ""

    @cached_property
    def raw_config(self) -> dict[str, Any]:
        """The contents of config.json, or the equivalent values from a GGUF header."""
        if self.gguf_file_name:
            return dict(json.loads(self.config.to_json_string())) | {"_name_or_path": ""}
        try:
            return dict(json.loads((self.directory / "config.json").read_bytes()))
        except OSError, ValueError, TypeError:
            raise UserError(
                f"model {self.name} has no readable config.json; specify a directory written by "
                "save_pretrained, such as a run's model/"
            ) from None

    @cached_property
    def config(self) -> Any:
        """The transformers configuration. A model with a pool is read as a Llama."""
        with self.wrap_config_errors():
            if not self.gguf_file_name and self.has_pool:
                return LlamaConfig.from_dict(deepcopy(self.raw_config))
            return AutoConfig.from_pretrained(self.directory, **self._create_load_options())

    def _create_load_options(self) -> dict[str, Any]:
        """Return the keyword arguments that every `from_pretrained` call needs."""
        options: dict[str, Any] = {"trust_remote_code": False}
        if self.gguf_file_name:
            options["gguf_file"] = self.gguf_file_name
        return options

    @contextmanager
    def wrap_config_errors(self) -> Iterator[None]:
        """Convert any exception in the block to a `UserError` that names the configuration file.

        transformers raises no specific exception class for an invalid configuration.
        """
        try:
            with suppress_transformers_output():
                yield
        except Exception as error:
            source = "header" if self.gguf_file_name else "config.json or generation_config.json"
            raise UserError(
                f"the {source} of {self.name} is invalid ({type(error).__name__}: {error}); "
                "correct the file"
            ) from error

    @cached_property
    @suppress_transformers_output()
    def tokenizer(self) -> Any:
        """The adapter's tokenizer if it has one, else the base model's."""
        directory = self.directory
        if self.adapter_directory and (self.adapter_directory / "tokenizer_config.json").is_file():
            directory = self.adapter_directory
        try:
            tokenizer = AutoTokenizer.from_pretrained(directory, **self._create_load_options())
            if tokenizer("a b", add_special_tokens=False).input_ids:
                return tokenizer
        except Exception:  # The tokenizers library raises no narrower class.
            pass
        raise UserError(
            f"model {self.name} has no usable tokenizer; save a tokenizer in the same directory"
        )

    @cached_property
    def weight_files(self) -> list[Path]:
        """The base model's weight files, which are downloaded if necessary."""
        if self.gguf_file_name:
            return [self.directory / self.gguf_file_name]
        directory = self.directory
        if self.is_on_hub:
            if not any(directory.glob(_WEIGHTS_PATTERN)):
                logger.info(f"downloading the weights of {self.name}")
            directory = _download_snapshot(self.name, [_WEIGHTS_PATTERN, _WEIGHTS_INDEX_FILE])
        files = sorted(directory.glob(_WEIGHTS_PATTERN))
        if not files:
            raise UserError(
                f"model {self.name} has no model.safetensors, and pickled weights are never "
                "loaded; convert them to safetensors"
            )
        return files

    @cached_property
    def hash(self) -> str:
        """A digest of the weights, the adapter and the configuration."""
        files = list(self.weight_files)
        if self.adapter_directory:
            files.append(self.adapter_directory / _ADAPTER_CONFIG_FILE)
            files.append(self.adapter_directory / _ADAPTER_WEIGHTS_FILE)
        return compute_digest(list(map(compute_file_digest, files)), self.raw_config)

    @cached_property
    def identity_hash(self) -> str:
        """A digest that also covers the tokenizer.

        A hub model is identified by its revision, so its weights need not be downloaded.
        """
        directories = [self.adapter_directory] if self.adapter_directory else []
        if not self.is_on_hub:
            directories.append(self.directory)
        file_digests = []
        for directory in directories:
            paths = {path for pattern in _METADATA_PATTERNS for path in directory.glob(pattern)}
            file_digests += [(path.name, compute_file_digest(path)) for path in sorted(paths)]
        return compute_digest(self.directory.name if self.is_on_hub else self.hash, file_digests)

    @cached_property
    def weight_shapes(self) -> dict[str, torch.Size]:
        """The shape of each parameter, from the configuration alone. A trained pool is excluded."""
        with self.wrap_config_errors(), torch.device("meta"):
            model = AutoModelForCausalLM.from_config(deepcopy(self.config))
        return {name: weight.shape for name, weight in model.named_parameters()}

    @suppress_transformers_output()
    def load_model(self, dtype: torch.dtype) -> Any:
        """Load the frozen model on the CPU, dequantised and with its adapter merged.

        Raises:
            UserError: If the model has a memory pool, cannot be loaded, or has a missing or
                unused tensor.
        """
        if self.has_pool:
            raise UserError(
                f"model {self.name} has a memory pool; use evict, or specify a model without a pool"
            )
        directory = self.weight_files[0].parent
        options = self._create_load_options()
        try:
            if self.gguf_file_name:
                # Without dequantisation, transformers downloads and runs kernels from the hub.
                options["quantization_config"] = transformers.GgufConfig(dequantize=True)
            elif self.quantisation_format:
                import_bitsandbytes()
                options["device_map"] = "cpu"
            load_result: Any = AutoModelForCausalLM.from_pretrained(
                directory, dtype=dtype, use_safetensors=True, output_loading_info=True, **options
            )
        except ImportError as error:
            raise UserError(f"cannot load {self.name}: {error}") from error
        except Exception as error:
            raise UserError(
                f"cannot load {self.name} ({error}); download or save it again"
            ) from error
        model, loading_info = load_result
        _require_matching_tensors(
            f"model {self.name}", loading_info["missing_keys"], loading_info["unexpected_keys"]
        )
        if self.gguf_file_name:
            _apply_gguf_rope_scaling(model, self.weight_files[0])
        elif self.quantisation_format:
            model = dequantise_model(model.requires_grad_(False))
        if self.adapter_directory:
            model = _merge_adapter(model, self.adapter_directory)
        return model.eval().requires_grad_(False)


def get_context_length(config: Any) -> int:
    """Return the maximum input length with full causal attention and fixed RoPE frequencies."""
    config = config.get_text_config()
    length_limits = [config.max_position_embeddings]
    layer_types = getattr(config, "layer_types", None)
    if not layer_types or "sliding_attention" in layer_types:
        length_limits.append(getattr(config, "sliding_window", None))
    if config.rope_parameters.get("rope_type") == "longrope":
        length_limits.append(config.rope_parameters["original_max_position_embeddings"])
    return int(min(filter(None, length_limits)))


def _require_matching_tensors(
    description: str, missing_names: Collection[str], unused_names: Collection[str]
) -> None:
    for problem, names in (("lacks", missing_names), ("has an unused", unused_names)):
        if names:
            raise UserError(
                f"{description} {problem} tensor '{min(names)}'; "
                "specify a complete checkpoint of a standard causal language model"
            )


def _require_gguf_support(path: Path) -> None:
    """Raise `UserError` unless the file `path` exists and the gguf package is installed."""
    if not path.is_file():
        raise UserError(f"model {path} does not exist; specify the path of a GGUF file")


def _apply_gguf_rope_scaling(model: Any, path: Path) -> None:
    """Apply Llama 3's RoPE scaling, which GGUF stores as a tensor that transformers ignores."""
    import gguf

    for tensor in gguf.GGUFReader(path).tensors:
        if tensor.name == "rope_freqs.weight":
            model.model.rotary_emb.inv_freq /= torch.tensor(tensor.data)


def _read_base_model_name(adapter_directory: Path, adapter_name: str) -> str:
    """Validate the adapter in `adapter_directory`, and return the name of its base model."""
    try:
        adapter_config = json.loads((adapter_directory / _ADAPTER_CONFIG_FILE).read_bytes())
        base_name = str(adapter_config["base_model_name_or_path"])
    except ValueError, KeyError, TypeError:
        base_name = ""
    if base_name in ("", "None") or (Path(base_name) / _ADAPTER_CONFIG_FILE).is_file():
        raise UserError(
            f"the base model of adapter {adapter_name} is unset or is another adapter; "
            f"set base_model_name_or_path in its {_ADAPTER_CONFIG_FILE}"
        )
    if not (adapter_directory / _ADAPTER_WEIGHTS_FILE).is_file():
        raise UserError(
            f"adapter {adapter_name} has no {_ADAPTER_WEIGHTS_FILE}, and pickled weights are "
            "never loaded; convert them to safetensors"
        )
    return base_name


def _merge_adapter(model: Any, adapter_directory: Path) -> Any:
    """Merge an adapter into `model`, and check its tensors: peft accepts a partial match."""
    import peft

    adapter_path = str(adapter_directory)
    try:
        peft_model = peft.get_peft_model(model, peft.PeftConfig.from_pretrained(adapter_path))
        with warnings.catch_warnings(action="ignore"):
            load_result = peft_model.load_adapter(adapter_path, "default", torch_device="cpu")
        merged_model = peft_model.merge_and_unload()
    except Exception as error:
        raise UserError(
            f"cannot merge the adapter {adapter_path} ({error}); check its base model"
        ) from error
    _require_matching_tensors(
        f"adapter {adapter_path}", load_result.missing_keys, load_result.unexpected_keys
    )
    return merged_model


def _download_snapshot(name: str, patterns: list[str]) -> Path:
    """Download the files of hub model `name` that match `patterns`, and return their directory."""
    try:
        with clamp_hub_timeouts(), suppress_transformers_output():
            return Path(snapshot_download(name, allow_patterns=patterns))
    except (OSError, HFValidationError) as error:
        raise UserError(
            f"model '{name}' is not a directory, and its download from the Hugging Face hub failed "
            f"({type(error).__name__}); check the name (such as {DEFAULT_MODEL}), "
            "your connection and, for a gated model, your login"
        ) from error
