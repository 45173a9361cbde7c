"""Parsers for three published layouts of Natural Questions: gold passages, simplified and MRQA."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qs, urlsplit

from evals.errors import UserError
from evals.facts.rows import SourceRow, filter_alphanumeric_answers
from evals.storage.hashing import compute_digest

_HTML_TAG = re.compile(r"</?(?:P|H\d|Table|T[rdh]|[UOD]l|Li|D[dt])(?:[_ ][^<>]*)?>")

type NqExamples = Iterator[tuple[str, list[str], str, str]]
"""Tuples of question, answers, passage and article title."""


def is_nq_record(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.keys() & {"ctxs", "question_text", "qas"})


def parse_nq_rows(
    source_location: str, record: dict[str, Any], mrqa_dataset: str = ""
) -> Iterator[SourceRow]:
    """Yield a row for each question of `record` that has a short answer and a passage.

    Args:
        source_location: The position of `record` in its file, for error messages.
        record: A JSON object for which `is_nq_record` is true.
        mrqa_dataset: The data set name in the header of an MRQA file, if any.
    """
    if "qas" in record:
        parse_record = _parse_mrqa_record
    elif "ctxs" in record:
        parse_record = _parse_gold_passage_record
    else:
        parse_record = _parse_simplified_record
    # MRQA uses the same layout for its other data sets, including SQuAD.
    layout = "nq" if not mrqa_dataset or mrqa_dataset.startswith("Natural") else "squad"
    try:
        for question, raw_answers, passage, article in parse_record(record):
            if not passage.strip():
                raise ValueError("the passage is empty")
            if answers := filter_alphanumeric_answers(_ensure_list(raw_answers)):
                cells = {
                    "question": question,
                    "answer": answers,
                    "context": passage,
                    "article": article or compute_digest(passage)[:12],
                }
                yield SourceRow(source_location, cells, layout)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"{source_location}: invalid Natural Questions record ({error}); use the published file"
        ) from None


def _parse_gold_passage_record(record: dict[str, Any]) -> NqExamples:
    """Use the gold passage or, if there is none, the first passage that has the answer."""
    candidates = [
        passage
        for passage in record["ctxs"]
        if passage.get("isgold") or passage.get("hasanswer", True)
    ]
    gold_passage = max(candidates, key=lambda passage: bool(passage.get("isgold")), default=None)
    if gold_passage:
        title = gold_passage.get("title", "")
        yield record["question"], record["answers"], gold_passage["text"], title


def _parse_simplified_record(record: dict[str, Any]) -> NqExamples:
    """Use the first long answer that has a short answer. Offsets index the document's tokens."""
    annotations = [
        annotation for annotation in record["annotations"] if annotation["short_answers"]
    ]
    if not annotations:
        return
    if "document_text" in record:
        tokens = record["document_text"].split(" ")
    else:
        tokens = [token["token"] for token in record["document_tokens"]]

    def create_slice(offsets: dict[str, str]) -> slice:
        return slice(int(offsets["start_token"]), int(offsets["end_token"]))

    def extract_text(offsets: dict[str, str]) -> str:
        return _strip_html_tags(" ".join(tokens[create_slice(offsets)]))

    long_answer = annotations[0]["long_answer"]
    answers = [
        extract_text(short_answer)
        for annotation in annotations
        if create_slice(annotation["long_answer"]) == create_slice(long_answer)
        for short_answer in annotation["short_answers"]
    ]
    url_parameters = parse_qs(urlsplit(record.get("document_url", "")).query)
    title = url_parameters.get("title", [""])[0]
    yield record["question_text"], answers, extract_text(long_answer), title


def _parse_mrqa_record(record: dict[str, Any]) -> NqExamples:
    for entry in record["qas"]:
        answers = list(map(_strip_html_tags, _ensure_list(entry["answers"])))
        yield entry["question"], answers, _strip_html_tags(record["context"]), ""


def _ensure_list(answers: str | list[str]) -> list[str]:
    return [answers] if isinstance(answers, str) else answers


def _strip_html_tags(text: str) -> str:
    return " ".join(_HTML_TAG.sub(" ", text).split())
