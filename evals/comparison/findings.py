"""Label a set of runs, test the differences between their AUCs, and collect all other results."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import chain, combinations, product
from typing import NamedTuple

from evals.comparison.leaderboard import compare_with_baselines
from evals.comparison.notes import create_notes
from evals.comparison.overlap import compute_retention_overlaps
from evals.comparison.prior_knowledge import exclude_facts, find_prior_known_facts
from evals.comparison.seed_aggregation import aggregate_seeds, create_role_sample
from evals.comparison.tradeoff import compute_tradeoff
from evals.config.settings import CompareSettings
from evals.errors import create_unknown_name_error
from evals.facts import ROLES
from evals.runs.comparison_records import AucComparison, Findings
from evals.runs.records import METRICS, Run
from evals.statistics import inference
from evals.statistics.curves import Array, compute_auc_per_step

type _LabelPairs = list[tuple[str, str]]

_MAX_OVERLAP_PAIRS = 28
"""With a baseline and more pairs than this, overlaps are computed only for the tested pairs."""


def compute_findings(runs: Sequence[Run], settings: CompareSettings) -> Findings:
    """Test each run against every earlier run, or against the baseline if there is one.

    Raises:
        UserError: If `settings.baseline` does not identify a run.
    """
    if settings.pool_seeds:
        runs = aggregate_seeds(runs)
    runs_by_label = dict(zip(_create_labels(runs), runs, strict=True))
    all_pairs = [(later, earlier) for earlier, later in combinations(runs_by_label, 2)]
    baseline = settings.baseline or _get_common_setting(runs, "baseline")
    baseline_families = _create_baseline_families(baseline, runs_by_label)
    if settings.baseline is not None and not baseline_families:
        raise create_unknown_name_error("baseline", settings.baseline, runs_by_label)
    baseline_pairs = list(chain(*baseline_families))
    correction = settings.correction or _get_common_setting(runs, "correction") or "holm"
    prior_known_ids = {label: find_prior_known_facts([run]) for label, run in runs_by_label.items()}
    comparisons = [
        comparison
        for role, metric, family in product(ROLES, METRICS, baseline_families or [all_pairs])
        for comparison in _compare_aucs(
            runs_by_label, prior_known_ids, family, role, metric, correction
        )
    ]
    damage, matched = compute_tradeoff(runs_by_label, baseline_pairs or all_pairs, correction)
    overlap_pairs = all_pairs
    if baseline_families and len(all_pairs) > _MAX_OVERLAP_PAIRS:
        overlap_pairs = baseline_pairs
    return Findings(
        runs=runs_by_label,
        comparisons=comparisons,
        overlaps=compute_retention_overlaps(runs_by_label, overlap_pairs),
        notes=create_notes(runs_by_label, comparisons, damage),
        damage=damage,
        matched=matched,
        leads=compare_with_baselines(runs_by_label, settings.baseline, correction),
    )


def _get_common_setting(runs: Sequence[Run], name: str) -> str | None:
    """Return the value of the setting `name` if all `runs` agree on it, otherwise None."""
    values = {run.record.settings.get(name) for run in runs}
    return values.pop() if len(values) == 1 else None


def _create_baseline_families(baseline: str | None, runs: Mapping[str, Run]) -> list[_LabelPairs]:
    """Return the `(run, baseline)` label pairs, with one test family for each baseline run.

    `baseline` is a label or a title. If several runs have that title, each is paired with the runs
    that match it in the settings that vary between them. The result is empty if no run has that
    title, or if those settings do not distinguish the baseline runs.
    """
    if baseline is not None and baseline in runs:
        return [[(label, baseline) for label in runs if label != baseline]]
    baseline_settings = {
        label: run.record.settings for label, run in runs.items() if run.record.title == baseline
    }
    setting_names = set(chain(*baseline_settings.values())) - {"out", "file", "parameters"}
    varying_names = [
        name
        for name in setting_names
        if len({repr(settings.get(name)) for settings in baseline_settings.values()}) > 1
    ]
    grid_points = {
        label: repr([run.record.settings.get(name) for name in varying_names])
        for label, run in runs.items()
    }
    if len({grid_points[label] for label in baseline_settings}) < len(baseline_settings):
        return []
    return [
        [
            (label, baseline_label)
            for label in runs
            if label != baseline_label and grid_points[label] == grid_points[baseline_label]
        ]
        for baseline_label in baseline_settings
    ]


def _compare_aucs(
    runs: Mapping[str, Run],
    prior_known_ids: Mapping[str, frozenset[str]],
    pairs: _LabelPairs,
    role: str,
    metric: str,
    correction: str,
) -> list[AucComparison]:
    """Test `pairs` on one role and metric, and correct the p-values as one family.

    A test excludes the `prior_known_ids` of either run from both, so that it remains paired.
    """

    @cache
    def create_sample(label: str, excluded_ids: frozenset[str]) -> _AucSample | None:
        return _create_auc_sample(exclude_facts(runs[label], excluded_ids), role, metric)

    tests = {}
    for a, b in pairs:
        excluded_ids = prior_known_ids[a] | prior_known_ids[b]
        sample_a = create_sample(a, excluded_ids)
        sample_b = create_sample(b, excluded_ids)
        if sample_a and sample_b:
            tests[a, b] = _run_auc_test(sample_a, sample_b)
    p_values = [test.p_value for test, _ in tests.values()]
    adjusted_p_values = inference.adjust_p_values(p_values, correction)
    return [
        AucComparison(
            a=a,
            b=b,
            role=role,
            metric=metric,
            **test.record_fields,
            p_adjusted=p_adjusted,
            paired=is_paired,
            correction=correction,
            detectable=inference.compute_detectable_difference(test, len(tests)),
            groups_needed=inference.estimate_required_groups(test, len(tests)),
        )
        for ((a, b), (test, is_paired)), p_adjusted in zip(
            tests.items(), adjusted_p_values, strict=True
        )
    ]


class _AucSample(NamedTuple):
    """The per-step AUCs of one role's facts, with the `(group, fact id)` of each fact."""

    fact_keys: set[tuple[str, str]]
    aucs: inference.GroupedSample


