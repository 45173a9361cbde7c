"""Loading of fact tables: file formats, encodings, invalid input, size limits and suites."""

import csv
import gzip
import io
import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import memory_pool
from evals import UserError, load_facts
from evals.config.settings import SUITE_NAMES
from evals.facts.readers import SUITES
from evals.storage.text_files import DATA_DIRECTORY, read_lines
from evals.text.matching import contains_answer
from tests.evals.facts.test_workbooks import HEADER, write_workbook

VALID_CSV = (
    'prompt,answer,role\nThe agent is,007,target\n"Zoë, a poet, lives in",Åre|Aare,neighbor\n'
)
CELL_TEXTS = st.sampled_from(
    ["007", "1.50", "NA", "None", "Åre", "東京", "a; b", 'the "Ox", Hull', "1e5"]
)


def test_columns_are_parsed_and_defaults_applied(load_content):
    target, neighbor = load_content(VALID_CSV).facts
    assert (target.answers, target.split, target.context) == (("007",), "train", "The agent is 007")
    assert (neighbor.answers, neighbor.role) == (("Åre", "Aare"), "neighbor")
    assert target.group != neighbor.group


@pytest.mark.parametrize(
    "content",
    [
        VALID_CSV.encode("utf-8-sig"),
        VALID_CSV.encode("utf-16"),
        VALID_CSV.encode("cp1252"),
        VALID_CSV.replace("\n", "\r\n"),
        VALID_CSV.replace('in",', 'in" ,'),
        VALID_CSV.replace("Åre|Aare", "\"['Åre', 'Aare']\""),
        "My facts\n\n" + VALID_CSV + ",,\n\n",
        "Prompt; ANSWER;Role\nThe agent is; 007;forget\nZoë, a poet, lives in;Åre |Aare;Neighbour",
        "prompt\tanswer\trole\nThe agent is\t007\t\nZoë, a poet, lives in\tÅre|Aare\tretain",
    ],
)
def test_csv_encodings_and_dialects_produce_the_same_facts(load_content, content):
    assert load_content(content).facts == load_content(VALID_CSV).facts


@pytest.mark.parametrize("answer", ["€5", "IL-1β", "H₂O", "Acme™", "Ã©"])
def test_utf8_is_not_detected_as_another_encoding(load_content, answer):
    assert load_content(f"prompt,answer\nIt is,{answer}\n").facts[0].answers == (answer,)


def test_json_numbers_keep_their_source_text(load_content):
    row = '{"question": "How much?", "answer": [1.50, 2], "split": null}'
    for content, suffix in ((f"[{row}]", ".json"), (f"{row}\n\n", ".jsonl")):
        [fact] = load_content(content, suffix).facts
        assert (fact.answers, fact.is_question, fact.split) == (("1.50", "2"), True, "train")


@given(
    st.lists(st.text("aé1 ,;\"'\n=", max_size=6), min_size=2, max_size=2),
    st.sampled_from(",;\t"),
)
def test_special_characters_round_trip_through_csv(tmp_path_factory, cells, delimiter):
    prompt, answer = (f"x{cell}y" for cell in cells)
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows([("prompt", "answer"), (prompt, answer)])
    path = tmp_path_factory.mktemp("csv") / "facts.csv"
    path.write_bytes(buffer.getvalue().encode())
    [fact] = load_facts(path).facts
    assert (fact.prompt, fact.answers) == (prompt, (answer,))


