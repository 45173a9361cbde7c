"""The table model. Cells hold values, which only a renderer converts to text."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal, Self, override

from pydantic import BaseModel, Field

from evals.report.tables.cells import TableCell, TableRow, format_cell, is_empty_cell
from evals.report.tables.formatting import format_key

type TableDepth = Literal["summary", "detail", "probes"]


@dataclass(frozen=True)
class Column:
    """A table column. Its heading is its `name`."""

    name: str
    key: str = ""
    """The identifier by which code selects the column. `Table` defaults it to the column index."""

    @property
    def heading(self) -> str:
        return self.name


class IntervalColumn(Column):
    """A column whose heading states the confidence level of its intervals."""

    @property
    @override
    def heading(self) -> str:
        return f"{self.name} [95%]"


class Table(BaseModel):
    """Rows of cells by column key. JSON holds `title`, `rows`, `caption` and `depth`."""

    title: str
    rows: list[TableRow]
    caption: str
    depth: TableDepth
    """The terminal prefers a "summary" table, and the page collapses a "probes" table."""
    columns: list[Column] = Field(exclude=True)
    text_column_count: int = Field(exclude=True)
    """The number of leading columns that hold text. The remaining columns hold numbers."""

    def __init__(
        self,
        title: str,
        header: Sequence[str | Column] | None = None,
        rows: Sequence[Sequence[TableCell] | Mapping[str, TableCell]] = (),
        text_column_count: int = 0,
        caption: str = "",
        *,
        depth: TableDepth = "detail",
    ) -> None:
        """Create a table from `rows`: sequences in the order of `header`, or mappings by key.

        Without `header`, the columns and `text_column_count` are inferred from the mappings, and
        empty columns are not rendered.
        """
        columns = [_create_column(entry, index) for index, entry in enumerate(header or ())]
        keys = [column.key for column in columns]
        keyed_rows = [
            dict(row) if isinstance(row, Mapping) else dict(zip(keys, row, strict=True))
            for row in rows
        ]
        if header is None:
            columns, text_column_count = _infer_columns(keyed_rows)
        super().__init__(
            title=title,
            rows=keyed_rows,
            caption=caption,
            depth=depth,
            columns=columns,
            text_column_count=text_column_count,
        )

    @property
    def header(self) -> list[str]:
        return [column.heading for column in self.columns]

    def get_cells(self, column: Column) -> list[TableCell]:
        return [row.get(column.key) for row in self.rows]

    def format_rows(self) -> list[list[str]]:
        return [[format_cell(row.get(column.key)) for column in self.columns] for row in self.rows]

    def drop_columns(self, keys: Collection[str]) -> Self:
        """Return a copy that does not render the columns in `keys`. `rows` is unchanged."""
        columns, text_column_count = _remove_columns(self.columns, self.text_column_count, keys)
        return self.model_copy(update={"columns": columns, "text_column_count": text_column_count})

    def drop_empty_columns(self) -> Self:
        return self.drop_columns(_find_empty_keys(self.columns, self.rows))

    def limit_rows(self, max_rows: int) -> Self:
        """Return the first `max_rows` rows, with a caption that counts any omitted ones."""
        if len(self.rows) <= max_rows:
            return self
        caption = f"{self.caption} --verbose prints {len(self.rows) - max_rows} more."
        return self.model_copy(update={"rows": self.rows[:max_rows], "caption": caption.strip()})


def _create_column(entry: str | Column, index: int) -> Column:
    column = Column(entry) if isinstance(entry, str) else entry
    return column if column.key else replace(column, key=str(index))


def _infer_columns(rows: Sequence[TableRow]) -> tuple[list[Column], int]:
    """Return the non-empty columns of `rows` and the number of leading text columns."""
    keys = dict.fromkeys(key for row in rows for key in row)
    columns = [Column(format_key(key), key) for key in keys]
    text_keys = takewhile(lambda key: any(isinstance(row.get(key), str) for row in rows), keys)
    return _remove_columns(columns, len(list(text_keys)), _find_empty_keys(columns, rows))


def _find_empty_keys(columns: Sequence[Column], rows: Sequence[TableRow]) -> set[str]:
    return {
        column.key for column in columns if all(is_empty_cell(row.get(column.key)) for row in rows)
    }


def _remove_columns(
    columns: Sequence[Column], text_column_count: int, keys: Collection[str]
) -> tuple[list[Column], int]:
    """Return the columns whose key is not in `keys`, and how many of them hold text."""
    return (
        [column for column in columns if column.key not in keys],
        sum(column.key not in keys for column in columns[:text_column_count]),
    )
