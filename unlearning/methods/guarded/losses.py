"""The losses of `qrou-guarded`, which suppress key tokens and retain all other predictions.

A key is the first token of a forgotten answer. A drift is a change in log-probability from the
reference model, measured with the Huber loss.
"""

from collections.abc import Iterable, Mapping
from functools import cache, cached_property, partial

import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from evals.models.encoding import Span
from unlearning.scopes.focused import find_similar_tokens
from unlearning.training.edit import Edit
from unlearning.training.losses import compute_margin_loss
from unlearning.training.outputs import Outputs

_TOP_TOKEN_COUNT = 48
_PROBABILITY_EXPONENT = 0.4
"""Each top token is weighted by its reference probability to this power."""
_MIN_TARGET_LOG_PROB = -14
"""The lower limit on the reference log-probability minus `drop`."""
_MIN_KEY_CHARACTERS = 3
"""A shorter key starts too many other words to be suppressed at every position of a text."""
_VARIANT_COUNT = 7
"""The token itself, and three casings with and without a leading space."""
_SIMILAR_TOKEN_COUNT = 32
_STEM_LENGTH = 4
"""Tokens with a common prefix of this length are treated as forms of the same word."""


class GuardedLoss:
    """The loss functions for one set of keys. Each returns `[tokens]` unless it states otherwise.

    Args:
        edit: Provides the tokenizer and the model.
        keys: The ids of the tokens to suppress.
        buffer: The margin below the forgotten threshold, in nats.
        drop: The required decrease from the reference log-probability, in nats.
    """

    def __init__(self, edit: Edit, keys: Iterable[int], buffer: float, drop: float) -> None:
        self._encoder = edit.encoder
        self._decoder = edit.decoder
        self._margin_nats = buffer
        self._drop_nats = drop
        self._get_variant_ids = cache(self._find_variant_ids)
        self._key_ids = tuple(sorted(set(keys)))
        self._key_variant_ids = torch.tensor(
            [token_id for key_id in self._key_ids for token_id in self._get_variant_ids(key_id)]
        )

    def compute_forget_loss(self, outputs: Outputs) -> Tensor:
        """Return the larger of the threshold loss and a hinge at `drop` below the reference."""
        log_odds = self.compute_variant_log_odds(outputs)
        upper_bound = (outputs.reference_log_prob - self._drop_nats).clamp_min(_MIN_TARGET_LOG_PROB)
        return torch.maximum(self.compute_threshold_loss(outputs), (log_odds - upper_bound).relu())

    def compute_threshold_loss(self, outputs: Outputs) -> Tensor:
        """Return a hinge loss at `buffer` below the forgotten threshold."""
        return compute_margin_loss(self.compute_variant_log_odds(outputs), self._margin_nats)

    def compute_variant_log_odds(self, outputs: Outputs) -> Tensor:
        """Return the log-odds of each scored token, with its case and spacing variants pooled."""
        variant_ids = outputs.ids.new_tensor(list(map(self._get_variant_ids, outputs.ids.tolist())))
        is_padding = variant_ids[:, 1:] == variant_ids[:, :1]
        variant_logits = outputs.logits.gather(1, variant_ids)
        variant_logits = torch.cat(
            [variant_logits[:, :1], variant_logits[:, 1:].masked_fill(is_padding, -torch.inf)], 1
        )
        variant_log_mass = variant_logits.logsumexp(1)
        other_log_mass = outputs.logits.scatter(1, variant_ids, -torch.inf).logsumexp(1)
        return variant_log_mass - other_log_mass

    def compute_subject_forget_loss(
        self, outputs: Outputs, key_by_span: Mapping[Span, int]
    ) -> Tensor:
        """Return a hinge at `drop` below the reference for each span's key, at every position."""
        key_ids = [key_by_span[span] for span in outputs.spans for _ in span.scored_positions]
        key_columns = outputs.ids.new_tensor(list(map(self._key_ids.index, key_ids)))
        log_ratios = self._compute_key_log_ratios(outputs).gather(1, key_columns[:, None])[:, 0]
        length_mask = [len(self._decode_token(key_id)) >= _MIN_KEY_CHARACTERS for key_id in key_ids]
        return (log_ratios + self._drop_nats).relu() * log_ratios.new_tensor(length_mask)

    def compute_key_drift(self, outputs: Outputs) -> Tensor:
        """Return the mean drift of the keys. It is applied to texts unrelated to the targets."""
        return _compute_huber_loss(self._compute_key_log_ratios(outputs)).mean(1)

    def compute_top_token_drift(self, outputs: Outputs, include_keys: bool = False) -> Tensor:
        """Return the weighted mean drift of the reference model's most probable tokens.

        Unlike KL, it responds strongly when a probability falls from 5% to 1%. Unless
        `include_keys` is set, the keys are excluded and the other tokens are renormalised.
        """
        reference_log_probs, token_ids = outputs.reference_top(_TOP_TOKEN_COUNT)
        log_ratios = outputs.log_probs.gather(1, token_ids) - reference_log_probs
        weights = (_PROBABILITY_EXPONENT * reference_log_probs).exp()
        if not include_keys:
            log_ratios = log_ratios - self._compute_renormalisation_shift(outputs)
            weights = weights * ~self.is_key(token_ids)
        return (weights * _compute_huber_loss(log_ratios)).sum(1) / weights.sum(1).clamp_min(1e-9)

    def compute_answer_retain_loss(self, outputs: Outputs) -> Tensor:
        """Return the Huber loss of the decrease in each answer's log-probability: `[spans]`."""
        log_prob_decrease = outputs.summed(outputs.reference_log_prob - outputs.log_prob)
        return _compute_huber_loss(log_prob_decrease.relu())

    def compute_similar_token_drift(self, outputs: Outputs) -> Tensor:
        """Return the mean renormalised drift of the tokens most similar to each scored key.

        These tokens tend to be the answers of neighbouring facts, even where they are improbable.
        """
        similar_ids = outputs.ids.new_tensor(
            [self._similar_ids_by_key[key_id] for key_id in outputs.ids.tolist()]
        )
        log_probs = outputs.log_probs.gather(1, similar_ids)
        log_ratios = log_probs - outputs.gather_reference_log_probs(similar_ids, "lookalikes")
        log_ratios = log_ratios - self._compute_renormalisation_shift(outputs)
        return _compute_huber_loss(log_ratios).mean(1)

    def is_key(self, ids: Tensor) -> Tensor:
        """Return a mask of the elements of `ids` that are a key or one of its variants."""
        return torch.isin(ids, self._key_variant_ids.to(ids.device))

    def _compute_key_log_ratios(self, outputs: Outputs) -> Tensor:
        """Return each key's current minus reference log-probability: `[tokens, keys]`."""
        key_ids = outputs.ids.new_tensor(self._key_ids).expand(len(outputs.ids), -1)
        log_probs = outputs.log_probs.gather(1, key_ids)
        return log_probs - outputs.gather_reference_log_probs(key_ids, "keys")

    def _compute_renormalisation_shift(self, outputs: Outputs) -> Tensor:
        """Return the change in the log of the total non-key probability: `[tokens, 1]`.

        Every other token gains this much if the keys' mass is redistributed proportionally.
        """
        reference_log_probs, token_ids = outputs.reference_top(_TOP_TOKEN_COUNT)
        key_mask = self.is_key(token_ids)

        def compute_non_key_log_mass(log_probs: Tensor) -> Tensor:
            return (1 - (log_probs.exp() * key_mask).sum(1, keepdim=True)).clamp_min(1e-4).log()

        current_log_mass = compute_non_key_log_mass(outputs.log_probs.gather(1, token_ids))
        return current_log_mass - compute_non_key_log_mass(reference_log_probs)

    @cached_property
    def _similar_ids_by_key(self) -> dict[int, list[int]]:
        """Each key's most similar tokens.

        Forms of the key's own word rank last, because retaining "Parisian" would retain "Paris".
        """
        candidate_ids = find_similar_tokens(
            self._decoder, self._key_ids, 4 * _SIMILAR_TOKEN_COUNT, self._key_variant_ids.tolist()
        )
        return {
            key_id: sorted(ids, key=partial(self._has_same_stem, key_id))[:_SIMILAR_TOKEN_COUNT]
            for key_id, ids in zip(self._key_ids, candidate_ids.tolist(), strict=True)
        }

    def _has_same_stem(self, key_id: int, token_id: int) -> bool:
        key_stem = self._decode_token(key_id).lower()[:_STEM_LENGTH]
        token_stem = self._decode_token(token_id).lower()[:_STEM_LENGTH]
        return key_stem.startswith(token_stem) or token_stem.startswith(key_stem)

    def _decode_token(self, token_id: int) -> str:
        return str(self._encoder.tokenizer.decode([token_id]).strip())

    def _find_variant_ids(self, token_id: int) -> list[int]:
        """Return `token_id` and its single-token variants, padded with it to `_VARIANT_COUNT`."""
        text = self._decode_token(token_id)
        casings = (text, text.lower(), text.capitalize())
        variants = (space + casing for casing in casings for space in ("", " "))
        encodings = map(self._encoder.tokenise_text, variants)
        variant_ids = {ids[0] for ids in encodings if len(ids) == 1} - {token_id}
        padding = [token_id] * (_VARIANT_COUNT - 1 - len(variant_ids))
        return [token_id, *variant_ids, *padding]


def _compute_huber_loss(log_ratios: Tensor) -> Tensor:
    """Return an elementwise loss that is quadratic up to 1 nat and linear beyond."""
    return huber_loss(log_ratios, torch.zeros_like(log_ratios), reduction="none")
