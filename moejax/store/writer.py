"""Writes a split store in steps that survive an interruption."""

import contextlib
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import filelock
import numpy as np
import pydantic

from moejax.errors import InputError, validated
from moejax.files import read_json, write_json
from moejax.models.architecture import Architecture
from moejax.progress import Progress
from moejax.resplit.formats import Layout
from moejax.store.arrays import save_arrays
from moejax.store.manifest import (
    DENSE,
    EXPERTS,
    JOURNAL,
    KIND,
    LOCK,
    MANIFEST,
    VERSION,
    Coverage,
    Manifest,
    Origin,
    is_store,
)

_WORK = "work"


class _Journal(pydantic.BaseModel):
    version: Literal[1] = 1
    origin: Origin
    steps_done: int = 0
    coverage: Coverage = Coverage()


class _File(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: type

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


@contextlib.contextmanager
def claim(folder: Path, progress: Progress) -> Iterator[None]:
    """Holds a folder against other writers. It must be new, empty or a store."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; choose a new or empty folder")
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()) and not is_store(folder):
        raise InputError(f"{folder} holds something else; choose a new or empty folder")
    lock = filelock.FileLock(folder / LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        progress("Waiting for another process that is writing this store", 0, 1)
        lock.acquire()
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write {folder}: {error.strerror or error}; mend that and run again to resume"
        ) from None
    finally:
        lock.release()


class StoreWriter:
    """Each stack grows in a file of its own; `finish` moves all but the experts' into Orbax."""

    def __init__(
        self, folder: Path, architecture: Architecture, origin: Origin, scratch_bytes: int
    ) -> None:
        self.folder, self._origin = folder, origin
        self.work_folder = folder / _WORK
        self._files: dict[str, _File] = {}
        self._layouts: dict[str, dict[str, Layout]] = {"expert": {}, "dense": {}}
        for name, stack in architecture.stacks.items():
            home = folder / EXPERTS if stack.kind == "expert" else self.work_folder
            if stack.kind == "float":
                self._files[name] = _File(home / name, (stack.count, *stack.shape), np.float32)
                continue
            for stored, layout in origin.recipe.layouts(name, *stack.shape).items():
                shape = (stack.count, layout.tiles, layout.tile_bytes)
                self._layouts[stack.kind][stored] = layout
                self._files[stored] = _File(home / f"{stored}.bin", shape, np.uint8)
        self._check_space(scratch_bytes)
        journal = self._resume() or _Journal(origin=origin)
        self.steps_done, self.coverage = journal.steps_done, journal.coverage
        self._write_journal()
        for file in self._files.values():
            file.path.parent.mkdir(exist_ok=True)
            file.path.touch()
            os.truncate(file.path, file.nbytes)

    def write(self, stack: str, index: int, values: np.ndarray) -> None:
        file = self._files[stack]
        with file.path.open("r+b") as output:
            output.seek(index * file.nbytes // file.shape[0])
            output.write(np.ascontiguousarray(values, file.dtype).data)

    def commit_step(self) -> None:
        """Makes all that was written durable; a later run starts after it."""
        for file in self._files.values():
            _sync(file.path)
        self.steps_done += 1
        self._write_journal()

    def finish(self, side_files: list[Path]) -> Manifest:
        for stale in self.folder.glob(f"{DENSE}.*"):
            shutil.rmtree(stale)
        arrays = {
            name: np.asarray(np.memmap(file.path, file.dtype, "r", shape=file.shape))
            for name, file in self._files.items()
            if name not in self._layouts["expert"]
        }
        save_arrays(self.folder / DENSE, arrays)
        files = [Path(shutil.copyfile(path, self.folder / path.name)) for path in side_files]
        for part in (DENSE, EXPERTS):
            files += sorted(path for path in (self.folder / part).rglob("*") if path.is_file())
        for path in files:
            _sync(path)
        manifest = Manifest(
            kind=KIND,
            version=VERSION,
            origin=self._origin,
            coverage=self.coverage,
            experts=self._layouts["expert"],
            dense=self._layouts["dense"],
            files={path.relative_to(self.folder).as_posix(): path.stat().st_size for path in files},
        )
        write_json(self.folder / MANIFEST, manifest)
        shutil.rmtree(self.work_folder)
        (self.folder / JOURNAL).unlink()
        return manifest

    def _resume(self) -> _Journal | None:
        if not (self.folder / JOURNAL).exists():
            if any(not path.name.startswith(".") for path in self.folder.iterdir()):
                raise InputError(f"{self.folder} holds something else; choose another folder")
            return None
        journal = validated(_Journal, read_json(self.folder / JOURNAL), self.folder / JOURNAL)
        # If only the source's files changed, what was converted from the old ones is worthless.
        if (
            journal.origin.model_copy(update={"fingerprint": self._origin.fingerprint})
            != self._origin
        ):
            raise InputError(
                f"{self.folder} holds an unfinished conversion of {journal.origin.source} with"
                " other settings; finish it, delete it, or choose another folder"
            )
        intact = all(
            file.path.exists() and file.path.stat().st_size == file.nbytes
            for file in self._files.values()
        )
        return journal if intact and journal.origin == self._origin else None

    def _write_journal(self) -> None:
        journal = _Journal(origin=self._origin, steps_done=self.steps_done, coverage=self.coverage)
        write_json(self.folder / JOURNAL, journal)

    def _check_space(self, scratch_bytes: int) -> None:
        needed = scratch_bytes
        for file in self._files.values():
            copies = 2 if file.path.parent == self.work_folder else 1
            written = file.path.stat().st_blocks * 512 if file.path.exists() else 0
            needed += copies * file.nbytes - written
        if needed > (free := shutil.disk_usage(self.folder).free):
            raise InputError(
                f"not enough disk space for {self.folder}: converting needs"
                f" {needed:,} more bytes, and {free:,} are free"
            )


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
