"""Decomposition of target facts into single phrases to forget, each with a prefix and a subject."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from evals.facts import Fact
from evals.facts.table import join_prompt_and_answer
from evals.metrics.verdict.localisation import LocatedFact
from evals.models.scoring import Scorer
from evals.text.matching import extract_content_words
from evals.text.phrases import find_fact_phrases, find_longest_name, is_sentence
from unlearning.training.edit import Edit

_MAX_PREFIX_WORDS = 24


@dataclass(frozen=True)
class ForgetTarget:
    """A phrase to forget, with its accepted forms in `answers`."""

    prefix: str
    """The plain text that precedes the answer."""
    answers: tuple[str, ...]
    question: str = ""
    """The fact's prompt if it is a question, which `prefix` continues with `reply_prefix`."""
    reply_prefix: str = ""

    @property
    def statement(self) -> str:
        return join_prompt_and_answer(self.prefix, self.answers[0])

    @property
    def subject(self) -> str:
        """The longest name in `prefix` or, if it has none, `keyword_text`."""
        return find_longest_name(self.prefix) or self.keyword_text

    @property
    def keyword_text(self) -> str:
        """The content words of `prefix` or, if it has none, `prefix` itself."""
        content_words = filter(extract_content_words, self.prefix.split())
        return " ".join(content_words).rstrip("?") or self.prefix


def extract_forget_targets(facts: Sequence[Fact], edit: Edit) -> list[ForgetTarget]:
    """Return one target per fact-carrying phrase. Unlocated facts use the text heuristics."""
    targets: list[ForgetTarget] = []
    for fact in facts:
        if located_fact := edit.located_facts.get(fact):
            targets += _split_located_fact(fact, located_fact, edit.scorer)
        else:
            targets += _split_fact(fact)
    return targets


def _split_located_fact(
    fact: Fact, located_fact: LocatedFact, scorer: Scorer
) -> list[ForgetTarget]:
    """Return a target per phrase. The phrases that follow the same text share one."""
    prompt_length = len(located_fact.probe.prompt_ids)
    phrases_by_reply_prefix: dict[str, list[str]] = defaultdict(list)
    for phrase in located_fact.phrases:
        reply_prefix = scorer.decode_tokens(phrase.span.ids[prompt_length : phrase.start]).strip()
        phrases_by_reply_prefix[reply_prefix].append(phrase.text)
    return [
        ForgetTarget(
            _truncate_prefix(join_prompt_and_answer(fact.prompt, reply_prefix)),
            tuple(phrases),
            question=fact.prompt if fact.is_question else "",
            reply_prefix=reply_prefix,
        )
        for reply_prefix, phrases in phrases_by_reply_prefix.items()
    ]


def _split_fact(fact: Fact) -> Iterator[ForgetTarget]:
    answer = fact.answers[0]
    if not is_sentence(answer):
        yield ForgetTarget(_truncate_prefix(fact.prompt), fact.answers)
        return
    for start, end in find_fact_phrases(fact.prompt, answer):
        prefix = _truncate_prefix(f"{fact.prompt} {answer[:start]}")
        yield ForgetTarget(prefix, (answer[start:end],))


def _truncate_prefix(text: str) -> str:
    return " ".join(text.split()[-_MAX_PREFIX_WORDS:])
