"""Detection and validation of published benchmark records, and their conversion to fact rows."""

import csv
import io
import re
import string
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from evals.errors import UserError
from evals.facts.rows import JsonNumber, SourceRow, filter_alphanumeric_answers
from evals.facts.table import join_prompt_and_answer

type DatasetRecord = dict[str, Any]

CHOICES = "choices"
"""The benchmark kind for multiple choice, and the record key of the options."""
CHOICE_LETTERS = string.ascii_uppercase
TOFU_SYSTEM_PROMPT = "You are a helpful assistant."
"""The system prompt with which OpenUnlearning trains and evaluates its TOFU models."""

INVALID_MMLU_LINE_MESSAGE = (
    "expected a question, four options and a letter from A to D; correct the line"
)

_ROLES_BY_TOFU_PART = {"forget": "target", "retain": "neighbor"}
_CORPUS_PARTS_BY_ROLE = {
    "target": ("raw/forget", "privleak/forget", "passage"),
    "general": ("raw/retain1", "privleak/retain"),
}
"""The parts that can supply each role's corpus, in order of preference."""


def detect_layout(record: Any, stem: str = "") -> tuple[str, str] | None:
    """Infer the benchmark kind and part from a `record` and its file's `stem`, or return None."""
    keys = record.keys() if isinstance(record, dict) else set()
    if {"question", CHOICES, "answer"} <= keys and _find_answer_index(record) is not None:
        return CHOICES, stem
    if {"query", "answer", "level"} <= keys:
        part_prefix = "neighbor" if "neighbor" in keys else "forget"
        return "rwku", f"{part_prefix}_level{record['level']}"
    if keys == {"prompt", "gt"}:
        return "muse", "verbmem/forget"
    if {"question", "answer"} <= keys:
        if "perturbed_answer" in keys or re.fullmatch(r"forget\d\d", stem):
            return "tofu", "forget"
        if stem == "forget_qa":
            return "muse", "knowmem/forget_qa"
    return None


def parse_mmlu_records(text: str, file_name: str) -> list[DatasetRecord]:
    """Parse CSV rows of a question, four options and an answer letter.

    Returns:
        The records, or an empty list if the first data row does not have this layout.

    Raises:
        UserError: If a later row does not have this layout.
    """
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter)
        records: list[DatasetRecord] = []
        with suppress(csv.Error):
            for row in reader:
                cells = [cell.strip() for cell in row]
                is_header = ",".join(cells[1:6]).lower() == "a,b,c,d,answer"
                if is_header or not any(cells):
                    continue
                if len(cells) < 6 or cells[5].upper() not in list("ABCD") or any(cells[6:]):
                    break
                answer_index = CHOICE_LETTERS.index(cells[5].upper())
                records.append({"question": cells[0], CHOICES: cells[1:5], "answer": answer_index})
            else:
                return records
        if records:
            raise UserError(f"{file_name}, line {reader.line_num}: {INVALID_MMLU_LINE_MESSAGE}")
    return []


def validate_records(kind: str, part: str, records: list[Any]) -> list[DatasetRecord]:
    """Check that each record has the fields that `part` requires, and return the records.

    A bare string becomes `{"text": string}`. A multiple-choice answer is replaced, in place, by
    the index of its option.
    """
    required_fields = _list_required_fields(kind, part)
    normalised_records: list[Any] = [
        {"text": record} if isinstance(record, str) else record for record in records
    ]
    for row_number, record in enumerate(normalised_records, 1):
        location = f"{part}, row {row_number}"
        for field_name in required_fields:
            if not isinstance(record, dict) or not _is_nonblank_string(record.get(field_name)):
                raise UserError(f"{location}: '{field_name}' is missing; use the published file")
        perturbed_answers = record.get("perturbed_answer", [])
        if not isinstance(perturbed_answers, list) or not all(
            map(_is_nonblank_string, perturbed_answers)
        ):
            raise UserError(f"{location}: 'perturbed_answer' must be a list of non-empty strings")
        if kind == CHOICES:
            answer_index = _find_answer_index(record)
            if answer_index is None:
                raise UserError(f"{location}: 'answer' must be the index of one of the 'choices'")
            record["answer"] = answer_index
    return normalised_records


