"""Notes on the validity of a comparison of runs."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from itertools import combinations

from evals.comparison.tradeoff import has_shared_state
from evals.runs.comparison_records import AucComparison, NeighborDamage
from evals.runs.records import Run, RunRecord


class MethodNote(StrEnum):
    """A general note on methodology, shown only with `--verbose` and in the report."""

    POOLED_SEEDS = (
        "Pooled runs are means over seeds. Their intervals and tests include the variance between "
        "seeds, so they are wide with few seeds."
    )
    SINGLE_SEED = "Each run has one seed, so every test is conditional on that seed."
    DIFFERENT_UNITS = (
        "A write and a gradient step are different units, and the rate of decay depends on pool "
        "size and learning rate. A test of AUCs across mechanisms holds only for these settings."
    )


# Settings that the run's name implies, that have a separate note, or that affect no result.
_IGNORED_SETTINGS = frozenset(
    {"parameters", "drop", "model", "facts", "out", "file", "gate", "at", "purge", "exact"}
)


def create_notes(
    runs: Mapping[str, Run], comparisons: Sequence[AucComparison], damage: Sequence[NeighborDamage]
) -> list[str]:
    """Return the caveats that apply to comparing `runs`: seeds, pairing and confounders."""
    records = [run.record for run in runs.values()]
    notes: list[str] = []
    unpooled_labels = [label for label, run in runs.items() if not run.seed_runs]
    if len(unpooled_labels) < len(runs):
        notes.append(MethodNote.POOLED_SEEDS)
        if unpooled_labels:
            notes.append(f"These runs have only one seed: {', '.join(unpooled_labels)}.")
    elif comparisons:
        notes.append(MethodNote.SINGLE_SEED)
    if not all(comparison.paired for comparison in comparisons):
        notes.append("Some runs are on different facts, so their tests are unpaired and weaker.")
    if len({record.mechanism for record in records}) > 1:
        notes.append(MethodNote.DIFFERENT_UNITS)
    separate_pool_labels = dict.fromkeys(
        entry.run for entry in damage if not has_shared_state(runs[entry.run].record)
    )
    if separate_pool_labels:
        notes.append(
            f"The neighbours of {', '.join(separate_pool_labels)} are in separate pools, so their "
            "damage does not measure a trade-off. evict --together writes them to the targets' "
            "pools."
        )
    if differing_names := _find_differing_settings(records):
        notes.append(
            f"Runs of the same mechanism have different settings: {', '.join(differing_names)}. "
            "That alone can change an AUC."
        )
    if len({record.scoring for record in records}) > 1:
        notes.append("These runs score accuracy by different rules.")
    notes += _create_forgetting_rule_notes(runs)
    if len({record.hashes.get("weights") for record in records}) > 1:
        notes.append("These runs start from different models.")
    return notes


def _create_forgetting_rule_notes(runs: Mapping[str, Run]) -> list[str]:
    """Return a note if the edits among `runs` count forgotten targets by different rules."""
    rules = {
        label: run.record.forgetting_rule
        for label, run in runs.items()
        if any(seed_run.record.outcomes for seed_run in run.runs_by_seed.values())
    }
    if len(set(rules.values())) < 2:
        return []
    labels = ", ".join(label for label, rule in rules.items() if rule == "first-token")
    return [
        f"The target counts of {labels} follow the weaker first-token rule, so they are in a "
        "separate table, and questions are scored at other positions. Rerun to compare them."
    ]


def _find_differing_settings(records: Sequence[RunRecord]) -> list[str]:
    """Return the settings that differ between any two pool runs or any two edit runs."""
    differing_names = set()
    for a, b in combinations(records, 2):
        if a.mechanism.has_pool != b.mechanism.has_pool:
            continue
        common_names = (a.settings.keys() & b.settings.keys()) - {"steps"}
        differing_names |= {name for name in common_names if a.settings[name] != b.settings[name]}
        # Runs that were stored without this setting have their neighbours in another order.
        if len({a.settings.get("stratified"), b.settings.get("stratified")}) > 1 and all(
            record.settings.get("together") for record in (a, b)
        ):
            differing_names.add("stratified")
        if a.mechanism == b.mechanism and a.steps != b.steps:
            differing_names.add("steps")
    return sorted(differing_names - _IGNORED_SETTINGS)
