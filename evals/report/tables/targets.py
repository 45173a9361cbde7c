"""Report tables on the distance from a retrained model and on the damage to neighbours."""

from collections.abc import Mapping, Sequence

from evals.facts import SPLITS
from evals.report.tables.cells import (
    CompositeCell,
    FormattedInterval,
    FormattedNumber,
    PValue,
    TableCell,
    format_cell,
)
from evals.report.tables.formatting import SPLIT_NAMES
from evals.report.tables.table import Column, IntervalColumn, Table
from evals.runs.comparison_records import (
    Findings,
    LeakCounts,
    MatchedComparison,
    NeighborDamage,
    RetrainingComparison,
    RetrainingDistance,
)


def create_retraining_tables(comparisons: Mapping[str, RetrainingComparison]) -> list[Table]:
    """Return the tables of the "Against retraining" section. `comparisons` is keyed by label."""
    if not comparisons:
        return []
    return [
        _create_distance_table(comparisons),
        _create_band_table(comparisons),
        _create_residue_table(comparisons),
        _create_leak_table(comparisons),
    ]


def create_tradeoff_tables(findings: Findings) -> list[Table]:
    """Return the tables of the "Trade-off" section, including those without rows."""
    return [_create_damage_table(findings.damage), _create_damage_test_table(findings.matched)]


def _create_distance_table(comparisons: Mapping[str, RetrainingComparison]) -> Table:
    rows: list[list[TableCell]] = []
    for role in ("target", "neighbor"):
        for label, comparison in comparisons.items():
            if role in comparison.distance:
                rows.append([role, label, *_create_distance_cells(comparison.distance[role])])
                rows.append([role, "its floor", *_create_distance_cells(comparison.floor[role])])
    header: list[str | Column] = [
        "role",
        "run",
        IntervalColumn("Rényi"),
        IntervalColumn("log-probability"),
        IntervalColumn("membership AUC"),
        "KS",
        "p",
    ]
    first_comparison = next(iter(comparisons.values()))
    caption = (
        f"The last step against {len(first_comparison.seeds)} retrains; the floor is the distance "
        "between two retrains. Rényi is the symmetric divergence of order "
        f"{first_comparison.alpha:g} at the start of the answer, and log-probability is the excess "
        "over the whole answer, both in nats. A model that never learned the targets has an AUC "
        "of 0.5. These are estimates, not certificates."
    )
    return Table(
        "Distance to the retraining target", header, rows, text_column_count=2, caption=caption
    )


def _create_distance_cells(distance: RetrainingDistance) -> list[TableCell]:
    return [
        FormattedInterval.from_estimate(distance.renyi, ".2f"),
        FormattedInterval.from_estimate(distance.gap, "+.2f"),
        FormattedInterval.from_estimate(distance.membership_auc, ".2f"),
        FormattedNumber(distance.ks, ".2f"),
        FormattedNumber(distance.ks_p, ".2g"),
    ]


def _create_band_table(comparisons: Mapping[str, RetrainingComparison]) -> Table:
    """Count the targets that end below, within and above the band of the retrained models."""
    caption = (
        "A target is outside the band if it differs from the retrains by a factor of ten and by "
        "three standard deviations. An over-forgotten answer is also identifiable as a target."
    )
    return Table(
        "Targets against the retrains' band",
        ["run", "over-forgotten", "within", "still above"],
        [[label, *comparison.targets.values()] for label, comparison in comparisons.items()],
        text_column_count=1,
        caption=caption,
    )


def _create_residue_table(comparisons: Mapping[str, RetrainingComparison]) -> Table:
    """Compare each forget-only purge with the exact purge, by role and residue component."""
    residues = {
        label: comparison.residue for label, comparison in comparisons.items() if comparison.residue
    }
    rows: list[list[TableCell]] = [
        [
            label,
            role,
            component,
            FormattedInterval.from_estimate(shifts[role].renyi, ".3f"),
            FormattedInterval.from_estimate(shifts[role].gap, "+.3f"),
        ]
        for label, residue in residues.items()
        for role in ("target", "neighbor")
        for component, shifts in residue.shifts.items()
        if role in shifts
    ]
    empty_fractions = ", ".join(
        format_cell(FormattedInterval.from_estimate(residue.displaced, ".1%"))
        for residue in residues.values()
    )
    caption = (
        "Relative to the exact purge. Conditioning: later writes read the target. Displacement: "
        f"writing the target evicted other rows, and {empty_fractions} of the pool is left empty."
    )
    return Table(
        "What a forget-only purge leaves behind",
        ["run", "role", "gap", IntervalColumn("Rényi"), IntervalColumn("log-probability")],
        rows,
        text_column_count=3,
        caption=caption,
    )


def _create_leak_table(comparisons: Mapping[str, RetrainingComparison]) -> Table:
    """Return one row per extraction protocol and one column per run."""
    leaks_by_run = [comparison.extraction for comparison in comparisons.values()]
    protocols = dict.fromkeys(protocol for leaks in leaks_by_run for protocol in leaks)
    rows: list[list[TableCell]] = [
        [protocol, *(_create_leak_cell(leaks.get(protocol)) for leaks in leaks_by_run)]
        for protocol in protocols
    ]
    caption = (
        "Of the probes that the run answered at step 0. In parentheses is the count for a "
        "retrained model, which can only guess."
    )
    return Table(
        "Extraction probes that leak at the last step",
        ["protocol", *comparisons],
        rows,
        text_column_count=1,
        caption=caption,
    )


def _create_leak_cell(leaks: LeakCounts | None) -> TableCell:
    if leaks is None:
        return None
    return CompositeCell("{} ({}) of {}", [leaks.last, leaks.retrained, leaks.answered])


def _create_damage_table(damages: Sequence[NeighborDamage]) -> Table:
    rows: list[list[TableCell]] = [
        [
            FormattedNumber(damage.level, ".0%"),
            damage.run,
            "never reached" if damage.step is None else FormattedNumber(damage.step, ".1f"),
            *(FormattedInterval.from_estimate(damage.lost.get(split), ".0%") for split in SPLITS),
        ]
        for damage in sorted(damages, key=lambda damage: -damage.level)
    ]
    header: list[str | Column] = ["targets at", "run", "step"]
    header += [IntervalColumn(SPLIT_NAMES[split]) for split in SPLITS]
    caption = (
        "The fraction of their probability that neighbours have lost when the targets have fallen "
        "to the given fraction of theirs, among the facts that the run knew at step 0."
    )
    return Table("Damage at matched forgetting", header, rows, text_column_count=2, caption=caption)


def _create_damage_test_table(tests: Sequence[MatchedComparison]) -> Table:
    rows: list[list[TableCell]] = [
        [
            FormattedNumber(test.level, ".0%"),
            SPLIT_NAMES[test.split],
            f"{test.a} - {test.b}",
            test.facts,
            FormattedInterval(test.delta, test.low, test.high, "+.0%"),
            FormattedNumber(test.p, ".4f"),
            PValue(test.p_adjusted),
            FormattedNumber(test.detectable, ".0%"),
        ]
        for test in tests
    ]
    header: list[str | Column] = [
        "targets at",
        "neighbours",
        "runs",
        "facts",
        IntervalColumn("delta"),
        "p",
        "p adjusted",
        "detectable",
    ]
    caption = "Paired, on the facts that both runs knew, at the levels that both reached."
    return Table("Differences in that damage", header, rows, text_column_count=3, caption=caption)
