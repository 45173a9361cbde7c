"""The text that a command prints: its finding, one table, notes and output paths."""

import io
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import rich.table
from rich.align import Align
from rich.box import Box
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from evals.report.tables.table import Table

LINE_WIDTH = 100
MAX_NOTES = 6
"""The number of notes that are printed without `--verbose`."""

_UNLIMITED_WIDTH = 10_000
# ASCII only, because a redirected stdout may not be able to encode box-drawing characters.
_HEADER_RULE = Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)


@dataclass(frozen=True, kw_only=True)
class TerminalReport:
    """The content of a command's output. The `verbose_*` fields require `--verbose`."""

    finding: str
    table: Table | None
    notes: Sequence[str] = ()
    """In descending order of importance."""
    verbose_tables: Sequence[Table] = ()
    verbose_notes: Sequence[str] = ()
    paths: Sequence[str] = ()
    """Labelled output paths. They are never wrapped, so that they can be copied."""

    def format_text(self, verbose: bool = False) -> str:
        """Return the default output or, if `verbose`, the output with all tables and notes."""
        tables = [format_table(self.table)] if self.table and self.table.rows else []
        notes = list(self.notes)
        if verbose:
            tables += [
                format_table(table, wrap=False)
                for table in self.verbose_tables
                if table.rows and table != self.table
            ]
            notes += self.verbose_notes
        elif len(notes) > MAX_NOTES:
            omitted_count = len(notes) - MAX_NOTES + 1
            notes[MAX_NOTES - 1 :] = [f"--verbose prints {omitted_count} more notes."]
        blocks = [
            _wrap_text(self.finding),
            *tables,
            "\n".join(_wrap_text(note, prefix="- ") for note in notes),
            "\n".join(self.paths),
        ]
        return "\n\n".join(block for block in blocks if block)


def format_table(table: Table, wrap: bool = True) -> str:
    """Return the title, cells and caption of `table` as plain text.

    Cells are never parsed as markup or truncated. If `wrap`, text cells wrap to fit `LINE_WIDTH`,
    unless the numeric cells and the longest words alone exceed it.
    """
    rich_table = rich.table.Table(
        box=_HEADER_RULE, show_edge=False, pad_edge=False, collapse_padding=True
    )
    rows = table.format_rows()
    for index, heading in enumerate(table.header):
        cells = [row[index] for row in rows]
        is_numeric = index >= table.text_column_count
        unbreakable_texts = cells if is_numeric else " ".join(cells).split()
        rich_table.add_column(
            Text(heading),
            justify="right" if is_numeric else "left",
            min_width=max(map(cell_len, [*heading.split(), *unbreakable_texts]), default=0),
            overflow="fold",
        )
    for row in rows:
        # A right-justified column would strip the spaces that align a p-value without an asterisk.
        numeric_cells = (
            Align.right(Text(cell, justify="left")) for cell in row[table.text_column_count :]
        )
        rich_table.add_row(*map(Text, row[: table.text_column_count]), *numeric_cells)

    output = io.StringIO()
    console = Console(file=output, width=_UNLIMITED_WIDTH, color_system=None, force_jupyter=False)
    measurement = console.measure(rich_table)
    if wrap and measurement.minimum <= LINE_WIDTH < measurement.maximum:
        console.width = LINE_WIDTH
        for column in rich_table.columns[table.text_column_count :]:
            column.width = column.min_width  # Only its heading wraps.
    console.print(rich_table, crop=False)
    lines = [table.title, *output.getvalue().splitlines(), _wrap_text(table.caption)]
    return "\n".join(line.rstrip() for line in lines if line)


def _wrap_text(text: str, prefix: str = "") -> str:
    return textwrap.fill(
        text,
        LINE_WIDTH,
        initial_indent=prefix,
        subsequent_indent=" " * len(prefix),
        break_long_words=False,
        break_on_hyphens=False,
    )
