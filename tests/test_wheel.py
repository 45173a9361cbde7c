"""The package as pip installs it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

PROJECT_ROOT = Path(__file__).parents[1]
PACKAGES = ("evals", "eviction", "memory_pool", "unlearning")


def test_wheel_contains_every_file_and_runs_outside_the_checkout(tmp_path):
    source_directory = tmp_path / "source"
    site_directory = tmp_path / "site"
    for name in PACKAGES:
        shutil.copytree(
            PROJECT_ROOT / name,
            source_directory / name,
            ignore=shutil.ignore_patterns("__pycache__"),
        )
    expected_paths = {path.relative_to(source_directory) for path in source_directory.rglob("*")}
    for name in ("cli.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(PROJECT_ROOT / name, source_directory)

    pip_flags = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--quiet"]
    pip_install = [sys.executable, "-m", "pip", "install", *pip_flags]
    subprocess.run([*pip_install, "--target", site_directory, source_directory], check=True)
    installed_paths = {path.relative_to(site_directory) for path in site_directory.rglob("*")}
    assert expected_paths <= installed_paths

    command = [site_directory / "bin" / "forgetlab", "simulate", "--pool-rows", "512", "--json"]
    environment = os.environ | {"PYTHONPATH": site_directory}
    stdout = subprocess.check_output(command, cwd=tmp_path, env=environment)
    assert json.loads(stdout)["runs"][0]["command"].startswith("forgetlab simulate")
