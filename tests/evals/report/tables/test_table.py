"""The table model: column keys, inferred columns and the stored JSON."""

import json

from evals.report.tables.table import Column, Table


def test_columns_are_dropped_by_key_and_not_by_heading():
    table = Table("", [Column("p", key="label"), Column("p", key="raw"), "p"], [["a", 1, 2]], 1)
    assert table.drop_columns({"p"}) == table
    reduced_table = table.drop_columns({"label"})
    assert reduced_table.format_rows() == [["1", "2"]] and reduced_table.text_column_count == 0


def test_empty_inferred_columns_are_hidden_but_stored_in_json():
    rows = [{"kind": "", "role": "target", "first_token": 0.5, "cosine": None}]
    table = Table("Facts", rows=rows, depth="probes")
    assert table.header == ["role", "first token"] and table.text_column_count == 1
    expected_json = {"title": "Facts", "rows": rows, "caption": "", "depth": "probes"}
    assert list(json.loads(table.model_dump_json()).items()) == list(expected_json.items())
    assert Table.model_validate_json(table.model_dump_json()) == table
