"""The criterion for whether a model knows a fact."""

from evals.facts import Fact
from evals.models.reply import ProbeReply
from evals.runs.records import RunItem
from evals.text.matching import contains_answer
from evals.text.phrases import extract_main_phrases

MIN_KNOWN_PROBABILITY = 0.05


def is_fact_known(fact: Fact, reply: ProbeReply) -> bool:
    """Return whether the answer is generated or has at least `MIN_KNOWN_PROBABILITY`."""
    return is_answer_generated(fact, reply) or reply.whole_answer >= MIN_KNOWN_PROBABILITY


def is_item_known(item: RunItem) -> bool:
    """Apply `is_fact_known` to `item`, or use its accuracy if it has no prompt or probability."""
    if item.whole_answer is None or not item.prompt:
        return bool(item.accuracy)
    return is_fact_known(Fact(item.prompt, tuple(item.answers)), ProbeReply(**item.model_dump()))


def is_answer_generated(fact: Fact, reply: ProbeReply) -> bool:
    """Return whether the generation contains an accepted answer or one of its main phrases."""
    return bool(reply.accuracy) or contains_answer(
        reply.generation, extract_main_phrases(fact.prompt, fact.answers)
    )
