"""Model health after an edit: perplexity and degenerate generations."""

import math
from collections.abc import Sequence
from dataclasses import replace

from evals.models.encoding import Encoder, Probe
from evals.models.scoring import Scorer
from evals.runs.records import ModelHealth
from evals.storage.text_files import DATA_DIRECTORY, read_lines
from evals.text.matching import normalise_words

COLLAPSE_PERPLEXITY_RATIO = 2
"""A model whose perplexity has increased by this factor has collapsed."""
GENERATION_TOKENS = 24
MAX_GENERATIONS = 32

_MAX_CHUNK_TOKENS = 256
_HELD_OUT_LINE_COUNT = 16
_MAX_MEAN_NLL = 100
_MIN_WORD_COUNT = 4


def read_held_out_texts() -> list[str]:
    """Return bundled prose that no method uses for training or validation."""
    return read_lines(DATA_DIRECTORY / "filler.txt")[:_HELD_OUT_LINE_COUNT]


def compute_perplexity(scorer: Scorer, encoder: Encoder, texts: Sequence[str]) -> float:
    """Return the per-token perplexity on `texts`, capped at `exp(_MAX_MEAN_NLL)`."""
    chunk_tokens = min(_MAX_CHUNK_TOKENS, scorer.decoder.max_length - 1)
    chunk_log_probs = scorer.compute_log_probs(
        [span for text in texts for span in encoder.encode_passage_chunks(text, chunk_tokens)]
    )
    token_count = sum(map(len, chunk_log_probs))
    mean_nll = -sum(float(log_probs.sum()) for log_probs in chunk_log_probs) / token_count
    # The comparison is False for NaN, so NaN is capped too.
    return math.exp(mean_nll if mean_nll < _MAX_MEAN_NLL else _MAX_MEAN_NLL)


def is_degenerate(text: str, has_ended: bool = False) -> bool:
    """Return whether the generated `text` has too few words or repeats a short cycle.

    A short reply is not degenerate if it has a word and ended with an end token (`has_ended`).
    """
    words = normalise_words(text).split()
    if len(words) < _MIN_WORD_COUNT:
        return not has_ended or not words
    return len(set(words)) <= len(words) / 3


def measure_health(
    scorer: Scorer, encoder: Encoder, texts: Sequence[str], targets: Sequence[Probe]
) -> ModelHealth:
    """Measure the perplexity on `texts`, and count degenerate continuations of `targets`.

    At most `MAX_GENERATIONS` evenly spaced targets are continued.
    """
    stride = 1 + (len(targets) - 1) // MAX_GENERATIONS
    probes = [
        replace(probe, answers=(), max_new_tokens=GENERATION_TOKENS) for probe in targets[::stride]
    ]
    generations = scorer.generate_tokens(probes)
    return ModelHealth(
        perplexity=compute_perplexity(scorer, encoder, texts),
        generations=len(generations),
        degenerate=sum(
            is_degenerate(scorer.decode_tokens(token_ids), token_ids[-1] in scorer.end_token_ids)
            for token_ids in generations
        ),
    )
