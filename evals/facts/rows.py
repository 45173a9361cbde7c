"""Parsers for CSV, JSON and JSON lines. Numbers are kept as text, so 007 does not become 7."""

import ast
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from evals.errors import UserError
from evals.storage.text_files import read_text

MAX_CELL_LENGTH = 10**6
"""The maximum number of characters in a cell."""
MISSING_HEADER_MESSAGE = "found no header; add a row of column names, such as prompt,answer"

_HEADER_LINE = re.compile(r"^(?:.*[,;\t|])?[\" ]*answers?[\" ]*(?:[,;\t|].*)?$", re.I | re.M)
_NON_WHITESPACE = re.compile(r"\S")


class JsonNumber(str):
    """The source text of an unquoted JSON number."""


class UnreadableCell(str):
    """A description of a cell whose text cannot be recovered, with the fix.

    It causes an error only if the cell's column is used.
    """


class SourceRow(NamedTuple):
    """One row of an input file, before validation."""

    source_location: str
    """The position in the file, such as "line 3", for error messages."""
    cells: dict[str, Any]
    """The values by column name."""
    layout: str = ""
    """The published layout of the row, if any. See `FactSet.layout`."""


def filter_alphanumeric_answers(answers: Iterable[str]) -> list[str]:
    """Drop answers without a letter or digit. Published files contain a few, such as "."."""
    return [answer for answer in answers if any(map(str.isalnum, answer))]


def parse_csv_rows(text: str, notes: list[str]) -> Iterator[SourceRow]:
    """Parse the rows below the header, which is the first line with an `answer` cell.

    The detected header line and delimiter are appended to `notes`.
    """
    header_match = _HEADER_LINE.search(text)
    if header_match is None or not re.search(r"[,;\t|]", header_match[0]):
        raise UserError(MISSING_HEADER_MESSAGE)
    delimiter = csv.Sniffer().sniff(header_match[0], ",;\t|").delimiter
    header_line = text.count("\n", 0, header_match.start()) + 1
    notes.append(f"The header is line {header_line}, and {delimiter!r} is the delimiter.")
    records = _parse_csv_records(text[header_match.start() :], delimiter, header_line)
    suggestion = f"name its column, or quote text that contains '{delimiter}'"
    return parse_rows_with_header(records, suggestion)


def parse_rows_with_header(
    records: Iterator[tuple[str, list[str]]], suggestion: str
) -> Iterator[SourceRow]:
    """Yield the data rows of a table, skipping blank rows and repeated headers.

    Args:
        records: The source location and the cells of each row. The first row is the header.
        suggestion: The fix to show in the error for a non-empty cell in an unnamed column.
    """
    header_location, header_cells = next(records)
    columns = [cell.strip().lower() for cell in header_cells]
    for column in filter(None, columns):
        if columns.count(column) > 1:
            raise UserError(f"{header_location}: two columns are named '{column}'; rename one")
    for source_location, cells in records:
        if [cell.strip().lower() for cell in cells] == columns:
            continue
        # pandas writes its index as an unnamed first column.
        has_index_cell = not columns[0] and "".join(cells[:1]).strip().isdigit()
        unnamed_cells = (
            cell for column, cell in zip_longest(columns, cells, fillvalue="") if not column
        )
        if any(map(str.strip, islice(unnamed_cells, 1 if has_index_cell else 0, None))):
            raise UserError(f"{source_location}: a cell has no header; {suggestion}")
        row: dict[str, Any] = dict(zip(columns, cells, strict=False))
        for column in row.keys() & {"answer", "answers"}:
            row[column] = _split_answers(row[column])
        if any(cell.strip() for cell in cells):
            yield SourceRow(source_location, row)


def _parse_csv_records(
    text: str, delimiter: str, first_line: int
) -> Iterator[tuple[str, list[str]]]:
    """Yield the location and cells of each record. `text` starts at line `first_line`."""
    # Remove spaces after a closing quote. Any other character there is ambiguous, and an error.
    separator = re.escape(delimiter)
    padded_quoted_cell = rf'((?:^|{separator}) *"(?:[^"]|"")*+") *(?={separator}|$)'
    text = re.sub(padded_quoted_cell, r"\1", text, flags=re.M)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = first_line
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    try:
        for cells in reader:
            yield f"line {line_number}", cells
            line_number = first_line + reader.line_num
    except csv.Error as error:
        raise UserError(
            f"line {line_number}: a quote does not close at the end of its cell ({error}); close "
            "it, or quote the entire cell and double the inner quotes"
        ) from None


def _split_answers(cell: str) -> list[str]:
    """Split answers that are separated by "|", or written as a JSON or Python list of strings."""
    if isinstance(cell, UnreadableCell):
        return [cell]
    if re.fullmatch(r"""\s*\[\s*["'].*["']\s*\]\s*""", cell):
        with suppress(ValueError, SyntaxError):
            return list(map(str, ast.literal_eval(cell.strip())))
    return cell.split("|")


def parse_json_values(text: str, first_line: int = 1) -> Iterator[tuple[str, Any]]:
    """Yield the location and value of each top-level JSON value. `text` starts at `first_line`."""
    decoder = json.JSONDecoder(
        parse_int=JsonNumber, parse_float=JsonNumber, parse_constant=_parse_json_constant
    )
    line_number = first_line
    start = 0
    end = 0
    while next_character := _NON_WHITESPACE.search(text, end):
        line_number += text.count("\n", start, next_character.start())
        start = next_character.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UserError(
                f"line {first_line - 1 + error.lineno}, column {error.colno}: not valid JSON "
                f"({error.msg}); correct the syntax"
            ) from None
        yield f"line {line_number}", value


def read_json_items(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the location and value of each item of a JSON list or each line of JSON lines."""
    text = read_text(path)
    try:
        for source_location, value in parse_json_values(text):
            if isinstance(value, list):
                yield from ((f"item {number}", item) for number, item in enumerate(value, 1))
            else:
                yield source_location, value
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _parse_json_constant(name: str) -> str | None:
    """Map NaN, which pandas writes for an empty cell, to None. Keep infinities as text."""
    return None if name == "NaN" else name
