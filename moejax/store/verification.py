"""Checks every byte of a store, and goes on past damage to find all of it."""

import dataclasses
from pathlib import Path

from moejax.errors import InputError
from moejax.files import read_json
from moejax.progress import Progress, quietly
from moejax.store.arrays import UNREADABLE, open_arrays
from moejax.store.calibration import (
    PREFIX,
    RECORD,
    calibration_problems,
    read_calibration,
    read_record,
)
from moejax.store.fit import dense_misfit, dense_stacks, misfit
from moejax.store.integrity import EDITED, examine, parsing_problem
from moejax.store.manifest import (
    Manifest,
    RevisedError,
    parse_manifest,
    require_store,
    was_revised,
)
from moejax.store.model_config import CONFIG, EDITABLE, ModelConfig
from moejax.store.saved_gates import GATES, REMEDY, read_gates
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
        if self.damaged.keys() == {GATES}:
            return REMEDY
        if all(name in EDITABLE for name in self.damaged):
            return "mend those files, or restore them from the original model"
        return "restore those files from a copy, or delete it and convert again"


@again_if_revised
def verify(folder: Path, progress: Progress = quietly) -> Verdict:
    """Raises if the manifest itself is damaged, as nothing can then be checked."""
    require_store(folder)
    manifest = parse_manifest(folder)
    verdict, total = Verdict(manifest.version), sum(manifest.files.values()) or 1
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
    _verify_settings(folder, manifest, verdict)
    if verdict.damaged and was_revised(folder, manifest):
        raise RevisedError(folder)
    if (folder / RECORD).exists():
        _verify_calibration(folder, verdict)
    if (folder / GATES).exists():
        _verify_gates(folder, verdict)
    return verdict


def _verify_settings(folder: Path, manifest: Manifest, verdict: Verdict) -> None:
    """Also those that were added, and those whose edit a store of version 1 cannot show."""
    for name in EDITABLE:
        if (folder / name).exists() and name not in verdict.damaged:
            if problem := parsing_problem(folder / name):
                verdict.damaged[name] = problem
            elif name not in manifest.files:
                verdict.edited.append(name)
    if CONFIG not in verdict.damaged:
        try:
            config = ModelConfig(read_json(folder / CONFIG))
            problem = misfit(manifest, config)
        except InputError as error:
            problem = str(error).removeprefix(f"{CONFIG}: ")
        if not (problem or verdict.damaged.keys() & manifest.dense_files):
            try:
                opened = open_arrays(folder / manifest.dense_folder)
                problem = dense_misfit(dense_stacks(manifest, config.architecture), opened)
            except UNREADABLE:
                verdict.damaged[manifest.dense_folder] = "cannot be read"
        if problem:
            verdict.damaged[CONFIG] = f"does not fit the store: {problem}"
    verdict.edited = [name for name in verdict.edited if name not in verdict.damaged]


def _verify_gates(folder: Path, verdict: Verdict) -> None:
    try:
        read_gates(folder)
    except InputError as error:
        problem = str(error).removeprefix(str(folder / GATES)).lstrip(": ")
        verdict.damaged[GATES] = problem.removesuffix(f"; {REMEDY}")
    verdict.files += 1
    verdict.bytes += (folder / GATES).stat().st_size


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
