"""The output of `list`: every built-in name, with its description and parameters."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from evals.config.registry import Registry, serialise_parameters
from evals.facts.benchmarks import HUB_DATASETS
from evals.facts.readers import SUITES
from evals.report.tables.table import Table
from evals.report.terminal import format_table


class CatalogueEntry(TypedDict):
    """One item of `list --json`. A suite has only `name` and `about`."""

    name: str
    about: str
    source: NotRequired[str]
    settings: NotRequired[dict[str, Any]]
    forget_only: NotRequired[bool]


class Catalogue:
    """The entries of `registries` and the built-in fact suites, grouped by kind."""

    def __init__(self, registries: Sequence[Registry[Any]]) -> None:
        self._entries_by_kind = {
            registry.kind: [_create_entry(registry, name) for name in registry.names]
            for registry in registries
        }
        self._entries_by_kind["suite"] = [
            {"name": name, "about": suite.description}
            for name, suite in (SUITES | HUB_DATASETS).items()
        ]

    def as_json(self) -> dict[str, list[CatalogueEntry]]:
        return self._entries_by_kind

    def format_text(self, verbose: bool = False) -> str:
        """Return a table for each kind. If `verbose`, it includes each entry's source."""
        return "\n\n".join(
            format_table(_create_table(kind, entries, verbose))
            for kind, entries in self._entries_by_kind.items()
        )


def _create_entry(registry: Registry[Any], name: str) -> CatalogueEntry:
    instance = registry.resolve_instance(name)
    settings = serialise_parameters(instance)
    for key in settings:
        if isinstance(wrapped_instance := getattr(instance, key), registry.base_class):
            settings[key] = registry.format_name(wrapped_instance)
    if name in registry.builtin_classes:
        description = (inspect.getdoc(instance) or "").partition("\n")[0]
    else:
        expansion = registry.format_name(instance).partition(":")[0]
        description = f"A preset of {expansion}."
    entry: CatalogueEntry = {
        "name": name,
        "about": description,
        "source": registry.sources.get(name) or getattr(instance, "source", ""),
        "settings": settings,
    }
    if hasattr(instance, "is_forget_only"):
        entry["forget_only"] = instance.is_forget_only
    return entry


def _create_table(kind: str, entries: Sequence[CatalogueEntry], verbose: bool) -> Table:
    common_defaults = _find_common_defaults([entry.get("settings", {}) for entry in entries])
    rows = []
    for entry in entries:
        specific_defaults = {
            name: value
            for name, value in entry.get("settings", {}).items()
            if (name, value) not in common_defaults.items()
        }
        lines = [entry["about"], _format_assignments(specific_defaults)]
        if verbose and entry.get("source"):
            suffix = " Forget-only." if entry.get("forget_only") else ""
            lines.append(f"Source: {entry['source']}.{suffix}")
        rows.append([entry["name"], "\n".join(line for line in lines if line)])
    caption = f"Unless listed above: {_format_assignments(common_defaults)}"
    heading = "description" if kind == "suite" else "description and parameters"
    return Table("", [kind, heading], rows, 2, caption if common_defaults else "")


def _find_common_defaults(settings: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return each parameter's most frequent default, if over a third of `settings` have it."""
    pairs = [pair for defaults in settings for pair in defaults.items()]
    modal_defaults = dict(sorted(pairs, key=pairs.count))
    min_count = max(2, len(settings) / 3)
    return dict(pair for pair in modal_defaults.items() if pairs.count(pair) > min_count)


def _format_assignments(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={_format_value(value)}" for name, value in settings.items())


def _format_value(value: object) -> str:
    """Return `value` as the command line accepts it."""
    match value:
        case None:
            return "auto"
        case bool():
            return "true" if value else "false"
        case float():
            return f"{value:g}"
    return str(value)
