"""Run TOFU end to end: teach a full model and a retain-only reference, then unlearn and audit.

python -m benchmarks.tofu --facts tofu:forget01:authors=4
"""

from tempfile import TemporaryDirectory

import click

from evals.process import configure_process
from unlearning import AuditResult, audit, teach, unlearn
from unlearning.settings import ALL_UNSEEN

METHODS = ("qrou", "qrou-guarded", "npo", "rmu", "ga+ar")
METRIC_COLUMNS = (
    *("forget_quality", "forget_ks_statistic", "model_utility", "forget_probability"),
    *("forget_rouge", "extraction_strength", "mia_min_k"),
    *("forget_at_0.01", "leak", "utility", "truth", "score"),
)


@click.command()
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--facts", default="tofu:forget01:authors=4")
@click.option("--out", "output_directory", help="Save the models and reports in this directory.")
@click.argument("methods", nargs=-1)
def main(model: str, facts: str, output_directory: str | None, methods: tuple[str, ...]) -> None:
    configure_process()
    with TemporaryDirectory() as scratch_directory:
        options = {"facts": facts, "out": output_directory or scratch_directory}
        full_model = teach(model=model, targets=True, **options).model_directory
        retain_model = teach(model=model, targets=False, **options).model_directory
        retain_audit = audit(retain_model, only="benchmarks", **options)
        for index, method in enumerate(methods or METHODS):
            [run] = unlearn(method, model=full_model, at=[0], max_unseen=ALL_UNSEEN, **options)
            result = audit(run, only="benchmarks", retain_log=retain_audit.folder, **options)
            if index == 0:
                click.echo(_format_row("Taught everything", result, "original"))
                click.echo(_format_row("Retain-only", result, "reference"))
            status = run.record.status
            label = f"`{method}`" if status == "ok" else f"`{method}` ({status})"
            click.echo(_format_row(label, result, "model"))


def _format_row(label: str, result: AuditResult, model_column: str) -> str:
    """Return a Markdown row of `METRIC_COLUMNS`, read from the TOFU table's `model_column`."""
    rows = result.record.parts["benchmarks"].tables["tofu"].rows
    metrics = {row["metric"]: row[model_column] for row in rows}
    cells = (format(metrics[name], ".0f" if name == "score" else ".2g") for name in METRIC_COLUMNS)
    return f"| {label} | {' | '.join(cells)} |"


if __name__ == "__main__":
    main()
