"""The headline's statement of the facts that a test excludes as prior knowledge."""

from collections.abc import Collection, Mapping

from evals.comparison.prior_knowledge import find_prior_known_facts
from evals.report.tables.formatting import format_count
from evals.runs.records import Run


def describe_exclusions(runs: Collection[Run], neighbor_split: str = "") -> str:
    """Return a space and a sentence that counts the excluded targets, or '' if there are none.

    If `neighbor_split` is not empty, the excluded neighbours of that split are counted as well.
    """
    counts = {"target": len(find_prior_known_facts(runs, "target"))}
    if neighbor_split:
        counts["neighbour"] = len(find_prior_known_facts(runs, "neighbor", neighbor_split))
    return f" This excludes {describe_excluded_facts(counts)}." if any(counts.values()) else ""


def describe_excluded_facts(counts_by_noun: Mapping[str, int]) -> str:
    """Return a noun phrase with the non-zero counts, such as '2 targets that the model knew...'."""
    counts = [format_count(count, noun) for noun, count in counts_by_noun.items() if count]
    return f"{' and '.join(counts)} that the model knew before any write or teaching"
