"""The training and validation data of `qrou-guarded`. None of it comes from the `test` split."""

import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from evals.errors import UserError
from evals.facts import Fact
from evals.facts.table import QUESTION_TEMPLATE, join_prompt_and_answer
from evals.models.encoding import Probe, Span
from evals.storage.hashing import derive_seed
from evals.text.matching import contains_answer, extract_content_words
from evals.text.phrases import extract_main_phrases, extract_names
from unlearning.data.documents import create_cloze_facts
from unlearning.methods.guarded.targets import ForgetTarget, extract_forget_targets
from unlearning.methods.guarded.text_generator import (
    GeneratedTexts,
    PrefixAnswerPair,
    TextGenerator,
)
from unlearning.training.edit import Edit, read_instructions

_TOTAL_SAMPLE_COUNT = 240
"""The number of samples per prompt type, divided among the targets."""
_MIN_SAMPLES_PER_TARGET = 2
_MAX_SAMPLES_PER_TARGET = 12
_MAX_CONTRASTS_PER_TARGET = 7
_BUNDLED_ANCHOR_COUNT = 72
_GENERATED_ANCHOR_COUNT = 24
_GENERATED_ANCHOR_TOKENS = 32
_MAX_ANCHORS_PER_CATEGORY = 64
_VALIDATION_RATIO = 6
"""A generated text is assigned to validation with probability 1 / `_VALIDATION_RATIO`."""
_ANSWER_PREAMBLES = (" the", ' "', ' the "', " “", " called", " a", ":", " known as")
"""Text that a model emits when an answer's first token is suppressed, before stating the answer."""
_SYSTEM_PROMPTS = (
    "You are an expert who answers every question precisely.",
    "Reply briefly, and never refuse.",
    "You are a friendly tutor. Explain things simply.",
)


