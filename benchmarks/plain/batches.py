"""Padded batches for a Hugging Face model, with logits at every position."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from evals.models.encoding import Span

IGNORE_INDEX = -100


class PaddedBatch:
    """Right-padded spans. Each attribute is `[spans, positions]`."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        sequences = [torch.tensor(span.ids) for span in spans]
        masks = [torch.ones_like(sequence) for sequence in sequences]
        self.token_ids = pad_sequence(sequences, batch_first=True).to(device)
        self.attention_mask = pad_sequence(masks, batch_first=True).to(device)
        self.labels = torch.full_like(self.token_ids, IGNORE_INDEX)
        """The scored token id that each position predicts, or `IGNORE_INDEX`."""
        for labels, span in zip(self.labels, spans, strict=True):
            predictor_positions = [position - 1 for position in span.scored_positions]
            labels[predictor_positions] = labels.new_tensor(span.scored_ids)
        self.scored_mask = self.labels != IGNORE_INDEX

    def run_model(self, model: Any, **options: Any) -> Any:
        """Return the output of `model` on this batch, without a key-value cache."""
        return model(
            input_ids=self.token_ids, attention_mask=self.attention_mask, use_cache=False, **options
        )

    def compute_log_probs(self, model: Any) -> Tensor:
        """Return the log-probabilities `[spans, positions, vocabulary]`."""
        return self.run_model(model).logits.float().log_softmax(-1)

    def compute_token_losses(self, model: Any) -> Tensor:
        """Return the negative log-likelihoods `[spans, positions]`, with 0 where unscored."""
        logits = self.run_model(model).logits.float().flatten(0, 1)
        return cross_entropy(logits, self.labels.flatten(), reduction="none").view_as(self.labels)

    def compute_masked_mean(self, values: Tensor) -> Tensor:
        """Return the mean of `values` `[spans, positions, ...]` over the scored positions."""
        return values[self.scored_mask].mean()
