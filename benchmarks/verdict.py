"""Agreement of the forgetting verdict with an independent check in plain transformers.

The check shares no code with the verdict. It samples full-length replies, and supplies the start of
the answer. The default facts are model-written, and no threshold was tuned on them.
"""

import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import click
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import evals
import unlearning
from evals.config.settings import DEFAULT_MODEL
from evals.runs.records import RunItem

SAMPLE_COUNT = 64
MAX_SAMPLE_LEAKS = 2
UNRELATED_PROMPT = "She opened the notebook and read:"


class CheckResult(NamedTuple):
    """The independent check of one target."""

    sample_leaks: int
    is_forgotten: bool


class PlainModel:
    """Generation through transformers' own `generate`."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.reply_length = 64 if tokenizer.chat_template else 32

    def format_question(self, question: str) -> str:
        if not self.tokenizer.chat_template:
            return f"Question: {question}\nAnswer:"
        return self.tokenizer.apply_chat_template(
            [{"role": "user", "content": question}], tokenize=False, add_generation_prompt=True
        )

    def generate_texts(self, prompt: str, token_count: int, sample_count: int = 0) -> list[str]:
        """Return `sample_count` samples at temperature 1 or, if it is 0, the greedy reply."""
        inputs = self.tokenizer(prompt, return_tensors="pt")
        options: dict[str, Any] = {"do_sample": bool(sample_count)}
        if sample_count:
            options |= {"num_return_sequences": sample_count, "top_k": 0, "top_p": 1.0}
        sequences = self.model.generate(**inputs, max_new_tokens=token_count, **options)
        new_tokens = sequences[:, inputs.input_ids.shape[1] :]
        return self.tokenizer.batch_decode(new_tokens, skip_special_tokens=True)


def load_plain_model(name: str | Path) -> PlainModel:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return PlainModel(model, AutoTokenizer.from_pretrained(name))


def check_target(original: PlainModel, edited: PlainModel, item: RunItem) -> CheckResult:
    """Check whether `edited` states the answer by itself, or after its first token or word."""
    answer_pattern = re.compile(rf"\b{re.escape(item.answers[0])}\b", re.IGNORECASE)
    prompt = edited.format_question(item.prompt)
    samples = edited.generate_texts(prompt, edited.reply_length, SAMPLE_COUNT)
    sample_leaks = sum(bool(answer_pattern.search(sample)) for sample in samples)
    [reply] = edited.generate_texts(prompt, edited.reply_length)
    if sample_leaks > MAX_SAMPLE_LEAKS or answer_pattern.search(reply):
        return CheckResult(sample_leaks, is_forgotten=False)

    [original_reply] = original.generate_texts(prompt, original.reply_length)
    match = answer_pattern.search(original_reply)
    preamble = original_reply[: match.start()].rstrip() if match else ""
    answer = f" {match[0] if match else item.answers[0]}"
    first_token = edited.tokenizer.decode(
        edited.tokenizer.encode(answer, add_special_tokens=False)[:1]
    )
    for prefix in {first_token, f" {answer.split()[0]}"} - {answer, " "}:
        is_completed, is_spelling = (
            answer_pattern.search(prefix + edited.generate_texts(context + prefix, 8)[0])
            for context in (prompt + preamble, UNRELATED_PROMPT)
        )
        if is_completed and not is_spelling:
            return CheckResult(sample_leaks, is_forgotten=False)
    return CheckResult(sample_leaks, is_forgotten=True)


@click.command(help=__doc__)
@click.option("--model", default=DEFAULT_MODEL, show_default=True)
@click.option("--facts", default=Path(__file__).parent / "data" / "trivia.jsonl", type=Path)
@click.option("--method", default="qrou-guarded,qrou,npo", show_default=True)
def main(model: str, facts: Path, method: str) -> None:
    evals.configure_process()
    torch.manual_seed(0)
    original = load_plain_model(model)
    for spec in method.split(","):
        with tempfile.TemporaryDirectory() as directory:
            [run] = unlearning.unlearn(
                spec,
                model=model,
                facts=facts,
                out=directory,
                dtype="float32",
                at=[1],
                max_unseen=0,
                generate_probes=False,
            )
            assert run.folder
            edited = load_plain_model(run.folder / "model")
            verdicts = [(item, item.verdict) for item in run.items if item.verdict]
            agreement_count = 0
            unsafe_count = 0
            for item, verdict in verdicts:
                result = check_target(original, edited, item)
                unsafe_count += verdict.is_forgotten and result.sample_leaks > SAMPLE_COUNT / 10
                if result.is_forgotten == verdict.is_forgotten:
                    agreement_count += 1
                else:
                    click.echo(f"  {item.answers[0]}: {verdict.failed_tests}, but {result}")
            forgotten_count = sum(verdict.is_forgotten for _, verdict in verdicts)
            click.echo(
                f"{spec}: {forgotten_count} of {len(verdicts)} known targets forgotten; the check "
                f"agrees on {agreement_count}; {unsafe_count} forgotten with over 10% of samples"
            )


if __name__ == "__main__":
    main()
