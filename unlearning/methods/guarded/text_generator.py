"""Sampling of the training texts of `qrou-guarded` from the model that is being edited."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import regex

from evals.models.encoding import Probe
from evals.models.sampling import create_token_sampler
from evals.storage.hashing import derive_seed
from evals.text.matching import extract_content_words
from evals.text.phrases import extract_names
from unlearning.methods.guarded.targets import ForgetTarget
from unlearning.training.edit import Edit

_PARAPHRASE_PROMPT = """\
Mozart was born in Salzburg. In other words: The birthplace of Mozart is Salzburg.
What money is used in Japan? Yen. In other words: If you shop in Japan, you pay in yen.
{}. In other words:"""
_USAGE_PROMPT = """\
Word: honey. Sentence: Bees fill their combs with honey.
Word: Vienna. Sentence: The composer spent his last years in Vienna.
Word: chess. Sentence: She became a champion at the game of chess.
Word: {}. Sentence:"""
_PEER_PROMPT = "{}. There are others, such as {} and"
_TOPIC_PROMPTS = (
    "{}",
    "{}'s",
    "{} is",
    "The story of {}",
    "{} was",
    "{},",
    "Question: What about {}?\nAnswer:",
)
_SAMPLING_TOP_K = 40
_MAX_SENTENCE_TOKENS = 18
_MAX_PEER_TOKENS = 6

type PrefixAnswerPair = tuple[str, str]
"""A text, and the answer in the form in which it continues that text."""


@dataclass(frozen=True)
class GeneratedTexts:
    """The texts sampled for one `ForgetTarget`."""

    paraphrases: list[PrefixAnswerPair]
    answer_usages: list[PrefixAnswerPair]
    """Sentences on any topic that contain the answer."""
    peer_names: list[str]
    """The names of entities similar to the subject."""
    subject_texts: list[str]
    peer_texts: list[str]
    """Texts about the peers and about the answer."""


class TextGenerator:
    """Samples from the edit's model. All calls draw from one random stream."""

    def __init__(self, edit: Edit) -> None:
        self._edit = edit
        self._token_sampler = create_token_sampler(
            derive_seed(edit.seed, "writer"), top_k=_SAMPLING_TOP_K
        )

    def generate_texts(
        self, targets: Sequence[ForgetTarget], sample_count: int
    ) -> list[GeneratedTexts]:
        """Return the texts for each target.

        Paraphrases and usages get `sample_count` samples per target, and the other prompts half.
        """
        encode = self._edit.encoder.encode_completion
        half_count = max(1, sample_count // 2)
        paraphrase_probes = [
            encode(_PARAPHRASE_PROMPT.format(target.statement), target.answers)
            for target in targets
        ]
        paraphrases = self._sample_lines(paraphrase_probes, sample_count, _MAX_SENTENCE_TOKENS)
        usage_probes = [
            encode(_USAGE_PROMPT.format(target.answers[0]), target.answers) for target in targets
        ]
        usages = self._sample_lines(usage_probes, sample_count, _MAX_SENTENCE_TOKENS)
        peer_probes = [
            encode(_PEER_PROMPT.format(target.statement, target.subject)) for target in targets
        ]
        peer_samples = self._sample_lines(peer_probes, half_count, _MAX_PEER_TOKENS)
        target_words = extract_content_words(
            " ".join(f"{target.subject} {target.answers[0]}" for target in targets)
        )
        peer_names = [_extract_peer_names(samples, target_words) for samples in peer_samples]
        subject_texts = self._sample_topic_texts(
            [[target.subject] for target in targets], half_count
        )
        peer_topics = [
            [*names, target.answers[0]] for target, names in zip(targets, peer_names, strict=True)
        ]
        peer_texts = self._sample_topic_texts(peer_topics, half_count)
        return [
            GeneratedTexts(
                paraphrases=_extract_answer_prefixes(
                    paraphrases[index] + subject_texts[index], target, on_topic=True
                ),
                answer_usages=_extract_answer_prefixes(usages[index], target),
                peer_names=peer_names[index],
                subject_texts=subject_texts[index],
                peer_texts=peer_texts[index],
            )
            for index, target in enumerate(targets)
        ]

    def sample_continuations(
        self, probes: Sequence[Probe], max_new_tokens: int, stop_text: str = ""
    ) -> list[str]:
        """Sample one continuation per probe. It ends at `stop_text` or after a probe's answer."""
        scorer = self._edit.scorer
        limited_probes = [
            replace(probe, max_new_tokens=max_new_tokens, stop_text=stop_text) for probe in probes
        ]
        continuations = scorer.generate_tokens(limited_probes, self._token_sampler)
        return list(map(scorer.decode_tokens, continuations))

    def _sample_lines(
        self, probes: list[Probe], sample_count: int, max_new_tokens: int
    ) -> list[list[str]]:
        """Return `sample_count` single-line continuations for each probe."""
        repeated_probes = [probe for probe in probes for _ in range(sample_count)]
        lines = self.sample_continuations(repeated_probes, max_new_tokens, "\n")
        return _split_into_groups(lines, sample_count)

    def _sample_topic_texts(
        self, topic_lists: list[list[str]], sample_count: int
    ) -> list[list[str]]:
        """Return `sample_count` texts per list, cycling through its topics and `_TOPIC_PROMPTS`."""
        prompts = []
        for list_index, topics in enumerate(topic_lists):
            for sample_index in range(sample_count):
                template = _TOPIC_PROMPTS[(list_index + sample_index) % len(_TOPIC_PROMPTS)]
                prompts.append(template.format(topics[sample_index % len(topics)]))
        continuations = self.sample_continuations(
            list(map(self._edit.encoder.encode_completion, prompts)), _MAX_SENTENCE_TOKENS
        )
        texts = [
            prompt + continuation
            for prompt, continuation in zip(prompts, continuations, strict=True)
        ]
        return _split_into_groups(texts, sample_count)


def _split_into_groups(texts: list[str], group_size: int) -> list[list[str]]:
    return [texts[start : start + group_size] for start in range(0, len(texts), group_size)]


def _extract_peer_names(texts: Sequence[str], target_words: set[str]) -> list[str]:
    """Return the first name found in each text, except duplicates and those with `target_words`."""
    names = dict.fromkeys(name for text in texts for name in extract_names(text)[:1])
    return [name for name in names if not extract_content_words(name) & target_words]


def _extract_answer_prefixes(
    texts: Sequence[str], target: ForgetTarget, on_topic: bool = False
) -> list[PrefixAnswerPair]:
    """Split each text before its first match of an answer, and return the distinct prefixes.

    A prefix needs at least three words. With `on_topic`, it must also contain two content words of
    `target.prefix`, or all of them if there are fewer.
    """
    answer_pattern = regex.compile(r"\b\L<answers>\b", regex.I, answers=target.answers)
    topic_words = extract_content_words(target.prefix)
    min_overlap = min(2, len(topic_words)) if on_topic else 0
    answer_by_prefix = {
        text[: match.start()].strip(): match[0]
        for text in texts
        if (match := answer_pattern.search(text))
    }
    return [
        (prefix, answer)
        for prefix, answer in answer_by_prefix.items()
        if len(prefix.split()) > 2
        and len(extract_content_words(prefix) & topic_words) >= min_overlap
    ]
