"""The display text of each cell type."""

import pytest

from evals.report.tables.cells import (
    CompositeCell,
    FormattedInterval,
    FormattedNumber,
    PValue,
    Rate,
    RelativeChange,
    format_cell,
)
from evals.runs.records import Estimate


@pytest.mark.parametrize(
    ("cell", "expected_text"),
    [
        (None, "-"),
        (True, "yes"),
        (1234.5678, "1234.57"),
        (FormattedNumber(1234, ","), "1,234"),
        (FormattedInterval(0.5, None, None), "0.500"),
        (FormattedInterval(0.5, 0.25, 0.75, ".2f", reference=0.1), "0.50 [0.25, 0.75] (0.10)"),
        (Estimate(value=12.2, low=11, high=13), "12 [11, 13]"),
        (PValue(0.01), "0.0100 *"),
        (PValue(0.5), "0.5000  "),
        (RelativeChange(0.106), "+10.6%"),
        (Rate.create_from_flags([True, False]), "1 of 2 [9, 91%]"),
        (CompositeCell("{} to {}", [FormattedNumber(1, ".1f"), 2]), "1.0 to 2"),
    ],
)
def test_cell_is_formatted_by_its_type(cell, expected_text):
    assert format_cell(cell) == expected_text
