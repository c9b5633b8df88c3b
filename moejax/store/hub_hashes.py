"""Compares downloaded files with the hub's hashes, and remembers those that need no second look."""

import contextlib
import hashlib
from pathlib import Path

from moejax.files import cache_folder, digest

_SHA256_DIGITS = 64


def has_hash(path: Path, expected: str) -> bool:
    """The hub names a large file by its SHA-256, and a small one by a SHA-1, as Git does."""
    if len(expected) == _SHA256_DIGITS:
        return _hash(path, "sha256") == expected
    header = f"blob {path.stat().st_size}\0".encode()
    # A server that is not backed by Git may leave out its header.
    return _hash(path, "sha1", header) == expected or _hash(path, "sha1") == expected


def is_checked(path: Path) -> bool:
    return _mark(path).exists()


def mark_checked(path: Path) -> None:
    """Until the file changes. With a cache that cannot be written, it is checked each time."""
    with contextlib.suppress(OSError):
        (mark := _mark(path)).parent.mkdir(parents=True, exist_ok=True)
        mark.touch()


def _mark(path: Path) -> Path:
    stat = path.stat()
    return cache_folder() / "checked" / digest(str(path.resolve()), stat.st_size, stat.st_mtime_ns)


def _hash(path: Path, algorithm: str, header: bytes = b"") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, header)).hexdigest()
