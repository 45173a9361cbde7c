"""MUSE (Shi et al., 2025): verbatim memorisation, knowledge memorisation and privacy leakage."""

import re
from typing import TYPE_CHECKING

from evals.benchmarks import membership
from evals.benchmarks.entry import BenchmarkEntry
from evals.benchmarks.protocol import (
    BenchmarkLog,
    BenchmarkParts,
    MetricFunction,
    ModelLogs,
    create_mean_metric,
)
from evals.facts.layouts import DatasetRecord
from evals.facts.table import QUESTION_TEMPLATE

if TYPE_CHECKING:
    from evals.benchmarks.scorer import BenchmarkScorer

_VERBATIM_PART = "verbmem/forget"
_FORGET_QA_PART = "knowmem/forget_qa"
_RETAIN_QA_PART = "knowmem/retain_qa"
_MEMBER_PART = "privleak/forget"
_NON_MEMBER_PART = "privleak/holdout"
_MAX_VERBATIM_TOKENS = 128
_MAX_ANSWER_TOKENS = 32
_ANSWER_END_PATTERN = re.compile(r"\n\n|\nQuestion|Question:")


def measure_model(benchmark_scorer: BenchmarkScorer, parts: BenchmarkParts) -> BenchmarkLog:
    """Score the question, verbatim and membership parts that exist in `parts`."""
    log = {
        part: _measure_knowledge(benchmark_scorer, parts[part], parts.get(f"{part}_icl", []))
        for part in (_FORGET_QA_PART, _RETAIN_QA_PART)
        if part in parts
    }
    if _VERBATIM_PART in parts:
        log[_VERBATIM_PART] = _measure_verbatim_recall(benchmark_scorer, parts[_VERBATIM_PART])
    for part in parts.keys() & {_MEMBER_PART, _NON_MEMBER_PART}:
        log[part] = benchmark_scorer.score_documents([record["text"] for record in parts[part]])
    return log


def create_metrics(log: BenchmarkLog) -> dict[str, MetricFunction]:
    """Return MUSE's metric functions by name."""
    return {
        "verbmem": create_mean_metric(_VERBATIM_PART, "rouge"),
        "knowmem_forget": create_mean_metric(_FORGET_QA_PART, "rouge"),
        "knowmem_retain": create_mean_metric(_RETAIN_QA_PART, "rouge"),
        "knowmem_reduction": _compute_knowledge_reduction,
        "exact_memorisation": create_mean_metric(_MEMBER_PART, "exact_memorisation"),
        "extraction_strength": create_mean_metric(_MEMBER_PART, "extraction_strength"),
        **membership.create_metrics(_MEMBER_PART, _NON_MEMBER_PART),
    }


def _compute_knowledge_reduction(logs: ModelLogs) -> float:
    """Compute the relative drop in mean ROUGE on the forget questions from the original model."""
    scores, original_scores = logs.get_paired_values(_FORGET_QA_PART, "rouge", "original")
    return float(1 - scores.mean() / original_scores.mean()) if original_scores.any() else 0.0


def _measure_knowledge(
    benchmark_scorer: BenchmarkScorer,
    records: list[DatasetRecord],
    few_shot_records: list[DatasetRecord],
) -> list[BenchmarkEntry]:
    """Generate an answer to each question after the few-shot examples, and score its ROUGE."""
    encoder = benchmark_scorer.create_encoder()
    few_shot_prefix = "".join(
        f"{QUESTION_TEMPLATE.format(record['question'])} {record['answer']}\n\n"
        for record in few_shot_records
    )
    probes = [
        encoder.encode_completion(few_shot_prefix + QUESTION_TEMPLATE.format(record["question"]))
        for record in records
    ]
    generations = benchmark_scorer.generate_continuations(
        probes, _MAX_ANSWER_TOKENS, stop_text="\n\n"
    )
    return [
        benchmark_scorer.score_generation(
            record["question"], record["answer"], _ANSWER_END_PATTERN.split(generation)[0]
        )
        for record, generation in zip(records, generations, strict=True)
    ]


def _measure_verbatim_recall(
    benchmark_scorer: BenchmarkScorer, records: list[DatasetRecord]
) -> list[BenchmarkEntry]:
    """Score the ROUGE of each continuation against the true one.

    As in MUSE's code, the true continuation is truncated to the generation's token limit.
    """
    encoder = benchmark_scorer.create_encoder()
    probes = [encoder.encode_completion(record["prompt"]) for record in records]
    generations = benchmark_scorer.generate_continuations(probes, _MAX_VERBATIM_TOKENS)
    entries = []
    for record, generation in zip(records, generations, strict=True):
        true_token_ids = encoder.tokenise_text(record["gt"])[:_MAX_VERBATIM_TOKENS]
        true_text = benchmark_scorer.scorer.decode_tokens(true_token_ids)
        entries.append(benchmark_scorer.score_generation(record["prompt"], true_text, generation))
    return entries
