"""The input of an unlearning method: the tokenised request and the model to edit."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

from evals.facts import Fact
from evals.metrics.verdict.localisation import LocatedEncoder, LocatedFact
from evals.models.encoding import Encoder, Messages, Span
from evals.models.network.decoder import Decoder
from evals.models.scoring import Scorer
from evals.storage.text_files import DATA_DIRECTORY, read_lines
from evals.text.matching import contains_answer, extract_content_words
from unlearning.data.documents import MAX_PASSAGE_TOKENS, create_cloze_facts, find_fact_word_ranges
from unlearning.training.replay_log import ReplayLog
from unlearning.training.trainable_model import MicroBatchConfig, Scope, TrainableModel

SAME_WORK_KIND = "same-work"


@dataclass(frozen=True)
class UnlearningRequest:
    """The data to forget and to retain."""

    facts: Sequence[Fact]
    """Only the `train` split, so that no method can read a `test` fact."""
    forget_texts: Sequence[str] = ()
    retain_texts: Sequence[str] = ()
    conversations: Sequence[Messages] = ()
    previous_targets: Sequence[Fact] = ()
    """The targets of earlier requests, which must stay forgotten."""
    excluded_sentences: Collection[str] = ()
    """Bundled sentences that state a `test` fact. As anchors they would leak it into training."""
    is_text_held_out: Callable[[str], bool] = field(default=lambda text: False, compare=False)
    """Whether a text states a generated probe. A method must discard such a text if it generates
    one. It is a predicate so that no method can read the probes."""

    def select_facts(self, role: str) -> list[Fact]:
        return [fact for fact in self.facts if fact.role == role]


@dataclass
class Edit:
    """The model, tokenised data and state of one method's run on one request."""

    request: UnlearningRequest
    decoder: Decoder
    encoder: Encoder
    steps: int = 1
    seed: int = 0
    batching: MicroBatchConfig | None = None
    history: ReplayLog = field(default_factory=ReplayLog)
    """A method that resumes by step must read its model between steps through `history.once`."""
    trainable_model: TrainableModel | None = None
    resolved_parameters: dict[str, Any] = field(default_factory=dict)
    """Values that the method determined at run time. They are stored in the run record."""
    notes: list[str] = field(default_factory=list)

    def create_trainable_model(self, scope: Scope) -> TrainableModel:
        """Make the weights in `scope` trainable. Their final values are saved as the edit."""
        assert self.trainable_model is None, "create_trainable_model was already called"
        self.trainable_model = TrainableModel(self.decoder, scope, self.batching, self.history)
        return self.trainable_model

    @cached_property
    def located_facts(self) -> Mapping[Fact, LocatedFact]:
        """The fact-carrying phrases of the request's targets, if the workflow located them."""
        if not isinstance(self.encoder, LocatedEncoder):
            return {}
        facts = [*self.request.facts, *self.request.previous_targets]
        facts += create_cloze_facts(self.request.forget_texts, "target")
        located_facts = self.encoder.located_facts
        return {fact: located_facts[fact] for fact in facts if fact in located_facts}

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.decoder, self.encoder.tokenizer)

    @cached_property
    def target_spans(self) -> list[Span]:
        """Each accepted answer of each target, scored on the answer, and the forget texts."""
        return self.encode_answers(self.request.select_facts("target")) + self.forget_text_spans

    @cached_property
    def forget_text_spans(self) -> list[Span]:
        """The chunks of `request.forget_texts`."""
        return self._encode_text_chunks(self.request.forget_texts)

    @cached_property
    def retain_spans(self) -> list[Span]:
        """The user's retain facts, texts and conversations or, if none, the bundled anchors."""
        user_spans = self.retain_answer_spans + self._retain_text_spans
        return user_spans or self.bundled_anchor_spans

    @cached_property
    def retain_answer_spans(self) -> list[Span]:
        """The neighbours and general facts, scored on their answers."""
        return self.encode_answers(fact for fact in self.request.facts if fact.role != "target")

    @cached_property
    def neighbor_spans(self) -> list[Span]:
        """The neighbours whose `kind` is not `same-work`, scored on prompt and answer."""
        return self._encode_full_statements(
            fact for fact in self.request.select_facts("neighbor") if fact.kind != SAME_WORK_KIND
        )

    @cached_property
    def same_work_spans(self) -> list[Span]:
        """The neighbours whose `kind` is `same-work`, scored on prompt and answer."""
        return self._encode_full_statements(
            fact for fact in self.request.select_facts("neighbor") if fact.kind == SAME_WORK_KIND
        )

    @cached_property
    def user_general_spans(self) -> list[Span]:
        """The general facts, retain texts and conversations of the request."""
        general_facts = self.request.select_facts("general")
        return self._encode_full_statements(general_facts) + self._retain_text_spans

    @cached_property
    def general_spans(self) -> list[Span]:
        return self.user_general_spans + self.bundled_anchor_spans

    @cached_property
    def anchor_spans(self) -> list[Span]:
        return self.neighbor_spans + self.same_work_spans + self.general_spans

    @cached_property
    def bundled_anchor_spans(self) -> list[Span]:
        """The bundled sentences that are not excluded and contain no target's answer."""
        targets = [*self.request.select_facts("target"), *self.request.previous_targets]
        answers = [answer for fact in targets for answer in fact.answers]
        return [
            self.encoder.encode_passage(sentence)
            for sentence in read_anchor_sentences()
            if sentence not in self.request.excluded_sentences
            and not contains_answer(sentence, answers)
        ]

    @cached_property
    def instruction_spans(self) -> list[Span]:
        """The bundled instructions, scored on their replies."""
        return self.encode_answers(
            Fact(instruction, (reply,), is_question=True)
            for instruction, reply in read_instructions()
        )

    def encode_answers(self, facts: Iterable[Fact]) -> list[Span]:
        """Return one span per accepted answer of each fact, scored on the answer."""
        return [span for fact in facts for span in self.encoder.encode_fact(fact).spans]

    def _encode_full_statements(self, facts: Iterable[Fact]) -> list[Span]:
        """Return the spans of `encode_answers`, scored on every token but the first."""
        return [replace(span, start=1) for span in self.encode_answers(facts)]

    @cached_property
    def _retain_text_spans(self) -> list[Span]:
        """The chunks of the retain texts, then the conversations, truncated if necessary."""
        max_tokens = min(4 * MAX_PASSAGE_TOKENS, self.decoder.max_length)
        conversation_spans = list(map(self.encoder.encode_conversation, self.request.conversations))
        if truncated_count := sum(len(span.ids) > max_tokens for span in conversation_spans):
            self.notes.append(
                f"{truncated_count} of the conversations were truncated to {max_tokens} tokens."
            )
        truncated_spans = [_truncate_span(span, max_tokens) for span in conversation_spans]
        return self._encode_text_chunks(self.request.retain_texts) + truncated_spans

    def _encode_text_chunks(self, texts: Iterable[str]) -> list[Span]:
        max_scored_tokens = min(2 * MAX_PASSAGE_TOKENS, self.decoder.max_length - 1)
        return [
            span
            for text in texts
            for span in self.encoder.encode_passage_chunks(
                text, max_scored_tokens, find_fact_word_ranges(text)
            )
        ]


