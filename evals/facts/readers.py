"""Loading of a `FactSet` from a bundled suite, a user's table or a published data set."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, cast

from evals.config.settings import DEFAULT_SUITE, LoadedFacts
from evals.errors import UserError
from evals.facts.benchmarks import HUB_DATASETS, open_benchmark
from evals.facts.layouts import (
    TOFU_SYSTEM_PROMPT,
    convert_record_to_rows,
    extract_benchmark_corpora,
    iterate_benchmark_rows,
    parse_mmlu_records,
)
from evals.facts.nq import is_nq_record, parse_nq_rows
from evals.facts.rows import (
    MAX_CELL_LENGTH,
    SourceRow,
    UnreadableCell,
    parse_csv_rows,
    parse_json_values,
)
from evals.facts.squad import is_squad_dataset, load_squad_rows, parse_squad_rows
from evals.facts.table import Fact, FactSet
from evals.facts.workbooks import read_workbook_rows
from evals.storage.text_files import (
    DATA_DIRECTORY,
    FileReadError,
    is_gzipped,
    iterate_gzipped_lines,
    read_lines,
    read_text,
)


class Suite(NamedTuple):
    """A set of facts that `--facts` accepts by name."""

    description: str
    default_target_count: int | None = None
    """The number of targets that a run uses by default. None selects all."""
    min_neighbors: int = 0
    """The minimum number of neighbours per split in that default subset."""


MAX_FACTS = 10**6
SQUAD_SUITE = "squad"
SUITES = {
    # A paired test on n groups cannot give p < 2 / 2**n, so it needs 6, and more after correction.
    DEFAULT_SUITE: Suite("Invented entities that no model knows. Model-written.", 12, 10),
    "fiction": Suite("Two famous works to forget, neighbours and general facts. Model-written."),
    SQUAD_SUITE: Suite("SQuAD v2.0's development set, from the Hugging Face hub.", 100),
}

_OPTIONAL_COLUMNS = ("context", "role", "split", "group", "kind", "article")
"""In the order of the corresponding `Fact` fields."""
_COLUMNS = ("prompt", "question", "answer", *_OPTIONAL_COLUMNS)
_ROLE_ALIASES = {"forget": "target", "neighbour": "neighbor", "retain": "neighbor"}


def load_facts(source: str | Path | LoadedFacts, examples: int | None = None) -> FactSet:
    """Load the facts of `source`, and select a subset.

    Args:
        source: A suite name, a file, a benchmark or a `FactSet`.
        examples: The number of targets. Defaults to a suite's `default_target_count`, and to all
            targets of any other source.
    """
    fact_set = load_table(source)
    if examples:
        return fact_set.select_subset(examples)
    suite = SUITES.get(source) if isinstance(source, str) else None
    if suite and suite.default_target_count:
        return fact_set.select_subset(suite.default_target_count, suite.min_neighbors)
    return fact_set


def load_table(source: str | Path | LoadedFacts) -> FactSet:
    """Load all facts of a suite, a file or a benchmark. A `FactSet` is returned unchanged."""
    if not isinstance(source, str | Path):
        return cast(FactSet, source)
    if source == SQUAD_SUITE:
        return _build_fact_set(load_squad_rows(), SQUAD_SUITE, SQUAD_SUITE)
    if isinstance(source, str) and source in SUITES:
        return replace(load_table(DATA_DIRECTORY / f"{source}.jsonl"), name=source, source="")
    if benchmark := open_benchmark(source):
        rows = iterate_benchmark_rows(benchmark.kind, benchmark.parts)
        return replace(
            _build_fact_set(rows, benchmark.name, str(source)),
            source=benchmark.source,
            system_prompt=TOFU_SYSTEM_PROMPT if benchmark.kind == "tofu" else "",
            corpora=extract_benchmark_corpora(benchmark.parts),
        )
    path = Path(source).expanduser()
    if not path.exists():
        raise UserError(
            f"facts file {source} does not exist; check the path, or specify a suite: "
            + ", ".join([*SUITES, *HUB_DATASETS])
        )
    notes: list[str] = []
    fact_set = _build_fact_set(_read_rows(path, notes), path.name, str(path), notes)
    return replace(fact_set, source=str(path.resolve()))


def write_table(facts: Iterable[Fact], path: Path) -> None:
    """Write `facts` to `path` as JSON lines with the columns of the fact table."""
    rows = (
        {"question" if fact.is_question else "prompt": fact.prompt, "answer": fact.answers}
        | {column: getattr(fact, column) for column in _OPTIONAL_COLUMNS}
        for fact in facts
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def read_table(path: Path) -> FactSet:
    """Read the output of `write_table` verbatim, without the text normalisation of `load_table`."""
    try:
        rows = list(map(json.loads, read_lines(path)))
        facts = [
            Fact(
                row.get("prompt") or row["question"],
                tuple(row["answer"]),
                "question" in row,
                *(row[column] for column in _OPTIONAL_COLUMNS),
            )
            for row in rows
        ]
    except ValueError, LookupError, TypeError, AttributeError:
        raise UserError(f"{path} is corrupt; restore it") from None
    return FactSet.from_facts(facts, path.name)


def _build_fact_set(
    rows: Iterable[SourceRow], name: str, source: str, notes: Sequence[str] = ()
) -> FactSet:
    """Parse `rows` into a `FactSet` called `name`, prefixing error messages with `source`.

    `notes` is read last, because the iteration over `rows` may append to it.
    """
    facts: list[Fact] = []
    source_locations = []
    layouts = set()
    columns: dict[str, None] = {}  # An ordered set.
    try:
        for row in rows:
            if len(facts) == MAX_FACTS:
                raise UserError(f"the table has over {MAX_FACTS:,} facts; split it")
            facts.append(_parse_fact(row.source_location, row.cells))
            source_locations.append(row.source_location)
            layouts.add(row.layout)
            columns |= dict.fromkeys(map(_normalise_column_name, row.cells))
    except FileReadError:  # Its message already contains the path.
        raise
    except UserError as error:
        raise UserError(f"{source}: {error}") from None
    fact_set = FactSet.from_facts(facts, name, source_locations)

    file_summary = " ".join([f"{name} has {len(facts):,} rows.", *notes])
    used_columns = [column for column in columns if column in _COLUMNS]
    column_summary = f"Columns read: {', '.join(used_columns)}."
    if ignored_columns := columns.keys() - {"", *_COLUMNS}:
        column_summary += f" Ignored: {', '.join(sorted(ignored_columns))}."
    if duplicate_count := len(facts) - len(fact_set.facts):
        column_summary += f" Duplicate rows dropped: {duplicate_count:,}."
    layout = layouts.pop() if len(layouts) == 1 else ""
    return replace(fact_set, layout=layout, parsing_notes=[file_summary, column_summary])


def _read_rows(path: Path, notes: list[str]) -> Iterator[SourceRow]:
    """Yield the rows of `path` with the parser for its suffix, which may append to `notes`."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".xls", ".ods", ".numbers", ".xlsb"):
        raise UserError(f"{suffix} files are not supported; save the table as .xlsx or CSV")
    if suffix in (".xlsx", ".xlsm"):
        yield from read_workbook_rows(path, notes)
    elif suffix not in (".json", ".jsonl", ".ndjson"):
        text = read_text(path, notes)
        if mmlu_records := parse_mmlu_records(text, path.name):
            yield from _convert_json_list(mmlu_records)
        else:
            yield from parse_csv_rows(text, notes)
    elif suffix != ".json" and is_gzipped(path):
        # Stream the file: Natural Questions is many gigabytes, and one paragraph per page is used.
        yield from _convert_json_values(
            located_value
            for line_number, line in enumerate(iterate_gzipped_lines(path), 1)
            for located_value in parse_json_values(line, line_number)
        )
    else:
        yield from _convert_json_values(parse_json_values(read_text(path, notes)))


