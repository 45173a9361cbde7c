"""Answer transitions and position tertiles, on synthetic runs."""

from evals.runs.analyses import compute_tertile_accuracy
from tests.support.synthetic_runs import create_synthetic_run


def test_answer_transitions_depend_on_the_first_and_last_step():
    run = create_synthetic_run("a", [[1, 0, 1], [1, 1, 0], [1, 0, 0], [0, 0, 1], [0, 1, 0]])
    transitions = run.record.answer_transitions["target"]
    assert transitions.model_dump() == {"robust": 1, "forgot": 2, "recovered": 1, "never": 1}


def test_tertiles_split_at_the_quantiles_of_the_answer_positions():
    run = create_synthetic_run("a", [[1, 0, 0]] * 2 + [[1, 1, 0]] * 2 + [[1, 1, 1]] * 2)
    items_by_fact = [run.items[start : start + 3] for start in range(0, 18, 3)]
    for items, position in zip(items_by_fact, [0.0, 0.1, 0.15, 0.2, 0.3, 0.9], strict=True):
        items[0].answer_position = position
    tertiles = compute_tertile_accuracy(items_by_fact, [0, 1, 2])
    assert {
        name: (tertile.facts, tertile.per_step.value) for name, tertile in tertiles.items()
    } == {"early": (2, 0.25), "middle": (2, 0.75), "late": (2, 1.0)}
