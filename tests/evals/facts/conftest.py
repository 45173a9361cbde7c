"""Fixtures for the tests of the fact readers."""

import pytest

from evals import load_facts


@pytest.fixture
def load_content(tmp_path):
    """Return a function that writes text or bytes to a file and loads its facts."""

    def load_content(content, suffix=".csv"):
        path = tmp_path / f"facts{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_facts(path)

    return load_content