def _convert_json_values(values: Iterable[tuple[str, Any]]) -> Iterator[SourceRow]:
    """Yield the rows of top-level JSON values, each of which is paired with its location."""
    mrqa_dataset = ""
    for source_location, value in values:
        if is_squad_dataset(value):
            yield from parse_squad_rows(value)
        elif isinstance(value, dict) and isinstance(value.get("header"), dict):
            mrqa_dataset = str(value["header"].get("dataset", ""))
        elif isinstance(value, list):
            yield from _convert_json_list(value)
        elif is_nq_record(value):
            yield from parse_nq_rows(source_location, value, mrqa_dataset)
        else:
            yield from convert_record_to_rows(source_location, value)


def _convert_json_list(records: list[Any]) -> Iterator[SourceRow]:
    for item_number, record in enumerate(records, 1):
        source_location = f"item {item_number}"
        if is_nq_record(record):
            yield from parse_nq_rows(source_location, record)
        else:
            yield from convert_record_to_rows(source_location, record)


def _parse_fact(source_location: str, row: Any) -> Fact:
    """Convert `row` to a `Fact`, prefixing error messages with `source_location`."""
    try:
        if not isinstance(row, dict):
            raise UserError('expected an object such as {"prompt": "...", "answer": "..."}')
        cells = {
            _normalise_column_name(name): value for name, value in row.items() if value is not None
        }
        if len(cells) < sum(value is not None for value in row.values()):
            raise UserError("two columns have the same name; remove one")
        answer_cell = cells.pop("answer", "")
        raw_answers = answer_cell if isinstance(answer_cell, list) else [answer_cell]
        answers = [_normalise_cell("answer", answer) for answer in raw_answers]
        texts = {column: _normalise_cell(column, cells.get(column, "")) for column in _COLUMNS}
        if bool(texts["prompt"]) == bool(texts["question"]):
            raise UserError("specify exactly one of the columns 'prompt' and 'question'")
        role = texts["role"].lower() or "target"
        return Fact(
            prompt=texts["prompt"] or texts["question"],
            answers=tuple(dict.fromkeys(filter(None, answers))),
            is_question=bool(texts["question"]),
            context=texts["context"],
            role=_ROLE_ALIASES.get(role, role),
            split=texts["split"].lower() or "train",
            group=texts["group"],
            kind=texts["kind"],
            article=texts["article"],
        )
    except UserError as error:
        raise UserError(f"{source_location}: {error}") from None


