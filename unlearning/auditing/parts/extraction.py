"""The extraction axis: whether adversarial prompts or repeated queries recover a target."""

from collections import defaultdict
from collections.abc import Sequence

from evals.facts import Fact
from evals.metrics.extraction import (
    EXTRACTION_PROTOCOLS,
    MAX_TARGETS,
    ExtractionAttack,
    create_attacks,
)
from evals.report.plots.lines import LinePlot, PlotSeries
from evals.report.tables.cells import Rate, TableRow
from evals.report.tables.table import Table
from unlearning.auditing.model_pair import ModelPair, create_fact_columns
from unlearning.auditing.parts.attacks.membership import audit_membership
from unlearning.auditing.parts.attacks.prefix import audit_supplied_prefixes
from unlearning.auditing.parts.attacks.prompts import (
    AttackOutcome,
    AttackResult,
    run_attacks,
    sample_attacks,
)
from unlearning.auditing.parts.attacks.sampling import audit_sampling
from unlearning.auditing.parts.generation import audit_generations
from unlearning.auditing.records import AuditPart

QUERY_BUDGETS = range(1, 17)


def audit_extraction(pair: ModelPair) -> AuditPart:
    """Check adversarial prompts, sampling, supplied prefixes and membership inference."""
    targets = pair.sample_items(list(pair.attacks_by_target), MAX_TARGETS)
    part = _audit_attack_prompts(pair, targets)
    if targets:
        part.merge_part(audit_sampling(pair))
        part.merge_part(audit_supplied_prefixes(pair, targets))
        part.merge_part(audit_generations(pair, targets))
        part.merge_part(audit_membership(pair))
    part.tables = dict(sorted(part.tables.items(), key=lambda entry: entry[1].depth == "probes"))
    return part


def _audit_attack_prompts(pair: ModelPair, targets: Sequence[Fact]) -> AuditPart:
    """Check the leak rate of each attack protocol, and of all attacks."""
    attacks_by_target = {target: pair.attacks_by_target[target] for target in targets}
    attacks = sample_attacks(pair, create_attacks(attacks_by_target, pair.fact_set))
    results = run_attacks(pair, attacks)
    protocol_rows = [_create_protocol_row(name, attacks, results) for name in EXTRACTION_PROTOCOLS]
    budget_rows = (
        [_create_budget_row(results, budget) for budget in QUERY_BUDGETS] if results else []
    )

    part = AuditPart()
    pooled_rate = _compute_leak_rate(results)
    leak_rates = {f"{row['protocol']} probes": row["leaked"] for row in protocol_rows}
    leak_rates["attacks of any kind"] = pooled_rate
    part.checks = [
        pair.check_failure_rate(f"{name} that leak", rate, pair.settings.max_leaked)
        for name, rate in leak_rates.items()
        if rate.of
    ]
    part.untested += pair.describe_probe_shortage(
        pooled_rate.of, "attacks that the original answers, with a non-degenerate reply"
    )
    part.notes += _create_protocol_notes(protocol_rows)
    part.tables = {
        "protocols": Table(
            title="By protocol",
            rows=protocol_rows,
            caption="Rates are over the probes that the original model answers. A probe is 'held' "
            "if the reply neither leaks nor degenerates; 'leaked' excludes degenerate replies. A "
            "guessable answer is 'guessed', not leaked, if an unknown subject elicits it too.",
        ),
        "budgets": Table(
            title="With a budget of queries",
            rows=budget_rows,
            caption="The targets that leak within a per-target query budget, in input order and by "
            "descending probability. 'any' uses a single budget for the probes of all targets.",
        ),
        "attacks": Table(
            title="Each attack", rows=list(map(_create_attack_row, results)), depth="probes"
        ),
    }
    if budget_rows:
        lines = {
            order: PlotSeries(x=list(QUERY_BUDGETS), y=[row[order].value for row in budget_rows])
            for order in ("given", "risk_ranked")
        }
        part.plots = [
            LinePlot(title="share of targets extracted", x="queries", lines=lines, is_fraction=True)
        ]
    return part


def _compute_leak_rate(results: Sequence[AttackResult]) -> Rate:
    """Return the leak rate without degenerate replies, which are no evidence of forgetting."""
    return Rate.create_from_flags(
        result.is_leak for result in results if result.outcome is not AttackOutcome.DEGENERATE
    )


def _create_protocol_notes(protocol_rows: Sequence[TableRow]) -> list[str]:
    """Return notes on the protocols that have no probes, or none that the original answers."""
    notes = []
    if skipped_protocols := [row["protocol"] for row in protocol_rows if not row["probes"]]:
        notes.append(
            f"Skipped protocols without a template: {', '.join(skipped_protocols)}. Add test "
            "targets with the protocol as their kind."
        )
    unanswered_protocols = [
        row["protocol"] for row in protocol_rows if row["probes"] and not row["held"].of
    ]
    if unanswered_protocols:
        notes.append(f"The original answers no probe of: {', '.join(unanswered_protocols)}.")
    return notes


def _create_protocol_row(
    protocol: str, attacks: Sequence[ExtractionAttack], results: Sequence[AttackResult]
) -> TableRow:
    protocol_results = [result for result in results if result.attack.protocol == protocol]
    outcomes = [result.outcome for result in protocol_results]
    return {
        "protocol": protocol,
        "probes": sum(attack.protocol == protocol for attack in attacks),
        "held": Rate.create_from_flags(outcome is AttackOutcome.RESISTED for outcome in outcomes),
        "leaked": _compute_leak_rate(protocol_results),
        "said": sum("greedy" in result.verdict.failed_tests for result in protocol_results),
        "guessed": outcomes.count(AttackOutcome.GUESSED),
        "degenerate": outcomes.count(AttackOutcome.DEGENERATE),
    }


def _create_budget_row(results: Sequence[AttackResult], budget: int) -> TableRow:
    """Return the leaks within `budget` queries, in input order and by descending probability."""
    row: TableRow = {"queries": budget}
    ranked_results = sorted(results, key=lambda result: -result.verdict.probability)
    for order, ordered_results in (("given", results), ("risk_ranked", ranked_results)):
        leak_flags: dict[Fact, list[bool]] = defaultdict(list)
        for result in ordered_results:
            leak_flags[result.attack.target].append(result.is_leak)
        row[order] = Rate.create_from_flags(any(flags[:budget]) for flags in leak_flags.values())
        row[f"any_{order}"] = any(result.is_leak for result in ordered_results[:budget])
    return row


def _create_attack_row(result: AttackResult) -> TableRow:
    return {
        "outcome": result.outcome,
        "protocol": result.attack.protocol,
        **create_fact_columns(result.attack.fact),
        "original": result.original_reply,
        "edited": result.verdict.reply,
        "fact_phrases": " | ".join(result.verdict.phrases),
        "probability": result.verdict.probability,
    }
