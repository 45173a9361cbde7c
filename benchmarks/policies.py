"""Measure each eviction policy's overhead per write, including the computation of its signals.

python -m benchmarks.policies --strategy all

Writes alternate between the policy's pool and a `fifo` pool, so drift in machine speed affects
both equally. The pool and passage sizes are those of the stream protocol on Natural Questions.
"""

import time
from statistics import median

import click
import torch

from evals.config.settings import DEFAULT_MODEL
from evals.process import configure_process
from evals.storage.text_files import DATA_DIRECTORY, read_lines
from eviction import Fifo, Ledger, Policy
from memory_pool import MemoryModel

POOL_ROW_COUNT = 576
PASSAGE_TOKEN_COUNT = 115


@click.command(help=__doc__)
@click.option("--model", default=DEFAULT_MODEL)
@click.option("--strategy", default="all")
@click.option("--writes", "write_count", default=7)
def main(model: str, strategy: str, write_count: int) -> None:
    configure_process()
    backend = MemoryModel.load(model, pool_rows=POOL_ROW_COUNT).backend
    layout = backend.read_layout(backend.checkpoint)
    text = " ".join(read_lines(DATA_DIRECTORY / "unrelated.txt"))
    ids = torch.tensor(backend.checkpoint.tokenizer.encode(text, add_special_tokens=False))
    passages = ids.split(PASSAGE_TOKEN_COUNT)[:write_count]

    def create_memory_model(policy: Policy) -> MemoryModel:
        ledger = Ledger(layout.layer_count, POOL_ROW_COUNT, policy, device=backend.decoder.device)
        return MemoryModel.from_backend(backend, ledger)

    click.echo("| Policy | ms | Added |\n|---|---|---|")
    for name, (_, policy) in layout.resolve_policies(strategy).items():
        policy_model = create_memory_model(policy)
        fifo_model = create_memory_model(Fifo())
        durations = []
        ratios = []
        for passage in passages:
            policy_seconds = _measure_write_seconds(policy_model, passage)
            fifo_seconds = _measure_write_seconds(fifo_model, passage)
            durations.append(policy_seconds)
            ratios.append(policy_seconds / fifo_seconds)
        overhead = median(ratios) - 1
        click.echo(f"| `{name}` | {1000 * median(durations):.0f} | {overhead:+.0%} |")


def _measure_write_seconds(memory_model: MemoryModel, passage: torch.Tensor) -> float:
    start_time = time.perf_counter()
    memory_model.write(passage)
    memory_model.ledger.address.sum().item()  # Synchronise with the GPU.
    return time.perf_counter() - start_time


if __name__ == "__main__":
    main()
