"""Deterministic digests for ids, cache keys and seeds."""

import hashlib
import json
from functools import cache
from pathlib import Path

_MIN_CACHED_FILE_BYTES = 1 << 24


def compute_digest(*parts: object) -> str:
    """Return the SHA-256 of JSON-serialisable `parts`, identical across processes and machines."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def derive_seed(*parts: object) -> int:
    """Derive a seed from `parts`, so that a random stream does not depend on earlier draws."""
    return int(compute_digest(*parts)[:15], 16)


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of a file. For a large file it is cached until the file changes."""
    file_status = path.stat()
    if file_status.st_size < _MIN_CACHED_FILE_BYTES:
        return _hash_file(path)
    file_version = (file_status.st_size, file_status.st_mtime_ns, file_status.st_ctime_ns)
    return _hash_file_cached(path.resolve(), file_version)


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def _hash_file_cached(path: Path, file_version: tuple[int, int, int]) -> str:
    """Hash `path` once per `file_version`, which is used only as part of the cache key."""
    return _hash_file(path)
