"""The command line: complete runs, plug-ins, error messages and exit codes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

from cli import main
from eviction import POLICIES

ROOT = Path(__file__).parents[2]

POLICY_PLUGIN_SOURCE = """
from dataclasses import dataclass
from eviction import Policy, PoolView

@dataclass
class Custom(Policy):
    sign: float = -1.0

    def score(self, pool: PoolView):
        return self.sign * pool.slot
"""


@pytest.fixture
def invoke_cli(small_run_options, tmp_path, monkeypatch):
    """Return a function that runs a command. `evict` and `unlearn` get `small_run_options`."""
    monkeypatch.chdir(tmp_path)
    run_flags = []
    for name, value in small_run_options.items():
        run_flags += [f"--{name}", str(value)]
    default_flags = {"evict": [*run_flags, "--no-gate"], "unlearn": run_flags}

    def invoke_command(command, *flags):
        return CliRunner().invoke(main, [command, *default_flags.get(command, []), *flags])

    return invoke_command


def test_compare_pairs_the_runs_of_evict_and_unlearn(invoke_cli):
    evict_result = invoke_cli("evict", "--strategy", "random,age", "--json")
    assert [run["name"] for run in json.loads(evict_result.stdout)["runs"]] == ["random", "age"]
    assert evict_result.stderr == "measuring 5 pools over 3 steps\n"
    assert "The saved model" in invoke_cli("unlearn", "--method", "qrou").stdout
    comparison = json.loads(invoke_cli("compare", "--json").stdout)
    assert [run["mechanism"] for run in comparison["runs"]] == ["eviction", "eviction", "edit"]
    assert len(comparison["comparisons"]) == 3 * 3 * 2
    assert all(test["paired"] for test in comparison["comparisons"])
    assert "qrou - age" in invoke_cli("compare", *comparison["folders"][1:], "--verbose").stdout


def test_policy_plugin_is_loaded_from_a_file_with_parameters(invoke_cli):
    Path("plugin.py").write_text(POLICY_PLUGIN_SOURCE)
    result = invoke_cli(
        "evict", "--strategy", "plugin.py:Custom,plugin.py:Custom:sign=1,fifo", "--json"
    )
    newest_first, oldest_first, fifo = json.loads(result.stdout)["runs"]
    assert (newest_first["name"], oldest_first["name"]) == ("Custom", "Custom:sign=1")
    expected_curve = fifo["curves"]["target"]["probability"]
    assert oldest_first["curves"]["target"]["probability"] == pytest.approx(
        expected_curve, rel=1e-4
    )
    assert newest_first["curves"] != fifo["curves"]


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("evict --facts absent.csv", "absent.csv does not exist; check the path"),
        ("evict --facts empty.csv", "empty.csv: line 2: the answer is empty; fill it in"),
        ("evict --strategy agee", "did you mean 'age'"),
        ("evict --strategy age:windw=3", "did you mean 'window'"),
        ("evict --strategy age:window=x", "valid integer"),
        ("evict --strategy age:noise=nan", "between 0 and"),
        ("evict --strategy fifo:x=1", "takes no parameters"),
        ("evict --strategy absent.py:Custom", "absent.py does not exist"),
        ("evict --strategy plugin.py:Missing", "specify plugin.py:Custom"),
        ("evict --strategy broken.py:Custom", "SyntaxError"),
        ("evict --model ./not/a/model", "is not a directory"),
        ("evict --model .", "no readable config.json"),
        ("evict --pool-rows 5", "smaller than one write"),
        ("evict --pool-rows 5000", "model's context; use --pool-rows"),
        ("evict --steps 0", "--steps is 0; specify 1 to"),
        ("evict --steps many", "not a valid integer"),
        ("evict --at 9", "outside steps 0 to 3"),
        ("evict --at 1;2", "write one as 0,5,10"),
        ("evict --drop both", "per-layer, shared"),
        ("evict --device tpu", "use --device cpu"),
        ("evict --out plugin.py", "cannot write to plugin.py"),
        ("evict --distractors absent.txt", "absent.txt does not exist"),
        ("unlearn --method ga2", "unknown method 'ga2'"),
        ("unlearn --method qrou:layers=9", "between 0 and 3"),
        ("unlearn --method qrou:lr=-1", "lr must be over 0"),
        ("unlearn --method npo:beta=nan", "finite"),
        ("unlearn --method ga+arr", "no method accepts '+arr'"),
        ("unlearn --method ga:scope=lor", "did you mean 'lora'"),
        ("unlearn --method ga:layers=top", "activation, gradient or a list"),
        ("unlearn --forget-text absent.txt", "absent.txt does not exist"),
        ("unlearn --retain-chat empty.csv", "empty.csv: line 1"),
        ("unlearn --earlier .", "is not an unlearn run"),
        ("evict --strategy hybrid:policy=agee", "did you mean 'age'"),
        ("evict --strategy age:correlation=1", "add :noise=VALUE"),
        ("evict --preset papr", "did you mean 'paper'"),
        ("evict --preset paper", "needs questions"),
        ("evict --domains auto", "fewer than two domains"),
        ("evict --at-least 5", "there are 4 layers"),
        ("evict --facts orphan.csv", "no passage states the target 'C is'"),
        ("simulate --strategy attention", "reads the signal 'attention', which needs a model"),
        ("simulate --strategy hybrid:policy=surprise:noise=1", "'hidden', which needs a model"),
        ("simulate --pool-rows 5", "smaller than one write"),
        ("compare empty.csv", "is not a run"),
        ("compare absent", "is not a run"),
        ("compare --retrain --retrains 1", "--retrains is 1; specify 2 to"),
        ("evict --exact", "--exact is a form of --purge"),
        ("evict --purge --domains auto", "leave out --purge"),
        ("limits --learner midpoit", "did you mean 'midpoint'"),
        ("limits --learner midpoint:c=500", "specify a smaller domain or --size"),
        ("limits --learner median --size 3", "a --size above --deletions"),
        ("limits --choices 9", "samples to enumerate"),
        ("limits --norm 3", "--norm, --change, --gap depend on each other"),
        ("limits --distance 3", "--distance, --noise depend on each other"),
        ("limits --alpha 1", "--alpha is 1.0"),
        ("limits --sigma nan", "--sigma is nan"),
        ("limits absent", "is not a run"),
    ],
)
def test_invalid_input_prints_one_line_and_exits_with_code_2(
    invoke_cli, command_line, expected_message
):
    Path("empty.csv").write_text("prompt,answer\nThe sky is,\n")
    Path("plugin.py").write_text(POLICY_PLUGIN_SOURCE)
    Path("orphan.csv").write_text("prompt,answer,split\nA is,b,train\nC is,d,test\n")
    Path("broken.py").write_text("class (")
    result = invoke_cli(*command_line.split())
    assert (result.exit_code, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    assert expected_message in line
    assert not list(Path().glob("runs/*"))


@pytest.mark.parametrize(
    "defect", ["missing tensors", "pickled", "truncated", "quantised", "config", "no tokenizer"]
)
def test_invalid_checkpoint_is_rejected_with_one_line(invoke_cli, get_tiny_model_path, defect):
    model_directory = Path(shutil.copytree(get_tiny_model_path(), "model"))
    weights_path = model_directory / "model.safetensors"
    if defect == "missing tensors":
        tensors = load_file(weights_path)
        save_file({name: tensors[name] for name in tensors if "3.mlp" not in name}, weights_path)
    elif defect == "pickled":
        weights_path.rename(model_directory / "pytorch_model.bin")
    elif defect == "truncated":
        weights_path.write_bytes(weights_path.read_bytes()[:5000])
    elif defect in ("quantised", "config"):
        key = "quantization_config" if defect == "quantised" else "hidden_size"
        config_path = model_directory / "config.json"
        config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {key: {"bits": 4}}))
    else:
        for path in model_directory.glob("tokenizer*"):
            path.unlink()
    result = invoke_cli("evict", "--model", "model")
    assert result.exit_code == 2
    assert len(result.stderr.splitlines()) == 1


def test_help_refers_to_list_which_names_every_policy():
    assert "`list`" in CliRunner().invoke(main, ["evict", "--help"]).stdout
    list_output = CliRunner().invoke(main, ["list"]).stdout
    assert all(name in list_output for name in POLICIES.builtin_classes)


@pytest.mark.parametrize(
    "command", ["", "evict", "unlearn", "teach", "simulate", "compare", "limits", "list"]
)
def test_help_does_not_import_slow_libraries(command):
    arguments = [sys.executable, "-X", "importtime", "cli.py", *command.split(), "--help"]
    result = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, check=True)
    imported_modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "click" in imported_modules
    assert not imported_modules & {"torch", "numpy", "pydantic", "matplotlib"}


def test_list_reports_the_source_settings_and_forget_only_flag_of_methods(invoke_cli):
    entries = json.loads(invoke_cli("list", "--json").stdout)["method"]
    methods = {entry["name"]: entry for entry in entries}
    assert all(method["source"] and method["about"] for method in methods.values())
    forget_only_names = {name for name, method in methods.items() if method["forget_only"]}
    assert forget_only_names == {"ga", "undial", "ceu", "kl", "lora-ga", "lora-kl"}
    assert methods["lora-ga+ar"]["settings"].items() >= {"scope": "lora", "active": 80}.items()
    assert "beta=4.5" in invoke_cli("list").stdout


def test_objective_plugin_accepts_a_scope_a_gradient_rule_and_active_retention(invoke_cli):
    Path("plugin.py").write_text(
        "from unlearning import Objective\n"
        "class Ascent(Objective):\n"
        "    def loss(self, outputs): return outputs.log_prob\n"
    )
    options = ":scope=lora-slug:rule=gru"
    result = invoke_cli(
        "unlearn", "--method", f"plugin.py:Ascent+ar{options},ga+ar{options}", "--json"
    )
    plugin_run, builtin_run = json.loads(result.stdout)["runs"]
    assert plugin_run["name"] == f"Ascent+ar{options}"
    assert plugin_run["losses"].keys() == {"forget", "active", "gru"}
    assert plugin_run["hashes"]["saved_weights"] == builtin_run["hashes"]["saved_weights"]


def test_failed_run_sets_exit_code_1_and_later_runs_still_complete(invoke_cli):
    result = invoke_cli("unlearn", "--method", "ga:forget=0,ga", "--json")
    assert [run["status"] for run in json.loads(result.stdout)["runs"]] == ["failed", "ok"]
    assert result.exit_code == 1
    assert "ga:forget=0 failed: No weight changed" in result.stderr
