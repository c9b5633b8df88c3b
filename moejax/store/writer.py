"""Writes a split store in steps that survive an interruption."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import filelock
import numpy as np
import pydantic

from moejax.errors import InputError, validated
from moejax.files import read_json, write_json
from moejax.progress import Progress
from moejax.resplit.formats import TILE_ROWS
from moejax.sizes import require_disk
from moejax.store.array_writer import save_arrays
from moejax.store.checksums import checksums_of, files_in, write_sealed
from moejax.store.contents import contents, writing_bytes
from moejax.store.manifest import (
    DENSE,
    EXPERTS,
    JOURNAL,
    KIND,
    LOCK,
    MANIFEST,
    REVISION,
    TABLES,
    VERSION,
    Coverage,
    Manifest,
    Origin,
    is_store,
    parse_manifest,
)
from moejax.store.model_config import SIDE_FILES, ModelConfig, copy_side_file

_WORK = "work"
_FOLDERS = {"expert": EXPERTS, "table": TABLES}
_WEIGHTS = re.compile(rf"({DENSE}|{EXPERTS})({REVISION}\d+)?(\.orbax-checkpoint-tmp.*)?")


class _Journal(pydantic.BaseModel):
    version: Literal[2, 3] = 3  # With 2, the files are those of a store of version 1.
    origin: Origin
    steps_done: int = 0
    rows_done: int = 0  # Of the next step.
    coverage: Coverage = Coverage()


@contextlib.contextmanager
def claim(folder: Path, progress: Progress) -> Iterator[None]:
    """Holds a folder against other writers. It must be new, empty or a store."""
    if folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--"):
        raise InputError(
            f"{folder} is in the hub's cache, and cannot be changed; make your own copy with"
            " `hf download MODEL --local-dir DIR`"
        )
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


def is_finished(folder: Path, origin: Origin) -> bool:
    """Whether the folder has a store with these very weights. Another is refused."""
    if not (folder / MANIFEST).exists():
        return False
    if not parse_manifest(folder).origin.serves_for(origin):
        raise InputError(
            f"{folder} already holds a store, from other weights or settings;"
            " choose another folder, and delete this one afterwards"
        )
    remove_leftovers(folder)
    return True


def remove_leftovers(folder: Path) -> None:
    """What a finished store has from an interrupted conversion or revision, or a former one."""
    manifest = parse_manifest(folder)
    sync(folder)  # The manifest must reach the disk before what it replaces leaves it.
    used = manifest.dense_folder, manifest.experts_folder
    for path in list(folder.glob("*/")):
        if _WEIGHTS.fullmatch(path.name) and path.name not in used:
            _remove(path)
    for path in [folder / name for name in (MANIFEST, JOURNAL, *SIDE_FILES)]:
        for draft in list(path.parent.glob(f".{path.name}.*.tmp")):
            draft.unlink()
    if (folder / JOURNAL).exists():  # Without one, a folder of that name is the user's.
        _remove(folder / _WORK)
        (folder / JOURNAL).unlink()


def restart_released(folder: Path, released: Origin, origin: Origin, progress: Progress) -> None:
    """Empties the same command's unfinished store of version 1, so that `origin` can be written."""
    if not (folder / JOURNAL).exists() or _read_journal(folder).version > 2:
        return
    with claim(folder, progress):
        if (folder / MANIFEST).exists() or (journal := _read_journal(folder)).version > 2:
            return  # Another process had the folder.
        begun = journal.origin.in_version_1()
        if begun.has_settings_of(released) and begun.has_source_of(released):
            start_over(folder, origin)


def start_over(folder: Path, origin: Origin) -> None:
    """Empties an unfinished store. It stays one, whenever this is interrupted."""
    write_json(folder / JOURNAL, _Journal(origin=origin))
    for stale in (DENSE, EXPERTS, TABLES, _WORK):
        if (folder / stale).exists():
            shutil.rmtree(folder / stale)


