"""Validation of the scores that a policy returns."""

import pytest
import torch

from evals import UserError
from tests.eviction.ledgers import CallbackPolicy, create_full_ledger, create_passage


@pytest.mark.parametrize(
    ("compute_scores", "message"),
    [
        (lambda pool: pool.age[0], r"CallbackPolicy.* returned \[40\].*\[4, 40\]"),
        (lambda pool: None, "CallbackPolicy.* returned NoneType"),
        (lambda pool: pool.random() * torch.nan, "CallbackPolicy.* returned NaN"),
        (lambda pool: pool.agee, "CallbackPolicy.* failed at ledgers.py line .*agee"),
        (lambda pool: pool.keys, "no 'keys' signal"),
    ],
)
def test_invalid_policy_raises_user_error(compute_scores, message):
    ledger = create_full_ledger(CallbackPolicy(compute_scores))
    with pytest.raises(UserError, match=message):
        ledger.evict_and_append(create_passage(0))
