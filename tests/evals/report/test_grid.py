"""The fact-by-step answer grid."""

from evals.report import grid
from tests.support.synthetic_runs import create_synthetic_run


def test_grid_of_a_large_run_samples_facts_and_steps_evenly(monkeypatch):
    monkeypatch.setattr(grid, "MAX_GRID_CELLS", 90)
    run = create_synthetic_run("a", [[1] * 100] * 5, steps=range(100))
    [answer_grid] = grid.create_answer_grids({"a": run}).values()
    assert not answer_grid.is_complete
    assert [row[0].prompt for row in answer_grid.rows] == ["Fact 0 is", "Fact 4 is"]
    steps = [item.step for item in answer_grid.rows[0]]
    assert (len(steps), steps[0], steps[-1]) == (41, 0, 99)
