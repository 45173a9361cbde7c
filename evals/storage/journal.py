"""A journal of the work units that a command has completed, which `--resume` skips."""

import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import ConfigDict, TypeAdapter

from evals.errors import UserError
from evals.progress import logger
from evals.storage.atomic_files import write_file_atomically

_FORMAT = 1
"""The format version. It is part of the directory name, so other versions are never resumed."""
_LOCK_FILE_NAME = "lock"


class Journal:
    """Named work units, each stored atomically. If `directory` is None, nothing is stored."""

    def __init__(self, directory: Path | None = None) -> None:
        self.directory = directory

    def load_or_compute[T](self, name: str, result_type: type[T], compute: Callable[[], T]) -> T:
        """Load the stored result of the unit `name`, or call `compute` and store its result."""
        if not self.directory:
            return compute()
        unit_path = self.directory / f"{name}.json"
        if unit_path.is_file():
            try:
                return deserialise_value(result_type, unit_path.read_text(encoding="utf-8"))
            except ValueError:
                raise create_corrupt_file_error(unit_path) from None
        result = compute()
        with write_file_atomically(unit_path) as temporary_path:
            temporary_path.write_text(serialise_value(result_type, result), encoding="utf-8")
        return result


def serialise_value(value_type: Any, value: object) -> str:
    """Serialise `value` to JSON losslessly, including infinities and NaN."""
    return _get_type_adapter(value_type).dump_json((value,)).decode()


def deserialise_value(value_type: Any, text: str) -> Any:
    """Parse and validate the output of `serialise_value`."""
    return _get_type_adapter(value_type).validate_json(text)[0]


@cache
def _get_type_adapter(value_type: Any) -> TypeAdapter[tuple[Any]]:
    """Return an adapter for a 1-tuple, because pydantic rejects `config` for a bare dataclass."""
    return TypeAdapter(tuple[value_type], config=ConfigDict(ser_json_inf_nan="constants"))


def create_corrupt_file_error(file: Path) -> UserError:
    return UserError(f"{file} is corrupt; delete it, or restart without --resume")


@contextmanager
def open_journal(output_directory: Path, key: str, resume: bool) -> Iterator[Journal]:
    """Yield a locked journal for the run key `key`, in a subdirectory of `output_directory`.

    If `resume` is set, the interrupted journal with the most units is reused. If the block
    completes, this journal and all interrupted ones with the same key are deleted. If it raises,
    those that contain a unit are kept.
    """
    name_prefix = f".unfinished-{_FORMAT}-{key[:16]}"
    locks = dict(_acquire_interrupted_journals(output_directory, name_prefix))
    if resume and locks:
        directory = max(locks, key=lambda path: (len(_list_units(path)), path.stat().st_mtime))
        logger.info(f"resuming from {directory}")
    else:
        if resume and any(output_directory.iterdir()):
            logger.info("no interrupted run has these settings, weights and facts; restarting")
        elif locks:
            logger.info("starting a new run; pass --resume to continue the interrupted one")
        directory = output_directory / f"{name_prefix}-{secrets.token_hex(4)}"
        directory.mkdir()
        locks[directory] = FileLock(directory / _LOCK_FILE_NAME)
        locks[directory].acquire()
    is_complete = False
    try:
        _remove_partial_writes(directory)
        yield Journal(directory)
        is_complete = True
    except KeyboardInterrupt, SystemExit, OSError:
        logger.info("to continue this run, repeat the same command with --resume")
        raise
    finally:
        for locked_directory, lock in locks.items():
            lock.release()
            if is_complete or not _list_units(locked_directory):
                shutil.rmtree(locked_directory, ignore_errors=True)


def _acquire_interrupted_journals(
    output_directory: Path, name_prefix: str
) -> Iterator[tuple[Path, FileLock]]:
    """Yield each non-empty journal with its acquired lock, skipping those of running processes."""
    for directory in output_directory.glob(f"{name_prefix}-*"):
        with suppress(Timeout, OSError):
            if _list_units(directory):
                lock = FileLock(directory / _LOCK_FILE_NAME)
                lock.acquire(blocking=False)
                yield directory, lock


def _remove_partial_writes(directory: Path) -> None:
    """Remove the temporary files and directories of a process that was killed during a write."""
    for temporary_path in directory.glob(".*.partial"):
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path)
        else:
            temporary_path.unlink()


def _list_units(directory: Path) -> list[Path]:
    return [path for path in directory.glob("[!.]*") if path.name != _LOCK_FILE_NAME]