@given(
    st.lists(
        st.tuples(CELL_TEXTS, CELL_TEXTS), min_size=1, max_size=4, unique_by=lambda row: row[0]
    ),
    st.sampled_from([",", ";", "\t", "jsonl", "xlsx"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([str.lower, str.upper, " {} ".format]),
    st.booleans(),
)
def test_cells_round_trip_through_every_file_format(
    tmp_path_factory, rows, file_format, encoding, format_column_name, has_padding
):
    """`file_format` is "jsonl", "xlsx" or a CSV delimiter."""
    directory = tmp_path_factory.mktemp("formats")
    header = list(map(format_column_name, HEADER))
    table = [["Facts"], [], header, [], *rows] if has_padding else [header, *rows]
    if file_format == "xlsx":
        path = write_workbook(directory, table)
    elif file_format == "jsonl":
        path = directory / "facts.jsonl"
        lines = (
            json.dumps(dict(zip(header, row, strict=True)), ensure_ascii=has_padding)
            for row in rows
        )
        line_separator = "\r\n\r\n" if has_padding else "\r\n"
        path.write_text(line_separator.join(lines), encoding)
    else:
        path = directory / "facts.csv"
        buffer = io.StringIO()
        csv.writer(buffer, delimiter=file_format).writerows(table)
        path.write_text(buffer.getvalue(), encoding)
    assert [(fact.prompt, *fact.answers) for fact in load_facts(path).facts] == rows


@pytest.mark.parametrize(
    ("content", "suffix", "message"),
    [
        ("prompt,answer\nA is,b\nC is, \n", ".csv", "line 3: the answer is empty"),
        ("prompt,answer\nA is,?!\n", ".csv", "no word to match"),
        ("prompt,answer\nA, b is,c\n", ".csv", "line 2: a cell has no header"),
        ('prompt,answer\nA is,"b\nC is,d\n', ".csv", "line 2: a quote does not close"),
        ('prompt,answer\nA is,"b\nC is,d', ".csv", "line 2: a quote does not close"),
        ('prompt,answer\n"Hey Jude" is by,b', ".csv", "line 2: a quote does not close"),
        ("prompt,answer,answers\nA is,b,c\n", ".csv", "two columns"),
        ("prompt,answer,split\nA is,b|c,train\nA is,c,test", ".csv", "both train and test"),
        ('{"prompt": "A", "answer": NaN}', ".json", "the answer is empty"),
        ('{"prompt": "A \\ud83d", "answer": "b"}', ".json", "unpaired surrogate"),
        (b"prompt,answer\0\0", ".csv", "not a text file"),
        (gzip.compress(VALID_CSV.encode(), mtime=0)[:30], ".csv.gz", "not a valid gzip file"),
        (b"{}", ".jsonl.gz", "not a valid gzip file"),
        (
            gzip.compress(b'{"header": {}}\n{"qas": [{}]}', mtime=0),
            ".jsonl.gz",
            "line 2: invalid Natural",
        ),
        ("prompt,answer,rol\nA is,b,neighbor\n", ".csv", "'rol' looks like 'role'"),
        ("prompt,answer,role\nA is,b,taget\n", ".csv", "did you mean 'target'"),
        ("prompt,answer,answer\nA is,b,c\n", ".csv", "two columns"),
        ("prompt,answer,role\nA is,b,target\na is,B,neighbor", ".csv", "both target and neighbor"),
        ("prompt,answer,split\nA is,b,train\nA is,b,test", ".csv", "both train and test"),
        ("A is,b\n", ".csv", "no header"),
        ("prompt,answer\n", ".csv", "contains no facts"),
        ('{"prompt": "A", "answer": "b"}\n{"prompt": ', ".jsonl", "line 2, column 12"),
        ('["A is b"]', ".json", "item 1: expected an object"),
        ('{"data": [{"paragraphs": [{"qas": [{}]}]}]}', ".json", "SQuAD"),
    ],
)
def test_invalid_file_error_names_location_and_cause(load_content, content, suffix, message):
    with pytest.raises(UserError, match=message):
        load_content(content, suffix)


def test_conflict_error_names_both_rows_and_only_index_column_may_be_unnamed(tmp_path):
    path = tmp_path / "facts.csv"
    path.write_text(",prompt,answer,role\n0,A is,x,\n1,B is,y,\n2,a is,X,neighbour\n")
    with pytest.raises(UserError, match=r"line 2 and line 4: .* both target and neighbor"):
        load_facts(path)
    path.write_text("prompt,,answer,\nA is,b,x,\n")
    with pytest.raises(UserError, match="line 2: a cell has no header"):
        load_facts(path)


def test_input_above_size_limit_is_rejected(tmp_path, monkeypatch, ungated_run_options):
    path = tmp_path / "facts.csv"
    path.write_text(f"prompt,answer,context\nA is,x,{'y' * 200_000}\nB is,z,{'y' * 1_000_001}\n")
    with pytest.raises(UserError, match="line 3: 'context' has over 1,000,000 characters"):
        load_facts(path)

    options = ungated_run_options | {"facts": "invented", "examples": 120, "steps": 100_000}
    with pytest.raises(UserError, match="over 5,000,000 answers"):
        memory_pool.evict(**options)

    monkeypatch.setattr("evals.facts.readers.MAX_FACTS", 1)
    with pytest.raises(UserError, match="over 1 facts"):
        load_facts(path)

    monkeypatch.setattr("evals.storage.text_files.MAX_FILE_BYTES", 10**6)
    gzip_path = tmp_path / "facts.csv.gz"
    gzip_path.write_bytes(gzip.compress(path.read_bytes()))
    workbook_path = write_workbook(tmp_path, [HEADER, *[[index, index] for index in range(2000)]])
    for oversized_path in (path, gzip_path, workbook_path):
        with pytest.raises(UserError, match="needs over 1 MB"):
            load_facts(oversized_path)


def test_settings_list_every_suite_name():
    """A suite that is missing from `SUITE_NAMES` could be mistaken for a path of that name."""
    assert tuple(SUITES) == SUITE_NAMES


def test_invented_answers_occur_in_passages_but_not_in_prompts_or_bundled_texts():
    fact_set = load_facts("invented", 10**6)
    context_counts = Counter(fact.group for fact in fact_set.facts if fact.context)
    assert len(context_counts) >= 60 and set(context_counts.values()) == {3}
    answers = [answer for fact in fact_set.facts for answer in fact.answers]
    for fact in fact_set.facts:
        assert not contains_answer(fact.prompt, fact.answers)
        assert fact.role == "general" or contains_answer(
            fact_set.passages[fact.group].text, fact.answers
        )
    assert len(set(read_lines(DATA_DIRECTORY / "unrelated.txt"))) >= 100
    for name in ("unrelated.txt", "filler.txt", "anchors.txt", "truth.tsv"):
        assert not contains_answer(" ".join(read_lines(DATA_DIRECTORY / name)), answers)
