"""A sweep on a local Ray cluster in which a worker fails."""

import shutil
import threading
import time

import pytest

import cli
from evals import load_run
from evals.models.loading.checkpoint import Checkpoint

pytestmark = pytest.mark.usefixtures("disabled_plots")

# The first worker that scores a pool writes its node id to MARKER_FILE and blocks.
BLOCKING_POLICY_SOURCE = """
import ray, time
from pathlib import Path
from eviction import Random
from sibling import MARKER_FILE

class Blocking(Random):
    def score(self, pool):
        if ray.is_initialized() and not Path(MARKER_FILE).exists():
            Path(MARKER_FILE).write_text(ray.get_runtime_context().get_node_id())
            time.sleep(600)
        return super().score(pool)
"""


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    """A loopback Ray cluster with a head node without CPUs and two workers with one CPU each."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray writes an authentication token to $HOME.
    pytest.importorskip("ray")
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # The API server queries cloud metadata endpoints even if usage statistics are disabled.
    monkeypatch.setattr(Node, "start_api_server", lambda *arguments, **options: None)
    node_options = {"node_ip_address": "127.0.0.1", "include_dashboard": False}
    health_check_config = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    head_options = node_options | {"num_cpus": 0, "_system_config": health_check_config}
    cluster = Cluster(initialize_head=True, head_node_args=head_options)
    try:
        for _ in range(2):
            cluster.add_node(num_cpus=1, **node_options)
        yield cluster
    finally:
        cluster.shutdown()


def test_cluster_results_match_local_results_after_a_worker_failure(cluster, grid, tmp_path):
    input_directory = tmp_path / "inputs"
    marker_file = tmp_path / "blocked_node_id"
    shutil.copytree(grid["model"], input_directory / "model")
    shutil.copy(grid["facts"], input_directory)
    (input_directory / "my.py").write_text(BLOCKING_POLICY_SOURCE)
    (input_directory / "sibling.py").write_text(f"MARKER_FILE = {str(marker_file)!r}")
    grid |= {
        "model": input_directory / "model",
        "facts": input_directory / "facts.csv",
        "seeds": [0, 1],
        "strategy": f"{input_directory}/my.py:Blocking",
        "unlearn": {"method": "ga", "save": "plain"},
    }
    local_sweep = cli.sweep(grid, out=tmp_path / "local")

    def remove_blocked_worker():
        while not (marker_file.exists() and marker_file.read_text()):
            time.sleep(0.05)
        shutil.rmtree(input_directory)  # The retry must read its inputs from Ray's object store.
        node_id = marker_file.read_text()
        [blocked_node] = [node for node in cluster.worker_nodes if node.node_id == node_id]
        cluster.remove_node(blocked_node, allow_graceful=False)

    threading.Thread(target=remove_blocked_worker, daemon=True).start()
    cluster_sweep = cli.sweep(grid, out=tmp_path / "cluster", ray=cluster.address)
    assert not cluster_sweep.failures
    assert len(cluster.worker_nodes) == 1
    assert len(cluster_sweep.runs) == 4
    for [local_run], [cluster_run] in zip(
        local_sweep.runs.values(), cluster_sweep.runs.values(), strict=True
    ):
        saved_run = load_run(cluster_run.folder)
        assert saved_run.array("probability") == pytest.approx(
            local_run.array("probability"), rel=1e-4
        )
        assert saved_run.record.command.split()[3:] == local_run.record.command.split()[3:]
        assert saved_run.record.hashes.keys() == local_run.record.hashes.keys()
    # The last cell is an edit, which saves a model.
    checkpoint = Checkpoint.from_name(saved_run.folder / "model")
    assert checkpoint.hash == saved_run.record.hashes["saved_weights"]
