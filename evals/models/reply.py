"""The result of scoring one probe."""

from typing import Any

from pydantic import BaseModel, Field


class ProbeReply(BaseModel):
    """A model's answer probabilities and greedy continuation for one probe."""

    accuracy: float
    """1 if the greedy continuation contains an accepted answer, else 0."""
    probability: float
    """The geometric mean of the answer's token probabilities."""
    whole_answer: float
    """The joint probability of all answer tokens."""
    first_token: float
    """The probability of the token at `Span.key_position`, the first that states the fact."""
    generation: str
    """The text of the greedy continuation."""
    ended: bool = False
    """Whether the model generated an end token."""
    prediction: Any = Field(default=None, exclude=True)
    """Log-probabilities `[vocabulary]` at the key position, if `Probe.stores_prediction` is set."""
