"""Reader for Excel workbooks. Each cell is converted to the text that Excel displays."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal, localcontext
from pathlib import Path
from typing import Any

from evals.errors import UserError
from evals.facts.rows import (
    MISSING_HEADER_MESSAGE,
    SourceRow,
    UnreadableCell,
    parse_rows_with_header,
)
from evals.storage.text_files import validate_file_size

_SUPPORTED_NUMBER_FORMAT = re.compile(r"(?P<integer>[#,]*0+)(?:\.(?P<decimals>0+))?(?P<percent>%?)")
"""Matches the number formats that fully determine the displayed text."""
_TEXT_NOT_STORED_MESSAGE = (
    "whose displayed text the file does not store; format the cell as Text, and re-enter it"
)


def read_workbook_rows(path: Path, notes: list[str]) -> Iterator[SourceRow]:
    """Read the rows of the only visible worksheet that has a header.

    The worksheet's title and header row are appended to `notes`.

    Raises:
        UserError: If the file is invalid, or unless exactly one visible worksheet has a header.
    """
    value_workbook = _load_workbook(path, data_only=True)
    formula_workbook = _load_workbook(path, data_only=False)
    records_by_title = {}
    for worksheet in value_workbook.worksheets:
        if worksheet.sheet_state != "visible":
            continue
        records = _read_records(worksheet, formula_workbook[worksheet.title])
        for index, (_, cells) in enumerate(records):
            if _is_header(cells):
                records_by_title[worksheet.title] = records[index:]
                break
    if not records_by_title:
        raise UserError(MISSING_HEADER_MESSAGE)
    if len(records_by_title) > 1:
        raise UserError(
            f"the worksheets {', '.join(map(repr, records_by_title))} all contain facts; merge "
            "them into one with a role column, or hide all but one"
        )
    [(title, records)] = records_by_title.items()
    header_location, _ = records[0]
    notes.append(f"The header is {header_location} of the worksheet '{title}'.")
    return parse_rows_with_header(iter(records), "name its column")


def _is_header(cells: list[str]) -> bool:
    names = {cell.strip().lower() for cell in cells}
    return bool(names & {"answer", "answers"} and names & {"prompt", "question"})


def _load_workbook(path: Path, data_only: bool) -> Any:
    """Load a workbook with the cached results of formulas if `data_only`, else the formulas."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            # Loaded cells use about ten times the size of their XML.
            validate_file_size(path, 10 * sum(member.file_size for member in archive.infolist()))
        # openpyxl warns about the styles and extensions that it drops.
        with warnings.catch_warnings(action="ignore"):
            return openpyxl.load_workbook(path, data_only=data_only, keep_links=False)
    except UserError:
        raise
    except Exception as error:  # openpyxl propagates the exceptions of its parsers.
        raise UserError(
            f"not a readable workbook ({error}); save it as .xlsx without a password"
        ) from None


def _read_records(value_worksheet: Any, formula_worksheet: Any) -> list[tuple[str, list[str]]]:
    """Return the location and cell texts of each non-empty row."""
    # Visit only stored cells: a single styled cell can extend a worksheet to a million rows.
    texts_by_coordinate = {
        coordinate: text
        for coordinate, cell in value_worksheet._cells.items()
        if (text := _format_cell(cell, formula_worksheet._cells.get(coordinate)))
    }
    for merged_range in value_worksheet.merged_cells.ranges:
        if merged_text := texts_by_coordinate.get((merged_range.min_row, merged_range.min_col)):
            texts_by_coordinate |= dict.fromkeys(merged_range.left, merged_text)
    cells_by_row: dict[int, list[str]] = {}
    for (row_number, column_number), text in sorted(texts_by_coordinate.items()):
        cells = cells_by_row.setdefault(row_number, [])
        cells.extend([""] * (column_number - 1 - len(cells)))
        cells.append(text)
    return [(f"row {row_number}", cells) for row_number, cells in cells_by_row.items()]


def _format_cell(cell: Any, formula_cell: Any) -> str:
    """Return the displayed text of `cell`, or an `UnreadableCell` if it cannot be recovered."""
    value = cell.value
    if value is None:
        if formula_cell is not None and formula_cell.data_type == "f" and cell.data_type == "n":
            return UnreadableCell("a formula with no result; open and save the file to compute it")
        return ""
    if cell.data_type == "e":
        return UnreadableCell(f"the error {value}; correct its formula")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, str):
        from openpyxl.utils.escape import unescape

        return re.sub(r"\r\n?", "\n", unescape(value))
    if cell.is_date:
        return UnreadableCell(f"a date or a time, {_TEXT_NOT_STORED_MESSAGE}")
    return _format_number(value, cell.number_format)


def _format_number(value: float, number_format: str) -> str:
    """Apply an Excel `number_format` to `value`, at Excel's precision of 15 digits."""
    number = Decimal(f"{value:.15g}")
    if number_format in ("General", "@"):
        return f"{number:f}"
    format_match = _SUPPORTED_NUMBER_FORMAT.fullmatch(number_format)
    if not format_match:
        return UnreadableCell(f"a number in the format {number_format}, {_TEXT_NOT_STORED_MESSAGE}")
    if format_match["percent"]:
        number = number.scaleb(2)
    decimal_count = len(format_match["decimals"] or "")
    min_width = format_match["integer"].count("0")
    if number < 0:
        min_width += len("-")
    if decimal_count:
        min_width += len(".") + decimal_count
    separator = "," if "," in number_format else ""
    with localcontext(rounding=ROUND_HALF_UP):
        return f"{number:0{min_width}{separator}.{decimal_count}f}{format_match['percent']}"
