"""The CSV, Markdown and LaTeX exports of a table."""

import math

from evals.report.tables.cells import FormattedInterval, FormattedNumber, PValue
from evals.report.tables.exports import create_csv_rows, format_latex, format_markdown
from evals.report.tables.table import IntervalColumn, Table


def test_csv_splits_intervals_and_escapes_text_that_resembles_a_formula():
    rows = [
        [FormattedInterval(-1, -2, 0, ".0f", reference=3), PValue(0.01), "-1 [-2, 0]"],
        [FormattedInterval(1, None, None, ".0f"), None, FormattedNumber(-math.inf)],
    ]
    table = Table("", [IntervalColumn("delta"), "p", "other"], rows)
    assert create_csv_rows(table) == [
        ("delta", "delta low", "delta high", "p", "other"),
        ("-1", "-2", "0", "0.0100", "'-1 [-2, 0]"),
        ("1", "", "", "", "'-inf"),
    ]


def test_each_format_escapes_only_its_metacharacters():
    row = ["[a]_b|$", FormattedInterval(-0.5, -0.7, 0.1, "+.1f"), None]
    table = Table("T", ["run", IntervalColumn("delta"), "p"], [row], text_column_count=1)
    assert create_csv_rows(table)[1] == ("[a]_b|$", "-0.5", "-0.7", "+0.1", "")
    assert r"| \[a\]\_b\|\$ | -0.5 \[-0.7, +0.1\] | - |" in format_markdown(table)
    latex = format_latex(table)
    assert r"{[}a{]}\_b\textbar{}\$ & " in latex
    assert "{lrr}" in latex
