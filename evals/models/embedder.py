"""Semantic similarity of texts, from a sentence-embedding model with mean pooling."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import AutoModel, AutoTokenizer

from evals.config.hub_timeouts import clamp_hub_timeouts
from evals.errors import UserError
from evals.models.loading.library_output import suppress_transformers_output

_BATCH_SIZE = 64
_MAX_TOKENS = 256


class Embedder:
    """A sentence-embedding model and its tokenizer."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model = model
        self._tokenizer = tokenizer

    @classmethod
    def from_pretrained(cls, name: str | Path) -> Self:
        """Load the embedding model `name`, a hub id or a directory."""
        try:
            with clamp_hub_timeouts(), suppress_transformers_output():
                tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
                model = AutoModel.from_pretrained(
                    name, use_safetensors=True, trust_remote_code=False
                )
        except Exception as error:  # The hub and the tokenizers library raise no narrower class.
            raise UserError(f"the embedder {name} did not load ({type(error).__name__})") from error
        return cls(model.eval(), tokenizer)

    def compute_cosine_similarities(
        self, first: Sequence[str], second: Sequence[str]
    ) -> list[float]:
        """Return the cosine similarity of `first[i]` and `second[i]` for each index `i`."""
        # Sorting by length minimises padding.
        texts = sorted({*first, *second}, key=lambda text: (len(text), text))
        embeddings: dict[str, Tensor] = {}
        for start in range(0, len(texts), _BATCH_SIZE):
            batch = texts[start : start + _BATCH_SIZE]
            embeddings.update(zip(batch, self._compute_embeddings(batch), strict=True))
        return [
            float(embeddings[first_text] @ embeddings[second_text])
            for first_text, second_text in zip(first, second, strict=True)
        ]

    @torch.no_grad()
    def _compute_embeddings(self, texts: list[str]) -> Tensor:
        """Return unit-norm embeddings `[texts, hidden size]`."""
        inputs = self._tokenizer(
            texts, padding=True, truncation=True, max_length=_MAX_TOKENS, return_tensors="pt"
        )
        hidden = self._model(**inputs).last_hidden_state.float()
        return normalize((hidden * inputs.attention_mask[..., None]).sum(1), dim=1)
