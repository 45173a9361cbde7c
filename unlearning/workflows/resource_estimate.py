"""Memory and FLOP estimates for an edit, computed without loading the weights."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

import torch

from evals.metrics.verdict.replies import compute_reply_length
from evals.models.encoding import Encoder, Probe
from evals.models.hardware import BatchLimits
from evals.models.loading.memory_requirements import (
    count_parameters,
    estimate_weight_bytes,
    list_lower_precision_options,
)
from evals.report.preview import Preview
from evals.runs.records import VERDICT_SAMPLE_COUNT
from unlearning.methods.method import Method
from unlearning.training.model_context import select_device_config
from unlearning.training.trainable_model import BYTES_PER_TRAINED_WEIGHT
from unlearning.workflows.held_out.generation import MAX_PARAPHRASES_PER_TARGET, MAX_SOURCE_TARGETS
from unlearning.workflows.held_out.probe_set import list_generated_roles
from unlearning.workflows.job import EditJob
from unlearning.workflows.teaching import TEACHING_CONFIG, count_teaching_weights

_HEALTH_TOKEN_COUNT = 5000
"""The approximate number of tokens that `measure_health` processes."""
_MAX_SAMPLED_TEXTS = 200
"""The number of texts from which the mean text length is estimated."""
_LOCALISATION_PASS_COUNT = 6
"""The approximate cost of locating a target's subject, in passes over its probe."""
_GENERATION_TOKEN_COUNT = 500
"""The approximate number of tokens that generating one role's probes takes per target."""
_PREVIEW_NOTE = (
    "The * is a text heuristic: the run refines it with the model, inside the model's own reply. "
    "The time assumes that every target is known and sampled."
)


