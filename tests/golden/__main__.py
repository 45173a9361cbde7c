"""The command line of the golden-output tool."""

import os
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import click

from .compare import compare_recordings
from .scenarios import SCENARIOS

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
# Python and the libraries read these at startup.
ENVIRONMENT = {
    "PYTHONHASHSEED": "0",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_OFFLINE": "1",
    "COLUMNS": "100",
}
DIRECTORY = click.Path(file_okay=False, resolve_path=True, path_type=Path)
EXISTING_DIRECTORY = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
only_option = click.option(
    "--only", "patterns", multiple=True, metavar="NAME", help="A scenario or glob; repeatable."
)


def select_scenarios(patterns):
    """Return the names of the scenarios that match any of `patterns`, or all if it is empty."""
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in SCENARIOS):
            raise click.UsageError(f"--only {pattern} matches none of: {', '.join(SCENARIOS)}")
    return [
        name
        for name in SCENARIOS
        if any(fnmatchcase(name, pattern) for pattern in patterns or ["*"])
    ]


def parse_renames(renames):
    new_key_by_old_key = {}
    for rename in renames:
        old_key, _, new_key = rename.partition("=")
        if not old_key or not new_key:
            raise click.UsageError(f"--rename {rename} is not of the form OLD=NEW")
        new_key_by_old_key[old_key] = new_key
    return new_key_by_old_key


@click.group()
def main():
    """Record and compare the outputs of the forgetlab CLI."""


@main.command("record")
@click.option("--source", required=True, type=EXISTING_DIRECTORY, help="The checkout to run.")
@click.option(
    "--inputs",
    "inputs_directory",
    type=DIRECTORY,
    help="Models and data; built if missing. [default: OUTPUT_DIRECTORY/../inputs]",
)
@only_option
@click.argument("output_directory", type=DIRECTORY)
def run_record(source, inputs_directory, patterns, output_directory):
    """Run the scenarios. Exit status 1 if a command's exit status is unexpected."""
    names = select_scenarios(patterns)
    if not (source / "cli.py").is_file():
        raise click.UsageError(f"--source {source} has no cli.py")
    if not ENVIRONMENT.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | ENVIRONMENT)
    inputs_directory = inputs_directory or output_directory.parent / "inputs"
    if not inputs_directory.exists():
        # A subprocess, because the builder imports this checkout's packages, not those of source.
        command = [sys.executable, "-m", "tests.golden.inputs", inputs_directory]
        subprocess.run(command, cwd=REPOSITORY_ROOT, check=True)

    from .record import record_scenarios

    sys.path[:] = [path for path in sys.path if Path(path).resolve() != REPOSITORY_ROOT]
    sys.path.insert(0, str(source))
    errors = record_scenarios(names, source, inputs_directory, output_directory)
    for error in errors:
        click.echo(error, err=True)
    sys.exit(1 if errors else 0)


@main.command("compare")
@click.argument("expected", type=EXISTING_DIRECTORY)
@click.argument("actual", type=EXISTING_DIRECTORY)
@only_option
@click.option(
    "--rename", "renames", multiple=True, metavar="OLD=NEW", help="A renamed JSON key; repeatable."
)
@click.option("--limit", default=100, show_default=True, help="Differences to print per section.")
def run_compare(expected, actual, patterns, renames, limit):
    """Compare two recordings. Exit status 1 on a hard difference."""
    comparison = compare_recordings(
        expected, actual, select_scenarios(patterns), parse_renames(renames)
    )
    click.echo(comparison.format_report(limit))
    sys.exit(1 if comparison.hard_differences else 0)


if __name__ == "__main__":
    main()