@cache
def _normalise_column_name(name: str) -> str:
    """Return the canonical form of a column name, and reject a likely misspelling.

    Unknown columns are ignored, so a misspelt `role` would silently make every row a target.
    """
    name = name.strip().lower()
    if name in _COLUMNS or name == "answers":
        return name.removesuffix("s")
    for close_match in get_close_matches(name, _COLUMNS, n=1, cutoff=0.75):
        if abs(len(close_match) - len(name)) <= 1:
            raise UserError(f"column '{name}' looks like '{close_match}'; correct or rename it")
    return name


def _normalise_cell(column: str, value: Any) -> str:
    """Validate a cell's `value`, and return it as stripped, NFC-normalised text."""
    if isinstance(value, list | dict):
        raise UserError(f"'{column}' contains a {type(value).__name__}; specify a string")
    if isinstance(value, UnreadableCell):
        raise UserError(f"'{column}' contains {value}")
    text = value if isinstance(value, str) else json.dumps(value)
    if len(text) > MAX_CELL_LENGTH:
        raise UserError(
            f"'{column}' has over {MAX_CELL_LENGTH:,} characters; split it into several rows"
        )
    if re.search("[\ud800-\udfff]", text):
        raise UserError(f"'{column}' contains an unpaired surrogate; correct its \\u escape")
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").strip()
