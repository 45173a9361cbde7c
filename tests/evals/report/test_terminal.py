"""The terminal rendering of tables and notes."""

import random
import re

import pytest

from evals.report.tables.table import Table
from evals.report.terminal import TerminalReport, format_table

HEADER_RULE = re.compile(r"^-{10,}$", re.MULTILINE)


@pytest.mark.parametrize("seed", range(20))
def test_table_keeps_every_character_and_never_wraps_a_number(seed):
    rng = random.Random(seed)
    words = ["[bold]", "[/]", ":smile:", "\\[a]", "東京", "x" * 60, "age:noise=0.5"]
    numeric_count = rng.randrange(1, 7)
    rows = [
        [
            " ".join(rng.choices(words, k=rng.randrange(1, 6))),
            *(f"{rng.random():.3f} [0.001, 0.999]" for _ in range(numeric_count)),
        ]
        for _ in range(3)
    ]
    text = format_table(Table("", ["run", *["AUC"] * numeric_count], rows, 1))
    body = HEADER_RULE.split(text)[1]
    assert sorted(body.split()) == sorted(" ".join(map(" ".join, rows)).split())
    assert all(cell in body for row in rows for cell in row[1:])


def test_long_text_cells_wrap_to_the_line_width():
    text = format_table(Table("", ["text", "p"], [["word " * 50, "0.5 [0.1, 0.9]"]], 1))
    assert max(map(len, text.splitlines())) <= 100 and text.count("word") == 50


def test_omitted_notes_are_counted_and_verbose_prints_them():
    report = TerminalReport(finding="F.", table=None, notes=list("abcdefg"), verbose_notes=["h"])
    assert report.format_text().endswith("- d\n- e\n- --verbose prints 2 more notes.")
    assert report.format_text(verbose=True) == "F.\n\n- " + "\n- ".join("abcdefgh")
