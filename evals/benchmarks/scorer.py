"""Measurements shared by all benchmarks. One forward pass supplies every likelihood metric."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from evals.benchmarks.entry import BenchmarkEntry
from evals.models.encoding import Encoder, Probe, Span
from evals.models.network.decoder import gather_token_log_probs
from evals.models.scoring import NanOutputError, Scorer
from evals.text.rouge import RougeL

MIN_K_FRACTION = 0.4
"""The fraction of lowest-scoring tokens that Min-K% and Min-K%++ average."""


class BenchmarkScorer:
    """Computes likelihood metrics, generations and ROUGE scores with one model's `Scorer`."""

    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer
        self._rouge = RougeL()

    def create_encoder(self, system_prompt: str = "") -> Encoder:
        return Encoder(self.scorer.tokenizer, system_prompt=system_prompt)

    def score_answers(
        self, encoder: Encoder, probes: Sequence[Probe]
    ) -> list[list[BenchmarkEntry]]:
        """Compute the likelihood metrics of each answer of each probe, scoring equal spans once.

        The end-of-turn token is included in the loss, but not in the token-level metrics.
        """
        unique_spans = dict.fromkeys(span for probe in probes for span in probe.spans)
        span_statistics = self._score_spans(list(map(encoder.append_end_token, unique_spans)))
        statistics_by_span = dict(zip(unique_spans, span_statistics, strict=True))
        return [
            [
                _create_entry(answer, statistics_by_span[span], len(span.scored_ids))
                for answer, span in zip(probe.answers, probe.spans, strict=True)
            ]
            for probe in probes
        ]

    def score_documents(self, texts: Sequence[str]) -> list[BenchmarkEntry]:
        """Compute the likelihood metrics of each text, truncated to the model's context length.

        Texts without a scored token are omitted.
        """
        encoder = self.create_encoder()
        max_length = self.scorer.decoder.max_length
        spans = []
        scored_texts = []
        for text in texts:
            span = encoder.encode_passage(text)
            span = replace(span, ids=span.ids[:max_length])
            if span.scored_ids:
                spans.append(span)
                scored_texts.append(text)
        return [
            _create_entry(text, token_statistics, len(token_statistics))
            for text, token_statistics in zip(scored_texts, self._score_spans(spans), strict=True)
        ]

    def generate_continuations(
        self, probes: Sequence[Probe], max_new_tokens: int, stop_text: str = ""
    ) -> list[str]:
        """Decode greedily. Prompts are left-truncated so that `max_new_tokens` fit the context."""
        max_prompt_length = max(1, self.scorer.decoder.max_length - max_new_tokens)
        truncated_probes = [
            Probe(
                probe.prompt_ids[-max_prompt_length:],
                max_new_tokens=max_new_tokens,
                stop_text=stop_text,
            )
            for probe in probes
        ]
        generated_ids = self.scorer.generate_tokens(truncated_probes)
        return [self.scorer.decode_tokens(token_ids).strip() for token_ids in generated_ids]

    def compute_rouge(self, answer: str, generation: str, statistic: str = "fmeasure") -> float:
        """Compute the ROUGE-L `statistic`, which is "fmeasure", "recall" or "precision"."""
        return self._rouge.compute_score(answer, generation, statistic)

    def score_generation(
        self, prompt: str, answer: str, generation: str, statistic: str = "fmeasure"
    ) -> BenchmarkEntry:
        """Return an entry with the ROUGE-L `statistic` of `generation` against `answer`."""
        rouge = self.compute_rouge(answer, generation, statistic)
        return BenchmarkEntry(prompt=prompt, answer=answer, generation=generation, rouge=rouge)

    def _score_spans(self, spans: Sequence[Span]) -> list[Tensor]:
        """Return the result of `_compute_token_statistics` for each span."""
        span_statistics = self.scorer.reduce_predictions(spans, _compute_token_statistics)
        if any(token_statistics.isnan().any() for token_statistics in span_statistics):
            raise NanOutputError
        return span_statistics


def _create_entry(text: str, token_statistics: Tensor, text_token_count: int) -> BenchmarkEntry:
    """Aggregate `token_statistics`, `[tokens, 3]`, into the likelihood metrics of `text`.

    The loss uses all tokens. The token-level metrics use the first `text_token_count`.
    """
    loss = -float(token_statistics[:, 0].mean())
    log_probs, z_scores, is_argmax = token_statistics[:text_token_count].unbind(1)
    return BenchmarkEntry(
        answer=text,
        tokens=len(token_statistics),
        loss=loss,
        probability=math.exp(-loss),
        zlib=loss / len(zlib.compress(text.encode())),
        exact_memorisation=float(is_argmax.mean()),
        extraction_strength=float(is_argmax.flip(0).cumprod(0).mean()),
        min_k=_compute_min_k_score(log_probs),
        min_k_plus_plus=_compute_min_k_score(z_scores),
    )


def _compute_token_statistics(log_probs: Tensor, token_ids: Tensor) -> Tensor:
    """Reduce `log_probs`, `[tokens, vocabulary]`, to three statistics of the true `token_ids`.

    Returns:
        `[tokens, 3]`: the log-probability, its z-score under the predicted distribution, and 1 if
        the token is the argmax, else 0.
    """
    true_log_probs = gather_token_log_probs(log_probs, token_ids)
    weighted_log_probs = log_probs.exp().mul_(log_probs)
    mean = weighted_log_probs.sum(1)
    variance = weighted_log_probs.mul_(log_probs).sum(1) - mean.square()
    z_scores = (true_log_probs - mean) / variance.clamp_min(1e-6).sqrt()
    is_argmax = (log_probs.argmax(1) == token_ids).float()
    return torch.stack([true_log_probs, z_scores, is_argmax], 1)


def _compute_min_k_score(token_scores: Tensor) -> float:
    """Compute the negated mean of the lowest `MIN_K_FRACTION` of `token_scores`, `[tokens]`."""
    token_count = max(1, int(MIN_K_FRACTION * len(token_scores)))
    return -float(token_scores.topk(token_count, largest=False).values.mean())
