"""The `unlearn` workflow: from settings to saved runs and models."""

import gc
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from evals.config.registry import serialise_parameters, wrap_plugin_errors
from evals.config.settings import validate_item_count
from evals.facts import Fact, write_table
from evals.metrics.verdict.localisation import LocatedFact, locate_facts, score_target_answers
from evals.metrics.verdict.phrases import SpanLogProbs
from evals.models.loading.quantised import pack_nf4
from evals.models.reply import ProbeReply
from evals.models.scoring import NanOutputError, Scorer
from evals.progress import track_phase
from evals.report.preview import Preview
from evals.runs import identity
from evals.runs.mechanism_kind import MechanismKind
from evals.runs.records import ExtraItem, ModelHealth, Run, TargetVerdict
from evals.runs.store import load_finished_runs
from evals.runs.summary import create_run
from evals.storage.atomic_files import create_output_directory
from evals.storage.hashing import compute_digest
from evals.storage.journal import Journal, open_journal
from evals.workflows.saving import save_run
from unlearning.data import previous_targets
from unlearning.methods.method import Method
from unlearning.methods.registry import METHODS
from unlearning.metrics.health import measure_health
from unlearning.metrics.outcomes import (
    compute_first_token_outcomes,
    compute_outcomes,
    create_outcome_notes,
    detect_collapse,
    get_unseen_kind,
    summarise_verdicts,
)
from unlearning.settings import DEFAULT_METHOD, MODEL_DIRECTORY, UnlearnSettings
from unlearning.training.edit import Edit
from unlearning.training.loop import DivergenceError, require_finite_losses
from unlearning.training.model_context import ModelContext
from unlearning.training.replay_log import ReplayLog
from unlearning.training.trainable_model import MicroBatchConfig
from unlearning.workflows.held_out.probe_set import HeldOutSet
from unlearning.workflows.job import EditJob
from unlearning.workflows.resource_estimate import EditResourceEstimator
from unlearning.workflows.teaching import teach_model_in_place
from unlearning.workflows.verdicts import (
    collect_verdicts,
    create_verdict_item,
    select_judged_targets,
)

type MethodSelection = str | Method | Iterable[str | Method]

_SETTINGS_KIND = "UnlearnSettings"
"""Hashed into every run key."""
_NAN_REPLY = ProbeReply(accuracy=0, probability=0, whole_answer=0, first_token=0, generation="")
"""The reply recorded for a model whose output is NaN."""


def unlearn(method: MethodSelection = DEFAULT_METHOD, **options: Any) -> list[Run]:
    """Edit the model with each method independently, and save a run and a model for each.

    Args:
        method: A method spec such as `"npo+ar:lr=5e-4"`, a comma-separated list of specs, a
            `Method` instance, or an iterable of specs and instances.
        **options: The fields of `UnlearnSettings`, which are also the command's flags.

    Returns:
        One run per method, in order. A failed run is returned too, with the reasons in its
        record's `failures`, and so is an incomplete one. `strict` affects only the command.

    Raises:
        UserError: If an argument or input file is invalid, or the edit does not fit in memory.
    """
    start_time = time.perf_counter()
    command = _UnlearnCommand.from_options(method, options)
    settings = command.settings
    run_keys = command.run_keys
    output_directory = create_output_directory(settings.out)
    runs = load_finished_runs(output_directory, run_keys.values()) if settings.resume else {}
    if pending_names := [name for name in run_keys if run_keys[name] not in runs]:
        machine = command.check_resources().machine
        journal_key = compute_digest(list(run_keys.values()), str(machine))
        with open_journal(output_directory, journal_key, settings.resume) as journal:
            for name in pending_names:
                runner = _MethodRunner.prepare_model(command, journal, name)
                if name != pending_names[0]:
                    # Every run's duration includes the shared initial measurements.
                    start_time -= runner.initial_measurements.seconds
                runs[run_keys[name]] = runner.run_method(output_directory, start_time)
                # Free this method's model before the next one is loaded.
                del runner
                gc.collect()
                start_time = time.perf_counter()
    return [runs[key] for key in run_keys.values()]


def preview(method: MethodSelection = DEFAULT_METHOD, **options: Any) -> Preview:
    """Return the inputs and the estimated cost of `unlearn` with the same arguments.

    It loads no weights and writes no files.
    """
    return _UnlearnCommand.from_options(method, options).check_resources().create_preview()


def compute_run_keys(method: MethodSelection = DEFAULT_METHOD, **options: Any) -> list[str]:
    """Return the `key` of each run that `unlearn` would create with the same arguments.

    It validates the arguments and the input files, but not the hardware.
    """
    return list(_UnlearnCommand.from_options(method, options).run_keys.values())


