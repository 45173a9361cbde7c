"""Run sweep cells on a Ray cluster.

Ray transfers the code, the inputs and the results, so no shared file system is required.
"""

import logging
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evals.errors import UserError
from evals.process import configure_process
from evals.runs.identity import list_visible_files
from evals.runs.records import Run, RunRecord
from evals.sweeps.cells import CellOutcomes, SweepCell
from evals.workflows.saving import save_run

_MAX_RETRIES = 3
"""The maximum number of times that a cell is restarted after a worker failure."""
_KEY_MISMATCH_MESSAGE = (
    "its inputs differ on the worker; use a hub model as an adapter's base, and seed every random "
    "attribute of a plug-in class"
)
_ROOT_PLACEHOLDER = "<root>"
"""The path prefix that a worker replaces with its temporary directory."""

type ByteArray = NDArray[np.uint8]
type WorkerResult = list[tuple[Run, dict[str, ByteArray]]] | str
"""Each run with its files by relative path, including any saved model, or an error message."""


def run_cells_on_cluster(
    address: str, cells: Mapping[str, SweepCell], cells_directory: Path
) -> CellOutcomes:
    """Run `cells` on the cluster at `address`, and yield their outcomes in order of completion.

    The runs of each cell are saved in `cells_directory / key`.

    Raises:
        UserError: If Ray is not installed, is already initialised, or is unreachable.
    """
    try:
        import ray
    except ImportError:
        raise UserError(
            '--ray requires Ray on Python 3.14; run pip install "ray[client]"'
        ) from None
    if ray.is_initialized():
        raise UserError("this process is already connected to Ray; call ray.shutdown() first")
    packages = {
        "evals",
        *(name for cell in cells.values() for name in cell.mechanism.worker_packages),
    }
    try:
        ray.init(
            address,
            runtime_env={"py_modules": list(map(import_module, sorted(packages)))},
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
    except (ConnectionError, ValueError) as error:
        raise UserError(f"cannot reach Ray at {address} ({error}); check the address") from None
    try:
        yield from _submit_cells(ray, cells, cells_directory)
    finally:
        ray.shutdown()


def _submit_cells(ray: Any, cells: Mapping[str, SweepCell], cells_directory: Path) -> CellOutcomes:
    """Submit one task per cell, which reserves one GPU or the CPU count of the smallest node."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    cpu_count = min((int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1), default=1)
    has_gpus = any(node.get("GPU") for node in nodes)
    upload_file = cache(lambda file: ray.put(_read_bytes(file)))
    remote_function = ray.remote(_run_cell_on_worker)
    pending_keys = {}
    for key, cell in cells.items():
        uses_gpu = has_gpus and cell.options.get("device") != "cpu"
        resources = {"num_gpus": 1} if uses_gpu else {"num_cpus": cpu_count}
        file_refs = {str(file): upload_file(file) for file in cell.list_input_files()}
        worker_cell = cell.map_paths(lambda path: _ROOT_PLACEHOLDER + path)
        task = remote_function.options(**resources, max_retries=_MAX_RETRIES)
        pending_keys[task.remote(worker_cell, key, file_refs)] = key
    while pending_keys:
        [result_ref], _ = ray.wait(list(pending_keys))
        key = pending_keys.pop(result_ref)
        try:
            result: WorkerResult = ray.get(result_ref)
        except ray.exceptions.RayError as error:
            result = f"{type(error).__name__}: {str(error).strip().splitlines()[-1]}"
        if isinstance(result, str):
            yield key, result
        else:
            cell_directory = cells_directory / key
            yield key, [_save_worker_run(run, files, cell_directory) for run, files in result]


def _run_cell_on_worker(cell: SweepCell, key: str, file_refs: Mapping[str, Any]) -> WorkerResult:
    """Run `cell` in a temporary directory that mirrors the driver's input paths."""
    import ray

    configure_process()
    original_modules = set(sys.modules)
    original_sys_path = list(sys.path)
    with tempfile.TemporaryDirectory(prefix="forgetlab-") as temporary_directory:
        root = str(Path(temporary_directory).resolve())
        for driver_path, file_ref in file_refs.items():
            _write_bytes(Path(root + driver_path), ray.get(file_ref))
        options = {
            name: value.replace(_ROOT_PLACEHOLDER, root) if isinstance(value, str) else value
            for name, value in cell.options.items()
        }
        cell = replace(cell, spec=cell.spec.replace(_ROOT_PLACEHOLDER, root), options=options)
        try:
            is_same_key = cell.compute_key() == key
            outcome = cell.execute_runs(Path(root, "out")) if is_same_key else _KEY_MISMATCH_MESSAGE
        except UserError as error:
            outcome = str(error)
        finally:  # The next cell on this worker may have other plug-in modules of the same names.
            sys.path[:] = original_sys_path
            for name in sys.modules.keys() - original_modules:
                if str(vars(sys.modules[name]).get("__file__")).startswith(root):
                    del sys.modules[name]
        if isinstance(outcome, str):
            return outcome.replace(root, "")
        return [_pack_run(run, root) for run in outcome]


def _pack_run(run: Run, root: str) -> tuple[Run, dict[str, ByteArray]]:
    """Return `run` with `root` removed from its record's paths, and the contents of its files."""
    assert run.folder
    record = RunRecord.model_validate_json(run.record.model_dump_json().replace(root, ""))
    files = {
        file.relative_to(run.folder).as_posix(): _read_bytes(file)
        for file in list_visible_files(run.folder)
    }
    return replace(run, record=record, python_options={}), files


def _save_worker_run(run: Run, files: Mapping[str, ByteArray], output_directory: Path) -> Run:
    """Save a worker's `files`, and regenerate the record and the report with the driver's paths."""

    def write_files(directory: Path) -> None:
        for relative_path, content in files.items():
            _write_bytes(directory / relative_path, content)

    run.record.settings["out"] = str(output_directory)
    save_run(run, output_directory, write_files)
    return run


def _read_bytes(file: Path) -> ByteArray:
    return np.fromfile(file, np.uint8)


def _write_bytes(file: Path, content: ByteArray) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    content.tofile(file)
