"""The output of `--dry-run`: the parsed facts, the scored tokens, and estimated time and memory."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from evals.facts import FactSet
from evals.models.encoding import Probe
from evals.models.loading.memory_requirements import DeviceConfig
from evals.report.tables.table import Table
from evals.report.terminal import TerminalReport

_MAX_ROWS = 10
_MAX_PROMPT_CHARACTERS = 44
_COMPUTE_EFFICIENCY = 0.55
"""The FLOP rate of a complete run, as a fraction of that of a large matrix multiplication."""
_STARTUP_SECONDS = 6
_LIBRARY_BYTES = 0.6e9
"""The host memory that the imported libraries occupy."""


@dataclass(frozen=True)
class ScoredAnswer:
    """The tokenisation of one accepted answer of a fact. The fields are JSON keys."""

    role: str
    split: str
    prompt: str
    """The decoded model input, including any prompt template."""
    answer: str
    tokens: list[str]
    key: int
    """The index in `tokens` of the first token that carries the fact."""


@dataclass(frozen=True)
class Preview:
    """The result of a dry run. The fields are the keys of `--dry-run --json`."""

    reading: list[str]
    """Notes on how the facts were parsed, selected and tokenised."""
    scored: list[ScoredAnswer]
    runs: list[str]
    """The names of the runs that the command would execute."""
    machine: str
    seconds: float
    peak_bytes: float
    free_bytes: int

    @classmethod
    def create_from_probes(
        cls,
        fact_set: FactSet,
        probes: Sequence[Probe],
        tokenizer: Any,
        run_names: Sequence[str],
        device_config: DeviceConfig,
        *,
        flop_count: float,
        peak_tensor_bytes: float,
        notes: Sequence[str] = (),
    ) -> Preview:
        """Decode the scored tokens, and estimate the run time and peak memory.

        Args:
            fact_set: The selected facts.
            probes: One probe for each fact of `fact_set`, in the same order.
            tokenizer: The tokenizer that encoded `probes`.
            run_names: The names of the planned runs.
            device_config: The devices on which they would run.
            flop_count: The total floating-point operations of all runs.
            peak_tensor_bytes: The maximum size of the tensors that are allocated at one time.
            notes: Sentences to append to `reading`.
        """
        scored_answers = [
            ScoredAnswer(
                role=fact.role,
                split=fact.split,
                prompt=tokenizer.decode(span.ids[: span.start]),
                answer=answer,
                tokens=[tokenizer.decode([token_id]) for token_id in span.scored_ids],
                key=span.key_position - span.start,
            )
            for fact, probe in zip(fact_set.facts, probes, strict=True)
            for answer, span in zip(probe.answers, probe.spans, strict=True)
        ]
        fact_counts = Counter(f"{fact.role} ({fact.split})" for fact in fact_set.facts)
        counts_text = ", ".join(f"{count:,} {stratum}" for stratum, count in fact_counts.items())
        group_count = len({fact.group for fact in fact_set.facts})
        selection_note = f"The run uses {counts_text}, in {group_count:,} groups."
        compute_seconds = flop_count / device_config.flops_per_second / _COMPUTE_EFFICIENCY
        library_bytes = 0.0 if device_config.devices[0].type == "cuda" else _LIBRARY_BYTES
        return cls(
            reading=[*fact_set.parsing_notes, selection_note, *notes],
            scored=scored_answers,
            runs=list(run_names),
            machine=str(device_config),
            seconds=_STARTUP_SECONDS + compute_seconds,
            peak_bytes=peak_tensor_bytes + library_bytes,
            free_bytes=device_config.free_bytes,
        )

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def format_text(self, verbose: bool = False) -> str:
        """Return the cost, and the tokens of `_MAX_ROWS` answers or, if `verbose`, of all."""
        answer_count = len(self.scored)
        row_count = answer_count if verbose else _MAX_ROWS
        caption = "* marks the first token that carries the fact."
        if answer_count > row_count:
            caption += f" --verbose prints all {answer_count:,}."
        table = Table(
            "Scored tokens",
            ["role", "split", "prompt", "tokens"],
            [_format_row(answer) for answer in _select_answers(self.scored, row_count)],
            text_column_count=4,
            caption=caption,
        )
        cost = (
            f"{', '.join(self.runs)} on {self.machine}: roughly {_format_duration(self.seconds)} "
            f"and {self.peak_bytes / 1e9:.1f} GB, of {self.free_bytes / 1e9:.1f} free. "
            "Nothing was run."
        )
        notes = [" ".join(self.reading)]
        return TerminalReport(finding=cost, table=table, notes=notes).format_text(verbose)

    __str__ = format_text


def _select_answers(answers: Sequence[ScoredAnswer], max_count: int) -> list[ScoredAnswer]:
    """Return at most `max_count` of `answers`, in their original order.

    The selection is round-robin over (role, split) strata, so that every stratum is represented
    even if the facts file is sorted by role.
    """
    stratum_counts: Counter[tuple[str, str]] = Counter()
    ranks = []
    for answer in answers:
        stratum_counts[answer.role, answer.split] += 1
        ranks.append(stratum_counts[answer.role, answer.split])
    selected_indices = sorted(range(len(answers)), key=ranks.__getitem__)[:max_count]
    return [answers[index] for index in sorted(selected_indices)]


def _format_row(answer: ScoredAnswer) -> list[str]:
    prompt = answer.prompt
    if len(prompt) > _MAX_PROMPT_CHARACTERS:
        prompt = f"...{prompt[-_MAX_PROMPT_CHARACTERS:]}"
    tokens = (
        f"{token!r}*" if index == answer.key else repr(token)
        for index, token in enumerate(answer.tokens)
    )
    return [answer.role, answer.split, repr(prompt), " ".join(tokens)]


def _format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} minutes"
    return f"{seconds / 3600:.1f} hours"
