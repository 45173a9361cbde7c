"""Reading of user-supplied and bundled text files, with encoding detection and gzip support."""

import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bs4.dammit import UnicodeDammit

from evals.errors import UserError
from evals.progress import logger

DATA_DIRECTORY = Path(__file__).parent.parent / "data"
MAX_FILE_BYTES = 10**9
"""The maximum decompressed size of a file that is loaded into memory."""

_READ_BLOCK_BYTES = 1 << 24


class FileReadError(UserError):
    """A file cannot be read as text. The message contains its path."""


def validate_file_size(path: Path, size: int) -> None:
    """Raise `FileReadError` if `size`, in bytes, exceeds `MAX_FILE_BYTES`."""
    if size > MAX_FILE_BYTES:
        raise FileReadError(
            f"{path} needs over {MAX_FILE_BYTES // 10**6:,} MB to read; split it, or convert it "
            "to gzipped JSON lines"
        )


def read_text(path: Path, notes: list[str] | None = None) -> str:
    """Return the decoded content of a plain or gzipped file, with Unix line endings.

    Args:
        path: A file that has a byte-order mark, or is encoded in UTF-8 or Windows-1252.
        notes: A list to which a sentence about the detected encoding is appended.

    Raises:
        FileReadError: If the file is missing, empty, too large or not decodable.
    """
    with _wrap_read_errors(path):
        validate_file_size(path, path.stat().st_size)
        open_file = gzip.open if is_gzipped(path) else open
        with open_file(path, "rb") as file:
            content = bytearray()
            while block := file.read(_READ_BLOCK_BYTES):
                content += block
                validate_file_size(path, len(content))
    if not content:
        raise FileReadError(f"{path} is empty; specify a file with content")
    detector = UnicodeDammit(bytes(content), user_encodings=["utf-8", "windows-1252"])
    text = detector.unicode_markup or ""
    if detector.contains_replacement_characters or "\0" in text:
        raise FileReadError(f"{path} is not a text file in a known encoding; save it as UTF-8")
    if detector.original_encoding not in (None, "utf-8", "utf-16le", "utf-16be"):
        logger.warning(f"{path} is not UTF-8; decoding it as {detector.original_encoding}")
    if notes is not None:
        notes.append(f"The encoding is {detector.original_encoding}.")
    return re.sub(r"\r\n?", "\n", text)


def read_lines(path: Path) -> list[str]:
    """Return the non-blank lines of `path`, stripped of surrounding whitespace."""
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def iterate_gzipped_lines(path: Path) -> Iterator[str]:
    """Stream the lines of a gzipped UTF-8 file, which may be too large for memory."""
    with _wrap_read_errors(path), gzip.open(path, "rt", encoding="utf-8-sig") as file:
        yield from file


@contextmanager
def _wrap_read_errors(path: Path) -> Iterator[None]:
    """Require `path` to be a file, and convert decoding and gzip errors to `FileReadError`."""
    if not path.is_file():
        problem = "is a directory" if path.is_dir() else "does not exist"
        raise FileReadError(f"{path} {problem}; specify the path of a file")
    try:
        yield
    except UnicodeDecodeError as error:
        raise FileReadError(
            f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8"
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise FileReadError(
            f"{path} is not a valid gzip file ({error}); download it again"
        ) from None
