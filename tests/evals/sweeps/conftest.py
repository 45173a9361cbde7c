"""Fixtures of the sweep tests."""

import pytest


@pytest.fixture
def grid(small_run_options):
    """A grid of small runs that has no policy or method yet, with the sanity check disabled."""
    settings = {name: value for name, value in small_run_options.items() if name != "out"}
    return settings | {"evict": {"gate": False}}
