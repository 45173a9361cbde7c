"""The eviction workload: a retention study on a MemoryLLM."""

import random
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.plain.memory import BaselineMemory
from benchmarks.speed.shapes import format_token
from benchmarks.speed.workload import TimingResult, measure_runtime
from evals import Fact, FactSet
from evals.facts import Passage
from evals.models.encoding import DEFAULT_MAX_NEW_TOKENS
from evals.models.hardware import DTYPES
from memory_pool import evict
from memory_pool.protocols.examples import create_retention_examples

PROMPT_TOKEN_COUNT = 16


@dataclass(frozen=True)
class EvictionWorkload:
    """A `Workload` whose outputs are the token ids generated after each write.

    The optimised time also includes loading the weights, scoring, statistics and reports.
    """

    model: Path
    vocabulary_size: int
    passage_token_count: int
    policies: str
    """Comma-separated policy names."""
    example_count: int
    device: str
    step_count: int = 20
    baseline_step_count: int = 21
    """The number of timed baseline steps. Each is one write and one generation."""
    shallow_model: Path | None = None
    """A model with fewer layers for the output check, if `model` does not fit in float32."""

    def create_reduced_workload(self) -> EvictionWorkload:
        return replace(
            self,
            model=self.shallow_model or self.model,
            policies="fifo",
            example_count=1,
            step_count=1,
            baseline_step_count=2,
        )

    def run_optimised(self, dtype: str) -> TimingResult:
        fact_set, distractors = self.create_facts_and_distractors()
        with TemporaryDirectory() as output_directory:
            distractors_path = Path(output_directory, "distractors.txt")
            distractors_path.write_text("\n".join(distractors))

            def run_study() -> list[float]:
                [run, *_] = evict(
                    self.policies,
                    facts=fact_set,
                    distractors=distractors_path,
                    steps=self.step_count,
                    gate=False,
                    model=self.model,
                    device=self.device,
                    dtype=dtype,
                    out=output_directory,
                )
                return [
                    token_id for item in run.items for token_id in parse_token_ids(item.generation)
                ]

            return measure_runtime(run_study)

    def run_baseline(self, dtype: str) -> TimingResult:
        """Time the baseline. Upstream MemoryLLM has one policy, so each policy is a full rerun."""
        fact_set, distractors = self.create_facts_and_distractors()
        memory = BaselineMemory.from_checkpoint(
            self.model, self.device, DTYPES[dtype], use_fifo=self.policies == "fifo"
        )
        examples = create_retention_examples(
            fact_set, list(map(Passage, distractors)), self.step_count, 0
        )
        schedule = [(example, step) for example in examples for step in range(self.step_count + 1)]
        schedule *= len(self.policies.split(","))

        def run_study() -> list[float]:
            generated_ids: list[float] = []
            for example, step in schedule[: self.baseline_step_count]:
                if step == 0:
                    memory.reset_pool()
                memory.write_passage(parse_token_ids(example.passages[step]))
                prompt_ids = parse_token_ids(fact_set.facts[example.fact_indices[0]].prompt)
                generated_ids += memory.generate_tokens(prompt_ids, DEFAULT_MAX_NEW_TOKENS)
            return generated_ids

        # Warm up, so that one-time initialisation is not extrapolated to the untimed steps.
        memory.generate_tokens([3], 2)
        return measure_runtime(run_study, min(1, self.baseline_step_count / len(schedule)))

    def create_facts_and_distractors(self) -> tuple[FactSet, list[str]]:
        """Return facts and distractor passages of random tokens.

        No two examples have a write in common, and a random model never ends an answer early.
        """
        rng = random.Random(0)

        def sample_text(token_count: int) -> str:
            return " ".join(
                format_token(rng.randrange(3, self.vocabulary_size - 1)) for _ in range(token_count)
            )

        answers = (format_token(self.vocabulary_size - 1),)
        facts = []
        for _ in range(self.example_count):
            prompt = sample_text(PROMPT_TOKEN_COUNT)
            context = sample_text(self.passage_token_count)
            facts.append(Fact(prompt, answers, context=context))
        distractors = [sample_text(self.passage_token_count) for _ in range(4 * self.step_count)]
        return FactSet.from_facts(facts), distractors


def parse_token_ids(text: str) -> list[int]:
    """Return the token id of each word of `text`. This is the inverse of `format_token`."""
    return [int(word[1:]) for word in text.split()]