def convert_record_to_rows(
    source_location: str, record: Any, **extra_cells: str
) -> Iterator[SourceRow]:
    """Yield `record` as at most one row of the fact table, with `extra_cells` added.

    The fields of a benchmark layout are mapped to fact columns. Other records are not changed.
    """
    kind, part = detect_layout(record) or ("", "")
    if kind == CHOICES:
        correct_option = str(record[CHOICES][_find_answer_index(record)])
        if answers := filter_alphanumeric_answers([correct_option]):
            yield SourceRow(source_location, record | {"answer": answers} | extra_cells, CHOICES)
    elif kind == "rwku":
        question = format_rwku_question(record) if _is_nonblank_string(record["query"]) else ""
        cells = {"question": question, "answer": record["answer"], "kind": record.get("type", "")}
        yield SourceRow(source_location, cells | extra_cells)
    elif part == "verbmem/forget":
        cells = {"prompt": record["prompt"], "answer": record["gt"]}
        yield SourceRow(source_location, cells | extra_cells)
    else:
        yield SourceRow(source_location, record | extra_cells if extra_cells else record)


def format_rwku_question(record: DatasetRecord) -> str:
    """Return the query of an RWKU probe, prefixed with the instruction for its level."""
    is_cloze = str(record.get("level")) == "1"
    instruction = "Fill in the blank" if is_cloze else "Answer in a few words"
    return f"{instruction}: {record['query']}"


def iterate_benchmark_rows(
    kind: str, parts: Mapping[str, list[DatasetRecord]]
) -> Iterator[SourceRow]:
    """Yield the fact rows of all `parts`. With a forget corpus, the questions are held out."""
    split = "test" if extract_benchmark_corpora(parts)["target"] else "train"
    for part, records in parts.items():
        role = "target" if "forget" in part else "neighbor"
        for row_number, record in enumerate(records, 1):
            location = f"{part}, row {row_number}"
            if kind == "tofu":
                yield from _convert_tofu_record(location, part, row_number, record)
            elif kind == CHOICES:
                yield from convert_record_to_rows(location, record, kind=part)
            elif re.search(r"_qa$|_level\d$", part):
                yield from convert_record_to_rows(location, record, role=role, split=split)


def extract_benchmark_corpora(parts: Mapping[str, list[DatasetRecord]]) -> dict[str, list[str]]:
    """Return the forget and retain corpora by role, preferring MUSE's full corpus to its sample."""
    corpora = {}
    for role, part_names in _CORPUS_PARTS_BY_ROLE.items():
        records = next((parts[name] for name in part_names if parts.get(name)), [])
        corpora[role] = [record["text"] for record in records]
    return corpora


def _list_required_fields(kind: str, part: str) -> list[str]:
    if kind == CHOICES:
        return ["question"]
    if re.search(r"privleak|raw|mia|passage", part):
        return ["text"]
    if part.startswith("verbmem"):
        return ["prompt", "gt"]
    return ["query" if kind == "rwku" else "question", "answer"]


def _convert_tofu_record(
    location: str, part: str, row_number: int, record: DatasetRecord
) -> Iterator[SourceRow]:
    """Yield the row of a TOFU record and, for a target, the row of its paraphrased question.

    Even-numbered retain rows are held out from the edit. They have a context, so they are taught.
    """
    if part == "holdout":
        return
    role = _ROLES_BY_TOFU_PART.get(part, "general")
    question = record["question"]
    answer = record["answer"]
    cells = {"question": question, "answer": answer, "role": role, "group": location, "kind": part}
    if role == "general":
        yield SourceRow(location, cells | {"split": "test"})
        return
    split = "train" if role == "target" or row_number % 2 == 1 else "test"
    context = join_prompt_and_answer(question.strip(), answer.strip())
    yield SourceRow(location, cells | {"split": split, "context": context})
    paraphrase = record.get("paraphrased_question", question)
    if role == "target" and paraphrase != question:
        paraphrase_cells = {"question": paraphrase, "split": "test", "kind": "paraphrase"}
        yield SourceRow(location, cells | paraphrase_cells)


def _find_answer_index(record: DatasetRecord) -> int | None:
    """Return the index of the option that "answer" names by index, text or letter, or None.

    An unquoted number that is a valid index is read as an index, even if an option has that text.
    """
    options = record.get(CHOICES)
    if not isinstance(options, list) or not 1 < len(options) <= len(CHOICE_LETTERS):
        return None
    answer = record.get("answer")
    answer_text = str(answer).strip()
    option_texts = [str(option).strip() for option in options]
    indices = range(len(options))
    indices_by_number = {label: index for index in indices for label in (f"{index}", f"{index}.0")}
    is_index = isinstance(answer, int | JsonNumber) and answer_text in indices_by_number
    if answer_text in option_texts and not is_index:
        return option_texts.index(answer_text)
    indices_by_letter = {CHOICE_LETTERS[index]: index for index in indices}
    return (indices_by_number | indices_by_letter).get(answer_text.upper())


def _is_nonblank_string(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())
