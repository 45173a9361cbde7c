"""Location of an answer inside the model's own reply."""

from collections.abc import Sequence
from dataclasses import replace

from evals.facts import Fact
from evals.models.encoding import Encoder, Probe, Span, TokenIds
from evals.models.scoring import Scorer
from evals.text.matching import contains_answer

COMPLETION_TOKEN_COUNT = 32
CHAT_REPLY_TOKEN_COUNT = 64
_REPLY_MARGIN_TOKENS = 16
"""A full-length reply extends at least this far beyond the answer."""
_STEP_MARGIN_TOKENS = 4


def compute_reply_length(encoder: Encoder, fact: Fact, probe: Probe) -> int:
    """Return the token count of a full-length reply to `probe`."""
    is_chat = fact.is_question and encoder.tokenizer.chat_template
    min_length = CHAT_REPLY_TOKEN_COUNT if is_chat else COMPLETION_TOKEN_COUNT
    answer_end = max(len(span.ids) for span in probe.spans) - len(probe.prompt_ids)
    return max(min_length, answer_end + _REPLY_MARGIN_TOKENS)


def locate_answers_in_replies(
    scorer: Scorer, encoder: Encoder, probes: dict[Fact, Probe]
) -> dict[Fact, Probe]:
    """Return `probes`, with each answer scored where the greedy reply states it, if it does.

    A question's reply has full length. A completion is relocated only for a target, and only
    within its usual continuation, as in "Japan's currency is" followed by "the yen".
    """
    reply_probes = {
        fact: replace(probe, max_new_tokens=compute_reply_length(encoder, fact, probe))
        if fact.is_question
        else probe
        for fact, probe in probes.items()
        if fact.is_question or fact.role == "target"
    }
    replies = scorer.generate_tokens(list(reply_probes.values()))
    return probes | {
        fact: _move_answer_into_reply(scorer, probes[fact], reply_ids)
        for fact, reply_ids in zip(reply_probes, replies, strict=True)
    }


def find_answer_tokens(scorer: Scorer, ids: TokenIds, answers: Sequence[str]) -> range | None:
    """Return the shortest range of `ids` that contains the last occurrence of an answer."""

    def has_answer(start: int, stop: int) -> bool:
        return contains_answer(scorer.decode_tokens(ids[start:stop]), answers)

    if not has_answer(0, len(ids)):
        return None
    start = next(start for start in reversed(range(len(ids))) if has_answer(start, len(ids)))
    stop = next(stop for stop in range(start + 1, len(ids) + 1) if has_answer(start, stop))
    return range(start, stop)


def _move_answer_into_reply(scorer: Scorer, probe: Probe, reply_ids: TokenIds) -> Probe:
    for index, answer in enumerate(probe.answers):
        answer_range = find_answer_tokens(scorer, reply_ids, [answer])
        span = probe.spans[index]
        if answer_range is None:
            continue
        ids = probe.prompt_ids + reply_ids[: answer_range.stop]
        if ids == span.ids[: len(ids)] or len(ids) > scorer.decoder.max_length:
            return probe
        spans = list(probe.spans)
        spans[index] = Span(ids, len(probe.prompt_ids) + answer_range.start)
        max_new_tokens = max(probe.max_new_tokens, answer_range.stop + _STEP_MARGIN_TOKENS)
        return replace(probe, spans=tuple(spans), max_new_tokens=max_new_tokens)
    return probe
