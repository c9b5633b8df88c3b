"""Checksums of files, and JSON records that carry their own.

A file's checksum is the XXH3 of the XXH3s of its pieces, so that threads can share the work.
"""

import json
import mmap
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pydantic
import xxhash

from host_ffi.cores import available_cores
from moejax.files import replacing

_PIECE_BYTES = 2**24  # Part of the format.
_READ_BYTES, _MOST_THREADS = 2**18, 8
SEAL, CHANGED = "checksum", "does not match its checksum"


class Checksum:
    """Of a file whose bytes pass by in order."""

    def __init__(self) -> None:
        self._pieces, self._count = list[xxhash.xxh3_64](), 0

    def update(self, data: memoryview) -> None:
        data = data.cast("B")
        while data:
            if not (filled := self._count % _PIECE_BYTES):
                self._pieces.append(xxhash.xxh3_64())
            part, data = data[: _PIECE_BYTES - filled], data[_PIECE_BYTES - filled :]
            self._pieces[-1].update(part)
            self._count += len(part)

    @property
    def value(self) -> str:
        return _join(piece.digest() for piece in self._pieces)


def checksum_of(path: Path, *, in_pool: bool = False) -> str:
    """A file `in_pool` has just been mapped or copied, and the page cache is left as that left it.

    It is hashed in place, which is faster. Any other is read, so that a bad disk raises OSError.
    """
    with path.open("rb") as file:
        descriptor, size = file.fileno(), os.fstat(file.fileno()).st_size
        starts = range(0, size, _PIECE_BYTES)

        def hash_piece(start: int) -> bytes:
            count = min(_PIECE_BYTES, size - start)
            return (_hash_in_place if in_pool else _hash_by_reading)(descriptor, start, count)

        if len(starts) < 2:
            return _join(map(hash_piece, starts))
        with ThreadPoolExecutor(min(available_cores(), _MOST_THREADS)) as threads:
            checksum = _join(threads.map(hash_piece, starts))
        if in_pool:
            _uncache(descriptor, 0, size)  # What was read ahead, into pieces that were done.
        return checksum


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def checksums_of(folder: Path, files: Iterable[Path]) -> dict[str, str]:
    """By each file's name within the folder."""
    return {path.relative_to(folder).as_posix(): checksum_of(path) for path in files}


def write_sealed(path: Path, record: pydantic.BaseModel) -> None:
    """Like `write_json`, and adds a checksum of the record's values."""
    data = json.loads(record.model_dump_json())
    with replacing(path) as file:
        file.write(json.dumps(data | {SEAL: _seal(data)}, separators=(",", ":")).encode())


def is_seal_broken(data: dict[str, Any]) -> bool:
    """Records of version 1 have no seal."""
    return (SEAL in data or data.get("version") != 1) and data.get(SEAL) != _seal(data)


def _seal(data: dict[str, Any]) -> str:
    values = {key: value for key, value in data.items() if key != SEAL}
    return xxhash.xxh3_64_hexdigest(json.dumps(values, sort_keys=True).encode())


def _join(pieces: Iterable[bytes]) -> str:
    return xxhash.xxh3_64_hexdigest(b"".join(pieces))


def _hash_by_reading(descriptor: int, start: int, count: int) -> bytes:
    state = xxhash.xxh3_64()
    for offset in range(start, start + count, _READ_BYTES):
        state.update(os.pread(descriptor, min(_READ_BYTES, start + count - offset), offset))
    return state.digest()


def _hash_in_place(descriptor: int, start: int, count: int) -> bytes:
    state = xxhash.xxh3_64()
    with mmap.mmap(descriptor, count, prot=mmap.PROT_READ, offset=start) as piece:
        state.update(piece)
    _uncache(descriptor, start, count)
    return state.digest()


def _uncache(descriptor: int, start: int, count: int) -> None:
    """The page cache keeps what is mapped, so this drops only a pool that NUMA nodes copied."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, start, count, os.POSIX_FADV_DONTNEED)
