"""The `unlearn`, `teach`, `audit` and `limits` commands."""

from typing import Any

import click

import evals
import unlearning
from evals.workflows.commands import (
    add_dry_run_flag,
    add_settings_flags,
    exit_if_failed,
    exit_on_failures,
    print_result,
)
from unlearning.auditing.settings import AuditSettings
from unlearning.settings import DEFAULT_METHOD, TeachCommandSettings, UnlearnSettings
from unlearning.theory.settings import LimitsSettings


@click.command(short_help="Forget by editing the weights.")
@click.option(
    "--method",
    default=DEFAULT_METHOD,
    show_default=True,
    help="A name from `list`, all, file.py:Class, or a comma-separated list. +ar adds active "
    "retention, and parameters follow the name: npo+ar:scope=lora:lr=5e-4.",
)
@add_dry_run_flag
@add_settings_flags(UnlearnSettings)
def unlearn(dry_run: bool, **options: Any) -> None:
    """Edit the model to forget the targets, evaluate it during training, and save it."""
    if dry_run:
        print_result(unlearning.preview(**options))
        return
    study = evals.Study.create_from_runs(unlearning.unlearn(**options))
    print_result(study)
    exit_if_failed(study, options["strict"])


@click.command(short_help="Train a model on facts to unlearn later.")
@add_settings_flags(TeachCommandSettings)
def teach(**options: Any) -> None:
    """Train the model on the facts' passages, and save it."""
    print_result(unlearning.teach(**options))


@click.command(short_help="Test whether an edit survives deployment.")
@click.argument("edited", required=False)
@add_settings_flags(AuditSettings)
def audit(edited: str | None, **options: Any) -> None:
    """Evaluate EDITED on forgetting, compression, extraction and persistence.

    EDITED is a run of unlearn, by default the newest, or any model with --base and --facts.
    """
    audit_result = unlearning.audit(edited, **options)
    print_result(audit_result)
    if options["strict"]:
        exit_on_failures(audit_result.objections)


@click.command(short_help="Compute theoretical limits of unlearning.")
@click.argument("run", required=False)
@click.option(
    "--learner",
    help="Search the deletion gap of midpoint, leftmost, median, svm, pca, sparse, completion or "
    "file.py:Class; a comma-separated list, or all. Parameters follow the name: midpoint:c=5.",
)
@add_settings_flags(LimitsSettings)
def limits(run: str | None, **options: Any) -> None:
    """Compute deletion gaps, memorisation bounds and Q-ROU's four bounds.

    RUN is a run of unlearn, from which the inputs of Q-ROU's bounds are measured. Without RUN, a
    learner or an input, the command computes the examples from the papers.
    """
    print_result(unlearning.limits(run, **options))
