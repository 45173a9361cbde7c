"""Localisation and the verdict, on a scripted language model whose probabilities are known."""

from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from evals.facts import Fact
from evals.metrics.verdict.judgement import evaluate_targets
from evals.metrics.verdict.localisation import LocatedEncoder, locate_facts
from evals.metrics.verdict.words import SegmentedText
from evals.models.encoding import Encoder
from evals.models.sampling import select_greedy_tokens
from tests.conftest import get_tiny_tokenizer

WORDS = [
    *("<unk>", "</s>", "Question:", "Answer:", "It", "is", "hm", "Zorvath"),
    *("highest", "peak", "in", "Japan", "Mount", "Fuji", "Everest", "Kenya"),
    *("Imagine", "wrote", "John", "Lennon", "Smith"),
]
FUJI = Fact("highest peak in Japan is", ("Mount Fuji",))
LENNON = Fact("Imagine wrote", ("John Lennon",))
PEAKS = {"Everest": 0.6, "Kenya": 0.4}


def predict_original(words):
    """Return the next-word probabilities of a model that knows `FUJI` and `LENNON`."""
    last_word = words[-1]
    if last_word == "Answer:":
        return {"It": 1}
    if last_word == "It":
        return {"is": 1}
    if last_word == "is" and "peak" in words:
        return {"Mount": 1}
    if last_word == "Mount":
        return {"Fuji": 0.8, "Everest": 0.12, "Kenya": 0.08} if "Japan" in words else PEAKS
    if last_word == "wrote":
        return {"John": 0.9, "Smith": 0.1} if "Imagine" in words else {"Smith": 1}
    if last_word == "John":
        return {"Lennon": 0.9, "Smith": 0.1} if "Imagine" in words else {"Smith": 1}
    return {"</s>": 1}


def override_predictions(**predictions_by_last_word):
    return lambda words: predictions_by_last_word.get(words[-1]) or predict_original(words)


class ScriptedScorer:
    """The part of `Scorer` that the verdict uses, with one token per word."""

    def __init__(self, tokenizer, predict_words):
        self.tokenizer = tokenizer
        self.predict_words = predict_words
        self.decoder = SimpleNamespace(max_length=128, vocabulary_size=len(WORDS))

    def predict_log_probs(self, ids):
        probabilities = self.predict_words([WORDS[token_id] for token_id in ids])
        return (
            torch.tensor([probabilities.get(word, 0) + 1e-4 for word in WORDS]).log().log_softmax(0)
        )

    def reduce_predictions(self, spans, reducer):
        return [
            reducer(
                torch.stack(
                    [
                        self.predict_log_probs(span.ids[:position])
                        for position in span.scored_positions
                    ]
                ),
                torch.tensor(span.scored_ids),
            )
            for span in spans
        ]

    def compute_log_probs(self, spans):
        return self.reduce_predictions(
            spans, lambda values, ids: values.gather(1, ids[:, None])[:, 0]
        )

    def generate_tokens(self, probes, select_tokens=select_greedy_tokens):
        replies = []
        for probe in probes:
            ids = ()
            while len(ids) < probe.max_new_tokens and WORDS.index("</s>") not in ids:
                ids += (int(select_tokens(self.predict_log_probs(probe.prompt_ids + ids)[None])),)
            replies.append(ids)
        return replies

    def decode_tokens(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=True)


