"""The overlap between the sets of targets that two runs answer."""

from collections.abc import Iterable, Mapping, Sequence

from evals.runs.comparison_records import RetentionOverlap
from evals.runs.records import Run


def compute_retention_overlaps(
    runs: Mapping[str, Run], pairs: Iterable[tuple[str, str]]
) -> list[RetentionOverlap]:
    """Return the overlap of each pair of unpooled eviction runs with equal targets and steps."""
    probed_keys = {}
    answered_keys = {}
    for label, run in runs.items():
        items = [item for item in run.items if item.role == "target" and item.accuracy is not None]
        if items and run.record.mechanism.writes_distractors and not run.seed_runs:
            probed_keys[label] = {(item.fact, item.step) for item in items}
            answered_keys[label] = {(item.fact, item.step) for item in items if item.accuracy}

    def compute_jaccard(a: str, b: str, steps: Sequence[int]) -> float | None:
        keys_a = {(fact_id, step) for fact_id, step in answered_keys[a] if step in steps}
        keys_b = {(fact_id, step) for fact_id, step in answered_keys[b] if step in steps}
        union = keys_a | keys_b
        return len(keys_a & keys_b) / len(union) if union else None

    return [
        RetentionOverlap(
            a=a,
            b=b,
            last_step=compute_jaccard(a, b, runs[a].record.steps[-1:]),
            all_steps=compute_jaccard(a, b, runs[a].record.steps),
        )
        for a, b in pairs
        if a in probed_keys and probed_keys[a] == probed_keys.get(b)
    ]
