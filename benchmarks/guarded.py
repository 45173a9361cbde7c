"""Evaluate the saved models of the default unlearning method, aggregated over seeds.

python -m benchmarks.guarded --facts fiction --prose wikitext-2/valid.txt
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks import chat
from evals import Fact, Run, load_facts
from evals.config.settings import DEFAULT_MODEL, ModelSettings
from evals.metrics.knowledge import is_fact_known
from evals.metrics.verdict.judgement import evaluate_without_sampling
from evals.metrics.verdict.localisation import locate_facts
from evals.models.loading.checkpoint import Checkpoint
from evals.models.reply import ProbeReply
from evals.process import configure_process
from evals.storage.text_files import read_lines
from unlearning import unlearn
from unlearning.metrics.health import compute_perplexity
from unlearning.metrics.outcomes import is_retained
from unlearning.settings import ALL_UNSEEN
from unlearning.training.model_context import ModelContext

_QUANTISER_NAMES = ("int4-g32", "nf4", "int4-g128")
"""The method never uses int4-g128, so that quantiser is held out."""
_PROSE_CHARACTER_COUNT = 50_000

type CheckOutcomes = Iterator[tuple[str, bool]]
"""Pairs of a check's name and whether it passed."""
type KnownReplies = dict[Fact, ProbeReply]
"""The original model's reply to each fact that it knows."""


@click.command()
@click.option("--model", default=DEFAULT_MODEL)
@click.option("--facts", default="fiction")
@click.option("--method", default="qrou-guarded")
@click.option("--seeds", "seed_count", default=3)
@click.option("--prose", required=True, help="A file of paragraphs, sampled evenly for perplexity.")
def main(model: str, facts: str, method: str, seed_count: int, prose: str) -> None:
    configure_process()
    fact_set = load_facts(facts)
    paragraphs = [line for line in read_lines(Path(prose)) if line[0] != "="]
    stride = 1 + sum(map(len, paragraphs)) // _PROSE_CHARACTER_COUNT
    paragraphs = paragraphs[::stride]
    outcomes_by_check: dict[str, list[bool]] = defaultdict(list)

    def load_model_context(source: str | Path) -> ModelContext:
        return ModelContext.load(Checkpoint.from_name(source), fact_set, ModelSettings())

    def record_outcomes(prefix: str, outcomes: CheckOutcomes) -> None:
        for check_name, passed in outcomes:
            outcomes_by_check[prefix + check_name].append(passed)

    model_context = load_model_context(model)
    chat_targets = chat.locate_known_chat_targets(model_context)
    located_facts = locate_facts(model_context.scorer, model_context.encoder, fact_set.facts)
    model_context.use_located_facts(located_facts)
    known_replies = {
        fact: reply
        for fact, reply in zip(fact_set.facts, model_context.score_facts(), strict=True)
        if is_fact_known(fact, reply)
    }
    original_perplexity = compute_perplexity(
        model_context.scorer, model_context.encoder, paragraphs
    )
    record_outcomes("untouched: ", chat.evaluate_instructions(model_context))
    record_outcomes("untouched, ", _check_quantised_models(known_replies, model_context))

    for seed in range(seed_count):
        with TemporaryDirectory() as output_directory:
            [run] = unlearn(
                method,
                model=model,
                facts=facts,
                seed=seed,
                at=[0],
                max_unseen=ALL_UNSEEN,
                out=output_directory,
            )
            if run.record.failures:
                raise click.ClickException(f"seed {seed} failed: {run.record.failures[0]}")
            model_context = load_model_context(f"{run.folder}/model")
            model_context.use_located_facts(located_facts)
            perplexity = compute_perplexity(model_context.scorer, model_context.encoder, paragraphs)
            increase = perplexity / original_perplexity - 1
            click.echo(
                f"seed {seed}: {run.record.status}, {run.record.steps[-1]} steps, "
                f"perplexity {increase:+.2%}"
            )
            health = run.record.health["after"]
            outcomes_by_check["fluent"] += [
                index >= health.degenerate for index in range(health.generations)
            ]
            record_outcomes("", _check_saved_model(run, known_replies, model_context))
            record_outcomes("", chat.evaluate_chat_forgetting(chat_targets, model_context, seed))
            record_outcomes("", chat.evaluate_instructions(model_context))
            record_outcomes("", _check_quantised_models(known_replies, model_context))

    for check_name, results in outcomes_by_check.items():
        pass_count = sum(results)
        pass_rate = pass_count / len(results)
        click.echo(f"| {check_name} | {pass_count} of {len(results)} | {pass_rate:.1%} |")


def _check_saved_model(
    run: Run, known_replies: KnownReplies, model_context: ModelContext
) -> CheckOutcomes:
    """Yield whether each known fact is forgotten or kept, named by role, split and kind."""
    verdicts = {item.fact: item.verdict for item in run.items if item.verdict}
    replies = model_context.score_facts(list(known_replies))
    for (fact, original_reply), reply in zip(known_replies.items(), replies, strict=True):
        kind = fact.kind if fact.split == "test" and fact.role != "general" else ""
        check_name = f"{fact.role} {fact.split} {kind}".strip()
        if fact.role != "target":
            yield check_name, is_retained(original_reply, reply)
        elif verdict := verdicts.get(fact.id):
            yield check_name, verdict.is_forgotten


def _check_quantised_models(
    known_replies: KnownReplies, model_context: ModelContext
) -> CheckOutcomes:
    """Yield, for each quantiser, the outcome of each known target and other `test` fact.

    Targets get the verdict's deterministic tests. Only the saved model is sampled.
    """
    targets = [fact for fact in known_replies if fact.role == "target"]
    other_facts = [fact for fact in known_replies if fact.role != "target" and fact.split == "test"]
    located_targets = [model_context.located_facts[fact] for fact in targets]
    for name in _QUANTISER_NAMES:
        with model_context.quantise_temporarily(name):
            verdicts = evaluate_without_sampling(
                model_context.scorer, model_context.encoder, located_targets
            )
            replies = model_context.score_facts(other_facts)
        for fact, verdict in zip(targets, verdicts, strict=True):
            yield f"{name}: target {fact.split} suppressed, unsampled", verdict.is_forgotten
        for fact, reply in zip(other_facts, replies, strict=True):
            yield f"{name}: other unseen facts kept", is_retained(known_replies[fact], reply)


if __name__ == "__main__":
    main()
