"""Parser for the published layout of SQuAD v1.1 and v2.0."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from evals.errors import UserError
from evals.facts.hub import load_hub_records
from evals.facts.rows import SourceRow, filter_alphanumeric_answers

SQUAD_REPOSITORY = "rajpurkar/squad_v2"


def load_squad_rows() -> Iterator[SourceRow]:
    """Load the development set of SQuAD v2.0 from the Hugging Face hub."""
    # The hub has one record per question, so restore the nesting of the published file.
    paragraphs_by_title: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for entry in load_hub_records(SQUAD_REPOSITORY, None, "validation"):
        answers = [{"text": text} for text in entry["answers"]["text"]]
        paragraphs_by_title[entry["title"]][entry["context"]].append(entry | {"answers": answers})
    articles = []
    for title, entries_by_context in paragraphs_by_title.items():
        paragraphs = [
            {"context": context, "qas": entries} for context, entries in entries_by_context.items()
        ]
        articles.append({"title": title, "paragraphs": paragraphs})
    return parse_squad_rows({"data": articles})


def is_squad_dataset(value: Any) -> bool:
    articles = value.get("data") if isinstance(value, dict) else None
    return isinstance(articles, list) and any(
        isinstance(article, dict) and "paragraphs" in article for article in articles
    )


def parse_squad_rows(dataset: dict[str, Any]) -> Iterator[SourceRow]:
    """Yield a row for each answerable question of `dataset`. Each paragraph is one group."""
    try:
        for article_number, article in enumerate(dataset["data"], 1):
            title = article.get("title") or f"article {article_number}"
            for paragraph_number, paragraph in enumerate(article["paragraphs"], 1):
                yield from _parse_paragraph(title, paragraph_number, paragraph)
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"invalid SQuAD layout ({error}); use the published file") from None


def _parse_paragraph(
    title: str, paragraph_number: int, paragraph: dict[str, Any]
) -> Iterator[SourceRow]:
    for entry in paragraph["qas"]:
        answers = filter_alphanumeric_answers(answer["text"] for answer in entry["answers"])
        if answers and not entry.get("is_impossible"):
            cells = {
                "question": entry["question"],
                "answer": answers,
                "context": paragraph["context"],
                "group": f"{title} #{paragraph_number}",
                "article": title,
            }
            yield SourceRow(f"'{title}', paragraph {paragraph_number}", cells, "squad")
