"""Parse a sweep grid and expand it into cells."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import Field
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from evals.errors import UserError, create_unknown_name_error
from evals.storage.text_files import read_text
from evals.sweeps.cells import SweepCell
from evals.workflows.mechanism import MechanismSpec

MAX_CELLS = 10_000

type GridAxes = dict[str, list[Any]]
"""The values of each setting or parameter."""


def read_grid(file: str | Path) -> dict[str, Any]:
    """Parse the TOML grid in `file`."""
    try:
        return tomllib.loads(read_text(Path(file).expanduser()))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{file} is not valid TOML ({error}); fix the syntax") from None


def apply_assignments(grid: Mapping[str, Any], assignments: Sequence[str]) -> dict[str, Any]:
    """Return `grid`, overridden by `assignments` such as `steps=5,10` or `evict.steps=5`.

    An assignment without a table name also overrides that setting in every table that has it.
    """
    merged_grid = _normalise_keys(grid)
    for assignment in assignments:
        qualified_name, separator, values_text = assignment.partition("=")
        if not separator:
            raise UserError(f"--set {assignment} has no value; specify --set {assignment}=A,B")
        table_name, _, name = qualified_name.strip().rpartition(".")
        values = [value.strip() for value in values_text.split(",") if value.strip()]
        override = _normalise_keys({name: values})
        if table_name:
            table = merged_grid.get(table_name, {})
            if not isinstance(table, Mapping):
                raise UserError(
                    f"--set {assignment}: '{table_name}' is not a command; specify evict.{name}"
                )
            merged_grid[table_name] = _normalise_keys(table) | override
        else:
            tables = {
                key: _normalise_keys(value)
                for key, value in merged_grid.items()
                if isinstance(value, Mapping)
            }
            merged_grid |= override
            merged_grid |= {
                key: table | override for key, table in tables.items() if table.keys() & override
            }
    return merged_grid


def expand_grid(
    grid: Mapping[str, Any], mechanism_specs: Sequence[MechanismSpec]
) -> list[SweepCell]:
    """Return a cell for each combination of the values in `grid`.

    A top-level setting applies to every mechanism that accepts it. A setting in a mechanism's
    table applies only to that mechanism.

    Raises:
        UserError: If a table or setting is unknown or unused, if a value has the wrong type, or if
            the grid has no cells or more than `MAX_CELLS`.
    """
    mechanisms = {spec.sweep_table: spec for spec in mechanism_specs if spec.sweep_table}
    for name, value in grid.items():
        if isinstance(value, Mapping) and name not in mechanisms:
            raise create_unknown_name_error("table", name, mechanisms)
    common_axes = _parse_axes(
        {name: value for name, value in grid.items() if name not in mechanisms}
    )
    unused_names = set(common_axes)
    cells: list[SweepCell] = []
    for table_name, mechanism in mechanisms.items():
        table = grid.get(table_name, {})
        if not isinstance(table, Mapping):
            raise UserError(f"'{table_name}' must be a table of settings; specify [{table_name}]")
        table_axes = _parse_axes(table)
        axes = common_axes | table_axes
        if mechanism.choice_argument in axes:
            mechanism_cells, used_names = _create_cells(mechanism, axes, MAX_CELLS - len(cells))
            unused_names -= used_names
            _reject_unused_names(table_axes.keys() - used_names, [mechanism])
            cells += mechanism_cells
        elif table_axes:
            raise UserError(
                f"{table_name} has settings but no {mechanism.choice_argument}; specify one"
            )
    if not cells:
        flags = " or ".join(f"--{mechanism.choice_argument}" for mechanism in mechanisms.values())
        raise UserError(f"the grid has no cells; specify {flags}")
    _reject_unused_names(unused_names, list(mechanisms.values()))
    return cells


def _normalise_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the keys to field names: `pool-rows` to `pool_rows`, and `seeds` to `seed`."""
    return {
        "seed" if key == "seeds" else key.replace("-", "_"): value for key, value in table.items()
    }


