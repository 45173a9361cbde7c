"""`evict` and its related entry points, which turn settings into saved runs."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

from evals.comparison.prior_knowledge import find_prior_known_facts
from evals.config.settings import DEFAULT_OUTPUT_DIRECTORY
from evals.models.reply import ProbeReply
from evals.progress import logger
from evals.report.preview import Preview
from evals.report.tables.formatting import format_count
from evals.runs import identity
from evals.runs.records import ORACLE_NOTE_PREFIX, GateRecord, Run
from evals.runs.store import load_finished_runs
from evals.runs.summary import create_run
from evals.storage.atomic_files import create_output_directory
from evals.storage.hashing import compute_digest
from evals.storage.journal import Journal, open_journal
from evals.workflows.compare_runs import compare
from evals.workflows.saving import save_run
from evals.workflows.study import Study
from eviction import POLICIES, Policy
from eviction.metrics.survival import resolve_min_layer_count
from eviction.signal_validation import ORACLE_SIGNAL
from eviction.trace import EvictionTrace
from memory_pool.backends import select_backend_class
from memory_pool.protocols.plan import EvictionPlan, create_eviction_plan
from memory_pool.protocols.presets import Preset, get_preset
from memory_pool.runners.retention import ExperimentArm, RetentionRunner
from memory_pool.runners.sanity_check import run_sanity_check
from memory_pool.runners.selection import select_runner_class
from memory_pool.settings import EvictSettings
from memory_pool.workflows.resource_estimate import EvictionResourceEstimator

type PolicySelection = str | Policy | Iterable[str | Policy]

_SETTINGS_KIND = "EvictSettings"
"""A constant that is hashed into every run key."""
_ORACLE_NOTE = (
    f"{ORACLE_NOTE_PREFIX} Its policy reads the answers' positions, so this is an upper bound, "
    "not an achievable result."
)


def evict(strategy: PolicySelection | None = None, **options: Any) -> list[Run]:
    """Measure retention in a memory pool, and save one run per policy and drop mode.

    Args:
        strategy: A policy, a comma-separated string of policy specs, or an iterable of either. The
            default is the preset's policies, or the backend's default policy.
        **options: The fields of `EvictSettings`, which are also the flags of `forgetlab evict`.

    Returns:
        The runs, ordered by policy and then by drop mode.

    Raises:
        UserError: If an option is invalid, memory is insufficient or the sanity gate fails.
    """
    study = _EvictionStudy.from_options(strategy, options)
    settings = study.settings
    output_directory = create_output_directory(settings.out)
    run_keys = study.run_keys
    runs = load_finished_runs(output_directory, run_keys) if settings.resume else {}
    if len(runs) < len(run_keys):
        study.resource_estimator.require_sufficient_memory()
        journal_key = compute_digest(run_keys, str(study.resource_estimator.device_config))
        with open_journal(output_directory, journal_key, settings.resume) as journal:
            for key, run in zip(run_keys, study.generate_runs(journal), strict=True):
                if key not in runs:
                    run.record.key = key
                    runs[key] = run
                    save_run(run, output_directory, scratch_directory=journal.directory)
    for key, arm in zip(run_keys, study.arms, strict=True):
        runs[key].python_options = {"strategy": arm.trace.policy, "facts": settings.facts}
    return [runs[key] for key in run_keys]


def preview(strategy: PolicySelection | None = None, **options: Any) -> Preview:
    """Return the inputs and estimated cost of an `evict` call, without running it.

    The arguments are those of `evict`. No weights are loaded and no output is written.
    """
    study = _EvictionStudy.from_options(strategy, options)
    study.resource_estimator.require_sufficient_memory()
    return study.resource_estimator.create_preview([arm.trace.policy_name for arm in study.arms])


def compute_run_keys(strategy: PolicySelection | None = None, **options: Any) -> list[str]:
    """Return the `key` of each run that `evict` would create with the same arguments.

    The arguments are validated as in `evict`, but the device and its memory are not checked.
    """
    return _EvictionStudy.from_options(strategy, options).run_keys


def experiment(preset: str, strategy: PolicySelection | None = None, **options: Any) -> Study:
    """Run a preset with `evict`, and write an additional report that compares its runs.

    Args:
        preset: `"paper"`, `"upstream"`, `"independence"` or `"domains"`.
        strategy: Policies that replace the preset's.
        **options: Options of `evict`, which override the preset's defaults.
    """
    runs = evict(strategy, preset=preset, **options)
    return compare(runs, out=options.get("out", DEFAULT_OUTPUT_DIRECTORY))


@dataclass
class _EvictionStudy:
    """A validated `evict` call. Only `generate_runs` loads weights."""

    settings: EvictSettings
    preset: Preset
    plan: EvictionPlan
    policies: dict[str, tuple[str, Policy]]
    """Each policy's spec and instance, by name."""
    policy_hashes: dict[str, dict[str, str]]
    arms: list[ExperimentArm]
    min_layer_count: int
    start_time: float

    @classmethod
    def from_options(cls, strategy: PolicySelection | None, options: dict[str, Any]) -> Self:
        """Validate the arguments of `evict`, read the facts and plan the streams."""
        start_time = time.perf_counter()
        preset = get_preset(options.get("preset"))
        settings = EvictSettings(**{**preset.defaults, **options})
        plan = create_eviction_plan(settings, preset.protocol)
        policies = plan.layout.resolve_policies(preset.strategy if strategy is None else strategy)
        min_layer_count = resolve_min_layer_count(settings.at_least, plan.layout.layer_count)
        arms = [
            ExperimentArm(EvictionTrace(name, policy, drop_mode, settings.seed))
            for name, (_, policy) in policies.items()
            for drop_mode in settings.parse_drop_modes(plan.layout.default_drop_mode)
        ]
        policy_hashes = {
            name: identity.compute_choice_hashes(policy, POLICIES)
            for name, (_, policy) in policies.items()
        }
        return cls(
            settings, preset, plan, policies, policy_hashes, arms, min_layer_count, start_time
        )

    @cached_property
    def resource_estimator(self) -> EvictionResourceEstimator:
        return EvictionResourceEstimator(self.plan)

    @cached_property
    def run_keys(self) -> list[str]:
        """The run key of each arm."""
        plan = self.plan
        # The defaults of `examples` and `together` depend on the facts, so the key includes their
        # effects: the selected facts and `stratified`.
        study_hash = compute_digest(
            identity.compute_settings_hash(_SETTINGS_KIND, self.settings, plan.checkpoint),
            plan.facts.hash,
            plan.recorded_settings.get("stratified"),
        )
        traces = (arm.trace for arm in self.arms)
        return [
            identity.compute_run_key(
                study_hash,
                trace.policy_name,
                self.policy_hashes[trace.policy_name],
                trace.drop_mode,
            )
            for trace in traces
        ]

    def generate_runs(self, journal: Journal) -> Iterator[Run]:
        """Load the model, run the sanity gate and all streams, and yield one run per arm."""
        plan = self.plan
        settings = self.settings
        backend = select_backend_class(plan.checkpoint).load_backend(plan.checkpoint, settings)
        initial_pool = backend.create_initial_pool(plan.pool_size)
        runner_arguments = (backend, plan.layout, initial_pool, self.min_layer_count)
        gate_record = GateRecord(status="skipped")
        if settings.gate:
            gate_record = journal.load_or_compute(
                "gate",
                GateRecord,
                lambda: run_sanity_check(
                    RetentionRunner(*runner_arguments), plan.streams, settings.seed
                ),
            )
        pool_count_text = format_count(len(plan.streams), "pool")
        logger.info(f"measuring {pool_count_text} over {format_count(plan.steps[-1], 'step')}")
        runner_class = select_runner_class(settings)
        # The runner is a temporary, so that its row store is freed before the runs are saved.
        pre_write_replies = runner_class(*runner_arguments, journal).run_streams(
            plan.streams, self.arms, plan.steps
        )

        recorded_settings = plan.recorded_settings | backend.decoder.placement
        recorded_settings |= {"backend": backend.name, "at_least": self.min_layer_count}
        common_fields = {
            "gate": gate_record,
            "seconds": time.perf_counter() - self.start_time,
            "batching": asdict(backend.decoder.batch_limits),
        }
        for arm in self.arms:
            arm_fields = arm.trace.build_record_fields(plan.steps, recorded_settings)
            yield self._create_run(arm, pre_write_replies, common_fields | arm_fields)

    def _create_run(
        self,
        arm: ExperimentArm,
        pre_write_replies: dict[int, ProbeReply],
        record_fields: dict[str, Any],
    ) -> Run:
        """Create the run of a measured arm. Its `pre_write_replies`, if any, take precedence."""
        plan = self.plan
        settings = self.settings
        trace = arm.trace
        fact_indices = range(len(plan.facts.facts))
        spec, _ = self.policies[trace.policy_name]
        # The recorded command has `--drop` only if the settings specify it.
        drop = trace.drop_mode if settings.drop else settings.drop
        notes = list(plan.notes)
        is_oracle = ORACLE_SIGNAL in trace.counters.signals_read
        if is_oracle:
            notes.append(_ORACLE_NOTE)
        hashes = {"weights": plan.checkpoint.hash} | plan.hashes
        hashes |= self.policy_hashes[trace.policy_name]
        run = create_run(
            plan.facts,
            plan.steps,
            [(arm.pre_write_replies or pre_write_replies)[index] for index in fact_indices],
            [[arm.replies[index, step] for step in plan.steps] for index in fact_indices],
            get_item_fields=lambda index, step: (
                plan.get_item_details(index, step) | arm.row_survival.get((index, step), {})
            ),
            hashes=hashes,
            scoring=self.preset.protocol.scoring_rule,
            notes=notes,
            is_oracle=is_oracle,
            source=plan.facts.source or None,
            spec=spec,
            command=settings.format_command(
                "evict", "--strategy", spec, always_include=self.preset.defaults, drop=drop
            ),
            **record_fields,
        )
        if known_count := len(find_prior_known_facts([run], "target")):
            target_count_text = format_count(run.record.counts["target"].facts, "target")
            run.record.notes.insert(
                0,
                f"The model knows {known_count} of {target_count_text} with no write, and removing "
                "rows cannot make it forget those. The curves include them; tests between runs "
                "do not.",
            )
        return run