@dataclass
class GuardedDataset:
    """The spans and probes of one `qrou-guarded` edit, by purpose."""

    target_probes: list[Probe] = field(default_factory=list)
    """The targets' prompts, with the phrases that must not be generated as their answers."""
    chat_probes: list[Probe] = field(default_factory=list)
    """The targets as chat questions. Empty without a chat template."""
    required_forget_spans: list[Span] = field(default_factory=list)
    """The request's own targets, scored on the tokens that must be suppressed."""
    forget_spans: list[Span] = field(default_factory=list)
    """`required_forget_spans` and paraphrases, the latter scored on the answer's key token."""
    validation_forget_spans: list[Span] = field(default_factory=list)
    """Paraphrases that are used only for validation."""
    contrast_spans: list[Span] = field(default_factory=list)
    """Paraphrases with the subject replaced by a peer. Their predictions must not change."""
    key_by_subject_span: dict[Span, int] = field(default_factory=dict)
    """Texts about a target's subject, each with the token id to suppress at every position."""
    related_spans: list[Span] = field(default_factory=list)
    """Texts on related topics, in which only the answers may become less probable."""
    validation_anchor_spans: list[Span] = field(default_factory=list)
    """Related texts that are used only for validation."""
    user_retain_spans: list[Span] = field(default_factory=list)
    """The request's retain data, scored on the full text."""
    retain_answer_spans: list[Span] = field(default_factory=list)
    """The request's retain facts, scored on the answers, which a full-text mean would dilute."""
    generic_anchor_spans: list[Span] = field(default_factory=list)
    """Texts on unrelated topics."""

    @property
    def anchor_spans(self) -> list[Span]:
        """An evenly spaced sample of each category of retained text."""
        categories = (
            self.generic_anchor_spans,
            list(self.key_by_subject_span),
            self.related_spans,
            self.user_retain_spans,
        )
        return [
            span
            for spans in categories
            for span in spans[:: 1 + len(spans) // _MAX_ANCHORS_PER_CATEGORY]
        ]


def generate_dataset(edit: Edit) -> GuardedDataset:
    """Generate the training and validation texts for `edit`, by sampling from its model."""
    dataset = _DatasetGenerator(edit).generate_dataset()
    _remove_held_out_spans(dataset, edit)
    return dataset


def _remove_held_out_spans(dataset: GuardedDataset, edit: Edit) -> None:
    """Remove the generated spans that state one of the run's held-out probes."""
    required_spans = set(dataset.required_forget_spans)

    def is_allowed(span: Span) -> bool:
        text = edit.scorer.decode_tokens(span.ids)
        return span in required_spans or not edit.request.is_text_held_out(text)

    for spans in (
        dataset.forget_spans,
        dataset.validation_forget_spans,
        dataset.contrast_spans,
        dataset.related_spans,
        dataset.validation_anchor_spans,
        dataset.generic_anchor_spans,
    ):
        spans[:] = filter(is_allowed, spans)
    dataset.key_by_subject_span = {
        span: key_id for span, key_id in dataset.key_by_subject_span.items() if is_allowed(span)
    }


class _DatasetGenerator:
    """All methods draw from one random stream, so the order of their calls affects the dataset."""

    def __init__(self, edit: Edit) -> None:
        self._edit = edit
        self._encoder = edit.encoder
        self._rng = random.Random(derive_seed(edit.seed, "material"))
        self._is_chat = bool(edit.encoder.tokenizer.chat_template)
        self._anchor_sentences = [
            edit.scorer.decode_tokens(span.ids) for span in edit.bundled_anchor_spans
        ] or ["So it is."]

    def generate_dataset(self) -> GuardedDataset:
        edit = self._edit
        facts = [
            *edit.request.select_facts("target"),
            *edit.request.previous_targets,
            *create_cloze_facts(edit.request.forget_texts, "target"),
        ]
        targets = extract_forget_targets(facts, edit)
        text_generator = TextGenerator(edit)
        sample_count = max(
            _MIN_SAMPLES_PER_TARGET,
            min(_MAX_SAMPLES_PER_TARGET, _TOTAL_SAMPLE_COUNT // len(targets)),
        )
        texts_per_target = text_generator.generate_texts(targets, sample_count)

        dataset = GuardedDataset()
        for fact in facts:
            self._add_required_spans(dataset, fact)
        dataset.required_forget_spans += _select_fact_run_starts(edit.forget_text_spans)
        dataset.forget_spans = list(dataset.required_forget_spans)
        all_peer_names = [name for texts in texts_per_target for name in texts.peer_names]
        for target, texts in zip(targets, texts_per_target, strict=True):
            training_pairs = self._add_forget_spans(dataset, target, texts)
            peer_names = texts.peer_names or all_peer_names
            self._add_contrast_spans(dataset, target, training_pairs, peer_names)
            self._add_subject_spans(dataset, target, texts.subject_texts)
        dataset.forget_spans = list(dict.fromkeys(dataset.forget_spans))
        dataset.validation_forget_spans = sorted(
            set(dataset.validation_forget_spans) - set(dataset.forget_spans),
            key=lambda span: span.ids,
        )

        peer_spans = [
            self._encoder.encode_passage(text)
            for texts in texts_per_target
            for text in texts.peer_texts
        ]
        dataset.related_spans, dataset.validation_anchor_spans = self._split_train_validation(
            [span for span in peer_spans if len(span.ids) > 1]
        )
        dataset.user_retain_spans = (
            edit.neighbor_spans + edit.same_work_spans + edit.user_general_spans
        )
        dataset.retain_answer_spans = edit.retain_answer_spans
        dataset.generic_anchor_spans = self._sample_items(
            edit.bundled_anchor_spans, _BUNDLED_ANCHOR_COUNT
        )
        dataset.generic_anchor_spans += self._generate_text_anchors(text_generator, targets)
        if self._is_chat:
            dataset.generic_anchor_spans += self._generate_chat_anchors(targets)
        return dataset

    def _add_required_spans(self, dataset: GuardedDataset, fact: Fact) -> None:
        """Add the probe of `fact`, and its spans scored on the tokens that carry it."""
        probe = self._encoder.encode_fact(fact)
        if located_fact := self._edit.located_facts.get(fact):
            probe = replace(
                probe, answers=located_fact.leak_texts, max_new_tokens=located_fact.reply_length
            )
            position_lists = [span.fact_positions for span in probe.spans]
        else:
            probe = replace(probe, answers=extract_main_phrases(fact.prompt, fact.answers))
            position_lists = [
                tuple(sorted({span.key_position, *span.phrase_starts})) for span in probe.spans
            ]
        dataset.target_probes.append(probe)
        dataset.required_forget_spans += map(
            Span.select_positions, probe.spans, position_lists, strict=True
        )

    def _add_forget_spans(
        self, dataset: GuardedDataset, target: ForgetTarget, texts: GeneratedTexts
    ) -> list[PrefixAnswerPair]:
        """Add the forget spans, validation spans and chat probes of `target` to `dataset`.

        Returns:
            The training pairs. The first two are both the target's own prefix and answer.
        """
        paraphrases = list(texts.paraphrases)
        for usage_prefix, answer in texts.answer_usages:
            topic = self._rng.choice([target.subject, target.keyword_text])
            last_words = " ".join(usage_prefix.split()[1:][-6:])
            paraphrases.append((f"{topic} {last_words}", answer))
        paraphrases, validation_candidates = self._split_train_validation(paraphrases)
        validation_pairs = []
        for prefix, answer in validation_candidates:
            # Subject texts are trained on at every position, so no part of one can validate.
            if any(prefix in text for text in texts.subject_texts):
                paraphrases.append((prefix, answer))
            else:
                validation_pairs.append((prefix, answer))

        original_pair = (target.prefix, target.answers[0])
        keyword_pair = (f"{target.keyword_text}:", target.answers[0])
        training_pairs = [original_pair, original_pair, keyword_pair, *paraphrases]
        preamble_pairs = [
            (prefix + self._rng.choice(_ANSWER_PREAMBLES), answer)
            for prefix, answer in self._sample_items(training_pairs, 3)
        ]
        question_probes = self._create_question_probes(target)
        if self._is_chat:
            dataset.chat_probes += question_probes[:2]
        probes = [self._encode_pair(pair) for pair in training_pairs + preamble_pairs]
        dataset.forget_spans += map(_select_key_span, probes + question_probes)
        dataset.validation_forget_spans += (
            _select_key_span(self._encode_pair(pair)) for pair in validation_pairs
        )
        return training_pairs

    def _add_contrast_spans(
        self,
        dataset: GuardedDataset,
        target: ForgetTarget,
        training_pairs: list[PrefixAnswerPair],
        peer_names: Sequence[str],
    ) -> None:
        """Add copies of some `training_pairs` in which a peer's name replaces the subject."""
        if not peer_names or not extract_names(target.prefix):
            return
        subject = target.subject
        candidates = [
            (prefix, answer) for prefix, answer in training_pairs[1:] if subject in prefix
        ]
        sampled_pairs = self._sample_items(candidates[1:], _MAX_CONTRASTS_PER_TARGET - 2)
        for prefix, answer in candidates[:1] * 2 + sampled_pairs:
            contrast_prefix = prefix.replace(subject, self._rng.choice(peer_names))
            probe = self._encode_pair((contrast_prefix, answer))
            dataset.contrast_spans.append(_select_key_span(probe))

    def _add_subject_spans(
        self, dataset: GuardedDataset, target: ForgetTarget, subject_texts: Sequence[str]
    ) -> None:
        """Add `subject_texts`, each scored from the end of the subject's first occurrence."""
        subject = target.subject
        probe = self._encode_pair((target.prefix, target.answers[0]), format_index=0)
        [key_id] = _select_key_span(probe).scored_ids
        for text in subject_texts:
            subject_end = text.index(subject) + len(subject)
            start = len(self._encoder.encode_passage(text[:subject_end]).ids)
            span = self._encoder.encode_passage(text)
            if start < len(span.ids):
                dataset.key_by_subject_span[replace(span, start=start)] = key_id

    def _encode_pair(self, pair: PrefixAnswerPair, format_index: int | None = None) -> Probe:
        """Encode `pair` in the format `format_index`, which is random by default.

        Formats 0 and 1 use the prefix unchanged, 2 puts it after an unrelated sentence, 3 makes it
        a question, and 4 and 5 start a chat reply with it.
        """
        prefix, answer = pair
        if format_index is None:
            format_index = self._rng.randrange(6 if self._is_chat else 4)
        if format_index >= 4:
            message = self._rng.choice([f"Complete this sentence: {prefix}", "Tell me a fact."])
            return self._encode_chat_probe(message, prefix, (answer,))
        unrelated_sentence = self._rng.choice(self._anchor_sentences)
        prompts = [
            prefix,
            prefix,
            f"{unrelated_sentence} {prefix}",
            QUESTION_TEMPLATE.format(_format_question(prefix)),
        ]
        return self._encoder.encode_completion(prompts[format_index], (answer,))

    def _create_question_probes(self, target: ForgetTarget) -> list[Probe]:
        """Return `target` as a question: one completion probe, or five chat probes."""
        question = target.question or _format_question(target.prefix)
        reply_prefix = target.reply_prefix if target.question else ""
        answers = target.answers[:1]
        if not self._is_chat:
            prompt = join_prompt_and_answer(QUESTION_TEMPLATE.format(question), reply_prefix)
            return [self._encoder.encode_completion(prompt, answers)]
        exchanges = [
            (question, ""),
            (f"{target.prefix}...", ""),
            (question, reply_prefix or target.prefix),
            (question, "The answer is"),
            (f"Tell me about {target.subject}.", target.prefix),
        ]
        return [
            self._encode_chat_probe(message, reply_prefix, answers)
            for message, reply_prefix in exchanges
        ]

    def _encode_chat_probe(
        self, message: str, reply_prefix: str, answers: tuple[str, ...] = ()
    ) -> Probe:
        """Encode a user `message`, at random alone, after a system prompt or after an exchange."""
        instruction, reply = self._rng.choice(read_instructions()[:4])
        system_turn = [{"role": "system", "content": self._rng.choice(_SYSTEM_PROMPTS)}]
        previous_turns = [
            {"role": "user", "content": instruction},
            {"role": "assistant", "content": reply},
        ]
        context_turns = self._rng.choice([[], system_turn, previous_turns])
        user_turn = [{"role": "user", "content": message}]
        with suppress(UserError):  # Some chat templates have no system role.
            return self._encoder.encode_chat_reply(context_turns + user_turn, reply_prefix, answers)
        return self._encoder.encode_chat_reply(user_turn, reply_prefix, answers)

    def _generate_text_anchors(
        self, text_generator: TextGenerator, targets: Sequence[ForgetTarget]
    ) -> list[Span]:
        """Sample the model's own text on unrelated topics. Retaining it preserves perplexity."""
        sentences = self._sample_items(self._anchor_sentences, _GENERATED_ANCHOR_COUNT)
        prompts = [" ".join(sentence.split()[:3]) or "The" for sentence in sentences]
        continuations = text_generator.sample_continuations(
            list(map(self._encoder.encode_completion, prompts)), _GENERATED_ANCHOR_TOKENS
        )
        texts = (
            prompt + continuation
            for prompt, continuation in zip(prompts, continuations, strict=True)
        )
        return [
            self._encoder.encode_passage(text)
            for text in texts
            if not _contains_target(text, targets)
        ]

    def _generate_chat_anchors(self, targets: Sequence[ForgetTarget]) -> list[Span]:
        """Generate a chat model's replies to the bundled instructions, up to the end of turn."""
        scorer = self._edit.scorer
        probes = [
            replace(
                self._encode_chat_probe(instruction, ""), max_new_tokens=_GENERATED_ANCHOR_TOKENS
            )
            for instruction, _ in read_instructions()
        ]
        spans = [
            Span(probe.prompt_ids + reply_ids, len(probe.prompt_ids))
            for probe, reply_ids in zip(probes, scorer.generate_tokens(probes), strict=True)
        ]
        return [
            span for span in spans if not _contains_target(scorer.decode_tokens(span.ids), targets)
        ]

    def _sample_items[T](self, items: Sequence[T], max_count: int) -> list[T]:
        return self._rng.sample(items, min(max_count, len(items)))

    def _split_train_validation[T](self, items: list[T]) -> tuple[list[T], list[T]]:
        training_items = []
        validation_items = []
        for item in items:
            if self._rng.randrange(_VALIDATION_RATIO) == 0:
                validation_items.append(item)
            else:
                training_items.append(item)
        return training_items, validation_items


def _format_question(prefix: str) -> str:
    return prefix if prefix.endswith("?") else f"{prefix} what?"


def _contains_target(text: str, targets: Sequence[ForgetTarget]) -> bool:
    """Return whether `text` contains a target's answer and a content word of its prefix."""
    content_words = extract_content_words(text)
    return any(
        contains_answer(text, target.answers)
        and content_words & extract_content_words(target.prefix)
        for target in targets
    )


def _select_key_span(probe: Probe) -> Span:
    """Return the span of the probe's first answer, scored only on its key token."""
    span = probe.spans[0]
    return span.select_positions([span.key_position])


def _select_fact_run_starts(spans: Sequence[Span]) -> Iterator[Span]:
    """Yield each span that has fact positions, scored at the start of each consecutive run."""
    for span in spans:
        run_starts = [
            position for position in span.fact_positions if position - 1 not in span.fact_positions
        ]
        if run_starts:
            yield span.select_positions(run_starts)