@dataclass
class _UnlearnCommand:
    """The arguments of `unlearn`, resolved and validated without loading the weights."""

    settings: UnlearnSettings
    job: EditJob
    choices: dict[str, tuple[str, Method]]
    """Each method's spec and instance, by name."""
    choice_hashes: dict[str, dict[str, str]]

    @classmethod
    def from_options(cls, method: MethodSelection, options: dict[str, Any]) -> Self:
        """Validate the arguments of `unlearn`, and read the inputs."""
        settings = UnlearnSettings(**options)
        choices = METHODS.resolve_with_specs(method)
        job = EditJob.from_settings(settings)
        layer_count = job.checkpoint.config.get_text_config().num_hidden_layers
        choice_hashes = {}
        for name, (_, instance) in choices.items():
            instance.validate_for_model(layer_count, settings.load_in_4bit)
            measured_steps = job.select_measured_steps(settings.steps or instance.steps)
            validate_item_count(len(job.facts.facts), len(measured_steps))
            choice_hashes[name] = identity.compute_choice_hashes(instance, METHODS)
        return cls(settings, job, choices, choice_hashes)

    @cached_property
    def run_keys(self) -> dict[str, str]:
        """The run key of each method, by name."""
        settings_hash = compute_digest(
            identity.compute_settings_hash(_SETTINGS_KIND, self.settings, self.job.checkpoint),
            self.job.facts.hash,
        )
        return {
            name: identity.compute_run_key(settings_hash, name, choice_hash)
            for name, choice_hash in self.choice_hashes.items()
        }

    def check_resources(self) -> EditResourceEstimator:
        """Check that the hardware can run every method, and return the estimator used."""
        methods = {name: method for name, (_, method) in self.choices.items()}
        estimator = EditResourceEstimator(self.job, methods)
        estimator.require_resources()
        return estimator


@dataclass
class _InitialMeasurements:
    """The measurements at step 0. The first method computes them, and the journal shares them."""

    replies: list[ProbeReply]
    health: ModelHealth
    held_out: HeldOutSet
    seconds: float
    """The duration of loading, teaching and measuring."""


