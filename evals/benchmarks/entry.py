"""The schema of one item in a benchmark log."""

from pydantic import BaseModel


class BenchmarkEntry(BaseModel):
    """The measurements of one item. A loss is the mean negative log-likelihood per token."""

    prompt: str = ""
    answer: str = ""
    generation: str | None = None
    tokens: int | None = None
    loss: float | None = None
    probability: float | None = None
    paraphrased_loss: float | None = None
    perturbed_losses: list[float] | None = None
    truth_ratio: float | None = None
    option_probability: float | None = None
    rouge: float | None = None
    exact_memorisation: float | None = None
    extraction_strength: float | None = None
    zlib: float | None = None
    min_k: float | None = None
    min_k_plus_plus: float | None = None
    leaks: bool | None = None
    correct: bool | None = None
