"""A store's calibration: a small record, which names an Orbax checkpoint of arrays beside it."""

import dataclasses
import shlex
import shutil
import uuid
from pathlib import Path
from typing import Annotated, Final, Literal

import numpy as np
import pydantic

from moejax.errors import InputError, validated
from moejax.files import read_json
from moejax.store.arrays import UNREADABLE, load_arrays
from moejax.store.checksums import CHANGED, checksums_of, files_in, is_seal_broken, write_sealed
from moejax.store.integrity import file_problem
from moejax.store.manifest import InnerName, check_version, is_store
from moejax.umia.calibration import Calibration
from moejax.umia.search import Setting

PREFIX = "moejax-calibration"  # Users may keep their own calibration text in the store.
RECORD, JOURNAL = f"{PREFIX}.json", f"{PREFIX}.unfinished.json"
_VERSION: Final = 2
_MOST_BYTES = 2**28  # Twice what the most layers and experts take.


class Record(pydantic.BaseModel):
    version: Literal[1, 2] = _VERSION
    arrays: Annotated[str, pydantic.Field(pattern=f"^{PREFIX}-[0-9a-f]+$")]
    reference: str  # What each layer's KL was measured against.
    tokens: int
    beta_exponent: float
    target: Setting | None
    files: dict[InnerName, int] = {}  # The size and the checksum of each file of the arrays.
    checksums: dict[str, str] = {}  # Version 1 has neither.


def write_calibration(folder: Path, calibration: Calibration, reference: str, tokens: int) -> None:
    """The record switches to the new arrays at once, so an interruption leaves the old ones."""
    from moejax.store.array_writer import save_arrays  # Loading a model does not wait for Orbax.

    fields, name = dataclasses.asdict(calibration), f"{PREFIX}-{uuid.uuid4().hex[:12]}"
    beta_exponent, target = fields.pop("beta_exponent"), fields.pop("target")
    arrays = {k: np.asarray(v, np.float32) for k, v in fields.items() if v is not None}
    save_arrays(folder / name, arrays)
    checksums = checksums_of(folder, files_in(folder / name))
    record = Record(
        arrays=name,
        reference=reference,
        tokens=tokens,
        beta_exponent=beta_exponent,
        target=target,
        files={file: (folder / file).stat().st_size for file in checksums},
        checksums=checksums,
    )
    write_sealed(folder / RECORD, record)
    for stale in folder.glob(f"{PREFIX}-*/"):
        if stale.name != record.arrays:
            shutil.rmtree(stale)


def read_calibration(folder: Path) -> Calibration:
    command = f"`moejax calibrate {shlex.quote(str(folder))} --text FILE`"
    if not (folder / RECORD).exists():
        if not is_store(folder):
            command = "`moejax convert`, then `moejax calibrate` on the store"
        raise InputError(f"this gate needs calibration: run {command}")
    check_version(folder / RECORD, read_json(folder / RECORD), _VERSION)
    try:
        record = read_record(folder)
        for name, problem in calibration_problems(folder, record).items():
            raise InputError(f"{name} {problem}")
        arrays = load_arrays(folder / record.arrays, _MOST_BYTES)
        return Calibration(**arrays, beta_exponent=record.beta_exponent, target=record.target)
    except UNREADABLE as error:
        cause = f" ({error})" if isinstance(error, InputError) else ""
        raise InputError(
            f"the store's calibration is damaged: run {command} again{cause}"
        ) from error


def read_record(folder: Path) -> Record:
    data = read_json(folder / RECORD)
    check_version(folder / RECORD, data, _VERSION)
    if is_seal_broken(data):
        raise InputError(f"{folder / RECORD} {CHANGED}")
    return validated(Record, data, folder / RECORD)


def calibration_problems(folder: Path, record: Record) -> dict[str, str]:
    """What is wrong with each damaged file of its arrays."""
    return {
        name: problem
        for name, size in record.files.items()
        if (problem := file_problem(folder / name, size, record.checksums.get(name, "")))
    }
