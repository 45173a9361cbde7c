"""Export of tables as CSV, Markdown and LaTeX, with user-supplied text escaped in each format."""

import csv
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from evals.report.tables.cells import (
    FormattedInterval,
    FormattedNumber,
    PValue,
    RelativeChange,
    TableCell,
    convert_estimate,
    format_cell,
    is_empty_cell,
)
from evals.report.tables.table import Column, Table
from evals.runs.records import Estimate

_LATEX_ESCAPES = {
    **{char: "\\" + char for char in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"},
    # At the start of a row, LaTeX would parse these as arguments of the preceding `\\`.
    **{"[": "{[}", "]": "{]}", "*": "{*}"},
}


def write_tables(tables: Iterable[Table], output_directory: Path) -> None:
    """Create `output_directory`, and write each table to it as `NN-TITLE.{csv,md,tex}`."""
    output_directory.mkdir()
    for table_number, table in enumerate(tables, 1):
        slug = re.sub(r"[^a-z0-9]+", "-", table.title.lower())[:50].strip("-")
        path = output_directory / f"{table_number:02}-{slug}"
        # Spreadsheet applications need the byte order mark to detect UTF-8.
        with path.with_suffix(".csv").open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file).writerows(create_csv_rows(table))
        path.with_suffix(".md").write_text(format_markdown(table), encoding="utf-8")
        path.with_suffix(".tex").write_text(format_latex(table), encoding="utf-8")


def create_csv_rows(table: Table) -> list[Sequence[str]]:
    """Return the header and rows, with interval bounds in separate columns and formulas escaped."""
    columns: list[Sequence[str]] = []
    for index, column in enumerate(table.columns):
        cells = table.get_cells(column)
        if index < table.text_column_count:
            columns.append(list(map(_escape_formula, [column.heading, *map(format_cell, cells)])))
        else:
            columns += _export_numeric_column(column, cells)
    return list(zip(*columns, strict=True))


def _export_numeric_column(column: Column, cells: Sequence[TableCell]) -> list[list[str]]:
    """Return one CSV column or, if any of `cells` has bounds, the value, low and high columns."""
    cells = [convert_estimate(cell) if isinstance(cell, Estimate) else cell for cell in cells]
    triples = list(map(_split_interval, cells))
    if all(is_empty_cell(low) for _, low, _ in triples):
        return [[_escape_formula(column.heading), *map(_export_number, cells)]]
    return [
        [
            _escape_formula(column.name + suffix),
            *(_export_number(triple[index]) for triple in triples),
        ]
        for index, suffix in enumerate(("", " low", " high"))
    ]


def _split_interval(cell: TableCell) -> tuple[TableCell, TableCell, TableCell]:
    """Return the value and bounds of `cell`. All three are None unless it is a finite number."""
    if not _is_finite_number(cell):
        return None, None, None
    if not isinstance(cell, FormattedInterval):
        return cell, None, None
    format_spec = cell.format_spec
    return (
        FormattedNumber(cell.value, format_spec),
        FormattedNumber(cell.low, format_spec),
        FormattedNumber(cell.high, format_spec),
    )


def _export_number(cell: TableCell) -> str:
    if is_empty_cell(cell):
        return ""
    text = format_cell(cell.to_number() if isinstance(cell, PValue) else cell)
    return text if _is_finite_number(cell) else _escape_formula(text)


def _is_finite_number(cell: TableCell) -> bool:
    match cell:
        case FormattedInterval():
            return all(math.isfinite(value or 0) for value in (cell.value, cell.low, cell.high))
        case FormattedNumber() | PValue() | RelativeChange():
            return cell.value is not None and math.isfinite(cell.value)
        case int() | float():
            return math.isfinite(cell)
    return False


def format_markdown(table: Table) -> str:
    """Return the title, pipe table and caption of `table`, with numeric columns right-aligned."""
    header, *body = (
        [_escape_markdown(cell) for cell in row] for row in (table.header, *table.format_rows())
    )
    delimiter_row = [
        "---" if index < table.text_column_count else "--:" for index in range(len(header))
    ]
    blocks = [
        f"**{_escape_markdown(table.title)}**",
        "\n".join(f"| {' | '.join(row)} |" for row in (header, delimiter_row, *body)),
        _escape_markdown(table.caption),
    ]
    return "\n\n".join(block for block in blocks if block) + "\n"


def format_latex(table: Table) -> str:
    """Return `table` as a LaTeX `table` environment, which requires the booktabs package."""
    header, *body = (
        " & ".join(map(_escape_latex, row)) + r" \\" for row in (table.header, *table.format_rows())
    )
    column_spec = ("l" * table.text_column_count).ljust(len(table.header), "r")
    caption = _escape_latex(f"{table.title}. {table.caption}")
    lines = [
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{caption}}}",
        rf"\begin{{tabular}}{{{column_spec}}}",
        r"\toprule",
        header,
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _escape_markdown(text: str) -> str:
    """Collapse the whitespace of `text`, and escape its Markdown metacharacters."""
    return re.sub(r"([\\`*_\[\]<>|$&~#])", r"\\\1", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    """Collapse the whitespace of `text`, and escape its LaTeX metacharacters."""
    return " ".join(text.split()).translate(str.maketrans(_LATEX_ESCAPES))


def _escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
