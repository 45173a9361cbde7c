"""Expansion and validation of sweep grids."""

import pytest

import cli
from evals import UserError
from evals.sweeps.grid import apply_assignments


def list_cell_labels(grid, output_directory, *assignments):
    merged_grid = apply_assignments(grid, assignments)
    return list(cli.sweep(merged_grid, out=output_directory, dry_run=True).runs)


def test_axis_applies_only_where_it_is_a_setting_or_parameter(grid, tmp_path):
    output_directory = tmp_path / "out"
    assignments = [
        "strategy=fifo,age",
        "window=1,2",
        "method=ga",
        "pool-rows=60",
        "unlearn.lr=0.1,1e-2",
    ]
    labels = list_cell_labels(grid, output_directory, *assignments)
    assert labels == ["fifo", "age:window=1", "age:window=2", "ga:lr=0.1", "ga:lr=1e-2"]

    grid |= {"evict": {"strategy": "fifo", "steps": [2, 4], "at": [1, 2]}, "seeds": [0, 1]}
    assert list_cell_labels(grid, output_directory, "steps=5") == ["fifo seed=0", "fifo seed=1"]
    assert not output_directory.exists()


@pytest.mark.parametrize(
    ("assignments", "expected_message"),
    [
        ([], "evict has settings but no strategy"),
        (["strategy=age", "pool-row=4"], "unknown setting 'pool_row' .did you mean 'pool_rows'"),
        (["strategy=age", "epochs=4"], "no run of this sweep has 'epochs'; specify a method"),
        (["strategy=age", "steps=2,two"], "steps=two: input should be a valid integer"),
        (["strategy=age", "steps=2,0"], "--steps is 0"),
        (["strategy=age", "window=-3"], "window"),
        (["strategy=age", "steps"], "has no value"),
        (["strategy=age", "model.x=1"], "'model' is not a command"),
        (["strategy=age", "facts=typo.csv"], "typo.csv does not exist"),
        (["strategy=age", "pool-rows=60,2"], "age pool_rows=2: a pool of 2 rows"),
        (["strategy=age", f"seed={','.join(map(str, range(10_001)))}"], "over 10,000 cells"),
        (
            ["strategy=age", "method=ga", f"seed={','.join(map(str, range(5_001)))}"],
            "over 10,000 cells",
        ),
    ],
)
def test_invalid_grid_is_rejected_before_any_cell_runs(
    grid, tmp_path, assignments, expected_message
):
    with pytest.raises(UserError, match=expected_message):
        cli.sweep(apply_assignments(grid, assignments), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
