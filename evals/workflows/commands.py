"""The flags and output handling of all commands, and the `compare` and `list` commands.

Slow imports are deferred until a command runs.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Protocol

import click
from click.core import ParameterSource

import evals
from evals.config.settings import CompareSettings, Settings

if TYPE_CHECKING:
    from evals.config.registry import Registry


def add_output_flags[F: Callable[..., Any]](command: F) -> F:
    """Add `--verbose` and `--json`, which `print_result` reads from the click context."""

    def store_flag(context: click.Context, parameter: click.Parameter, value: bool) -> None:
        context.meta[f"forgetlab.{parameter.name}"] = value

    for names, help_text in (
        (["--json"], "Print JSON instead of text."),
        (["--verbose", "-v"], "Print every table and note."),
    ):
        add_flag = click.option(
            *names, is_flag=True, expose_value=False, callback=store_flag, help=help_text
        )
        add_flag(command)
    return command


def add_settings_flags[F: Callable[..., Any]](settings_class: type[Settings]) -> Callable[[F], F]:
    """Return a decorator that adds the output flags and a flag per field of `settings_class`."""

    def add_flags(command: F) -> F:
        add_output_flags(command)
        for field in reversed(fields(settings_class)):
            metadata = field.metadata
            name = field.name.replace("_", "-")
            click.option(
                f"--{name}/--no-{name}" if metadata["type"] is bool else f"--{name}",
                default=field.default,
                type=_parse_integers if metadata["type"] is list else metadata["type"],
                metavar=metadata["metavar"] or "|".join(metadata["choices"]) or None,
                help=metadata["help"],
                show_default=field.default != "",
            )(command)
        return command

    return add_flags


add_dry_run_flag = click.option(
    "--dry-run",
    is_flag=True,
    help="Show the parsed facts, the scored tokens and the estimated time and memory, then exit.",
)


def select_explicit_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `options` that the command line specifies, so a preset can supply the others."""
    get_source = click.get_current_context().get_parameter_source
    return {
        name: value
        for name, value in options.items()
        if get_source(name) != ParameterSource.DEFAULT
    }


class CommandResult(Protocol):
    """A result that can be printed as JSON or as text."""

    def as_json(self) -> dict[str, Any]: ...

    def format_text(self, verbose: bool = False) -> str: ...


def print_result(result: CommandResult) -> None:
    """Print `result` in the form that the current command's output flags select."""
    meta = click.get_current_context().meta
    if meta["forgetlab.json"]:
        click.echo(json.dumps(result.as_json(), indent=1))
    else:
        click.echo(result.format_text(meta["forgetlab.verbose"]))


def exit_if_failed(study: evals.Study, strict: bool = False) -> None:
    """Exit with status 1 if any run of `study` has a failure or, if `strict`, is incomplete."""
    messages = []
    for label, record in study.records.items():
        messages += [f"{label} failed: {failure}" for failure in record.failures]
        if strict and record.status == "incomplete":
            messages.append(f"{label} is incomplete: a target is not forgotten")
    exit_on_failures(messages)


def exit_on_failures(failure_messages: Sequence[str]) -> None:
    """Print `failure_messages` to stderr and exit with status 1, unless there are none."""
    if failure_messages:
        click.echo("\n".join(failure_messages), err=True)
        click.get_current_context().exit(1)


def create_compare_command(compare_runs: Callable[..., evals.Study]) -> click.Command:
    """Create the `compare` command. `compare_runs` is `evals.compare` with its mechanisms bound."""

    @click.command(short_help="Compare runs by curves, AUCs and significance tests.")
    @click.argument("runs", nargs=-1)
    @add_settings_flags(CompareSettings)
    def compare(runs: tuple[str, ...], **options: Any) -> None:
        """Compare the run directories RUNS, and write an HTML report with plots.

        Without RUNS, use the newest runs of each mechanism, and create the default runs if they
        are missing. With --retrain, these are an eviction, a purge and an edit of the same facts.
        """
        print_result(compare_runs(runs, **options))

    return compare


def create_list_command(get_registries: Callable[[], Sequence[Registry[Any]]]) -> click.Command:
    """Create the `list` command, which calls `get_registries` when it runs."""

    @click.command("list", short_help="List the built-in policies, methods and suites.")
    @add_output_flags
    def list_() -> None:
        """Show every policy, method, learner and suite, with its parameters.

        --verbose adds the source of each method.
        """
        from evals.workflows.catalogue import Catalogue

        print_result(Catalogue(get_registries()))

    return list_


def _parse_integers(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"'{text}' is not a list of integers; write one as 0,5,10") from None
