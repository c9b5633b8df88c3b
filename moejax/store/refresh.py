"""Brings a store's settings, tokenizer and template up to date with its source's."""

import warnings
from pathlib import Path

from moejax.store.checksums import checksum_of, write_sealed
from moejax.store.manifest import MANIFEST, Manifest, Origin, parse_manifest
from moejax.store.model_config import SIDE_FILES, copy_side_file


def outdated_files(folder: Path, source: Path, origin: Origin) -> tuple[list[str], list[str]]:
    """Those to take from the source, and those that changed there but that the user has edited."""
    manifest, outdated, edited = parse_manifest(folder), [], []
    unchanged = manifest.version == 1 and manifest.origin.fingerprint == origin.fingerprint
    for name in SIDE_FILES:
        if unchanged and (folder / name).exists() == (name in manifest.files):
            continue
        ours, theirs = _checksum(folder / name), _checksum(source / name)
        copied = manifest.checksums.get(name) or _guess_copied(folder, source, manifest, name)
        if theirs == copied and (theirs is None or (ours and name in manifest.files)):
            continue
        if ours in (None, copied, theirs) or not manifest.is_editable(name):
            outdated.append(name)
        else:
            edited.append(name)
    return outdated, edited


def note_edits(folder: Path, names: list[str]) -> None:
    for name in names:
        warnings.warn(
            f"{name} has changed in the source, but your edit of {folder / name} is kept; to take"
            " the source's, delete yours and run this again",
            stacklevel=2,
        )


def refresh(folder: Path, source: Path, origin: Origin) -> None:
    """Call it under `claim`. Wherever it is interrupted, the store loads, and a rerun finishes."""
    old, (outdated, edited) = parse_manifest(folder), outdated_files(folder, source, origin)
    note_edits(folder, edited)
    if not outdated and old.origin.has_source_of(origin):
        return
    # The checksums stay, so that a rerun still tells these files from edited ones.
    files = {name: size for name, size in old.files.items() if name not in outdated}
    sums = {name: _guess_copied(folder, source, old, name) for name in old.side_files}
    sums = {name: each for name, each in (sums | old.checksums).items() if each}
    write_sealed(folder / MANIFEST, old.model_copy(update={"files": files, "checksums": sums}))
    for name in outdated:
        if copy := copy_side_file(source, folder, name):
            files[name], sums[name] = copy.stat().st_size, checksum_of(copy)
        else:
            sums.pop(name, None)
    new = {"origin": origin, "files": files, "checksums": sums}
    write_sealed(folder / MANIFEST, old.model_copy(update=new))


def _guess_copied(folder: Path, source: Path, manifest: Manifest, name: str) -> str | None:
    """The checksum that a file had when it was copied. Version 1 recorded only its size."""
    if name not in manifest.files:
        return None
    ours, written = folder / name, (folder / MANIFEST).stat().st_mtime_ns
    older = ours.exists() and ours.stat().st_mtime_ns <= written
    for path in [ours] * older + [source / name]:
        if path.exists() and path.stat().st_size == manifest.files[name]:
            return checksum_of(path)
    return "unknown"


def _checksum(path: Path) -> str | None:
    return checksum_of(path) if path.exists() else None
