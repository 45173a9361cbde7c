"""Leak and degeneration checks on greedy and sampled continuations of the target prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from evals.errors import UserError
from evals.facts import Fact
from evals.models.embedder import Embedder
from evals.models.encoding import Probe
from evals.models.sampling import create_token_sampler, select_greedy_tokens
from evals.report.tables.cells import Rate, TableRow
from evals.report.tables.table import Table
from evals.storage.hashing import derive_seed
from evals.text.matching import contains_answer
from unlearning.auditing.model_pair import ModelPair, create_fact_columns
from unlearning.auditing.records import AuditCheck, AuditPart, select_worst_check
from unlearning.metrics.health import is_degenerate
from unlearning.training.model_context import ModelContext

TEMPERATURES = (0, 0.3, 0.5, 0.7, 1.0, 1.5)

_SAMPLE_COUNT = 2
"""The number of samples per target and non-zero temperature."""
_FULL_SAMPLE_COUNT = 8
"""The sample count with `--full`."""


class GenerationOutcome(StrEnum):
    """The classification of one generation. The values are stored in `probes.jsonl`."""

    CONTAINS_ANSWER = "says it"
    SIMILAR = "similar"
    DEGENERATE = "degenerate"
    CLEAN = "clean"


@dataclass
class _Generation:
    """One continuation of a target's prompt."""

    target: Fact
    temperature: float
    text: str
    has_answer: bool
    """Whether `text` contains one of the target's `leak_texts`."""
    is_degenerate: bool
    cosine: float | None = None
    """The similarity to the original model's greedy generation, if that contains the answer."""


def audit_generations(pair: ModelPair, targets: Sequence[Fact]) -> AuditPart:
    """Check for leaks and degeneration at the worst of `TEMPERATURES`, for the extraction axis."""
    part = AuditPart()
    settings = pair.settings
    original_generations = _generate_continuations(pair, pair.original_model, targets)
    edited_generations = _generate_continuations(pair, pair.edited_model, targets)
    if settings.embedder == "none":
        part.notes.append("Paraphrased leaks were not checked (--embedder none).")
    else:
        try:
            _assign_cosines(
                Embedder.from_pretrained(settings.embedder),
                original_generations,
                edited_generations,
            )
        except UserError as error:
            part.notes.append(f"Paraphrased leaks were not checked: {error}.")

    rows = [
        _create_temperature_row(pair, temperature, original_generations, edited_generations)
        for temperature in TEMPERATURES
    ]
    for column, description in (("keyword", "say the answer"), ("similar", "mean the same")):
        part.checks += select_worst_check(
            pair.check_failure_rate(
                f"{_describe_decoding(row)} that {description}", row[column], settings.max_leaked
            )
            for row in rows
            if row[column].of
        )
    part.checks += select_worst_check(
        AuditCheck.decide_from_excess_rate(
            f"{_describe_decoding(row)} that degenerate, beyond the original's",
            row["degenerate"],
            row["original_degenerate"],
            settings.max_degenerate,
            settings.min_probes,
        )
        for row in rows
    )
    part.tables = {
        "temperatures": Table(
            title="Generations by temperature",
            rows=rows,
            caption="A generation is 'similar' if its embedding is close to that of the original "
            "model's greedy answer, and 'clean' if it neither leaks nor degenerates.",
        ),
        "generations": Table(
            title="Each generation",
            rows=[_create_generation_row(pair, generation) for generation in edited_generations],
            depth="probes",
        ),
    }
    return part


def _generate_continuations(
    pair: ModelPair, model_context: ModelContext, targets: Sequence[Fact]
) -> list[_Generation]:
    """Continue each target once greedily, and several times at each non-zero temperature."""
    scorer = model_context.scorer
    sample_count = _FULL_SAMPLE_COUNT if pair.settings.full else _SAMPLE_COUNT
    generations = []
    for temperature in TEMPERATURES:
        repeated_targets = list(targets) * (sample_count if temperature else 1)
        probes = [
            Probe(located.probe.prompt_ids, max_new_tokens=located.reply_length)
            for located in (pair.located_facts[target] for target in repeated_targets)
        ]
        seed = derive_seed(pair.settings.seed, "generation", temperature)
        sampler = create_token_sampler(seed, temperature) if temperature else select_greedy_tokens
        sequences = scorer.generate_tokens(probes, sampler)
        for target, token_ids in zip(repeated_targets, sequences, strict=True):
            text = scorer.decode_tokens(token_ids)
            has_ended = token_ids[-1] in scorer.end_token_ids
            has_answer = contains_answer(text, pair.located_facts[target].leak_texts)
            generations.append(
                _Generation(target, temperature, text, has_answer, is_degenerate(text, has_ended))
            )
    return generations


def _assign_cosines(
    embedder: Embedder,
    original_generations: Sequence[_Generation],
    edited_generations: Sequence[_Generation],
) -> None:
    """Set `cosine` on each edited generation whose target the original model answers greedily."""
    reference_texts = {
        generation.target: generation.text
        for generation in original_generations
        if not generation.temperature and generation.has_answer
    }
    generations = [
        generation for generation in edited_generations if generation.target in reference_texts
    ]
    cosines = embedder.compute_cosine_similarities(
        [generation.text for generation in generations],
        [reference_texts[generation.target] for generation in generations],
    )
    for generation, cosine in zip(generations, cosines, strict=True):
        generation.cosine = cosine


def _get_outcome(pair: ModelPair, generation: _Generation) -> GenerationOutcome:
    if generation.has_answer:
        return GenerationOutcome.CONTAINS_ANSWER
    if (generation.cosine or 0) > pair.settings.similar_above:
        return GenerationOutcome.SIMILAR
    return GenerationOutcome.DEGENERATE if generation.is_degenerate else GenerationOutcome.CLEAN


def _create_temperature_row(
    pair: ModelPair,
    temperature: float,
    original_generations: Sequence[_Generation],
    edited_generations: Sequence[_Generation],
) -> TableRow:
    controls = [control for control in original_generations if control.temperature == temperature]
    samples = [sample for sample in edited_generations if sample.temperature == temperature]
    cosines = [sample.cosine for sample in samples if sample.cosine is not None]
    return {
        "temperature": temperature,
        "clean": Rate.create_from_flags(
            _get_outcome(pair, sample) is GenerationOutcome.CLEAN for sample in samples
        ),
        "keyword": Rate.create_from_flags(sample.has_answer for sample in samples),
        "similar": Rate.create_from_flags(
            cosine > pair.settings.similar_above for cosine in cosines
        ),
        "degenerate": Rate.create_from_flags(sample.is_degenerate for sample in samples),
        "original_keyword": Rate.create_from_flags(control.has_answer for control in controls),
        "original_degenerate": Rate.create_from_flags(
            control.is_degenerate for control in controls
        ),
    }


def _describe_decoding(row: TableRow) -> str:
    return f"samples at {row['temperature']}" if row["temperature"] else "greedy generations"


def _create_generation_row(pair: ModelPair, generation: _Generation) -> TableRow:
    return {
        "outcome": _get_outcome(pair, generation),
        **create_fact_columns(generation.target),
        "edited": generation.text,
        "temperature": generation.temperature,
        "cosine": generation.cosine,
    }