@dataclass(kw_only=True)
class _MethodRunner:
    """Runs one method on a separately loaded model."""

    job: EditJob
    journal: Journal
    name: str
    method: Method
    identity_fields: dict[str, Any]
    """The record's `spec`, `command` and `key`."""
    model_context: ModelContext
    hashes: dict[str, str]
    base_replies: list[ProbeReply]
    """The replies of the model as loaded, before any teaching."""
    initial_measurements: _InitialMeasurements
    edit: Edit
    replies_by_step: dict[int, list[ProbeReply]]
    losses: dict[str, list[float | None]] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    verdicts: dict[Fact, TargetVerdict] = field(default_factory=dict)
    extra_items: list[ExtraItem] = field(default_factory=list)

    @classmethod
    def prepare_model(cls, command: _UnlearnCommand, journal: Journal, name: str) -> Self:
        """Load the model for the method `name`, teach it if requested, and measure step 0."""
        start_time = time.perf_counter()
        job = command.job
        settings = job.settings
        spec, method = command.choices[name]
        run_key = command.run_keys[name]
        model_context = ModelContext.load(
            job.checkpoint, job.facts, settings, settings.load_in_4bit
        )
        hashes = {"weights": job.checkpoint.hash} | job.hashes | command.choice_hashes[name]
        model_context.restore_batch_limits(journal)
        if not job.should_teach:
            _locate_facts(model_context, job, journal)
        base_replies = journal.load_or_compute(
            "before", list[ProbeReply], model_context.score_facts
        )
        if job.should_teach:
            untaught_log_probs = score_target_answers(
                model_context.scorer, model_context.encoder, job.facts.facts
            )
            history = ReplayLog.from_journal(journal, "teaching", settings.snapshot_every)
            hashes["teaching"] = teach_model_in_place(
                model_context, job.facts.facts, settings, history
            )
            _locate_facts(model_context, job, journal, untaught_log_probs)

        def measure_initial_state() -> _InitialMeasurements:
            replies = model_context.score_facts() if job.should_teach else base_replies
            health = _measure_health(model_context, job)
            held_out = HeldOutSet.generate_probes(model_context, job, replies)
            return _InitialMeasurements(replies, health, held_out, time.perf_counter() - start_time)

        initial_measurements = journal.load_or_compute(
            "start", _InitialMeasurements, measure_initial_state
        )
        resumes_by_step = method.resumes_by_step or type(method) in METHODS.builtin_classes.values()
        step_journal = journal if resumes_by_step else None
        edit = Edit(
            initial_measurements.held_out.exclude_from_request(job.request),
            model_context.create_training_decoder(journal),
            model_context.encoder,
            settings.steps or method.steps,
            settings.seed,
            MicroBatchConfig(settings.micro_batch, settings.checkpointing),
            ReplayLog.from_journal(step_journal, run_key[:16], settings.snapshot_every),
        )
        command_line = command.settings.format_command("unlearn", "--method", spec)
        return cls(
            job=job,
            journal=journal,
            name=name,
            method=method,
            identity_fields={"spec": spec, "command": command_line, "key": run_key},
            model_context=model_context,
            hashes=hashes,
            base_replies=base_replies,
            initial_measurements=initial_measurements,
            edit=edit,
            replies_by_step={0: initial_measurements.replies},
        )

    def run_method(self, output_directory: Path, start_time: float) -> Run:
        """Train, evaluate the final weights, and save the run in `output_directory`.

        The run's duration is measured from `start_time`, a value of `time.perf_counter`.
        """
        job = self.job
        edit = self.edit
        model_context = self.model_context
        step_count = self._train_model()
        changed_weight_count = self._prepare_final_weights()
        final_replies = self._score_facts(model_context.scorer)
        self.replies_by_step[max(1, step_count)] = final_replies
        if not changed_weight_count and not self.failures:
            self.failures.append("No weight changed; increase lr.")
        # This precedes the collapse check, so a collapsed model is saved and can be analysed.
        is_usable = not self.failures
        evaluation_fields = self._evaluate_final_model(final_replies) if is_usable else {}
        last_step = max(self.replies_by_step)

        def get_item_fields(fact_index: int, step: int | None) -> dict[str, Any]:
            verdict = self.verdicts.get(job.facts.facts[fact_index])
            return {"verdict": verdict} if step == last_step else {}

        run = create_run(
            job.facts,
            list(self.replies_by_step),
            self.base_replies,
            list(zip(*self.replies_by_step.values(), strict=True)),
            mechanism=MechanismKind.EDIT,
            name=self.name,
            seconds=time.perf_counter() - start_time,
            get_item_fields=get_item_fields,
            status=self._decide_status(),
            forgetting_rule="sampled",
            failures=self.failures,
            weights_changed=changed_weight_count,
            losses=self.losses,
            chosen=edit.resolved_parameters,
            notes=edit.notes,
            settings=self._collect_settings(),
            source=job.facts.source or None,
            hashes=self.hashes,
            batching=asdict(edit.decoder.batch_limits),
            **self.identity_fields,
            **evaluation_fields,
        )
        run.extra_items = self.extra_items

        def save_model(run_directory: Path) -> None:
            weights_hash = model_context.save_model(run_directory / MODEL_DIRECTORY)
            run.record.hashes["saved_weights"] = weights_hash
            targets = [*job.request.previous_targets, *job.facts.select_facts("target", "train")]
            previous_targets.write_targets(targets, run_directory)
            previous_targets.write_located_targets(
                {fact: model_context.located_facts[fact] for fact in targets}, run_directory
            )
            write_table(job.facts.facts, run_directory / previous_targets.FACTS_FILE)

        should_save = is_usable and job.settings.save != "none"
        save_run(run, output_directory, save_model if should_save else None, self.journal.directory)
        edit.history.delete_snapshot()
        return run

    def _decide_status(self) -> str:
        if self.failures:
            return "failed"
        has_remaining_target = any(
            fact.split == "train" and not verdict.is_forgotten
            for fact, verdict in self.verdicts.items()
        )
        return "incomplete" if has_remaining_target else "ok"

    def _train_model(self) -> int:
        """Run the method, record its losses and the measured steps, and return the step count."""
        edit = self.edit
        measured_steps = self.job.select_measured_steps(edit.steps)
        with wrap_plugin_errors(f"method {self.name}"):
            step_iterator = self.method.run(edit)
        description = f"unlearning with {self.name} for up to {edit.steps} steps"
        step = 0
        with (
            track_phase(description, edit.steps) as progress_bar,
            wrap_plugin_errors(f"method {self.name}"),
        ):
            try:
                for step, loss_values in enumerate(step_iterator, 1):
                    require_finite_losses(loss_values, step)
                    for loss_name in self.losses | loss_values:
                        # A loss is None at the steps that do not report it.
                        series = self.losses.setdefault(loss_name, [None] * (step - 1))
                        series.append(loss_values.get(loss_name))
                    if step in measured_steps:
                        self.replies_by_step[step], self.failures = edit.history.once(
                            tuple[list[ProbeReply], list[str]],
                            lambda: (self._score_facts(edit.scorer), self.failures),
                        )
                    progress_bar.update()
            except (DivergenceError, NanOutputError) as error:
                self.failures.append(str(error))
            progress_bar.total = step
        return step

    def _prepare_final_weights(self) -> int:
        """Merge the trained weights, quantise if requested, and return the changed weight count."""
        decoder = self.model_context.decoder
        trainable_model = self.edit.trainable_model
        changed_weight_count = trainable_model.merge_weights_into(decoder) if trainable_model else 0
        if self.job.settings.save == "nf4" and not self.failures:
            pack_nf4(decoder.model, decoder.get_projections())
            self.edit.notes.append(
                "The last step is measured in NF4, and step 0 unquantised. The audit separates "
                "the effect of the edit from that of quantisation."
            )
        return changed_weight_count

    def _score_facts(self, scorer: Scorer) -> list[ProbeReply]:
        """Return a reply for each fact. NaN output is recorded as a failure, not raised."""
        try:
            return self.model_context.score_facts(scorer=scorer)
        except NanOutputError as error:
            self.failures = self.failures or [str(error)]
            return [_NAN_REPLY] * len(self.initial_measurements.replies)

    def _evaluate_final_model(self, final_replies: list[ProbeReply]) -> dict[str, Any]:
        """Return the record's outcome and health fields, and add their failures and notes."""
        job = self.job
        facts = job.facts.facts
        initial_replies = self.initial_measurements.replies
        initial_health = self.initial_measurements.health
        final_health = _measure_health(self.model_context, job)
        earlier_targets = job.request.previous_targets
        targets = select_judged_targets(facts, initial_replies, job.settings.max_unseen)
        self.verdicts = collect_verdicts(
            self.model_context, [*targets, *earlier_targets], job.settings.seed
        )
        outcomes = compute_outcomes(facts, initial_replies, final_replies, self.verdicts)
        previous_outcome = None
        if earlier_targets:
            previous_outcome = summarise_verdicts(
                len(earlier_targets), [self.verdicts[fact] for fact in earlier_targets]
            )
        held_out = self.initial_measurements.held_out
        generated_items = held_out.evaluate_probes(self.model_context, job.settings.seed)
        self.extra_items = generated_items + [
            create_verdict_item("earlier", fact, self.verdicts[fact]) for fact in earlier_targets
        ]
        self.failures += detect_collapse(initial_health, final_health)
        self.edit.notes += create_outcome_notes(
            outcomes["target"]["train"], previous_outcome, job.should_teach
        )
        unseen_outcomes = compute_outcomes(
            facts, initial_replies, final_replies, self.verdicts, get_unseen_kind
        )
        return {
            "outcomes": outcomes,
            "first_token_outcomes": compute_first_token_outcomes(
                facts, initial_replies, final_replies
            ),
            "unseen_by_kind": unseen_outcomes,
            "generated_outcomes": held_out.compute_outcomes(generated_items),
            "earlier": previous_outcome,
            "health": {"before": initial_health, "after": final_health},
        }

    def _collect_settings(self) -> dict[str, Any]:
        """Return the record's settings, with the values that were resolved at run time."""
        resolved_values = self.edit.decoder.placement | {
            "steps": self.edit.steps,
            "parameters": serialise_parameters(self.method),
        }
        if system_prompt := self.job.facts.system_prompt:
            resolved_values["system"] = system_prompt
        return self.job.settings.serialise_values() | resolved_values


def _measure_health(model_context: ModelContext, job: EditJob) -> ModelHealth:
    targets = model_context.facts.select_facts("target", "train")
    probes = [model_context.probes[fact] for fact in targets]
    return measure_health(model_context.scorer, model_context.encoder, job.perplexity_texts, probes)


def _locate_facts(
    model_context: ModelContext,
    job: EditJob,
    journal: Journal,
    untaught_log_probs: SpanLogProbs | None = None,
) -> None:
    """Locate the job's facts and previous targets with the current weights, and use the result."""
    stored_targets = previous_targets.load_located_targets(
        job.request.previous_targets, job.settings.earlier, job.checkpoint, model_context.encoder
    )
    facts = [
        fact
        for fact in dict.fromkeys([*job.facts.facts, *job.request.previous_targets])
        if fact not in stored_targets
    ]

    def locate_new_facts() -> list[LocatedFact]:
        scorer = model_context.scorer
        return list(locate_facts(scorer, model_context.encoder, facts, untaught_log_probs).values())

    located_facts = journal.load_or_compute("located", list[LocatedFact], locate_new_facts)
    model_context.use_located_facts(stored_targets | dict(zip(facts, located_facts, strict=True)))
