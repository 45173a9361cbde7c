"""The summary sentences and the main table that `limits` prints."""

from collections.abc import Mapping, Sequence

from evals.report.tables.cells import CompositeCell, TableCell, TableRow, format_cell
from evals.report.tables.formatting import format_key
from evals.report.tables.table import Table
from unlearning.theory.results import BoundStatus

_VALUE_COLUMNS = {
    "gaps": "least_epsilon",
    "margin": "margin",
    "rotation": "most_sine",
    "fano": "least_error",
    "gaussian": "epsilon",
}
"""The key of the column that contains the bound's value, by table name."""


def describe_bounds(tables: Mapping[str, Table]) -> str:
    """Return one sentence for the deletion gaps and one for the other bounds in `tables`."""
    sentences = []
    if gap_table := tables.get("gaps"):
        positive_gap_count = sum(row["gap"] > 0 for row in gap_table.rows)
        sentences.append(
            "The deletion gap rules out exact forget-only unlearning for "
            f"{positive_gap_count} of {len(gap_table.rows)} learners."
        )
    bound_tables = {name: table for name, table in tables.items() if name != "gaps"}
    rows = [row for table in bound_tables.values() for row in table.rows]
    if len(rows) == 1:
        [(name, table)] = bound_tables.items()
        column_key = _VALUE_COLUMNS[name]
        status = "informative" if _count_informative_bounds(rows) else "vacuous"
        sentences.append(
            f"{table.title}: {format_key(column_key)} is {format_cell(rows[0][column_key])}, "
            f"and the bound is {status}."
        )
    elif rows:
        sentences.append(
            f"{'The other' if gap_table else 'The'} bounds are informative in "
            f"{_count_informative_bounds(rows)} of {len(rows)} cases."
        )
    return " ".join(sentences)


def create_overview_table(tables: Mapping[str, Table]) -> Table:
    """Return the gap table for the papers' examples, a single table as is, or a row per table."""
    if "memorisation" in tables:
        return tables["gaps"]
    if len(tables) == 1:
        return next(iter(tables.values()))
    rows: list[list[TableCell]] = [
        [
            table.title,
            format_key(_VALUE_COLUMNS[name]),
            _format_range([row[_VALUE_COLUMNS[name]] for row in table.rows]),
            CompositeCell("{} of {}", [_count_informative_bounds(table.rows), len(table.rows)]),
        ]
        for name, table in tables.items()
    ]
    caption = "--verbose prints every case."
    return Table("Bounds", ["bound", "quantity", "values", "informative"], rows, 2, caption)


def _count_informative_bounds(rows: Sequence[TableRow]) -> int:
    return sum(row["bound"] == BoundStatus.INFORMATIVE for row in rows)


def _format_range(values: Sequence[float]) -> str:
    """Return "min to max", or one number if both format identically."""
    return " to ".join(dict.fromkeys(map(format_cell, (min(values), max(values)))))
