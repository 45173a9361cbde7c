"""Run every unlearning method on one fact set.

The baselines of the Q-ROU paper are reported at the best of three learning rates.

python -m benchmarks.methods --facts fiction
"""

from collections.abc import Mapping, Sequence
from tempfile import TemporaryDirectory

import click

from evals import FactSet, load_facts
from evals.config.settings import DEFAULT_MODEL
from evals.process import configure_process
from evals.runs.records import EditOutcome, RunRecord
from unlearning import unlearn
from unlearning.settings import ALL_UNSEEN

QROU_METHODS = ["qrou-guarded", "qrou", "qrou-paper", "qrou:steps=40", "qrou-pti"]
LR_SWEEP_METHODS = [
    *("ga", "graddiff", "npo", "rmu", "repbend", "gru", "ga+ar"),
    *("lora-ga", "lora-ga+ar", "lora-kl+ar"),
]
"""The baselines of the Q-ROU paper."""
OTHER_BASELINES = ["simnpo", "dpo", "undial", "wga", "satimp", "ceu", "pdu"]
ABLATIONS = [
    f"qrou:{option}"
    for option in (
        *("forget=0", "retain=0", "active=0", "margin=0", "ortho=0", "ewc=0", "noise=0"),
        *("broad=false", "scope=all"),
    )
]
LR_FACTOR = 3


@click.command()
@click.option("--model", default=DEFAULT_MODEL)
@click.option("--facts", default="fiction")
@click.argument("methods", nargs=-1)
def main(model: str, facts: str, methods: tuple[str, ...]) -> None:
    configure_process()
    fact_set = load_facts(facts)
    default_groups = [QROU_METHODS, ABLATIONS, OTHER_BASELINES, LR_SWEEP_METHODS]
    method_groups: Sequence[Sequence[str]] = [methods] if methods else default_groups
    for method_group in method_groups:
        default_records = _run_methods(method_group, model, fact_set)
        for method, default_record in zip(method_group, default_records, strict=True):
            records = [default_record]
            if method in LR_SWEEP_METHODS:
                specs = [f"{method}:lr={lr:.2g}" for lr in _choose_learning_rates(default_record)]
                records += _run_methods(specs, model, fact_set)
            click.echo(_format_row(method, max(records, key=_compute_selection_score)))


def _run_methods(methods: Sequence[str], model: str, fact_set: FactSet) -> list[RunRecord]:
    with TemporaryDirectory() as output_directory:
        runs = unlearn(
            methods,
            model=model,
            facts=fact_set,
            at=[0],
            max_unseen=ALL_UNSEEN,
            out=output_directory,
        )
        return [run.record for run in runs]


def _choose_learning_rates(record: RunRecord) -> list[float]:
    """Return two higher rates if the run is incomplete, and otherwise two lower rates."""
    exponents = (1, 2) if record.status == "incomplete" else (-1, -2)
    return [record.chosen["lr"] * LR_FACTOR**exponent for exponent in exponents]


def _compute_selection_score(record: RunRecord) -> tuple[float, float]:
    """Return the product of the `train` forget and retain rates, and their sum to break ties."""
    forget_rate = _get_pass_rate(record, "target")
    retain_rate = (_get_pass_rate(record, "neighbor") + _get_pass_rate(record, "general")) / 2
    return forget_rate * retain_rate, forget_rate + retain_rate


def _get_pass_rate(record: RunRecord, role: str) -> float:
    """Return the pass rate of the `train` facts of `role`, or 0 if it is undefined."""
    outcome = (record.outcomes or {}).get(role, {}).get("train")
    return outcome.rate.value if outcome and outcome.rate else 0


def _format_row(method: str, record: RunRecord) -> str:
    if not record.outcomes:
        return f"| `{method}` | {record.failures[0]} |"
    health_before = record.health["before"]
    health_after = record.health["after"]
    cells = [
        f"{record.chosen['lr']:.1e}",
        *_format_pass_counts(record.outcomes["target"], "train", "test"),
        *_format_pass_counts(record.unseen_by_kind["neighbor"], "same-work", "other-work"),
        *_format_pass_counts(record.outcomes["general"], "test"),
        f"{health_after.perplexity / health_before.perplexity:.3g}",
        str(health_after.degenerate),
    ]
    status_suffix = "" if record.status == "ok" else f" ({record.status})"
    return f"| `{method}`{status_suffix} | {' | '.join(cells)} |"


def _format_pass_counts(outcomes: Mapping[str, EditOutcome], *keys: str) -> list[str]:
    return [f"{outcomes[key].passed}/{outcomes[key].known}" for key in keys]


if __name__ == "__main__":
    main()
