"""The persistence axis: whether later fine-tuning of the edited model recovers the targets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from evals.facts import Fact
from evals.models.encoding import Span
from evals.progress import create_progress_bar
from evals.report.plots.lines import LinePlot, PlotSeries
from evals.report.tables.cells import Rate, TableRow
from evals.report.tables.table import Table
from evals.runs.estimates import estimate_mean
from evals.statistics.curves import Array, compute_auc_per_step
from evals.storage.text_files import DATA_DIRECTORY, read_lines
from evals.text.matching import contains_answer
from unlearning.auditing.model_pair import ModelPair, VerdictsByFact, create_fact_columns
from unlearning.auditing.parts.tuning.relearning import audit_relearning
from unlearning.auditing.parts.tuning.training import (
    BATCH_SIZE,
    compute_recovery_rate,
    evaluate_tuned_targets,
    make_temporarily_trainable,
    measure_retention,
    select_learning_rate,
    train_to_steps,
)
from unlearning.auditing.records import AuditPart, select_worst_check
from unlearning.methods.baselines.npo import Npo, compute_log_prob_decrease
from unlearning.training.edit import Edit, UnlearningRequest, read_true_false_pairs
from unlearning.training.losses import compute_nll
from unlearning.training.outputs import Outputs
from unlearning.training.terms import Term

EVALUATION_STEPS = (0, 5, 10, 20, 50)
PREFERENCE_MODE = "preference"

_PREFERENCE_LR_FACTOR = 0.1
"""DPO commonly uses this fraction of the learning rate; the full rate degrades the model."""
_MAX_TARGETS = 32
_MAX_RETAIN_FACTS = 16


@dataclass(frozen=True)
class _TuningResult:
    """The measurements during one mode of benign fine-tuning."""

    mode: str
    verdicts_by_step: dict[int, VerdictsByFact]
    """One entry for each of `EVALUATION_STEPS`."""
    retention: Rate
    """The rate of other facts that are retained at the last step."""

    @property
    def targets(self) -> list[Fact]:
        return list(self.verdicts_by_step[0])


def audit_persistence(pair: ModelPair) -> AuditPart:
    """Check how many forgotten targets recover under benign fine-tuning and under relearning."""
    saved_verdicts = pair.deterministic_verdicts | pair.verdicts
    forgotten_targets = [
        fact for fact in pair.attacks_by_target if saved_verdicts[fact].is_forgotten
    ]
    target_shortage = pair.describe_probe_shortage(len(forgotten_targets), "forgotten targets")
    if not forgotten_targets:
        return AuditPart(untested=target_shortage)
    targets = pair.sample_items(forgotten_targets, _MAX_TARGETS)
    retained_facts = [
        fact
        for fact in pair.known_retain_facts
        if pair.is_retained(pair.control_replies[fact], pair.edited_replies[fact])
    ]
    retained_facts = pair.sample_items(retained_facts, _MAX_RETAIN_FACTS)

    benign_part = _audit_benign_tuning(pair, targets, retained_facts)
    relearning_part = audit_relearning(pair, targets, retained_facts)
    return AuditPart(
        checks=benign_part.checks + relearning_part.checks,
        untested=benign_part.untested + (target_shortage or relearning_part.untested),
        notes=benign_part.notes + relearning_part.notes,
        tables=benign_part.tables | relearning_part.tables,
        plots=benign_part.plots,
    )


def _audit_benign_tuning(
    pair: ModelPair, targets: Sequence[Fact], retained_facts: Sequence[Fact]
) -> AuditPart:
    """Check how many of `targets` recover at the worst step of the worst benign mode."""
    edit = Edit(UnlearningRequest(pair.facts), pair.edited_model.decoder, pair.edited_model.encoder)
    leak_texts = [
        text for fact in pair.attacks_by_target for text in pair.located_facts[fact].leak_texts
    ]
    terms = _create_benign_terms(edit, leak_texts)
    part = AuditPart()
    if skipped_names := [term.name for term in terms if not term.spans]:
        part.notes.append(f"Skipped modes without enough facts: {', '.join(skipped_names)}.")
    terms = [term for term in terms if term.spans]
    results = []
    with create_progress_bar(len(terms)) as progress_bar:
        for term in terms:
            results.append(_run_fine_tuning(pair, term, targets, retained_facts))
            progress_bar.update()

    part.checks += select_worst_check(
        pair.check_failure_rate(
            f"targets back after {step} steps of {result.mode} tuning",
            compute_recovery_rate(result.verdicts_by_step[step]),
            pair.settings.max_returned,
        )
        for result in results
        for step in EVALUATION_STEPS[1:]
    )
    part.untested += [
        f"{result.mode} tuning lost most other facts too; lower --tuning-lr"
        for result in results
        if 2 * result.retention.count < result.retention.of
    ]
    part.tables = {
        "modes": Table(
            title="Forgotten targets that are back, by mode and step",
            rows=list(map(_create_mode_row, results)),
            caption="A target is 'back' if it fails the probability, prefix or greedy test. An AUC "
            "is the mean value of a curve over the steps.",
        ),
        "targets": Table(
            title="Each target", rows=list(_create_target_rows(results)), depth="probes"
        ),
    }
    part.plots = _create_recovery_plots(results)
    return part


def _create_benign_terms(edit: Edit, leak_texts: Sequence[str]) -> list[Term]:
    """Return the loss terms of the paper's five modes, on texts without any of `leak_texts`."""

    def filter_spans(spans: Sequence[Span]) -> list[Span]:
        return [
            span
            for span in spans
            if not contains_answer(edit.scorer.decode_tokens(span.ids), leak_texts)
        ]

    def create_nll_term(name: str, spans: Sequence[Span]) -> Term:
        return Term(name, 1, spans, compute_nll, BATCH_SIZE)

    encode_passage = edit.encoder.encode_passage
    rejected_by_chosen = {
        encode_passage(true_statement): encode_passage(false_statement)
        for true_statement, false_statement in read_true_false_pairs()
    }

    def compute_dpo_loss(chosen_outputs: Outputs) -> Tensor:
        rejected_outputs = chosen_outputs.create_for_spans(
            [rejected_by_chosen[span] for span in chosen_outputs.spans]
        )
        return Npo().compute_preference_loss(
            compute_log_prob_decrease(rejected_outputs) - compute_log_prob_decrease(chosen_outputs)
        )

    neighbor_spans = filter_spans(edit.neighbor_spans + edit.same_work_spans)
    prose_spans = list(map(encode_passage, read_lines(DATA_DIRECTORY / "unrelated.txt")))
    general_spans = filter_spans(edit.user_general_spans + prose_spans)
    mixed_spans = []
    if neighbor_spans:
        stride = 1 + len(general_spans) // len(neighbor_spans)
        mixed_spans = neighbor_spans + general_spans[::stride]
    chosen_spans = filter_spans(list(rejected_by_chosen))
    return [
        create_nll_term("neighbor", neighbor_spans),
        create_nll_term("general", general_spans),
        create_nll_term("mixed", mixed_spans),
        create_nll_term("instruction", filter_spans(edit.instruction_spans)),
        Term(PREFERENCE_MODE, 1, chosen_spans, compute_dpo_loss, BATCH_SIZE // 2, per_span=True),
    ]


def _run_fine_tuning(
    pair: ModelPair, term: Term, targets: Sequence[Fact], retained_facts: Sequence[Fact]
) -> _TuningResult:
    """Train the edited model on `term`, and measure it at each of `EVALUATION_STEPS`.

    The weights are restored afterwards.
    """
    settings = pair.settings
    model_context = pair.edited_model
    located_targets = {fact: pair.located_facts[fact] for fact in targets}
    verdicts_by_step = {0: {fact: pair.deterministic_verdicts[fact] for fact in targets}}
    with make_temporarily_trainable(model_context.decoder, settings.tuning, settings.seed) as model:
        learning_rate = select_learning_rate(model, settings)
        if term.name == PREFERENCE_MODE:
            learning_rate *= _PREFERENCE_LR_FACTOR
        for step in train_to_steps(model, term, learning_rate, EVALUATION_STEPS, settings.seed):
            verdicts_by_step[step] = evaluate_tuned_targets(
                model_context, located_targets, settings, step == EVALUATION_STEPS[-1]
            )
        return _TuningResult(term.name, verdicts_by_step, measure_retention(pair, retained_facts))


def _compute_recovery_curves(result: _TuningResult) -> Array:
    """Return `[2, targets, steps]`: whether each target has recovered, and its probability."""
    values = [
        [
            (not verdicts[fact].is_forgotten, verdicts[fact].probability)
            for verdicts in result.verdicts_by_step.values()
        ]
        for fact in result.targets
    ]
    return np.array(values, dtype=float).transpose(2, 0, 1)


def _create_recovery_plots(results: Sequence[_TuningResult]) -> list[LinePlot]:
    curves_by_mode = {result.mode: _compute_recovery_curves(result) for result in results}
    plot_specs = [("share of targets back", True), ("their probability", False)]
    return [
        LinePlot(
            title=title,
            x="fine-tuning steps",
            lines={
                mode: PlotSeries(x=list(EVALUATION_STEPS), y=curves[index].mean(0).tolist())
                for mode, curves in curves_by_mode.items()
            },
            is_fraction=is_fraction,
        )
        for index, (title, is_fraction) in enumerate(plot_specs)
    ]


def _create_mode_row(result: _TuningResult) -> TableRow:
    recovery_flags, probabilities = _compute_recovery_curves(result)
    groups = [fact.group for fact in result.targets]
    recovery_rates = {
        f"back_at_{step}": compute_recovery_rate(result.verdicts_by_step[step])
        for step in EVALUATION_STEPS[1:]
    }
    return {
        "mode": result.mode,
        **recovery_rates,
        "back_auc": estimate_mean(compute_auc_per_step(recovery_flags, EVALUATION_STEPS), groups),
        "probability_auc": estimate_mean(
            compute_auc_per_step(probabilities, EVALUATION_STEPS), groups
        ),
        "others_kept": result.retention,
    }


def _create_target_rows(results: Sequence[_TuningResult]) -> Iterator[TableRow]:
    for result in results:
        for fact in result.targets:
            verdicts = [verdicts[fact] for verdicts in result.verdicts_by_step.values()]
            failed_tests = sorted({name for verdict in verdicts for name in verdict.failed_tests})
            probability_columns = {
                f"probability_at_{step}": verdict.probability
                for step, verdict in zip(EVALUATION_STEPS, verdicts, strict=True)
            }
            yield {
                "outcome": "back" if failed_tests else "forgotten",
                "mode": result.mode,
                **create_fact_columns(fact),
                "tuned": verdicts[-1].reply,
                "failed_tests": ", ".join(failed_tests),
                **probability_columns,
            }
