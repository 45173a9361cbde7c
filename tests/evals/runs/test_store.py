"""Validation of saved runs when they are loaded."""

import pytest

from evals import UserError, load_run
from evals.workflows.saving import save_run
from tests.support.synthetic_runs import SLOW_DECAY, create_synthetic_run


@pytest.mark.parametrize(
    ("file_name", "corrupt_text", "expected_message"),
    [
        ("run.json", lambda text: text.replace('"format": 1', '"format": 2'), "format 2, newer"),
        ("run.json", lambda text: text[:50], "corrupt"),
        ("items.jsonl", lambda text: text.split("\n", 1)[1], "missing or corrupt"),
    ],
)
def test_corrupt_or_newer_run_is_rejected(tmp_path, file_name, corrupt_text, expected_message):
    run = create_synthetic_run("a", SLOW_DECAY)
    save_run(run, tmp_path)
    file = run.folder / file_name
    file.write_text(corrupt_text(file.read_text()))
    with pytest.raises(UserError, match=expected_message):
        load_run(run.folder)
