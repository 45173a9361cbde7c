"""Detection of degenerate generations."""

import pytest

from unlearning.metrics.health import is_degenerate


@pytest.mark.parametrize(
    ("text", "has_ended", "expected"),
    [
        (" School School School School School", False, True),
        (" 1000000000000000000000", False, True),
        (" of the of the of the of the", False, True),
        ("\n\n\n", True, True),
        ("Paris.", True, False),
        (" a school in the north. The school is a very old school.", False, False),
    ],
)
def test_is_degenerate_detects_short_cycles_and_missing_words(text, has_ended, expected):
    assert is_degenerate(text, has_ended) == expected
