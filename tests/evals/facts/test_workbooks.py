"""Reading of facts from Excel workbooks."""

import datetime

import openpyxl
import pytest

from evals import UserError, load_facts

HEADER = ["prompt", "answer"]


def write_workbook(directory, rows, modify_worksheet=None):
    """Write `rows` to facts.xlsx in `directory`, and return its path."""
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    if modify_worksheet:
        modify_worksheet(workbook.active)
    path = directory / "facts.xlsx"
    workbook.save(path)
    return path


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        ("007", "General", "007"),
        (7, "000", "007"),
        (1.5, "0.00", "1.50"),
        (1990.0, "General", "1990"),
        (0.1 + 0.2, "General", "0.3"),
        (2.5, "0", "3"),
        (-1234567, "#,##0", "-1,234,567"),
        (0.125, "0.0%", "12.5%"),
        (True, "General", "TRUE"),
        ("NA", "@", "NA"),
        ("two_x000D_\nlines_x000D_", "General", "two\nlines"),
    ],
)
def test_cell_is_read_as_displayed_text(tmp_path, value, number_format, expected):
    def set_number_format(worksheet):
        worksheet["B2"].number_format = number_format

    path = write_workbook(tmp_path, [HEADER, ["It is", value]], set_number_format)
    assert load_facts(path).facts[0].answers == (expected,)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (datetime.date(2018, 5, 18), "a date"),
        ("#N/A", "the error #N/A"),
        ("=1+1", "a formula with no result"),
    ],
)
def test_unreadable_cell_is_rejected_only_in_a_used_column(tmp_path, value, cause):
    with pytest.raises(UserError, match=f"facts.xlsx: row 2: 'answer' contains {cause}"):
        load_facts(write_workbook(tmp_path, [HEADER, ["It is", value]]))
    assert load_facts(write_workbook(tmp_path, [[*HEADER, "added"], ["It is", "so", value]])).facts


def test_merged_cell_applies_to_all_rows_and_only_one_worksheet_may_have_facts(tmp_path):
    def apply_layout(worksheet):
        worksheet.merge_cells("D4:D5")
        worksheet.parent.create_sheet("Notes").append(["answer", "what follows the prompt"])
        worksheet["Z900000"].number_format = "0"

    rows = [["My facts"], [], [None, "Prompt ", "ANSWER", "Role"], [None, "A is", "x", "Retain"]]
    path = write_workbook(tmp_path, [*rows, [None, "B is", "y"]], apply_layout)
    assert [fact.role for fact in load_facts(path).facts] == ["neighbor"] * 2
    path = write_workbook(
        tmp_path, rows, lambda worksheet: worksheet.parent.copy_worksheet(worksheet)
    )
    with pytest.raises(UserError, match="'Sheet', 'Sheet Copy' all contain facts"):
        load_facts(path)


def test_csv_content_with_xlsx_suffix_is_rejected(load_content):
    with pytest.raises(UserError, match="not a readable workbook"):
        load_content("prompt,answer\nA is,x", ".xlsx")
