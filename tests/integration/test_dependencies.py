"""The lock file, and the configuration of third-party libraries."""

import tomllib
from pathlib import Path

import pytest
from huggingface_hub import constants
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from evals.models.loading.checkpoint import Checkpoint

ROOT = Path(__file__).parents[2]


def test_lock_file_pins_every_declared_dependency_without_a_url():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    lock_text = (ROOT / "requirements.txt").read_text(encoding="utf-8")
    assert "://" not in lock_text
    pinned_versions = {}
    for line in lock_text.splitlines():
        if not line.startswith("#"):
            requirement = Requirement(line)
            [specifier] = requirement.specifier
            assert specifier.operator == "=="
            pinned_versions[canonicalize_name(requirement.name)] = specifier.version
    for declarations in (
        project["project"]["dependencies"],
        *project["project"]["optional-dependencies"].values(),
        *project["dependency-groups"].values(),
    ):
        for requirement in map(Requirement, declarations):
            assert pinned_versions[canonicalize_name(requirement.name)] in requirement.specifier


@pytest.mark.parametrize("name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
@pytest.mark.parametrize(("timeout", "expected"), [(1_500_000_000, 86_400), (600, 600)])
def test_hub_timeouts_are_clamped_before_a_download(
    get_tiny_model_path, monkeypatch, name, timeout, expected
):
    timeouts = []

    def download_snapshot(repository, allow_patterns):
        timeouts.append(getattr(constants, name))
        return get_tiny_model_path()

    monkeypatch.setattr(constants, name, timeout)
    monkeypatch.setattr("evals.models.loading.checkpoint.snapshot_download", download_snapshot)
    Checkpoint.from_name("organization/model")
    assert timeouts == [expected]
    assert getattr(constants, name) == timeout