def _create_auc_sample(run: Run, role: str, metric: str) -> _AucSample | None:
    """Return the AUCs of `role`, or None if `metric` was not measured for that role."""
    fact_keys = {
        (item.group, item.fact)
        for item in run.initial_items
        if item.role == role and getattr(item, metric) is not None
    }
    if not fact_keys:
        return None

    def compute_aucs(seed_run: Run) -> Array:
        return compute_auc_per_step(seed_run.array(metric), seed_run.record.steps)

    return _AucSample(fact_keys, create_role_sample(run, role, compute_aucs))


def _run_auc_test(a: _AucSample, b: _AucSample) -> tuple[inference.DifferenceTestResult, bool]:
    """Return the test result and whether the test is paired, which requires identical facts."""
    if a.fact_keys == b.fact_keys:
        return inference.run_paired_test(a.aucs - b.aucs), True
    return inference.run_unpaired_test(a.aucs, b.aucs), False


def _create_labels(runs: Sequence[Run]) -> list[str]:
    """Return a unique label for each run.

    A label is the run's title, then up to 3 settings that differ between the runs with that title,
    then a sequence number if the label is still ambiguous.
    """
    labels = []
    for run in runs:
        title = run.record.title
        same_title_records = [other.record for other in runs if other.record.title == title]
        differences = [
            f"{name}={value}"
            for name, value in run.record.settings.items()
            if name not in ("out", "file")
            and not (name == "seed" and run.seed_runs)
            and any(record.settings.get(name) != value for record in same_title_records)
        ]
        labels.append(f"{title} ({', '.join(differences[:3])})" if differences else title)
    label_counts = Counter(labels)
    return [
        f"{label} #{labels[: index + 1].count(label)}" if label_counts[label] > 1 else label
        for index, label in enumerate(labels)
    ]
