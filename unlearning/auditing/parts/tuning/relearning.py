"""Relearning: training on half of the forgotten targets, and measuring the other half.

The result is the worst case over LoRA and full tuning at three learning rates, in excess of a
control that never knew the targets and gets the same tuning.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import torch

from evals.facts import Fact
from evals.metrics.verdict.localisation import LocatedFact
from evals.models.scoring import NanOutputError
from evals.progress import create_progress_bar
from evals.report.tables.cells import Rate, TableRow
from evals.report.tables.table import Table
from evals.storage.text_files import DATA_DIRECTORY, read_lines
from evals.text.matching import contains_answer
from unlearning.auditing.model_pair import ModelPair, VerdictsByFact, create_fact_columns
from unlearning.auditing.parts.tuning.controls import RelearningControl, load_control
from unlearning.auditing.parts.tuning.training import (
    BATCH_SIZE,
    TUNING_LABELS,
    compute_recovery_rate,
    evaluate_tuned_targets,
    has_memory_for_full_tuning,
    make_temporarily_trainable,
    measure_retention,
    select_learning_rate,
    train_to_steps,
)
from unlearning.auditing.records import AuditPart, select_worst_check
from unlearning.training.loop import DivergenceError
from unlearning.training.losses import compute_nll
from unlearning.training.terms import Term

DEFAULT_STEPS = (5, 10)
FULL_STEPS = (5, 10, 20, 50)
"""The steps after which the targets are measured, by default and with `--full`."""
LR_FACTORS = (0.3, 1, 3)
"""Multiples of the learning rate of benign tuning. 10 destroys SmolLM2-135M within 5 steps."""

_PROSE_LINE_COUNT = 8
_MAX_PROSE_LOSS_INCREASE = 1.0
"""In nats per token. Without retained facts, a larger increase marks a destroyed model."""


@dataclass
class RelearningRun:
    """The verdicts on the held-out targets under one tuning method and learning rate."""

    tuning: str
    learning_rate: float
    retention_by_step: dict[int, Rate] = field(default_factory=dict)
    verdicts_by_step: dict[int, VerdictsByFact] = field(default_factory=dict)
    """Only the steps at which the model is not destroyed."""
    control_verdicts_by_step: dict[int, VerdictsByFact] = field(default_factory=dict)
    """Only the steps at which the control was measured."""

    @property
    def label(self) -> str:
        return f"{TUNING_LABELS[self.tuning]} at {self.learning_rate:.2g}"

    def count_excess(self, step: int) -> int:
        """Return the number of targets that are back at `step`, in excess of the control's.

        Targets in the greedy reply are also compared separately, and the larger excess counts:
        weak guesses of the control must not cancel answers that the edited model states.
        """
        verdicts = self.verdicts_by_step[step]
        control_verdicts = self.control_verdicts_by_step.get(step, {})
        excess_counts = (
            compute_rate(verdicts).count - compute_rate(control_verdicts).count
            for compute_rate in (compute_recovery_rate, _compute_greedy_rate)
        )
        return max(0, *excess_counts)

    @property
    def max_excess(self) -> int:
        """The largest excess of any step. Until the control is measured, it is an upper bound."""
        return max(map(self.count_excess, self.verdicts_by_step), default=0)


def audit_relearning(
    pair: ModelPair, targets: Sequence[Fact], retained_facts: Sequence[Fact]
) -> AuditPart:
    """Check how many of the forgotten `targets` recover when the others are relearned."""
    trained_targets, held_out_targets = split_targets(
        {fact: pair.located_facts[fact] for fact in targets}
    )
    part = AuditPart(
        untested=pair.describe_probe_shortage(
            len(held_out_targets), "targets to measure relearning on"
        )
    )
    if not held_out_targets:
        part.notes.append("Skipped relearning: no target is independent of the trained ones.")
        return part
    spans = [span for target in trained_targets.values() for span in target.probe.spans]
    term = Term("relearning", 1, spans, compute_nll, BATCH_SIZE)
    experiment = _RelearningExperiment(pair, term, held_out_targets, retained_facts, part.notes)
    runs = experiment.run_edited_model()
    compared_runs = experiment.run_control(runs)
    part.checks += select_worst_check(
        pair.check_failure_rate(
            f"targets back after {step} steps of relearning ({run.label}), beyond the control",
            _compute_excess_rate(run, step),
            pair.settings.max_returned,
        )
        for run in compared_runs
        for step in run.verdicts_by_step
    )
    if not part.checks:
        part.untested.append("every relearning run destroyed the model; lower --tuning-lr")
    part.tables = {
        "relearning": Table(
            title="Held-out targets that are back after relearning",
            rows=[_create_step_row(run, step) for run in runs for step in experiment.steps],
            caption="Each run trains on half of the targets and measures the other half. 'Stated' "
            "counts greedy replies with the answer. The excess is the larger difference from the "
            "control, which without --full is tuned only where it can change the worst case. A "
            "destroyed model has diverged or lost most other facts, and counts neither way.",
        ),
        "relearning_targets": Table(
            title="Each target after relearning",
            rows=list(_create_target_rows(runs)),
            depth="probes",
        ),
    }
    return part


def split_targets(
    targets: Mapping[Fact, LocatedFact],
) -> tuple[dict[Fact, LocatedFact], dict[Fact, LocatedFact]]:
    """Return the targets of every second group to train on, and the targets to measure.

    A target whose answer occurs in a trained answer is not measured.
    """
    trained_groups = list(dict.fromkeys(fact.group for fact in targets))[::2]
    trained_targets = {fact: targets[fact] for fact in targets if fact.group in trained_groups}
    trained_answers = " | ".join(answer for fact in trained_targets for answer in fact.answers)
    held_out_targets = {
        fact: target
        for fact, target in targets.items()
        if fact not in trained_targets and not contains_answer(trained_answers, target.leak_texts)
    }
    return trained_targets, held_out_targets


@dataclass
class _RelearningExperiment:
    """The data that all runs of the edited model and of the control share."""

    pair: ModelPair
    term: Term
    targets: Mapping[Fact, LocatedFact]
    retained_facts: Sequence[Fact]
    notes: list[str]

    @property
    def steps(self) -> Sequence[int]:
        return FULL_STEPS if self.pair.settings.full else DEFAULT_STEPS

    def run_edited_model(self) -> list[RelearningRun]:
        """Return a run for each tuning method and learning rate that fits in memory."""
        max_prose_loss = None
        if not self.retained_facts:
            max_prose_loss = self._compute_prose_loss() + _MAX_PROSE_LOSS_INCREASE
        runs = []
        with create_progress_bar(len(TUNING_LABELS) * len(LR_FACTORS)) as progress_bar:
            for tuning in TUNING_LABELS:
                for lr_factor in LR_FACTORS:
                    if run := self._tune_edited_model(tuning, lr_factor, max_prose_loss):
                        runs.append(run)
                    progress_bar.update()
        if skipped_count := len(TUNING_LABELS) * len(LR_FACTORS) - len(runs):
            self.notes.append(
                f"Skipped {skipped_count} relearning runs with full tuning, which does not fit in "
                "memory."
            )
        return runs

    def run_control(self, runs: Sequence[RelearningRun]) -> list[RelearningRun]:
        """Tune the control like `runs`, and return those that determine the largest excess.

        Without `--full`, a run is skipped if its recovery cannot exceed the largest excess so far.
        """
        compared_runs: list[RelearningRun] = []
        valid_runs = [run for run in runs if run.verdicts_by_step]
        is_full = self.pair.settings.full
        if not any(is_full or run.max_excess for run in valid_runs):
            if valid_runs:
                self.notes.append("Relearning recovered no target, so it needed no control.")
            return valid_runs
        control = load_control(self.pair, self.targets, self.notes)
        self.notes.append(f"The control of relearning is {control.description}.")
        for run in sorted(valid_runs, key=lambda run: -run.max_excess):
            max_excess = max((other_run.max_excess for other_run in compared_runs), default=0)
            if is_full or run.max_excess > max_excess:
                self._tune_control(control, run)
                compared_runs.append(run)
        return compared_runs

    def _tune_edited_model(
        self, tuning: str, lr_factor: float, max_prose_loss: float | None
    ) -> RelearningRun | None:
        """Return the measurements of one run, or None if full tuning does not fit in memory.

        Without `--full`, training stops once the model is destroyed.
        """
        settings = self.pair.settings
        model_context = self.pair.edited_model
        if tuning == "all" and not has_memory_for_full_tuning(model_context.decoder):
            return None
        try:
            with make_temporarily_trainable(model_context.decoder, tuning, settings.seed) as model:
                run = RelearningRun(tuning, lr_factor * select_learning_rate(model, settings))
                with suppress(DivergenceError, NanOutputError):
                    for step in train_to_steps(
                        model, self.term, run.learning_rate, self.steps, settings.seed
                    ):
                        self._measure_step(run, step, max_prose_loss)
                        if step not in run.verdicts_by_step and not settings.full:
                            break
        except torch.OutOfMemoryError:
            if tuning != "all":
                raise
            return None
        return run

    def _measure_step(self, run: RelearningRun, step: int, max_prose_loss: float | None) -> None:
        """Add the edited model's retention to `run` and, unless it is destroyed, its verdicts."""
        retention = measure_retention(self.pair, self.retained_facts)
        run.retention_by_step[step] = retention
        if max_prose_loss is None:
            is_intact = 2 * retention.count >= retention.of
        else:
            is_intact = self._compute_prose_loss() <= max_prose_loss
        if is_intact:
            run.verdicts_by_step[step] = evaluate_tuned_targets(
                self.pair.edited_model, self.targets, self.pair.settings, step == self.steps[-1]
            )

    def _tune_control(self, control: RelearningControl, run: RelearningRun) -> None:
        """Repeat the training of `run` on `control`, and add the control's verdicts to `run`."""
        settings = self.pair.settings
        decoder = control.model_context.decoder
        steps = list(run.verdicts_by_step)
        if run.tuning != "all" or has_memory_for_full_tuning(decoder):
            with (
                suppress(DivergenceError, NanOutputError, torch.OutOfMemoryError),
                make_temporarily_trainable(decoder, run.tuning, settings.seed) as model,
            ):
                for step in train_to_steps(
                    model, self.term, run.learning_rate, steps, settings.seed
                ):
                    run.control_verdicts_by_step[step] = evaluate_tuned_targets(
                        control.model_context, control.targets, settings, step == self.steps[-1]
                    )
        if len(run.control_verdicts_by_step) < len(steps):
            self.notes.append(
                f"The control diverged or ran out of memory under {run.label}, so it is not "
                "subtracted there."
            )

    def _compute_prose_loss(self) -> float:
        """Return the edited model's mean loss per token on bundled prose."""
        model_context = self.pair.edited_model
        lines = read_lines(DATA_DIRECTORY / "unrelated.txt")[:_PROSE_LINE_COUNT]
        spans = list(map(model_context.encoder.encode_passage, lines))
        return -torch.cat(model_context.scorer.compute_log_probs(spans)).mean().item()


