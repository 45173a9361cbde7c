"""The warning of `evict` about targets that the model knows with no write."""

import csv

from evals import Study
from evals.runs.store import load_run
from memory_pool import evict


def test_evict_reports_the_count_of_targets_known_with_no_write(ungated_run_options, tmp_path):
    [run] = evict("fifo", **ungated_run_options)
    assert "no write" not in str(Study.create_from_runs([run]))

    # A random model "knows" the answer that it generates.
    known_item, *other_items = (item for item in run.before if item.split == "train")
    rows = [(known_item.prompt, known_item.generation)]
    rows += [(item.prompt, item.answers[0]) for item in other_items[:2]]
    facts_file = tmp_path / "known.csv"
    with facts_file.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("prompt", "answer"), *rows])
    [run] = evict("fifo", **ungated_run_options | {"facts": facts_file})
    output = str(Study.create_from_runs([load_run(run.folder)]))
    assert "The model knows 1 of 3 targets with no write" in output