class StoreWriter:
    """Each stack grows in a file of its own; `finish` moves the dense ones into Orbax."""

    def __init__(
        self, folder: Path, config: ModelConfig, origin: Origin, scratch_bytes: int = 0
    ) -> None:
        """`scratch_bytes` is the most that the caller will keep in `work_folder`."""
        self.folder, self._origin, self._scratch_bytes = folder, origin, scratch_bytes
        self.work_folder, self._structure = folder / _WORK, config.structure
        self.contents = contents(config.architecture, origin.recipe)
        self._paths = {
            name: folder / _FOLDERS.get(each.stack.kind, _WORK) / f"{name}.bin"
            for name, each in self.contents.items()
        }
        journal = self._resume() or _Journal(origin=origin)
        self.steps_done, self.rows_done = journal.steps_done, journal.rows_done
        self.coverage = journal.coverage
        self._remove_drafts()
        self.check_space()
        self._write_journal()
        for name, path in self._paths.items():
            path.parent.mkdir(exist_ok=True)
            if not (self.steps_done or self.rows_done):
                path.unlink(missing_ok=True)  # It may be a link to another store's.
            path.touch()
            os.truncate(path, self.contents[name].nbytes)

    def write(self, stack: str, index: int, values: np.ndarray, first_row: int = 0) -> None:
        """Writes an entry, or tiles or a table from some row on. Any thread may call this."""
        stored = self.contents[stack]
        skipped = first_row // (1 if stored.is_table else TILE_ROWS) * stored.shape[-1]
        with self._paths[stack].open("r+b") as output:
            output.seek(index * stored.entry_bytes + skipped * stored.dtype.itemsize)
            output.write(np.ascontiguousarray(values, stored.dtype).data)

    def commit_rows(self, rows: int) -> None:
        """Makes all that was written durable; a later run skips this many of the step's rows."""
        self._commit(self.steps_done, rows)

    def commit_step(self) -> None:
        self._commit(self.steps_done + 1, 0)

    def check_space(self) -> None:
        files = [
            path for part in (EXPERTS, TABLES, _WORK) for path in (self.folder / part).rglob("*")
        ]
        written = sum(map(_bytes_on_disk, files))
        needed = writing_bytes(self.contents) + self._scratch_bytes - written
        require_disk({"converting": (self.folder, needed)})

    def finish(self, source: Path) -> None:
        """`source` is the folder that has the side files."""
        arrays = {
            name: np.asarray(np.memmap(self._paths[name], each.dtype, "r", shape=each.shape))
            for name, each in self.contents.items()
            if not each.has_own_file
        }
        save_arrays(self.folder / DENSE, arrays)
        files = [copy for name in SIDE_FILES if (copy := copy_side_file(source, self.folder, name))]
        for part in (DENSE, EXPERTS, TABLES):
            files += files_in(self.folder / part)
        for path in {*files, *(path.parent for path in files)}:
            sync(path)
        layouts: dict[str, Any] = {
            n: each.layout for n, each in self.contents.items() if each.layout
        }
        manifest = Manifest(
            kind=KIND,
            version=VERSION,
            origin=self._origin,
            coverage=self.coverage,
            experts={name: each for name, each in layouts.items() if name not in arrays},
            dense={name: each for name, each in layouts.items() if name in arrays},
            files={path.relative_to(self.folder).as_posix(): path.stat().st_size for path in files},
            checksums=checksums_of(self.folder, files),
            structure=self._structure,
        )
        write_sealed(self.folder / MANIFEST, manifest)
        remove_leftovers(self.folder)

    def _resume(self) -> _Journal | None:
        if not (self.folder / JOURNAL).exists():
            if any(not path.name.startswith(".") for path in self.folder.iterdir()):
                raise InputError(f"{self.folder} holds something else; choose another folder")
            return None
        journal = _read_journal(self.folder)
        begun = journal.origin
        related = begun.has_source_of(self._origin) or begun.has_weights_of(self._origin)
        if journal.version < 3 or not (related and begun.has_settings_of(self._origin)):
            raise InputError(
                f"{self.folder} holds an unfinished conversion of {begun.source} with"
                " other settings; finish it, delete it, or choose another folder"
            )
        # If the source's weights changed, what was converted from the old ones is worthless.
        intact = all(
            path.exists() and path.stat().st_size == self.contents[name].nbytes
            for name, path in self._paths.items()
        )
        return journal if intact and begun.has_weights_of(self._origin) else None

    def _remove_drafts(self) -> None:
        """What Orbax wrote in an interrupted `finish`."""
        for stale in [*self.folder.glob(f"{DENSE}/"), *self.folder.glob(f"{DENSE}.*/")]:
            shutil.rmtree(stale)

    def _commit(self, steps: int, rows: int) -> None:
        for path in self._paths.values():
            sync(path)
        self.steps_done, self.rows_done = steps, rows
        self._write_journal()

    def _write_journal(self) -> None:
        journal = _Journal(
            origin=self._origin,
            steps_done=self.steps_done,
            rows_done=self.rows_done,
            coverage=self.coverage,
        )
        write_json(self.folder / JOURNAL, journal)


def _read_journal(folder: Path) -> _Journal:
    return validated(_Journal, read_json(folder / JOURNAL), folder / JOURNAL)


def _bytes_on_disk(path: Path) -> int:
    with contextlib.suppress(FileNotFoundError):  # A download may just have renamed it.
        return path.stat().st_blocks * 512
    return 0


def _remove(folder: Path) -> None:
    """What stays is removed by a later run: NFS keeps the files that a running model has open."""
    shutil.rmtree(folder, ignore_errors=True)


def sync(path: Path) -> None:
    """Makes a file's bytes durable, or a folder's names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
