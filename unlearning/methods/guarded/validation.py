"""The measurements of `qrou-guarded`: validation between steps, and layer selection."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from evals.models.encoding import Probe, Span
from evals.models.network.attention import LaneAttention
from evals.models.packing import PackedSpans
from evals.text.matching import contains_answer
from unlearning.methods.guarded.losses import GuardedLoss
from unlearning.training.edit import Edit
from unlearning.training.losses import compute_margin_loss
from unlearning.training.outputs import Outputs
from unlearning.training.terms import LossFunction
from unlearning.training.trainable_model import TrainableModel

SAFETY_MARGIN_NATS = 2.0
"""The required margin below the forgotten threshold, to allow for untested quantisers."""
_EXTRA_GENERATED_TOKENS = 16
_MIN_REFERENCE_PROBABILITY = 0.05
_MIN_RETAINED_RATIO = 0.5
_LOGIT_LENS_RANK_FRACTION = 0.1
_MAX_LOGIT_LENS_SPANS = 32
_MIN_EDITED_LAYERS = 4
_MAX_EDITED_LAYERS = 8


class GuardedValidator:
    """Measures forgetting and retention with the model's current weights."""

    def __init__(
        self, edit: Edit, trainable_model: TrainableModel, guarded_loss: GuardedLoss
    ) -> None:
        self._scorer = edit.scorer
        self._trainable_model = trainable_model
        self._guarded_loss = guarded_loss

    def find_margin_violations(self, spans: Sequence[Span]) -> list[Span]:
        """Return the spans with a token less than `SAFETY_MARGIN_NATS` below the threshold."""

        def compute_violation(outputs: Outputs) -> Tensor:
            log_odds = self._guarded_loss.compute_variant_log_odds(outputs)
            return outputs.summed(compute_margin_loss(log_odds, SAFETY_MARGIN_NATS))

        violations = self._evaluate_spans(spans, compute_violation)
        return [span for span, violation in violations if violation > 0]

    def find_leaks(self, probes: Sequence[Probe]) -> list[Span]:
        """Return each greedy continuation that contains an answer, scored where the answer starts.

        If an answer occurs several times, the last occurrence is scored.
        """
        extended_probes = [
            replace(probe, max_new_tokens=probe.max_new_tokens + _EXTRA_GENERATED_TOKENS)
            for probe in probes
        ]
        continuations = self._scorer.generate_tokens(extended_probes)
        leaks = []
        for probe, generated_ids in zip(probes, continuations, strict=True):
            # The shortest suffix that contains an answer starts at the answer's first token.
            suffix_offsets = [
                offset
                for offset in range(len(generated_ids))
                if contains_answer(
                    self._scorer.decode_tokens(generated_ids[offset:]), probe.answers
                )
            ]
            if suffix_offsets:
                position = len(probe.prompt_ids) + suffix_offsets[-1]
                span = Span(probe.prompt_ids + generated_ids, position)
                leaks.append(span.select_positions([position]))
        return leaks

    def measure_forgotten_fraction(self, spans: Sequence[Span]) -> float | None:
        """Return the fraction of single-token `spans` below the threshold, or None if empty."""
        losses = self._evaluate_spans(
            spans, lambda outputs: compute_margin_loss(outputs.log_odds, 0)
        )
        return fmean(loss == 0 for _, loss in losses) if losses else None

    @torch.no_grad()
    def measure_retained_fraction(self, spans: Sequence[Span]) -> float | None:
        """Return the fraction of probable tokens that keep at least half of their probability.

        A probable token is a non-key token among the reference's top 4, with a probability of at
        least `_MIN_REFERENCE_PROBABILITY`. The result is None if there is no such token.
        """
        probability_ratios = [torch.empty(0)]
        for batch in self._trainable_model.split_into_micro_batches(spans):
            outputs = Outputs(self._trainable_model, batch)
            reference_log_probs, token_ids = outputs.reference_top(4)
            is_probable = reference_log_probs.exp() >= _MIN_REFERENCE_PROBABILITY
            token_mask = is_probable & ~self._guarded_loss.is_key(token_ids)
            log_ratios = outputs.log_probs.gather(1, token_ids) - reference_log_probs
            probability_ratios.append(log_ratios[token_mask].exp().cpu())
        is_retained = (torch.cat(probability_ratios) >= _MIN_RETAINED_RATIO).tolist()
        return fmean(is_retained) if is_retained else None

    @torch.no_grad()
    def _evaluate_spans(
        self, spans: Sequence[Span], compute_values: LossFunction
    ) -> list[tuple[Span, float]]:
        """Return `(span, value)` pairs. `compute_values` must return one value per span."""
        results: list[tuple[Span, float]] = []
        for batch in self._trainable_model.split_into_micro_batches(spans):
            values = compute_values(Outputs(self._trainable_model, batch)).tolist()
            results.extend(zip(batch, values, strict=True))
        return results


@torch.no_grad()
def select_layers_by_logit_lens(edit: Edit, spans: Sequence[Span]) -> list[int]:
    """Return the last `_MIN_EDITED_LAYERS` to `_MAX_EDITED_LAYERS` layers.

    The range starts at the first layer whose logit lens puts the median rank of the key tokens of
    `spans` in the top `_LOGIT_LENS_RANK_FRACTION` of the vocabulary.
    """
    decoder = edit.decoder
    layer_count = len(decoder.layers)
    min_first_layer = max(0, layer_count - _MAX_EDITED_LAYERS)
    max_first_layer = max(0, layer_count - _MIN_EDITED_LAYERS)
    sampled_spans = spans[:: 1 + len(spans) // _MAX_LOGIT_LENS_SPANS]
    packed_spans = PackedSpans(
        [span.select_positions([span.key_position]) for span in sampled_spans], decoder.device
    )
    attention = LaneAttention(decoder, packed_spans.packed_batch)
    hidden = decoder.embed_tokens(packed_spans.packed_batch.tokens.ids)
    hidden = decoder.run_layers(hidden, attention, range(min_first_layer))
    for layer in range(min_first_layer, max_first_layer):
        hidden = decoder.run_layers(hidden, attention, [layer])
        logits = decoder.compute_logits(hidden[packed_spans.predictor_nodes])
        ranks = (logits > logits.gather(1, packed_spans.scored_ids[:, None])).sum(1)
        if ranks.median() < _LOGIT_LENS_RANK_FRACTION * decoder.vocabulary_size:
            return list(range(layer, layer_count))
    return list(range(max_first_layer, layer_count))