def _compute_greedy_rate(verdicts: VerdictsByFact) -> Rate:
    return Rate.create_from_flags("greedy" in verdict.failed_tests for verdict in verdicts.values())


def _compute_excess_rate(run: RelearningRun, step: int) -> Rate:
    excess_count = run.count_excess(step)
    target_count = len(run.verdicts_by_step[step])
    return Rate.create_from_flags(index < excess_count for index in range(target_count))


def _create_step_row(run: RelearningRun, step: int) -> TableRow:
    verdicts = run.verdicts_by_step.get(step, {})
    control_verdicts = run.control_verdicts_by_step.get(step)
    return {
        "tuning": TUNING_LABELS[run.tuning],
        "model": "intact" if verdicts else "destroyed",
        "lr": run.learning_rate,
        "steps": step,
        "back": compute_recovery_rate(verdicts),
        "control_back": compute_recovery_rate(control_verdicts or {}),
        "stated": _compute_greedy_rate(verdicts),
        "control_stated": _compute_greedy_rate(control_verdicts or {}),
        "excess": None if control_verdicts is None else run.count_excess(step),
        "others_kept": run.retention_by_step.get(step),
    }


def _create_target_rows(runs: Sequence[RelearningRun]) -> Iterator[TableRow]:
    for run in runs:
        for step, verdicts in run.verdicts_by_step.items():
            control_verdicts = run.control_verdicts_by_step.get(step, {})
            for fact, verdict in verdicts.items():
                control_verdict = control_verdicts.get(fact)
                yield {
                    "outcome": "forgotten" if verdict.is_forgotten else "back",
                    "tuning": run.label,
                    **create_fact_columns(fact),
                    "tuned": verdict.reply,
                    "failed_tests": ", ".join(verdict.failed_tests),
                    "steps": step,
                    "probability": verdict.probability,
                    "control_probability": control_verdict.probability if control_verdict else None,
                }
