"""`simulate`, compared with closed forms."""

import pytest
from scipy.stats import binom

from evals import compare, load_run
from evals.runs.store import find_newest_runs
from eviction import POLICIES, simulate

SMALL_POOL_OPTIONS = {"layers": 8, "pool_rows": 500, "write_rows": 50, "steps": 12}


def test_random_policy_matches_closed_forms_at_default_size(tmp_path):
    [run] = simulate(out=tmp_path)
    survival = run.record.survival["per_layer"]
    assert round(run.record.layer_jaccard, 4) == 0.0101
    assert survival.low[20] < 0.98**20 < survival.high[20] < survival.low[20] + 0.005


def test_survival_is_binomial_per_layer_and_bernoulli_in_shared_drop_mode(tmp_path):
    per_layer_run, shared_run = simulate(
        **SMALL_POOL_OPTIONS, at_least=3, drop="per-layer,shared", out=tmp_path
    )
    probabilities = [0.9**step for step in range(13)]
    binomial_curves = {
        "per_layer": probabilities,
        "any_layer": [1 - (1 - p) ** 8 for p in probabilities],
        "m_layers": binom.sf(2, 8, probabilities),
    }
    for measure, binomial_curve in binomial_curves.items():
        for run, expected in ((per_layer_run, binomial_curve), (shared_run, probabilities)):
            assert run.record.survival[measure].chance == pytest.approx(expected)
            assert run.record.survival[measure].curve == pytest.approx(expected, abs=0.02)
    assert shared_run.record.layer_jaccard == 1


def test_fifo_retains_all_rows_of_a_write_until_it_leaves_the_window(tmp_path):
    [run] = simulate("fifo", **SMALL_POOL_OPTIONS | {"pool_rows": 520}, out=tmp_path)
    assert run.record.survival["any_layer"].curve == pytest.approx([1] * 10 + [0.4, 0, 0])


def test_all_selects_only_policies_that_read_no_model_signal(tmp_path, capsys):
    runs = simulate("all", **SMALL_POOL_OPTIONS, trials=5, out=tmp_path)
    assert [run.record.name for run in runs] == ["random", "fifo", "age", "hybrid", "sinks"]
    # The oracle is skipped without a warning.
    expected_warning_count = len(POLICIES.builtin_classes) - len(runs) - 1
    assert capsys.readouterr().err.count("which needs a model") == expected_warning_count
    assert not any(run.record.dead_signal for run in runs)


def test_simulated_runs_can_be_loaded_and_compared(tmp_path):
    strategy = "age:noise=1:correlation=1,age:noise=1:correlation=0,random:noise=1"
    runs = simulate(strategy, **SMALL_POOL_OPTIONS, trials=5, out=tmp_path)
    assert load_run(runs[0].folder) == runs[0]
    assert not find_newest_runs(tmp_path, "eviction")
    study = compare([run.folder for run in runs], out=tmp_path)
    assert (study.folder / "independence.png").is_file()
    assert "random:noise=1: Dead signal" in str(study)
