"""A store's calibration: a small record, which names an Orbax checkpoint of arrays beside it."""

import dataclasses
import shlex
import shutil
import uuid
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pydantic

from moejax.errors import InputError, validated
from moejax.files import read_json, write_json
from moejax.store.arrays import load_arrays
from moejax.store.manifest import check_version, is_store
from moejax.umia.calibration import Calibration
from moejax.umia.search import Setting

_PREFIX = "moejax-calibration"  # Users may keep their own calibration text in the store.
RECORD, JOURNAL = f"{_PREFIX}.json", f"{_PREFIX}.unfinished.json"


class Record(pydantic.BaseModel):
    version: Literal[1] = 1
    arrays: Annotated[str, pydantic.Field(pattern=f"^{_PREFIX}-[0-9a-f]+$")]
    reference: str  # What each layer's KL was measured against.
    tokens: int
    beta_exponent: float
    target: Setting | None


def write_calibration(folder: Path, calibration: Calibration, reference: str, tokens: int) -> None:
    """The record switches to the new arrays at once, so an interruption leaves the old ones."""
    from moejax.store.array_writer import save_arrays  # Loading a model does not wait for Orbax.

    fields = dataclasses.asdict(calibration)
    record = Record(
        arrays=f"{_PREFIX}-{uuid.uuid4().hex[:12]}",
        reference=reference,
        tokens=tokens,
        beta_exponent=fields.pop("beta_exponent"),
        target=fields.pop("target"),
    )
    save_arrays(folder / record.arrays, {k: np.asarray(v, np.float32) for k, v in fields.items()})
    write_json(folder / RECORD, record)
    for stale in folder.glob(f"{_PREFIX}-*/"):
        if stale.name != record.arrays:
            shutil.rmtree(stale)


def read_calibration(folder: Path) -> Calibration:
    command = f"`moejax calibrate {shlex.quote(str(folder))} --text FILE`"
    if not (folder / RECORD).exists():
        if not is_store(folder):
            command = "`moejax convert`, then `moejax calibrate` on the store"
        raise InputError(f"this gate needs calibration: run {command}")
    data = read_json(folder / RECORD)
    check_version(folder / RECORD, data, 1)
    record = validated(Record, data, folder / RECORD)
    try:
        arrays = load_arrays(folder / record.arrays)
        return Calibration(**arrays, beta_exponent=record.beta_exponent, target=record.target)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"the store's calibration is damaged: run {command} again") from error
