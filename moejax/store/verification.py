"""Checks every byte of a store, and goes on past damage to find all of it."""

import dataclasses
from pathlib import Path

from moejax.errors import InputError
from moejax.progress import Progress, quietly
from moejax.store.calibration import (
    PREFIX,
    RECORD,
    calibration_problems,
    read_calibration,
    read_record,
)
from moejax.store.integrity import EDITED, examine
from moejax.store.manifest import (
    RevisedError,
    parse_manifest,
    require_store,
    was_revised,
)
from moejax.store.split import again_if_revised

_TASK = "Checking"


@dataclasses.dataclass
class Verdict:
    version: int
    files: int = 0
    bytes: int = 0
    damaged: dict[str, str] = dataclasses.field(default_factory=dict)  # What is wrong with each.
    edited: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)  # What could not be checked.

    @property
    def remedy(self) -> str:
        if all(name.startswith(PREFIX) for name in self.damaged):
            return "run `moejax calibrate` on it again"
        return "restore those files from a copy, or delete it and convert again"


@again_if_revised
def verify(folder: Path, progress: Progress = quietly) -> Verdict:
    """Raises if the manifest itself is damaged, as nothing can then be checked."""
    require_store(folder)
    manifest = parse_manifest(folder)
    verdict, total = Verdict(manifest.version), sum(manifest.files.values())
    if manifest.version == 1:
        verdict.notes.append(
            "a store of version 1 has no checksums, so only its files' sizes were checked;"
            " converting into a new folder would add them"
        )
    for name, size in manifest.files.items():
        progress(_TASK, verdict.bytes, total)
        if (found := examine(folder, manifest, name)) == EDITED:
            verdict.edited.append(name)
        elif found:
            verdict.damaged[name] = found
        verdict.files, verdict.bytes = verdict.files + 1, verdict.bytes + size
    progress(_TASK, total, total)
    if verdict.damaged and was_revised(folder, manifest):
        raise RevisedError(folder)
    if (folder / RECORD).exists():
        _verify_calibration(folder, verdict)
    return verdict


def _verify_calibration(folder: Path, verdict: Verdict) -> None:
    try:
        record = read_record(folder)
    except InputError as error:
        verdict.damaged[RECORD] = str(error).removeprefix(str(folder / RECORD)).lstrip(": ")
        return
    verdict.damaged |= calibration_problems(folder, record)
    verdict.files += len(record.files)
    verdict.bytes += sum(record.files.values())
    if record.version == 1:
        verdict.notes.append("the calibration has no checksums; calibrating again would add them")
        try:
            read_calibration(folder)
        except InputError:
            verdict.damaged[record.arrays] = "cannot be read"
