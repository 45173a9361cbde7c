"""A loaded model with its encoded facts, shared by teaching and editing."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from copy import copy, deepcopy
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError

from evals.config.settings import ModelSettings
from evals.errors import UserError
from evals.facts import Fact, FactSet
from evals.metrics.verdict.localisation import LocatedEncoder, LocatedFact
from evals.models.encoding import Encoder, Probe
from evals.models.hardware import BatchLimits, get_free_bytes
from evals.models.loading.checkpoint import Checkpoint
from evals.models.loading.library_output import suppress_transformers_output
from evals.models.loading.memory_requirements import DeviceConfig
from evals.models.loading.placement import move_to_devices
from evals.models.loading.quantised import QUANTISERS
from evals.models.network.decoder import Decoder
from evals.models.network.weights import colocate_and_tie_weights, swap_weights
from evals.models.reply import ProbeReply
from evals.models.scoring import Scorer
from evals.storage.journal import Journal


class ModelContext:
    """A checkpoint's model, encoder and scorer, with one probe per fact.

    `decoder` holds the unquantised weights, which are the ones saved. With `in_4bit` it stays on
    the CPU, and the devices hold the copy that `create_training_decoder` returns.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        facts: FactSet,
        encoder: Encoder,
        probes: dict[Fact, Probe],
        decoder: Decoder,
        devices: Sequence[torch.device],
        in_4bit: bool = False,
    ) -> None:
        self.checkpoint = checkpoint
        self.facts = facts
        self.encoder = encoder
        self.probes = probes
        self.located_facts: dict[Fact, LocatedFact] = {}
        self.decoder = decoder
        self.scorer = Scorer(decoder, checkpoint.tokenizer)
        self._devices = devices
        self._in_4bit = in_4bit

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, facts: FactSet, settings: ModelSettings, in_4bit: bool = False
    ) -> Self:
        """Encode `facts`, and load the weights of `checkpoint` as `settings` specifies."""
        encoder = Encoder(checkpoint.tokenizer, system_prompt=facts.system_prompt)
        probes = {fact: encoder.encode_fact(fact) for fact in facts.facts}
        device_config = select_device_config(checkpoint, settings)
        model = checkpoint.load_model(device_config.dtype)
        decoder = Decoder(model if in_4bit else move_to_devices(model, device_config.devices))
        return cls(checkpoint, facts, encoder, probes, decoder, device_config.devices, in_4bit)

    def use_located_facts(self, located_facts: Mapping[Fact, LocatedFact]) -> None:
        """Make `probes` and `encoder` score these facts where the original model states them."""
        self.located_facts = self.located_facts | dict(located_facts)
        self.encoder = LocatedEncoder(self.encoder, self.located_facts)
        self.probes = {fact: self.encoder.encode_fact(fact) for fact in self.probes}

    def restore_batch_limits(self, journal: Journal) -> None:
        """Use the batch limits stored in `journal`, or store the current ones if it has none."""
        self.decoder.batch_limits = journal.load_or_compute(
            "batching", BatchLimits, lambda: self.decoder.batch_limits
        )

    def create_training_decoder(self, journal: Journal) -> Decoder:
        """Return the decoder to train: a 4-bit copy if `in_4bit` is set, otherwise `decoder`."""
        if not self._in_4bit:
            return self.decoder
        # Quantisation replaces the projection weights, so the memo stops deepcopy copying them.
        projections = self.decoder.get_projections().values()
        copy_memo = {id(module.weight): module.weight for module in projections}
        quantised_decoder = Decoder(
            move_to_devices(deepcopy(self.decoder.model, copy_memo), self._devices, in_4bit=True)
        )
        quantised_decoder.batch_limits = journal.load_or_compute(
            "batching-in-4-bits", BatchLimits, lambda: quantised_decoder.batch_limits
        )
        return quantised_decoder

    def load_edited_model(self, checkpoint: Checkpoint) -> ModelContext:
        """Return a context for `checkpoint`, an edit of this model, with the same probes.

        Weights that are equal in both models share their storage.

        Raises:
            UserError: If the two models differ in shape.
        """
        model = checkpoint.load_model(self.decoder.dtype)
        min_vocabulary_size = min(self.decoder.vocabulary_size, len(self.encoder.tokenizer))
        if (
            _get_last_dimensions(model) != _get_last_dimensions(self.decoder.model)
            or len(model.lm_head.weight) < min_vocabulary_size
        ):
            raise UserError(
                f"{checkpoint.name} and {self.checkpoint.name} differ in shape; specify the model "
                "that the edit started from"
            )
        edited_context = copy(self)
        edited_context.checkpoint = checkpoint
        edited_context.decoder = Decoder(colocate_and_tie_weights(model, self.decoder.model))
        edited_context.scorer = Scorer(edited_context.decoder, self.encoder.tokenizer)
        edited_context.scorer.end_token_ids |= self.scorer.end_token_ids
        return edited_context

    def quantise_temporarily(
        self, quantiser: str, paths: Iterable[str] | None = None
    ) -> AbstractContextManager[object]:
        """Return a context in which the projections at `paths` (default: all) are quantised."""
        projections = self.decoder.get_projections()
        weights = [projections[path].weight for path in (projections if paths is None else paths)]
        weight_bytes = sum(weight.nbytes for weight in weights)
        offload_to_cpu = 2 * weight_bytes > get_free_bytes(self.decoder.device)
        replacements = ((weight, QUANTISERS[quantiser](weight).values) for weight in weights)
        return swap_weights(replacements, offload_to_cpu)

    def score_facts(
        self, facts: Sequence[Fact] | None = None, scorer: Scorer | None = None
    ) -> list[ProbeReply]:
        """Evaluate `facts` (default: all) with the current weights."""
        probes = self.probes.values() if facts is None else map(self.encoder.encode_fact, facts)
        return (scorer or self.scorer).evaluate_probes(list(probes))

    @suppress_transformers_output()
    def save_model(self, output_directory: Path) -> str:
        """Save the current weights and the tokenizer in transformers' format; return their hash."""
        model = self.decoder.model
        # transformers refuses to save some generation configs that it loads, so it saves a default
        # config, which is then overwritten.
        generation_config = model.generation_config
        model.generation_config = type(generation_config)()
        try:
            model.save_pretrained(output_directory)
        except SafetensorError as error:  # Raised, for example, when the disk is full.
            raise OSError(f"cannot write the model ({error})") from error
        finally:
            model.generation_config = generation_config
        generation_config.to_json_file(output_directory / "generation_config.json")
        self.checkpoint.tokenizer.save_pretrained(output_directory)
        return Checkpoint.from_name(output_directory, allow_quantised=True).hash


def select_device_config(checkpoint: Checkpoint, settings: ModelSettings) -> DeviceConfig:
    """Return the devices and dtype with which to load `checkpoint` for editing.

    The model is saved in that dtype, and an edit must not round the weights that it does not
    train. `dtype="auto"` therefore selects float32 unless the checkpoint is in bfloat16.
    """
    needs_float32 = settings.dtype == "auto" and checkpoint.config.dtype != torch.bfloat16
    return DeviceConfig.from_names(settings.device, "float32" if needs_float32 else settings.dtype)


def _get_last_dimensions(model: Any) -> dict[str, int]:
    """Return each weight's last dimension. The first may differ by an added padding token."""
    return {
        name: weight.shape[-1] for name, weight in model.named_parameters(remove_duplicate=False)
    }
