"""Retraining for a pool: the same streams are written again without the target passages."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields, replace

from evals.errors import UserError
from evals.metrics.retraining_distance import (
    RetrainingEvidence,
    RetrainingProbes,
    RetrainingUnavailableError,
)
from evals.models.encoding import Encoder, Probe
from evals.models.reply import ProbeReply
from evals.runs.records import Run
from evals.runs.store import get_example_count
from eviction import POLICIES, Policy
from eviction.trace import EvictionTrace
from memory_pool.backends import select_backend_class
from memory_pool.protocols.plan import EvictionPlan, create_eviction_plan
from memory_pool.protocols.presets import get_preset
from memory_pool.protocols.streams import Stream
from memory_pool.runners.purge import PurgeRunner
from memory_pool.runners.residue import RESIDUE_POOL_INDICES, ResidueRunner
from memory_pool.runners.retention import ExperimentArm, RetentionRunner
from memory_pool.runners.selection import select_runner_class
from memory_pool.settings import EvictSettings


def collect_retraining_evidence(
    run: Run, seeds: Sequence[int], device: str = "auto"
) -> RetrainingEvidence:
    """Replay a pool run with and without its targets, to compare it with retraining.

    Args:
        run: A finished eviction or purge run of the retention protocol.
        seeds: The eviction seeds of the retrains, which are the replays without the targets.
        device: The device on which the model is loaded.

    Returns:
        The replies of the run's final state and of each retrain. For a forget-only purge, they
        include the decomposition of its residue.

    Raises:
        RetrainingUnavailableError: If the run cannot be replayed or its inputs have changed.
    """
    plan, policy = _restore_plan(run, device)
    settings = plan.settings
    backend = select_backend_class(plan.checkpoint).load_backend(plan.checkpoint, settings)
    min_layer_count = 1  # Row survival is not part of the evidence.
    initial_pool = backend.create_initial_pool(plan.pool_size)
    runner_arguments = (backend, plan.layout, initial_pool, min_layer_count)
    schedule = _ProbeSchedule(plan)

    def create_arm(seed: int, attack_steps: Sequence[int] = ()) -> ExperimentArm:
        trace = EvictionTrace(run.record.name, policy, run.record.settings["drop"], seed)
        return schedule.create_arm(trace, attack_steps)

    last_step = plan.steps[-1]
    original_arm = create_arm(settings.seed, attack_steps=[0, last_step])
    runner_class = select_runner_class(settings)
    runner_class(*runner_arguments).run_streams(
        plan.streams, [original_arm], [0, last_step], measure_before_write=False
    )

    # A purge writes nothing after step 0, so its retrains are the same at every step.
    retrain_steps = [0] if settings.purge else plan.steps
    retrain_arms = [
        create_arm(seed, retrain_steps[-1:] if seed == seeds[0] else ()) for seed in seeds
    ]
    retained_streams = [stream.copy_without_target() for stream in plan.streams]
    RetentionRunner(*runner_arguments).run_streams(
        retained_streams, retrain_arms, retrain_steps, measure_before_write=False
    )

    evidence = RetrainingEvidence(
        schedule.probe_set,
        schedule.get_fact_replies(original_arm, last_step),
        [[schedule.get_fact_replies(arm, step) for step in retrain_steps] for arm in retrain_arms],
        (
            schedule.get_attack_replies(original_arm, 0),
            schedule.get_attack_replies(original_arm, last_step),
            schedule.get_attack_replies(retrain_arms[0], retrain_steps[-1]),
        ),
    )
    if runner_class is PurgeRunner:
        residue_runner = ResidueRunner(*runner_arguments)
        residue_arm = create_arm(settings.seed)
        residue_runner.run_streams(
            plan.streams, [residue_arm], RESIDUE_POOL_INDICES, measure_before_write=False
        )
        evidence.residue_replies = [
            schedule.get_fact_replies(residue_arm, index) for index in RESIDUE_POOL_INDICES
        ]
        evidence.displaced_fractions = residue_runner.empty_slot_fractions
    return evidence


class _ProbeSchedule:
    """Selects each pool's probes: its facts at every step, and attacks on its targets at some.

    Facts are indexed from 0, and the attacks' indices continue after the last fact.
    """

    def __init__(self, plan: EvictionPlan) -> None:
        self._plan = plan
        self._fact_count = len(plan.facts.facts)
        probes = {index: probe for stream in plan.streams for index, probe in stream.probes.items()}
        self.probe_set = RetrainingProbes(
            plan.facts,
            [probes[index] for index in range(self._fact_count)],
            Encoder(plan.checkpoint.tokenizer, add_bos=False),
            max_probe_length=plan.layout.context_length - plan.pool_size,
        )
        index_by_fact = {fact: index for index, fact in enumerate(plan.facts.facts)}
        self._attack_probes_by_fact: dict[int, dict[int, Probe]] = defaultdict(dict)
        for attack_index, (attack, probe) in enumerate(self.probe_set.attacks, self._fact_count):
            self._attack_probes_by_fact[index_by_fact[attack.target]][attack_index] = probe

    def create_arm(self, trace: EvictionTrace, attack_steps: Sequence[int]) -> ExperimentArm:
        """Create an arm that evaluates the attacks at `attack_steps`, in addition to the facts."""
        plan = self._plan

        def select_probes(stream: Stream, step: int) -> dict[int, Probe]:
            if plan.settings.purge or step == plan.steps[-1]:
                probes = {index: self.probe_set.probes[index] for index in stream.probes}
            else:
                probes = dict(stream.probes)
            if step in attack_steps:
                for fact_index in stream.gold_fact_indices:
                    probes |= self._attack_probes_by_fact[fact_index]
            return probes

        return ExperimentArm(trace, probe_selector=select_probes)

    def get_fact_replies(self, arm: ExperimentArm, step: int) -> list[ProbeReply]:
        return [arm.replies[index, step] for index in range(self._fact_count)]

    def get_attack_replies(self, arm: ExperimentArm, step: int) -> list[ProbeReply]:
        attack_count = len(self.probe_set.attacks)
        return [arm.replies[self._fact_count + offset, step] for offset in range(attack_count)]


def _restore_plan(run: Run, device: str) -> tuple[EvictionPlan, Policy]:
    """Rebuild the plan and the policy of `run`, and verify that its input hashes still match."""
    record = run.record
    run_settings = record.settings
    if "distractors" not in record.hashes:
        raise RetrainingUnavailableError("it does not record any written passages")
    if run_settings.get("protocol") == "stream":
        raise RetrainingUnavailableError("the stream protocol uses its floor instead")
    options = {
        field.name: run_settings[field.name]
        for field in fields(EvictSettings)
        if field.name in run_settings
    }
    options |= {
        "facts": run.python_options.get("facts") or record.source or run_settings["facts"],
        "device": device,
        "examples": get_example_count(record),
        "together": run_settings.get("together", False),
    }
    if run_settings.get("domains"):
        options["distractors"] = "auto"
    try:
        policy = POLICIES.resolve_instance(
            run.python_options.get("strategy") or record.spec or record.name
        )
        protocol = get_preset(run_settings.get("preset")).protocol
        protocol = replace(protocol, stratified=run_settings.get("stratified", False))
        plan = create_eviction_plan(EvictSettings(**options), protocol)
    except UserError as error:
        raise RetrainingUnavailableError(f"it cannot be replayed ({error})") from None
    current_hashes = plan.hashes | {"weights": plan.checkpoint.hash, "facts": plan.facts.hash}
    changed_inputs = [
        name for name, digest in current_hashes.items() if digest != record.hashes[name]
    ]
    if changed_inputs:
        raise RetrainingUnavailableError(
            f"its {' and '.join(changed_inputs)} have changed since it ran"
        )
    return plan, policy
