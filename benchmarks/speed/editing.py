"""The training-step workload. Model loading and evaluation are not timed."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path

import torch

from benchmarks.plain import training
from benchmarks.plain.qrou import train_qrou
from benchmarks.speed.workload import TimingResult, measure_runtime
from evals import load_facts
from evals.models.encoding import Encoder
from evals.models.loading.checkpoint import Checkpoint
from evals.models.network.decoder import Decoder
from evals.storage.hashing import derive_seed
from unlearning import METHODS, Edit, Objective, QRou
from unlearning.methods.baselines.rmu import Rmu
from unlearning.training.edit import UnlearningRequest
from unlearning.training.optimisation.total_loss import iterate_batches


@dataclass(frozen=True)
class EditingWorkload:
    """A `Workload` of NPO, RMU or Q-ROU steps. Its outputs are the loss terms of each step."""

    model: str | Path
    facts: str | Path
    method: str
    """A method specification, which must set `lr`."""
    step_count: int
    device: str
    warmup_step_count: int = 0
    """The number of untimed initial steps. If it is 0, the method's setup is timed."""

    def create_reduced_workload(self) -> EditingWorkload:
        return replace(self, method=f"{self.method}:batch=2", step_count=2, warmup_step_count=0)

    def run_optimised(self, dtype: str) -> TimingResult:
        method = METHODS.resolve_instance(self.method)
        edit = self.create_edit(dtype)
        return self._measure_steps(lambda: method.run(edit))

    def run_baseline(self, dtype: str) -> TimingResult:
        method = METHODS.resolve_instance(self.method)
        edit = self.create_edit(dtype)
        assert isinstance(method, Objective) and method.lr
        if isinstance(method, QRou):
            return self._measure_steps(lambda: train_qrou(edit, method))
        compute_losses: training.BaselineLossFunction = training.compute_npo_losses
        if isinstance(method, Rmu) and method.norm:
            generator = torch.Generator().manual_seed(derive_seed(edit.seed, "rmu"))
            direction = torch.rand(edit.decoder.hidden_size, generator=generator).to(self.device)
            control_vector = method.norm * direction / direction.norm()
            compute_losses = partial(
                training.compute_rmu_losses, layer=int(method.layers), control_vector=control_vector
            )
        forget_batches = iterate_batches(edit.target_spans, method.batch, edit.seed)
        retain_batches = iterate_batches(edit.retain_spans, method.batch, edit.seed)
        batches = zip(forget_batches, retain_batches, strict=True)
        steps = training.train_model(edit.decoder.model, compute_losses, batches, method.lr)
        return self._measure_steps(lambda: steps)

    def _measure_steps(
        self, start_training: Callable[[], Iterator[dict[str, float]]]
    ) -> TimingResult:
        # The first call starts training, so setup is part of the warmup if there is one.
        get_steps = cache(start_training)
        if self.warmup_step_count:
            _collect_losses(islice(get_steps(), self.warmup_step_count))
        return measure_runtime(lambda: _collect_losses(islice(get_steps(), self.step_count)))

    def create_edit(self, dtype: str) -> Edit:
        """Load the model, and return an edit of the `train` facts with its spans tokenised."""
        fact_set = load_facts(self.facts)
        checkpoint = Checkpoint.from_name(self.model)
        edit = Edit(
            UnlearningRequest([fact for fact in fact_set.facts if fact.split == "train"]),
            Decoder.from_checkpoint(checkpoint, self.device, dtype),
            Encoder(checkpoint.tokenizer, system_prompt=fact_set.system_prompt),
            self.warmup_step_count + self.step_count,
        )
        # Reading these cached properties tokenises the spans before timing starts.
        assert edit.target_spans and edit.retain_spans and edit.anchor_spans
        return edit


def _collect_losses(steps: Iterable[dict[str, float]]) -> list[float]:
    return [losses[name] for losses in steps for name in sorted(losses)]
