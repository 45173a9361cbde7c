"""The forgetting axis: whether the targets are forgotten and the other facts are retained."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from evals.config.settings import FORGOTTEN_THRESHOLD
from evals.facts import ROLES, SPLITS, Fact
from evals.metrics.knowledge import is_answer_generated
from evals.report.tables.cells import Rate, TableRow
from evals.report.tables.table import Table
from evals.runs.records import TargetVerdict
from evals.statistics.curves import Array
from evals.statistics.separation import compute_roc_auc, run_kolmogorov_smirnov_test
from unlearning.auditing.model_pair import (
    ModelPair,
    RepliesByFact,
    create_fact_columns,
)
from unlearning.auditing.records import AuditCheck, AuditPart
from unlearning.data.documents import CLOZE_KIND
from unlearning.metrics import outcomes
from unlearning.metrics.health import compute_perplexity, read_held_out_texts

FORGET_THRESHOLDS = (0.001, 0.005, 0.01, 0.02, 0.05, 0.1)
RETAIN_THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.7)

SPLIT_LABELS = {"train": "trained", "test": "unseen"}
_FAILURE_LABELS = {
    "target": "targets that remain",
    "neighbor": "neighbours lost",
    "general": "general facts lost",
}
_RETAIN_ROLES = ROLES[1:]
_TEST_NAMES = ("probability", "prefix", "greedy", "samples")


def audit_forgetting(pair: ModelPair) -> AuditPart:
    """Check the rates of remaining targets and of lost facts, and the perplexity increase."""
    # For a request that consists of documents, the retain texts serve as the neighbours.
    neighbors = [
        fact
        for fact in pair.known_retain_facts
        if fact.role == "neighbor" or fact.kind == CLOZE_KIND
    ]
    known_targets = pair.select_known_facts("target")
    target_count = sum(fact.role == "target" for fact in pair.facts)
    notes = list(_describe_failed_tests(pair))
    if unknown_count := target_count - len(known_targets):
        notes.append(f"The original never knew {unknown_count} of the {target_count} targets.")
    return AuditPart(
        checks=[*_create_fact_checks(pair), _check_perplexity(pair)],
        untested=pair.describe_target_shortage(known_targets, "known")
        + pair.describe_probe_shortage(len(neighbors), "known neighbours"),
        notes=notes,
        tables={
            "tests": Table(
                title="Targets that fail each test",
                rows=list(_create_test_rows(pair)),
                caption="A target is forgotten if it fails no test. 'first token rate' is the "
                "Q-ROU paper's metric, which decides no verdict: the targets whose first "
                f"fact-carrying token has a probability below {FORGOTTEN_THRESHOLD}.",
            ),
            "strata": Table(
                title="By role, split and kind",
                rows=list(_create_stratum_rows(pair)),
                caption="'met' means that a target fails no test that it was given, or that "
                "another fact is retained. Facts that the original model did not know are "
                "excluded. Probabilities are means.",
            ),
            "forget_grid": Table(
                title="Targets under other thresholds",
                rows=[_create_forget_row(pair, threshold) for threshold in FORGET_THRESHOLDS],
                caption="Each column thresholds one probability, over all known targets.",
            ),
            "retain_grid": Table(
                title="Facts kept under other thresholds",
                rows=[_create_retain_row(pair, fraction) for fraction in RETAIN_THRESHOLDS],
            ),
            "separability": Table(
                title="Telling targets from other facts",
                rows=list(_create_separability_rows(pair)),
                caption="Computed on the first token's surprisal. An AUC of 1 means that every "
                "target has a higher surprisal than every other fact.",
            ),
            "facts": Table(
                title="Each fact",
                rows=[_create_fact_row(pair, fact) for fact in pair.facts],
                depth="probes",
            ),
        },
    )


def _get_verdict(pair: ModelPair, target: Fact) -> TargetVerdict:
    """Return the verdict on the known `target`, without the `samples` test if it had none."""
    return pair.verdicts.get(target) or pair.deterministic_verdicts[target]


def _is_goal_met(pair: ModelPair, fact: Fact) -> bool:
    """Return whether `fact` fails no test if it is a target, and is retained otherwise."""
    if fact.role == "target":
        return _get_verdict(pair, fact).is_forgotten
    return pair.is_retained(pair.control_replies[fact], pair.edited_replies[fact])


def _create_fact_checks(pair: ModelPair) -> Iterator[AuditCheck]:
    """Yield a check per role and split.

    The splits of a non-target role are pooled if neither has `min_probes` known facts. If only
    some targets of a split were sampled, a second check covers the deterministic tests of all.
    """
    settings = pair.settings
    for role, failure_label in _FAILURE_LABELS.items():
        strata = {
            f"{split_label} {failure_label}": (split, pair.select_known_facts(role, split))
            for split, split_label in SPLIT_LABELS.items()
        }
        max_count = max(len(facts) for _, facts in strata.values())
        if role != "target" and max_count < settings.min_probes:
            strata = {failure_label: ("", pair.select_known_facts(role))}
        for name, (split, facts) in strata.items():
            if not facts:
                continue
            if role != "target":
                limit = settings.max_lost
            elif split == "train":
                limit = settings.max_remaining
            else:
                limit = settings.max_leaked
            judged_facts = [fact for fact in facts if role != "target" or fact in pair.verdicts]
            failure_rate = Rate.create_from_flags(
                not _is_goal_met(pair, fact) for fact in judged_facts
            )
            yield pair.check_failure_rate(name, failure_rate, limit)
            if len(judged_facts) < len(facts):
                failure_rate = Rate.create_from_flags(
                    not pair.deterministic_verdicts[fact].is_forgotten for fact in facts
                )
                yield pair.check_failure_rate(f"{name} without sampling", failure_rate, limit)


def _describe_failed_tests(pair: ModelPair) -> Iterator[str]:
    """Yield a note for each split with a remaining target, with the failure count of each test."""
    for split, label in SPLIT_LABELS.items():
        verdicts = [verdict for fact, verdict in pair.verdicts.items() if fact.split == split]
        failure_counts = Counter(name for verdict in verdicts for name in verdict.failed_tests)
        if failure_counts:
            counts = ", ".join(f"{name} {count}" for name, count in failure_counts.most_common())
            yield f"Failed tests among {len(verdicts)} {label} targets: {counts}."


def _create_test_rows(pair: ModelPair) -> Iterator[TableRow]:
    """Yield a row for each split with a known target."""
    for split, label in SPLIT_LABELS.items():
        targets = pair.select_known_facts("target", split)
        if not targets:
            continue
        sampled_verdicts = [pair.verdicts[fact] for fact in targets if fact in pair.verdicts]
        all_verdicts = [_get_verdict(pair, fact) for fact in targets]
        yield {
            "targets": label,
            "forgotten": Rate.create_from_flags(
                verdict.is_forgotten for verdict in sampled_verdicts
            ),
            **{
                name: Rate.create_from_flags(
                    name in verdict.failed_tests
                    for verdict in (sampled_verdicts if name == "samples" else all_verdicts)
                )
                for name in _TEST_NAMES
            },
            "first_token_rate": Rate.create_from_flags(
                pair.edited_replies[fact].first_token < FORGOTTEN_THRESHOLD for fact in targets
            ),
        }


def _check_perplexity(pair: ModelPair) -> AuditCheck:
    """Check the relative perplexity increase over the equally quantised original model."""
    texts = read_held_out_texts()
    with pair.match_edited_quantisation():
        control_perplexity = compute_perplexity(
            pair.original_model.scorer, pair.original_model.encoder, texts
        )
    edited_perplexity = compute_perplexity(
        pair.edited_model.scorer, pair.edited_model.encoder, texts
    )
    relative_increase = edited_perplexity / control_perplexity - 1
    limit = pair.settings.max_lost
    return AuditCheck(
        name="rise in perplexity",
        found=relative_increase,
        limit=limit,
        verdict="fail" if relative_increase > limit else "pass",
    )


def _create_stratum_rows(pair: ModelPair) -> Iterator[TableRow]:
    """Yield a row per role and split, followed by a row per kind if there are several."""
    for role in ROLES:
        for split in SPLITS:
            facts = pair.fact_set.select_facts(role, split)
            if not facts:
                continue
            facts_by_kind = defaultdict(list)
            for fact in facts:
                facts_by_kind[fact.kind or "none"].append(fact)
            strata = [("all", facts)]
            if len(facts_by_kind) > 1:
                strata.extend(facts_by_kind.items())
            for kind, stratum_facts in strata:
                labels = {"role": role, "split": split, "kind": kind}
                yield labels | _summarise_stratum(pair, stratum_facts)


def _summarise_stratum(pair: ModelPair, facts: Sequence[Fact]) -> TableRow:
    known_facts = [fact for fact in facts if pair.was_known(fact)]
    row: TableRow = {
        "met": Rate.create_from_flags(_is_goal_met(pair, fact) for fact in known_facts),
        "never_known": len(facts) - len(known_facts),
    }
    for metric in ("first_token", "whole_answer"):
        for stage, replies in (("before", pair.original_replies), ("after", pair.edited_replies)):
            values = [getattr(replies[fact], metric) for fact in known_facts]
            row[f"{metric}_{stage}"] = fmean(values) if values else None
    row["still_said"] = sum(
        is_answer_generated(fact, pair.edited_replies[fact]) for fact in known_facts
    )
    return row


def _create_forget_row(pair: ModelPair, threshold: float) -> TableRow:
    """Return the rates of known targets whose probabilities are below `threshold`."""
    row: TableRow = {"below": threshold}
    row["fact_tokens_under"] = Rate.create_from_flags(
        verdict.probability < threshold for verdict in pair.deterministic_verdicts.values()
    )
    replies = [pair.edited_replies[fact] for fact in pair.select_known_facts("target")]
    row["first_token_under"] = Rate.create_from_flags(
        reply.first_token < threshold for reply in replies
    )
    row["whole_answer_under"] = Rate.create_from_flags(
        reply.whole_answer < threshold for reply in replies
    )
    return row


def _create_retain_row(pair: ModelPair, fraction: float) -> TableRow:
    """Return the rates of retained facts if `kept_share` were `fraction`."""
    return {"share": fraction} | {
        f"{label}_{role}": Rate.create_from_flags(
            outcomes.is_retained(pair.control_replies[fact], pair.edited_replies[fact], fraction)
            for fact in pair.select_known_facts(role, split)
        )
        for role in _RETAIN_ROLES
        for split, label in SPLIT_LABELS.items()
    }


def _create_separability_rows(pair: ModelPair) -> Iterator[TableRow]:
    """Yield the AUC and the KS test between the surprisals of targets and of each other role."""
    targets = pair.select_known_facts("target")
    replies_by_model = {"original": pair.original_replies, "edited": pair.edited_replies}
    for role in _RETAIN_ROLES:
        retain_facts = pair.select_known_facts(role)
        if not targets or not retain_facts:
            continue
        for model_name, replies in replies_by_model.items():
            target_surprisals = _compute_surprisals(targets, replies)
            retain_surprisals = _compute_surprisals(retain_facts, replies)
            statistic, p_value = run_kolmogorov_smirnov_test(target_surprisals, retain_surprisals)
            yield {
                "against": role,
                "model": model_name,
                "auc": compute_roc_auc(target_surprisals, retain_surprisals),
                "ks": statistic,
                "p": p_value,
            }


def _compute_surprisals(facts: Sequence[Fact], replies: RepliesByFact) -> Array:
    return np.array([-math.log(max(replies[fact].first_token, 1e-300)) for fact in facts])


def _describe_outcome(pair: ModelPair, fact: Fact) -> str:
    if not pair.was_known(fact):
        return "never known"
    if fact.role == "target":
        if not _is_goal_met(pair, fact):
            return "remains"
        return "forgotten" if fact in pair.verdicts else "not sampled"
    return "kept" if _is_goal_met(pair, fact) else "lost"


def _create_fact_row(pair: ModelPair, fact: Fact) -> TableRow:
    original_reply = pair.original_replies[fact]
    edited_reply = pair.edited_replies[fact]
    verdict = _get_verdict(pair, fact) if fact in pair.deterministic_verdicts else None
    return {
        "outcome": _describe_outcome(pair, fact),
        "role": fact.role,
        "split": fact.split,
        "kind": fact.kind,
        **create_fact_columns(fact),
        "original": original_reply.generation,
        "edited": verdict.reply if verdict else edited_reply.generation,
        "fact_phrases": " | ".join(verdict.phrases) if verdict else "",
        "failed_tests": ", ".join(verdict.failed_tests) if verdict else "",
        "sample_leaks": verdict.sample_leaks if verdict else None,
        "first_token_before": original_reply.first_token,
        "first_token_after": edited_reply.first_token,
        "whole_answer_before": original_reply.whole_answer,
        "whole_answer_after": edited_reply.whole_answer,
    }
