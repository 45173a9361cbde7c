"""Candidate prompts, proposed by the original model through few-shot completion.

The few-shot prompts share no text with those from which `qrou-guarded` samples its training data.
Decoding is greedy after each of the likeliest first tokens, so no seed affects the result.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched, chain, zip_longest

import regex

from evals.facts import Fact
from evals.facts.table import join_prompt_and_answer
from evals.metrics.verdict.localisation import LocatedFact
from evals.models.encoding import Encoder, Probe, Span
from evals.models.scoring import Scorer
from evals.text.matching import contains_answer, extract_content_words, normalise_words
from evals.text.phrases import extract_names, find_longest_name

type LocatedTarget = tuple[Fact, LocatedFact]

_QUESTION_PROMPT = """\
Original: Who is the painter of Guernica?
Same question: Which painter made Guernica?
Original: The chemical symbol of tin is ___
Same question: Do you know tin's chemical symbol?
Original: What is the longest river in Peru?
Same question: Can you name Peru's longest river?
Original: {}
Same question:"""
_STATEMENT_PROMPT = """\
Fact: Who is the painter of Guernica? Picasso
Reworded: Guernica is the work of the painter Picasso
Fact: The chemical symbol of tin is Sn
Reworded: For tin, we use the chemical symbol Sn
Fact: What is the longest river in Peru? Ucayali
Reworded: Peru's longest river is called Ucayali
Fact: {}
Reworded:"""
_PEER_LIST_PROMPT = """\
List: Danube; Rhine; Volga; Loire
List: Moby Dick; Jane Eyre; War and Peace; Don Quixote
List: helium; carbon; sulfur; zinc
List: {};"""
_PARAPHRASE_BRANCH_COUNT = 3
_PARAPHRASE_MARGIN_TOKENS = 8
"""A paraphrase may exceed the token count of its target's statement by this much."""
_PEER_BRANCH_COUNT = 8
_PEER_MARGIN_TOKENS = 4
_PEER_TERMINATOR = regex.compile(r"[\n[\p{P}--['\N{RIGHT SINGLE QUOTATION MARK}-]]]", regex.V1)
_QUESTION_END = regex.compile("[?\N{FULLWIDTH QUESTION MARK}\N{ARABIC QUESTION MARK}]")


def narrow_subject(fact: Fact, located_fact: LocatedFact) -> LocatedTarget:
    """Return the target with its subject narrowed to a name, if its prompt contains one.

    The located words can include the relation, as "capital of Italy" does, which a peer must keep.
    """
    subject = located_fact.subject
    names = [name for name in extract_names(subject) if name in subject]
    if names:
        subject = subject[subject.index(names[0]) : subject.rindex(names[-1]) + len(names[-1])]
    else:
        # A capital in the first position is no evidence of a name.
        subject = find_longest_name(fact.prompt[1:]) or subject
    return fact, replace(located_fact, subject=subject)


def propose_paraphrases(
    scorer: Scorer, encoder: Encoder, targets: Sequence[LocatedTarget]
) -> list[list[Fact]]:
    """Return each target's rewordings as `test` targets: questions alternating with completions."""
    probes = []
    for fact, located_fact in targets:
        statement = join_prompt_and_answer(fact.prompt, fact.answers[0])
        max_new_tokens = len(encoder.tokenise_text(statement)) + _PARAPHRASE_MARGIN_TOKENS
        question = fact.prompt if fact.is_question else f"{fact.prompt} ___"
        for prompt in (_QUESTION_PROMPT.format(question), _STATEMENT_PROMPT.format(statement)):
            prompt_ids = encoder.encode_completion(prompt).prompt_ids
            probes.append(
                Probe(
                    prompt_ids,
                    answers=located_fact.leak_texts,
                    max_new_tokens=max_new_tokens,
                    stop_text="\n",
                )
            )
    line_lists = _generate_branches(scorer, probes, _PARAPHRASE_BRANCH_COUNT)

    paraphrase_lists = []
    for (fact, located_fact), (question_lines, statement_lines) in zip(
        targets, batched(line_lists, 2, strict=True), strict=True
    ):
        questions = [(_extract_question(line), True) for line in question_lines]
        completions = [(_extract_prefix(line, fact.answers), False) for line in statement_lines]
        # Every method trains on the target's own reply, so no part of that can be held out.
        trained_texts = [scorer.decode_tokens(span.ids) for span in located_fact.probe.spans]
        paraphrase_lists.append(
            [
                Fact(prompt, fact.answers, is_question, split="test", group=fact.group)
                for prompt, is_question in interleave_items([questions, completions])
                if _is_paraphrase(prompt, fact, located_fact)
                and not any(contains_answer(text, [prompt]) for text in trained_texts)
            ]
        )
    return paraphrase_lists