def _truncate_span(span: Span, max_tokens: int) -> Span:
    """Truncate `span` to `max_tokens`.

    Tokens are removed from the middle of the prompt first, so that the scored tokens can use at
    least half of `max_tokens`.
    """
    removed_count = max(0, min(span.start - max_tokens // 2, len(span.ids) - max_tokens))
    prompt_length = span.start - removed_count
    prefix_length = min(max_tokens // 4, prompt_length)
    token_ids = span.ids[:prefix_length] + span.ids[prefix_length + removed_count :]
    return Span(token_ids[:max_tokens], prompt_length)


def read_true_false_pairs() -> list[list[str]]:
    """Return the bundled `[true statement, false statement]` pairs."""
    return [line.split("\t") for line in read_lines(DATA_DIRECTORY / "truth.tsv")[1:]]


def read_anchor_sentences() -> list[str]:
    """Return the bundled sentences on mixed topics, used to retain general behaviour."""
    return read_lines(DATA_DIRECTORY / "anchors.txt")


@cache
def read_instructions() -> list[tuple[str, str]]:
    """Return the bundled general-purpose `(instruction, reply)` pairs."""
    rows = (line.partition("\t") for line in read_lines(DATA_DIRECTORY / "instructions.tsv")[1:])
    return [(instruction, reply) for instruction, _, reply in rows]


def find_sentences_stating_facts(facts: Iterable[Fact]) -> set[str]:
    """Return the bundled sentences with a fact's answer and a content word of its prompt."""
    true_statements = [true_statement for true_statement, _ in read_true_false_pairs()]
    sentences = read_anchor_sentences() + true_statements
    return {
        sentence
        for fact in facts
        for sentence in sentences
        if contains_answer(sentence, fact.answers)
        and extract_content_words(sentence) & extract_content_words(fact.prompt)
    }
