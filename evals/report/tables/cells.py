"""The typed values of table cells, and their conversion to text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pydantic import BaseModel

from evals.report.tables.formatting import (
    MISSING_VALUE_TEXT,
    format_change,
    format_estimate,
    format_number,
)
from evals.runs.records import Estimate
from evals.statistics import inference

type StoredCell = str | float | Rate | Estimate | Sequence[float] | None
"""The cell types of a table that is stored as JSON. Each has a default format."""
type TableCell = (
    StoredCell | FormattedNumber | FormattedInterval | PValue | RelativeChange | CompositeCell
)
type TableRow = dict[str, Any]
"""`TableCell` values by column key."""


class Rate(BaseModel):
    """The proportion `count / of`, with its 95% Wilson interval. It has no value if `of` is 0."""

    count: int
    of: int
    value: float | None = None
    low: float | None = None
    high: float | None = None

    @classmethod
    def create_from_flags(cls, flags: Iterable[object]) -> Rate:
        """Return the proportion of `flags` that are truthy."""
        outcomes = list(map(bool, flags))
        if not outcomes:
            return cls(count=0, of=0)
        count = sum(outcomes)
        total = len(outcomes)
        low, high = inference.compute_wilson_interval(count, total)
        return cls(count=count, of=total, value=count / total, low=low, high=high)


@dataclass(frozen=True)
class FormattedNumber:
    """A number with its format specification."""

    value: float | None
    format_spec: str = ".3f"


@dataclass(frozen=True)
class FormattedInterval:
    """A value with its 95% confidence interval, if it has one."""

    value: float
    low: float | None
    high: float | None
    format_spec: str = ".3f"
    reference: float | None = None
    """A value for comparison, rendered in parentheses."""

    @classmethod
    def from_estimate(cls, estimate: Estimate | None, format_spec: str = ".3f") -> Self | None:
        if estimate is None:
            return None
        return cls(estimate.value, estimate.low, estimate.high, format_spec)


@dataclass(frozen=True)
class PValue:
    """An adjusted p-value, rendered with an asterisk if it is significant."""

    value: float

    def to_number(self) -> FormattedNumber:
        return FormattedNumber(self.value, ".4f")


@dataclass(frozen=True)
class RelativeChange:
    """A relative change, rendered by `format_change`: 0.1 is "+10.0%"."""

    value: float | None


@dataclass(frozen=True)
class CompositeCell:
    """Several values in one cell. `template` has one `{}` placeholder for each of `values`."""

    template: str
    values: Sequence[TableCell]


def format_cell(cell: TableCell) -> str:
    """Return the display text of `cell`."""
    match cell:
        case None | Rate(value=None):
            return MISSING_VALUE_TEXT
        case FormattedNumber(value, format_spec):
            return format_number(value, format_spec)
        case FormattedInterval(value, low, high, format_spec, reference):
            suffix = "" if reference is None else f" ({format_number(reference, format_spec)})"
            return format_estimate(value, low, high, format_spec) + suffix
        case PValue(value):
            return format_cell(cell.to_number()) + (" *" if value < inference.ALPHA else "  ")
        case RelativeChange(value):
            return format_change(value)
        case CompositeCell(template, values):
            return template.format(*map(format_cell, values))
        case Rate(count=count, of=total, low=float(low), high=float(high)):
            return f"{count} of {total} [{100 * low:.0f}, {high:.0%}]"
        case Estimate():
            return format_cell(convert_estimate(cell))
        case bool():
            return "yes" if cell else "no"
        case float():
            return f"{cell:.6g}" if abs(cell) >= 100 else f"{cell:.4g}"
        case list():
            return " ".join(map(format_cell, cell))
    return str(cell)


def convert_estimate(estimate: Estimate) -> FormattedInterval:
    """Return `estimate` with the default format for its magnitude."""
    format_spec = ".4f" if abs(estimate.value) < 10 else ".0f"
    return FormattedInterval(estimate.value, estimate.low, estimate.high, format_spec)


def is_empty_cell(cell: TableCell) -> bool:
    """Return whether `cell` holds no value. Zero is a value."""
    match cell:
        case (
            None
            | ""
            | []
            | FormattedNumber(value=None)
            | RelativeChange(value=None)
            | Rate(value=None)
        ):
            return True
    return False
