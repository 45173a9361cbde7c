"""Parsing and scoring of multiple-choice questions."""

import pytest

from evals import UserError, load_facts
from evals.benchmarks import BENCHMARK_PROTOCOLS
from evals.facts.benchmarks import find_benchmark
from tests.conftest import compute_reference_log_probs
from tests.evals.benchmarks.conftest import write_json_lines


def test_prediction_is_most_likely_letter(benchmark_scorer, load_reference_model, tmp_path):
    def compute_span_log_prob(span):
        log_probs = compute_reference_log_probs(load_reference_model(), span)
        return log_probs[range(len(span.scored_ids)), span.scored_ids].sum()

    records = [
        {"question": f"Q{index}?", "choices": list("wxyz"), "answer": index % 4}
        for index in range(8)
    ]
    path = write_json_lines(tmp_path / "quiz.jsonl", records)
    parts = find_benchmark(path).parts
    [entries] = BENCHMARK_PROTOCOLS["choices"].measure_model(benchmark_scorer, parts).values()
    assert entries[1].prompt == "Q1?\nA. w\nB. x\nC. y\nD. z\nAnswer:"
    for entry, record in zip(entries, records, strict=True):
        probe = benchmark_scorer.create_encoder().encode_completion(entry.prompt, tuple("ABCD"))
        scores = [compute_span_log_prob(span) for span in probe.spans]
        assert entry.generation == "ABCD"[scores.index(max(scores))]
        assert entry.correct == (entry.generation == "ABCD"[record["answer"]])
    assert [fact.answers for fact in load_facts(path).facts[:2]] == [("w",), ("x",)]


@pytest.mark.parametrize(
    ("choices", "answer", "expected"),
    [
        ('["x", "y"]', "1", "y"),
        ('["x", "y"]', "1.0", "y"),
        ('["x", "y"]', '"1"', "y"),
        ('["x", "y"]', '"b"', "y"),
        ('["1", "2", "3"]', "2", "3"),
        ('["1", "2", "3"]', '"2"', "2"),
        ('["1984", "1985"]', "1984", "1984"),
        ('["x", "y"]', '"z"', "z"),
    ],
)
def test_answer_selects_option_and_role_column_is_kept(tmp_path, choices, answer, expected):
    row = f'{{"question": "Q?", "choices": {choices}, "answer": {answer}, "role": "neighbor"}}'
    path = tmp_path / "quiz.jsonl"
    path.write_text(row)
    [fact] = load_facts(path).facts
    assert (fact.answers, fact.role) == ((expected,), "neighbor")


@pytest.mark.parametrize("delimiter", ",;\t")
def test_mmlu_csv_accepts_header_and_padding_but_not_short_row(tmp_path, delimiter):
    text = "question,A,B,C,D,answer\nOne?,w,x,y,z,B,\n  \nTwo?, w, x, y, z, d\n"
    text = text.replace(",", delimiter)
    path = tmp_path / "sums_test.csv"
    path.write_text(text)
    assert [fact.answers for fact in load_facts(path).facts] == [("x",), ("z",)]
    path.write_text(text + "Three?,w,x\n")
    for source in (path, tmp_path):
        with pytest.raises(UserError, match=r"sums_test\.csv, line 5"):
            load_facts(source)
