"""Generate `reference.md` from the click commands and the packages' exports. Run `make docs`."""

import inspect
from annotationlib import Format
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import click

import cli
import evals
import eviction
import memory_pool
import unlearning
from evals.config.registry import Registry

REFERENCE_PATH = Path(__file__).with_name("reference.md")

_INTERNAL_EXPORTS = {"collect_retraining_evidence", "compute_run_keys", "select_feasible_policies"}
"""Names that are exported only so that the `mechanism` modules can import them lazily."""

_PUBLIC_METHODS: dict[type, Sequence[str]] = {
    evals.Run: ["array"],
    eviction.Policy: ["score"],
    memory_pool.MemoryModel: [
        "load",
        "write",
        "forget",
        "generate",
        "logits",
        "ask",
        "save",
        "restore",
    ],
    unlearning.Edit: ["create_trainable_model"],
    unlearning.Method: ["run"],
    unlearning.Objective: ["loss", "forgetting", "retaining", "steer"],
}
"""The methods that are part of the public API. Other methods of exported classes are internal."""


def render_reference() -> str:
    """Return the Markdown text of the reference page."""
    blocks = [
        "# Reference",
        "Generated from the source by `make docs`. Only the names in this manual are stable.",
        "## Commands",
        "Defaults are in parentheses. In Python, `--pool-rows 64` is `pool_rows=64`.",
        *_render_commands(),
        "## Python API",
    ]
    for package in (evals, eviction, memory_pool, unlearning):
        blocks += [f"### Package `{package.__name__}`", "\n".join(_render_exports(package))]
    entry_points = [_render_function("cli.", function) for function in (cli.compare, cli.sweep)]
    blocks += ["### Module `cli`", "\n".join(entry_points)]
    return "\n\n".join(blocks) + "\n"


def _render_commands() -> Iterator[str]:
    """Yield a section per command, and one that lists each shared option once."""
    commands_by_option: dict[str, list[str]] = defaultdict(list)
    for name, command in cli.main.commands.items():
        for parameter in command.params:
            if isinstance(parameter, click.Option):
                commands_by_option[_render_option(parameter)].append(name)

    for name, command in cli.main.commands.items():
        arguments = [
            parameter.make_metavar(click.Context(command))
            for parameter in command.params
            if isinstance(parameter, click.Argument)
        ]
        yield f"### `{' '.join([name, *arguments])}`"
        yield command.get_short_help_str(limit=200)
        if options := [option for option, names in commands_by_option.items() if names == [name]]:
            yield "\n".join(options)

    options_by_commands: dict[str, list[str]] = defaultdict(list)
    for option, names in commands_by_option.items():
        if len(names) > 1:
            options_by_commands[", ".join(f"`{name}`" for name in names)].append(option)
    yield "### Shared options"
    for command_names, options in options_by_commands.items():
        yield f"{command_names}:"
        yield "\n".join(options)


def _render_option(option: click.Option) -> str:
    usage = "/".join([*option.opts, *option.secondary_opts])
    if option.metavar:
        usage += f" {option.metavar}"
    has_default = isinstance(option.default, str | int | float) and option.default != ""
    if option.is_flag:
        has_default = option.default is True
    default = f" (`{option.default}`)" if has_default else ""
    return f"- `{usage}`{default}: {' '.join(str(option.help).split())}"


def _render_exports(package: ModuleType) -> Iterator[str]:
    """Yield a list item per export of `package`. Built-in policies share one item."""
    policy_names = []
    for name in sorted(set(package.__all__) - _INTERNAL_EXPORTS):
        export = getattr(package, name)
        if isinstance(export, Registry):
            yield f"- `{name}`: The registry of each built-in {export.kind}."
        elif not inspect.isclass(export):
            yield _render_function("", export)
        elif issubclass(export, eviction.Policy) and export is not eviction.Policy:
            policy_names.append(f"`{name}`")
        else:
            yield f"- `{name}`: {_get_summary(export)}"
            for method_name in _PUBLIC_METHODS.get(export, ()):
                yield "  " + _render_function(f"{name}.", getattr(export, method_name))
    if policy_names:
        yield f"- {', '.join(policy_names)}: [Built-in policies](policies.md)."


def _render_function(prefix: str, function: Callable[..., Any]) -> str:
    # Annotations may name types that are imported only for type checking.
    signature = inspect.signature(function, annotation_format=Format.STRING)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    signature = inspect.Signature(parameters)
    return f"- `{prefix}{function.__name__}{signature}`: {_get_summary(function)}"


def _get_summary(definition: Any) -> str:
    """Return the first paragraph of the docstring of `definition`, on one line."""
    docstring = inspect.getdoc(definition)
    if not docstring:
        raise ValueError(f"{definition.__qualname__} is public but has no docstring")
    return " ".join(docstring.split("\n\n")[0].split())


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference(), encoding="utf-8")
