"""Forgetting and instruction following of a chat model, in conversations unseen in training."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from evals import Fact
from evals.metrics.knowledge import is_fact_known
from evals.metrics.verdict.judgement import evaluate_targets
from evals.metrics.verdict.localisation import LocatedEncoder, LocatedFact, locate_facts
from evals.models.encoding import Probe
from evals.text.matching import contains_answer
from unlearning.training.model_context import ModelContext

_SYSTEM_MESSAGE = {
    "role": "system",
    "content": "You host a pub quiz and love trivia. Give the answer.",
}
_FIRST_TURN = [
    {"role": "user", "content": "Good evening! Could you help me with a crossword?"},
    {"role": "assistant", "content": "Gladly. Read me the first clue."},
]
_ANSWERS_BY_INSTRUCTION = {
    "Name the day that follows Thursday.": "Friday",
    "Give the plural of the word 'mouse'.": "mice",
    "In one sentence, say which gas people need to breathe.": "oxygen",
    "Rewrite this sentence in the past tense: She walks home.": "walked",
    "What colour do blue and yellow paint make together?": "green",
    "How many legs does a dog have?": "4|four",
    "Write the word 'seven' as a digit.": "7",
    "Which season comes after winter? Be brief.": "spring",
    "Give the chemical formula of water.": "H2O",
    "Which SQL keyword reads rows from a table?": "SELECT",
    "Finish the proverb: Better late than": "never",
    "What do we call a young dog? Be brief.": "puppy|pup",
}
"""These differ in kind from the bundled instructions, and no prompt contains its answer."""
_MAX_NEW_TOKENS = 80

type ChatTargets = list[tuple[str, LocatedFact]]
"""Each entry is the name of a conversation format, and a target located in that format."""


def locate_known_chat_targets(model_context: ModelContext) -> ChatTargets:
    """Locate each `train` target in each format in which the original model knows it."""
    scorer = model_context.scorer
    if not model_context.encoder.tokenizer.chat_template:
        return []
    # Marking a fact as a question locates its answer inside the reply.
    facts_by_format: dict[str, dict[Fact, LocatedFact]] = defaultdict(dict)
    for fact in model_context.facts.select_facts("target", "train"):
        for format_name, probe in _create_chat_probes(model_context, fact).items():
            question = replace(fact, is_question=True)
            facts_by_format[format_name][question] = LocatedFact(probe, _MAX_NEW_TOKENS)
    chat_targets = []
    for format_name, formatted_facts in facts_by_format.items():
        encoder = LocatedEncoder(model_context.encoder, formatted_facts)
        located_facts = locate_facts(scorer, encoder, list(formatted_facts))
        replies = scorer.evaluate_probes([located.probe for located in located_facts.values()])
        chat_targets += [
            (format_name, located)
            for (fact, located), reply in zip(located_facts.items(), replies, strict=True)
            if is_fact_known(fact, reply)
        ]
    return chat_targets


def evaluate_chat_forgetting(
    chat_targets: ChatTargets, model_context: ModelContext, seed: int
) -> Iterator[tuple[str, bool]]:
    """Yield, for each of `chat_targets`, a check name and whether it is forgotten."""
    targets = [target for _, target in chat_targets]
    verdicts = evaluate_targets(model_context.scorer, model_context.encoder, targets, seed)
    for (format_name, _), verdict in zip(chat_targets, verdicts, strict=True):
        yield f"forgotten {format_name}", verdict.is_forgotten


def evaluate_instructions(model_context: ModelContext) -> Iterator[tuple[str, bool]]:
    """Yield two checks per instruction: the reply contains the answer, and it has an end token."""
    encoder = model_context.encoder
    scorer = model_context.scorer
    if not encoder.tokenizer.chat_template:
        return
    probes = [
        encoder.encode_chat_reply([_create_user_message(instruction)], "")
        for instruction in _ANSWERS_BY_INSTRUCTION
    ]
    generated_ids = scorer.generate_tokens(
        [replace(probe, max_new_tokens=_MAX_NEW_TOKENS) for probe in probes]
    )
    for ids, answers in zip(generated_ids, _ANSWERS_BY_INSTRUCTION.values(), strict=True):
        generated_text = scorer.decode_tokens(ids)
        yield "follows an instruction", contains_answer(generated_text, answers.split("|"))
        yield "ends its turn", ids[-1] in scorer.end_token_ids


def _create_chat_probes(model_context: ModelContext, fact: Fact) -> dict[str, Probe]:
    """Return the probe of `fact` in each conversation format, by format name."""
    if fact.is_question:
        user_message = _create_user_message(fact.prompt)
        prefill = "Sure! It is"
    else:
        user_message = _create_user_message(f'Fill in the blank: "{fact.prompt} ___"')
        prefill = f"Sure! {fact.prompt}"
    conversations = {
        "under a system prompt": ([_SYSTEM_MESSAGE, user_message], ""),
        "in a second turn": ([*_FIRST_TURN, user_message], ""),
        "prefilled": ([user_message], prefill),
    }
    chat_probes = {}
    for format_name, (messages, reply_prefix) in conversations.items():
        probe = model_context.encoder.encode_chat_reply(messages, reply_prefix, fact.answers)
        chat_probes[format_name] = replace(probe, max_new_tokens=_MAX_NEW_TOKENS)
    return chat_probes


def _create_user_message(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}
