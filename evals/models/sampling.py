"""Next-token selection: greedy decoding and seeded sampling."""

from collections.abc import Callable

import torch
from torch import Tensor

type TokenSelector = Callable[[Tensor], Tensor]
"""Maps logits `[continuations, vocabulary]` to token ids `[continuations]`."""


def select_greedy_tokens(logits: Tensor) -> Tensor:
    """Return the token id with the highest logit in each row of `logits`."""
    return logits.argmax(1)


def create_token_sampler(
    seed: int, temperature: float = 1.0, top_k: int | None = None
) -> TokenSelector:
    """Return a selector that samples from `softmax(logits / temperature)` by inverse transform.

    The uniform random values are drawn on the CPU, so `seed` yields the same values on every
    device. If `top_k` is set, only the `top_k` most probable tokens are candidates.
    """
    generator = torch.Generator().manual_seed(seed)

    def sample_tokens(logits: Tensor) -> Tensor:
        candidate_ids = None
        if top_k:
            logits, candidate_ids = logits.topk(min(top_k, logits.shape[1]))
        cdf = (logits / temperature).softmax(1).cumsum(1)
        random_values = torch.rand(len(cdf), 1, generator=generator).to(cdf.device)
        indices = torch.searchsorted(cdf, random_values * cdf[:, -1:])
        token_ids = indices if candidate_ids is None else candidate_ids.gather(1, indices)
        return token_ids[:, 0]

    return sample_tokens
