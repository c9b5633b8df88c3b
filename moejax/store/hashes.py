"""Files' hashes as the hub has them. The cache remembers them, so that a file is read once."""

import contextlib
import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from host_ffi.cores import available_cores
from moejax.files import cache_folder, digest, replacing
from moejax.progress import Progress, quietly

_SHA256_DIGITS = 64
_TASK = "Identifying the weights"
_QUIET_BYTES = 2**30  # Less is read in about a second.


def content_hash(path: Path) -> str:
    key = "sha256", file_state(path)
    if not (found := recall(key)):
        remember(key, found := _hash(path, "sha256"))
    return found


def content_hashes(paths: Sequence[Path], progress: Progress) -> list[str]:
    unknown = sum(path.stat().st_size for path in paths if not recall(("sha256", file_state(path))))
    report, found = progress if unknown > _QUIET_BYTES else quietly, list[str]()
    report(_TASK, 0, len(paths))
    with ThreadPoolExecutor(available_cores()) as threads:
        for each in threads.map(content_hash, paths):
            found.append(each)
            report(_TASK, len(found), len(paths))
    return found


def has_hash(path: Path, expected: str) -> bool:
    """The hub names a large file by its SHA-256, and a small one by a SHA-1, as Git does."""
    if len(expected) == _SHA256_DIGITS:
        return content_hash(path) == expected
    header = f"blob {path.stat().st_size}\0".encode()
    # A server that is not backed by Git may leave out its header.
    return _hash(path, "sha1", header) == expected or _hash(path, "sha1") == expected


def file_state(path: Path) -> tuple[str, int, int, int]:
    """It changes with the file's content, even if the time of modification is put back."""
    stat = path.stat()
    return str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def recall(key: object) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        return _note(key).read_text(encoding="ascii")
    return None


def remember(key: object, value: str) -> None:
    """With a cache that cannot be written, the work is done again each time."""
    with contextlib.suppress(OSError):
        _note(key).parent.mkdir(parents=True, exist_ok=True)
        with replacing(_note(key)) as file:
            file.write(value.encode())


def _note(key: object) -> Path:
    return cache_folder() / "hashes" / digest("version 1", key)


def _hash(path: Path, algorithm: str, header: bytes = b"") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, header)).hexdigest()