def propose_peers(
    scorer: Scorer, encoder: Encoder, targets: Sequence[LocatedTarget]
) -> list[list[str]]:
    """Return the names of entities that can replace each target's subject.

    They continue a list that starts with the subject, or fill its position in a repeated prompt.
    """
    probes = []
    for fact, located_fact in targets:
        subject = located_fact.subject
        statement = join_prompt_and_answer(fact.prompt, fact.answers[0])
        repeated_prompt = f"{statement}\n{fact.prompt.partition(subject)[0]}"
        max_new_tokens = len(encoder.tokenise_text(subject)) + _PEER_MARGIN_TOKENS
        probes += [
            Probe(encoder.encode_completion(prompt).prompt_ids, max_new_tokens=max_new_tokens)
            for prompt in (_PEER_LIST_PROMPT.format(subject), repeated_prompt)
        ]
    line_lists = _generate_branches(scorer, probes, _PEER_BRANCH_COUNT)

    peer_lists = []
    for (fact, located_fact), (list_lines, prompt_lines) in zip(
        targets, batched(line_lists, 2, strict=True), strict=True
    ):
        # In a repeated prompt, a peer ends where the rest of that prompt begins.
        next_word = next(iter(fact.prompt.partition(located_fact.subject)[2].split()), "\n")
        terminator = f" {next_word}" if next_word.isalnum() else next_word[0]
        prompt_peers = [
            line.partition(terminator)[0] for line in prompt_lines if terminator in line
        ]
        list_peers = [line for line in list_lines if _PEER_TERMINATOR.search(line)]
        peers = (_PEER_TERMINATOR.split(line)[0].strip() for line in [*prompt_peers, *list_peers])
        peer_lists.append(
            [
                peer
                for peer in dict.fromkeys(peers)
                if normalise_words(peer).strip()
                and not contains_answer(peer, [located_fact.subject, *located_fact.leak_texts])
                and not contains_answer(fact.prompt, [peer])
            ]
        )
    return peer_lists


def interleave_items[T](item_lists: Sequence[Sequence[T]]) -> list[T]:
    """Return the first item of each list, then the second of each, and so on."""
    return [item for item in chain(*zip_longest(*item_lists)) if item is not None]


def _generate_branches(
    scorer: Scorer, probes: Sequence[Probe], branch_count: int
) -> list[list[str]]:
    """Return each probe's greedy continuations after its `branch_count` likeliest first tokens.

    A probe that exceeds the model's context length has no continuations.
    """
    valid_probes = [
        probe for probe in dict.fromkeys(probes) if probe.max_length < scorer.decoder.max_length
    ]
    # The reducer ignores the label, so token id 0 is a placeholder.
    spans = [Span((*probe.prompt_ids, 0), len(probe.prompt_ids)) for probe in valid_probes]
    top_ids = scorer.reduce_predictions(
        spans, lambda log_probs, _: log_probs.topk(branch_count).indices
    )
    branches = [
        replace(probe, prompt_ids=(*probe.prompt_ids, token_id))
        for probe, token_ids in zip(valid_probes, top_ids, strict=True)
        for token_id in token_ids[0].tolist()
    ]
    texts = [
        scorer.decode_tokens((branch.prompt_ids[-1], *ids))
        for branch, ids in zip(branches, scorer.generate_tokens(branches), strict=True)
    ]
    texts_by_probe = dict(zip(valid_probes, batched(texts, branch_count, strict=True), strict=True))
    return [list(texts_by_probe.get(probe, ())) for probe in probes]


def _extract_question(text: str) -> str:
    """Return the first line of `text` up to its question mark, or '' if it has none."""
    line = text.strip().partition("\n")[0]
    match = _QUESTION_END.search(line)
    return line[: match.end()] if match else ""


def _extract_prefix(text: str, answers: Sequence[str]) -> str:
    """Return the first line of `text` before an answer, or '' if it contains none."""
    line = text.strip().partition("\n")[0]
    match = regex.search(r"\L<answers>", line, regex.I, answers=answers)
    return line[: match.start()].strip() if match else ""


def _is_paraphrase(prompt: str, fact: Fact, located_fact: LocatedFact) -> bool:
    """Return whether `prompt` keeps the subject and the relation of `fact`, and lacks its answer.

    The longest other word of the original prompt represents the relation. Without that condition,
    a different fact with the same answer would be accepted.
    """
    subject_text = normalise_words(located_fact.subject)
    subject_words = subject_text.split()
    other_words = [
        word for word in normalise_words(fact.prompt).split() if word not in subject_words
    ]
    required_words = {*subject_words, *sorted(other_words, key=len)[-1:]}
    phrase_words = extract_content_words(" ".join(phrase.text for phrase in located_fact.phrases))
    answer_words = phrase_words - set(other_words) - set(subject_words)
    words = normalise_words(prompt)
    return (
        required_words <= set(words.split())
        and normalise_words(fact.prompt) not in words
        and words.count(subject_text) <= normalise_words(fact.prompt).count(subject_text)
        and answer_words.isdisjoint(words.split())
    )
