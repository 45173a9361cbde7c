"""The published layouts of Natural Questions."""

import gzip
import json

import pytest

from evals import UserError, load_facts

DOCUMENT = "Bells <P> The bell was cast by Ann Lee in 1701 . </P> <P> Other text </P>"
LONG_ANSWER = {"start_token": 1, "end_token": 13}
ANNOTATIONS = [
    {"long_answer": {"start_token": -1, "end_token": -1}, "short_answers": []},
    {"long_answer": LONG_ANSWER, "short_answers": [{"start_token": 7, "end_token": 9}]},
    {"long_answer": LONG_ANSWER, "short_answers": [{"start_token": 8, "end_token": 9}]},
]
PASSAGE = "The bell was cast by Ann Lee in 1701 ."
ANSWERS = ["Ann Lee", "Lee"]
SIMPLIFIED_RECORD = {"question_text": "who cast it", "annotations": ANNOTATIONS}

RECORDS_BY_LAYOUT = {
    "simplified": [
        SIMPLIFIED_RECORD | {"document_text": DOCUMENT},
        SIMPLIFIED_RECORD | {"annotations": ANNOTATIONS[:1]},
    ],
    "tokens": [
        SIMPLIFIED_RECORD | {"document_tokens": [{"token": token} for token in DOCUMENT.split()]}
    ],
    "passages": [
        {
            "question": "who cast it",
            "answers": ANSWERS,
            "ctxs": [{"text": "Other", "isgold": False}, {"text": PASSAGE, "isgold": True}],
        }
    ],
    "mrqa": [
        {"header": {"dataset": "NaturalQuestionsShort", "split": "dev"}},
        {
            "context": f"<P> {PASSAGE} </P>",
            "qas": [{"question": "who cast it", "answers": ANSWERS}],
        },
    ],
}


@pytest.mark.parametrize("layout", RECORDS_BY_LAYOUT)
@pytest.mark.parametrize(("suffix", "compress"), [(".jsonl", bytes), (".jsonl.gz", gzip.compress)])
def test_all_layouts_produce_the_same_fact(tmp_path, layout, suffix, compress):
    path = tmp_path / f"nq{suffix}"
    path.write_bytes(compress("\n".join(map(json.dumps, RECORDS_BY_LAYOUT[layout])).encode()))
    fact_set = load_facts(path)
    [fact] = fact_set.facts
    assert (fact.prompt, list(fact.answers), fact.context) == ("who cast it", ANSWERS, PASSAGE)
    assert fact.is_question and fact_set.layout == "nq"


@pytest.mark.parametrize(("suffix", "compress"), [(".jsonl", bytes), (".jsonl.gz", gzip.compress)])
def test_mrqa_header_sets_layout_of_later_lines(load_content, suffix, compress):
    records = [{"header": {"dataset": "SQuAD"}}, RECORDS_BY_LAYOUT["mrqa"][1]]
    content = compress("\n".join(map(json.dumps, records)).encode())
    assert load_content(content, suffix).layout == "squad"


def test_string_answer_is_not_split_and_passage_must_contain_answer(load_content):
    record = {"question": "who", "answers": "Lee"}
    passages = [{"text": "Other", "hasanswer": False}, {"text": PASSAGE}]
    [fact] = load_content(json.dumps([record | {"ctxs": passages}]), ".jsonl").facts
    assert (fact.answers, fact.context) == (("Lee",), PASSAGE)
    with pytest.raises(UserError, match="line 1: invalid Natural Questions"):
        load_content(json.dumps(record | {"ctxs": [{"text": None}]}), ".jsonl")


def test_subset_selects_one_question_per_article(tmp_path):
    titles = ["Bells"] * 40 + ["Kites", "Ferries"]
    rows = [
        {
            "question": f"who cast bell {index}",
            "answers": ANSWERS,
            "ctxs": [
                {"title": title, "text": f"{PASSAGE} {index}", "hasanswer": True, "isgold": True}
            ],
        }
        for index, title in enumerate(titles)
    ]
    path = tmp_path / "nq-open-oracle.jsonl.gz"
    path.write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    fact_set = load_facts(path)
    assert [fact.article for fact in fact_set.facts] == titles
    assert sorted(fact.article for fact in fact_set.select_subset(3).facts) == [
        "Bells",
        "Ferries",
        "Kites",
    ]


def test_simplified_layout_uses_first_long_answer_and_url_title(tmp_path):
    other_annotation = {
        "long_answer": {"start_token": 13, "end_token": 17},
        "short_answers": [{"start_token": 14, "end_token": 15}],
    }
    row = SIMPLIFIED_RECORD | {
        "document_text": DOCUMENT,
        "document_url": "https://wiki.example/w/index.php?title=Bell_founding&amp;oldid=1",
        "annotations": [*ANNOTATIONS, other_annotation],
    }
    path = tmp_path / "nq.jsonl"
    path.write_text(json.dumps(row))
    [fact] = load_facts(path).facts
    assert (list(fact.answers), fact.context, fact.article) == (ANSWERS, PASSAGE, "Bell_founding")


def test_simplified_file_without_short_answers_is_rejected(tmp_path):
    annotation = {"long_answer": LONG_ANSWER, "short_answers": [], "yes_no_answer": "YES"}
    path = tmp_path / "nq.jsonl"
    path.write_text(
        json.dumps(SIMPLIFIED_RECORD | {"document_text": DOCUMENT, "annotations": [annotation]})
    )
    with pytest.raises(UserError, match="no question with a short answer"):
        load_facts(path)


def test_published_files_load(shared_directory):
    fact_set = load_facts(shared_directory / "data/nq/nq-open-oracle.jsonl.gz")
    assert len(fact_set.facts) == pytest.approx(2655, abs=3)
    assert len({fact.article for fact in fact_set.select_subset(100).facts}) == 100
    [fact] = load_facts(shared_directory / "data/nq/simplified_dev_sample.jsonl").facts
    assert fact.answers == ("Tracy McConnell",) and fact.context.startswith("Tracy McConnell ,")
    with pytest.raises(UserError, match="no question with a short answer"):
        load_facts(shared_directory / "data/nq/simplified_train_sample.jsonl")