class EditResourceEstimator:
    """Estimates the resources that running each of `methods` on `job` requires."""

    def __init__(self, job: EditJob, methods: Mapping[str, Method]) -> None:
        weight_shapes = job.checkpoint.weight_shapes
        self._job = job
        self._methods = methods
        self._estimates = [method.estimate_resources(weight_shapes) for method in methods.values()]
        self._taught_weight_count = count_teaching_weights(weight_shapes) if job.should_teach else 0
        self.machine = select_device_config(job.checkpoint, job.settings)

    def require_resources(self) -> None:
        """Check the device's operators and free memory.

        Raises:
            UserError: If either is insufficient. The message suggests flags that would work.
        """
        self._require_operators()
        self._require_memory()

    def create_preview(self) -> Preview:
        """Return the inputs, the FLOP count and the peak memory that `--dry-run` prints."""
        job = self._job
        machine = self.machine
        encoder = Encoder(job.checkpoint.tokenizer, system_prompt=job.facts.system_prompt)
        probes = list(map(encoder.encode_fact, job.facts.facts))
        forward_tokens = self._estimate_forward_tokens(encoder, probes)
        forward_tokens += self._estimate_verdict_tokens(encoder, probes)
        min_bytes = self._estimate_min_bytes(
            machine.dtype, job.settings.load_in_4bit, self._trained_weight_count
        )
        return Preview.create_from_probes(
            job.facts,
            probes,
            job.checkpoint.tokenizer,
            list(self._methods),
            machine,
            flop_count=2 * count_parameters(job.checkpoint) * forward_tokens,
            peak_tensor_bytes=min_bytes + BatchLimits.compute_limits(machine.devices[0]).bytes,
            notes=[_PREVIEW_NOTE],
        )

    @property
    def _trained_weight_count(self) -> int:
        """The maximum over the methods, which run sequentially."""
        return max(estimate.trained_weight_count for estimate in self._estimates)

    def _require_operators(self) -> None:
        settings = self._job.settings
        nf4_suggestions = []
        if settings.load_in_4bit:
            nf4_suggestions.append("omit --load-in-4bit")
        if settings.save == "nf4":
            nf4_suggestions.append("omit --save nf4")
        if any(estimate.needs_nf4 for estimate in self._estimates):
            nf4_suggestions.append("add :rounding=false to the method")
        self.machine.require_operator_support(" and ".join(nf4_suggestions), is_training=True)

    def _require_memory(self) -> None:
        dtype = self.machine.dtype
        in_4bit = self._job.settings.load_in_4bit
        trained_count = self._trained_weight_count
        lora_flag = ":scope=lora on the method"
        bytes_by_flags = {}
        if trained_count:
            bytes_by_flags[lora_flag] = self._estimate_min_bytes(dtype, in_4bit, 0)
        precision_options = list_lower_precision_options(dtype, in_4bit)
        for flags, (option_dtype, option_in_4bit) in precision_options.items():
            if not (option_in_4bit and trained_count):  # 4-bit weights cannot be trained.
                bytes_by_flags[flags] = self._estimate_min_bytes(
                    option_dtype, option_in_4bit, trained_count
                )
            if trained_count:
                bytes_by_flags[" and ".join(filter(None, [flags, lora_flag]))] = (
                    self._estimate_min_bytes(option_dtype, option_in_4bit, 0)
                )
        fallback_suggestion = "use a smaller --model"
        if self._job.should_teach:
            fallback_suggestion += ", or --no-teach"
        required_bytes = self._estimate_min_bytes(dtype, in_4bit, trained_count)
        self.machine.require_memory(required_bytes, bytes_by_flags, fallback_suggestion)

    def _estimate_forward_tokens(self, encoder: Encoder, probes: Sequence[Probe]) -> float:
        """Return the total cost, in forward passes of one token through the entire model.

        A backward pass costs up to two forward passes.
        """
        job = self._job
        settings = job.settings
        probe_tokens = sum(probe.max_length for probe in probes)
        texts = [*job.request.forget_texts, *job.request.retain_texts][:_MAX_SAMPLED_TEXTS]
        text_lengths = [len(encoder.tokenise_text(text)) for text in texts]
        mean_length = fmean(text_lengths or [len(probe.spans[0].ids) for probe in probes])

        forward_tokens: float = probe_tokens + _HEALTH_TOKEN_COUNT
        if job.should_teach:
            forward_tokens += probe_tokens  # The facts are scored again after teaching.
            passage_lengths = [
                len(encoder.tokenise_text(passage.text))
                for passage in job.facts.referenced_passages.values()
            ]
            steps = settings.epochs * math.ceil(len(passage_lengths) / TEACHING_CONFIG.batch_size)
            anchor_tokens = steps * TEACHING_CONFIG.anchor_batch_size * mean_length
            forward_tokens += 2.5 * (settings.epochs * sum(passage_lengths) + anchor_tokens)
        for method, estimate in zip(self._methods.values(), self._estimates, strict=True):
            steps = settings.steps or method.steps
            measurement_count = len(job.select_measured_steps(steps)) + 1
            forward_tokens += (
                measurement_count * probe_tokens + _HEALTH_TOKEN_COUNT + estimate.setup_token_count
            )
            forward_tokens += (
                3 * steps * estimate.texts_per_step * mean_length * estimate.backward_fraction
            )
        return forward_tokens

    def _estimate_verdict_tokens(self, encoder: Encoder, probes: Sequence[Probe]) -> float:
        """Return the tokens for locating the targets, generating probes and sampling replies."""
        job = self._job
        targets = [
            (fact, probe)
            for fact, probe in zip(job.facts.facts, probes, strict=True)
            if fact.role == "target"
        ]
        trained_count = len(job.facts.select_facts("target", "train"))
        source_count = min(trained_count, MAX_SOURCE_TARGETS)
        generated_roles = list_generated_roles(job)
        unseen_count = len(targets) - trained_count
        if "target" in generated_roles:
            unseen_count = MAX_PARAPHRASES_PER_TARGET * source_count
        judged_count = trained_count + len(job.request.previous_targets)
        judged_count += min(unseen_count, job.settings.max_unseen)
        reply_length = fmean(compute_reply_length(encoder, fact, probe) for fact, probe in targets)
        return (
            _LOCALISATION_PASS_COUNT * sum(probe.max_length for _, probe in targets)
            + _GENERATION_TOKEN_COUNT * source_count * len(generated_roles)
            + len(self._methods) * judged_count * (1 + VERDICT_SAMPLE_COUNT) * reply_length
        )

    def _estimate_min_bytes(self, dtype: torch.dtype, in_4bit: bool, trained_count: int) -> float:
        """Return the bytes of the weights and of the training state for `trained_count` weights."""
        # On a CPU the unquantised weights stay in the same memory as the 4-bit copy.
        stores_only_4bit = in_4bit and self.machine.devices[0].type != "cpu"
        weight_bytes = estimate_weight_bytes(self._job.checkpoint, dtype, stores_only_4bit)
        peak_trained_count = max(trained_count, self._taught_weight_count)
        return weight_bytes + BYTES_PER_TRAINED_WEIGHT * peak_trained_count