def _parse_axes(table: Mapping[str, Any]) -> GridAxes:
    axes = {}
    for name, value in _normalise_keys(table).items():
        values = list(value) if isinstance(value, list | tuple | range) else [value]
        if not values:
            raise UserError(f"'{name}' has no value; specify one or remove the setting")
        # `at` is the only list-valued setting, so a flat list is a single value.
        axes[name] = [values] if name == "at" and not isinstance(values[0], list) else values
    return axes


def _create_cells(
    mechanism: MechanismSpec, axes: GridAxes, max_cell_count: int
) -> tuple[list[SweepCell], set[str]]:
    """Return up to `max_cell_count` cells of `mechanism`, and the names of the `axes` used."""
    setting_fields = _get_sweepable_fields(mechanism)
    registry = mechanism.get_registry()
    setting_axes = {
        name: [_convert_value(setting_fields[name], value) for value in values]
        for name, values in axes.items()
        if name in setting_fields
    }
    used_names = {mechanism.choice_argument, *setting_axes}
    cells: list[SweepCell] = []
    choices = mechanism.resolve_choices(",".join(map(str, axes[mechanism.choice_argument])))
    for choice_name, (spec, instance) in choices.items():
        parameter_axes = {
            name: axes[name]
            for name in registry.list_parameter_names(instance)
            if name in axes.keys() - setting_fields
        }
        used_names |= parameter_axes.keys()
        new_cell_count = prod(map(len, [*parameter_axes.values(), *setting_axes.values()]))
        if len(cells) + new_cell_count > max_cell_count:
            raise UserError(f"the grid has over {MAX_CELLS:,} cells; split it")
        for parameters, settings in product(
            _iterate_combinations(parameter_axes), _iterate_combinations(setting_axes)
        ):
            parameter_suffix = "".join(f":{name}={value}" for name, value in parameters.items())
            run_name = choice_name + parameter_suffix
            varying_settings = [
                f"{name}={value}" for name, value in settings.items() if len(setting_axes[name]) > 1
            ]
            cells.append(
                SweepCell(
                    mechanism=mechanism,
                    spec=spec + parameter_suffix,
                    options={**mechanism.sweep_defaults, **settings},
                    run_name=run_name,
                    label=" ".join([run_name, *varying_settings]),
                )
            )
    return cells, used_names


def _get_sweepable_fields(mechanism: MechanismSpec) -> dict[str, Field[Any]]:
    setting_fields = mechanism.get_setting_fields()
    return {
        name: field
        for name, field in setting_fields.items()
        if name not in ("out", "resume", "strict")
    }


def _convert_value(field: Field[Any], value: Any) -> Any:
    """Convert `value` to the type of the setting `field`."""
    value_type = list[int] if field.metadata["type"] is list else field.metadata["type"]
    raw_value = str(value) if isinstance(value, Path) else value
    try:
        return TypeAdapter(value_type).validate_python(raw_value)
    except ValidationError as error:
        raise UserError(f"{field.name}={value}: {error.errors()[0]['msg'].lower()}") from None


def _iterate_combinations(axes: GridAxes) -> Iterator[dict[str, Any]]:
    return (dict(zip(axes, values, strict=True)) for values in product(*axes.values()))


def _reject_unused_names(unused_names: set[str], mechanisms: Sequence[MechanismSpec]) -> None:
    """Raise a `UserError` for the alphabetically first of `unused_names`, if there is one."""
    if not unused_names:
        return
    unused_name = min(unused_names)
    for mechanism in mechanisms:
        if unused_name in _get_sweepable_fields(mechanism):
            raise UserError(
                f"no run of this sweep has '{unused_name}'; "
                f"specify a {mechanism.choice_argument} or remove the setting"
            )
    valid_names = dict.fromkeys(
        name
        for mechanism in mechanisms
        for name in (mechanism.choice_argument, *_get_sweepable_fields(mechanism))
    )
    raise create_unknown_name_error(
        "setting", unused_name, valid_names, ", or a parameter of the policies or methods"
    )
