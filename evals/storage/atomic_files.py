"""Output directories, and atomic writes of files and directories."""

import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from evals.errors import UserError


def create_output_directory(output_directory: str | Path) -> Path:
    """Create `output_directory` and its parents, and return the expanded path.

    Write access is checked here, so that a long run fails before it starts.

    Raises:
        UserError: If the directory cannot be created or is not writable.
    """
    expanded_path = Path(output_directory).expanduser()
    try:
        expanded_path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=expanded_path).close()
    except OSError as error:
        raise UserError(
            f"cannot write to {expanded_path} ({error.strerror}); "
            "specify a writable output directory"
        ) from None
    return expanded_path


def generate_unique_path(parent: Path, label: str) -> Path:
    """Return a path in `parent` named by a timestamp, the sanitised `label` and a random suffix."""
    sanitised_label = re.sub(r"[^\w=-]+", "-", label, flags=re.ASCII)[:60].strip("-")
    return parent / f"{datetime.now():%Y%m%d-%H%M%S}-{sanitised_label}-{secrets.token_hex(2)}"


@contextmanager
def write_directory_atomically(
    destination: Path, scratch_directory: Path | None = None
) -> Iterator[Path]:
    """Yield a hidden temporary directory; on success, sync its files and rename it.

    Args:
        destination: The final path of the directory.
        scratch_directory: The parent of the temporary directory, on the same file system as
            `destination`. Defaults to the parent of `destination`.
    """
    base_path = scratch_directory / destination.name if scratch_directory else destination
    temporary_directory = _generate_temporary_path(base_path)
    temporary_directory.mkdir(parents=True)
    try:
        yield temporary_directory
        for path in filter(Path.is_file, temporary_directory.rglob("*")):
            _sync_file(path)
        temporary_directory.rename(destination)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


@contextmanager
def write_file_atomically(destination: Path) -> Iterator[Path]:
    """Yield a hidden temporary path; on success, sync the file and replace `destination`."""
    temporary_path = _generate_temporary_path(destination)
    temporary_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield temporary_path
        _sync_file(temporary_path)
        temporary_path.replace(destination)
    finally:
        temporary_path.unlink(missing_ok=True)


def _generate_temporary_path(base_path: Path) -> Path:
    return base_path.parent / f".{base_path.name}.{secrets.token_hex(4)}.partial"


def _sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