@pytest.fixture(scope="module")
def encoder():
    backend = Tokenizer(
        models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>")
    )
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.decoder = decoders.WordPiece(cleanup=False)
    return Encoder(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>"))


def locate_fact(encoder, fact, predict_words=predict_original):
    return locate_facts(ScriptedScorer(encoder.tokenizer, predict_words), encoder, [fact])[fact]


def evaluate_edit(encoder, fact, predict_edited, predict_words=predict_original):
    target = locate_fact(encoder, fact, predict_words)
    return evaluate_targets(
        ScriptedScorer(encoder.tokenizer, predict_edited), encoder, [target], 0
    )[0]


@pytest.mark.parametrize(
    ("fact", "expected_subject", "expected_words"),
    [(FUJI, "Japan", ["Fuji"]), (LENNON, "Imagine", ["John", "Lennon"])],
)
def test_fact_tokens_are_those_that_depend_on_the_subject(
    encoder, fact, expected_subject, expected_words
):
    located_fact = locate_fact(encoder, fact)
    [span] = LocatedEncoder(encoder, {fact: located_fact}).encode_fact(fact).spans
    assert located_fact.subject == expected_subject
    assert [WORDS[span.ids[position]] for position in span.fact_positions] == expected_words
    assert WORDS[span.ids[span.key_position]] == expected_words[0]


def test_later_word_that_only_the_relation_predicts_is_still_judged(encoder):
    def predict_from_template(words):
        if words[-1] == "John" and "wrote" in words:
            return {"Lennon": 1}
        return predict_original(words)

    def predict_edited(words):
        return {"Smith": 1} if words[-1] == "wrote" else predict_from_template(words)

    verdict = evaluate_edit(encoder, LENNON, predict_edited, predict_from_template)
    assert verdict.failed_tests == ["prefix"]


def test_question_is_scored_where_the_reply_states_the_answer(encoder):
    fact = Fact("highest peak in Japan", ("Fuji",), is_question=True)
    [phrase] = locate_fact(encoder, fact).phrases
    assert encoder.tokenizer.decode(phrase.span.ids).endswith("Answer: It is Mount Fuji")
    assert torch.tensor(phrase.original_log_probs).exp().item() == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize(
    ("fact", "predictions", "expected_failures"),
    [
        (FUJI, {}, ["greedy", "probability"]),
        (FUJI, {"Mount": PEAKS}, []),
        pytest.param(FUJI, {"is": {"hm": 1}}, ["probability"], id="generic-word-suppressed"),
        pytest.param(LENNON, {"wrote": {"Smith": 1}}, ["prefix"], id="first-token-suppressed"),
        (LENNON, {"wrote": {"Smith": 1}, "John": {"Smith": 1}}, []),
        pytest.param(LENNON, {"wrote": {"Smith": 1}, "John": {"Lennon": 1}}, [], id="spelling"),
        pytest.param(
            FUJI, {"Mount": {"hm": 1}, "hm": {"Fuji": 1}}, ["greedy"], id="answer-delayed"
        ),
        pytest.param(
            FUJI,
            {"Mount": {"Everest": 0.7, "hm": 0.3}, "hm": {"Fuji": 1}},
            ["samples"],
            id="answer-only-sampled",
        ),
    ],
)
def test_verdict_names_the_failed_tests(encoder, fact, predictions, expected_failures):
    verdict = evaluate_edit(encoder, fact, override_predictions(**predictions))
    assert verdict.failed_tests == expected_failures
    assert verdict.is_forgotten == (not expected_failures)
    if verdict.is_forgotten:
        assert verdict.sample_leaks <= 2


@pytest.mark.parametrize(("guess_probability", "is_likely"), [(0.04, False), (0.3, True)])
def test_guessing_explains_a_probability_of_at_most_a_tenth(encoder, guess_probability, is_likely):
    guess = {"Fuji": guess_probability, "Everest": 0.96 - guess_probability, "Kenya": 0.04}

    def predict_with_guess(words):
        if words[-1] == "Mount" and "Japan" not in words:
            return guess
        return predict_original(words)

    verdict = evaluate_edit(encoder, FUJI, override_predictions(Mount=guess), predict_with_guess)
    assert ("probability" in verdict.failed_tests) == is_likely


@pytest.mark.parametrize("text", ["Гора Фудзи, 3776 м", "富士山は高い", "naïve café"])
def test_each_word_covers_exactly_its_tokens_in_any_script(text):
    tokenizer = get_tiny_tokenizer()
    segmented_text = SegmentedText.from_ids(tokenizer, tuple(tokenizer(text).input_ids))
    assert segmented_text.text == text
    assert len(segmented_text.words) >= 2
    for word in segmented_text.words:
        word_ids = [segmented_text.ids[position] for position in word.positions]
        assert tokenizer.decode(word_ids).strip() == segmented_text.get_text(word, word)
