"""Routing traces as files: ours, arrays of `topk_ids`, and SGLang's `logical_count` dumps."""

import contextlib
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from moejax.errors import InputError
from moejax.evaluation.torch_file import read_dictionary, read_value
from moejax.evaluation.traces import Trace
from moejax.files import read_json, replacing

VERSION = 1
MAX_BYTES = 2**30  # Of a binary file, once unpacked.
_FIELDS = {"version", "experts", "topk_ids", "logical_count"}


def write_trace(path: Path, trace: Trace, **extra: np.ndarray) -> None:
    """An `.npz` file. `extra` arrays, such as `seq_lens`, are for other tools."""
    fields: dict[str, Any] = {"version": VERSION, "experts": trace.experts} | extra
    if trace.topk_ids is None:
        fields["logical_count"] = trace.counts
    else:
        fields["topk_ids"] = trace.topk_ids.astype(np.min_scalar_type(trace.experts - 1))
    with replacing(path) as file:
        np.savez_compressed(file, **fields)


def read_traces(path: Path) -> list[Trace]:
    """The workloads of a file. There is one, unless it is an archive of several arrays of ids."""
    try:
        with path.open("rb") as file:
            magic = file.read(6)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if magic.startswith(b"\x80"):
        raise InputError(f"{path} is a bare pickle, which is not read; save it with torch.save")
    if not magic.startswith((b"PK", b"\x93NUMPY")):
        parsed = read_json(path)
        with _naming(path):
            return [_trace(parsed, parsed.get, path.stem)]
    with _naming(path):
        if not magic.startswith(b"PK"):
            _require_size(path.stat().st_size)
            return [Trace(topk_ids=np.load(path), name=path.stem)]
        with zipfile.ZipFile(path) as archive:
            _require_size(sum(member.file_size for member in archive.infolist()))
            if any(name.endswith("data.pkl") for name in archive.namelist()):
                saved = read_dictionary(archive)
                return [_trace(saved, lambda key: read_value(saved[key], archive), path.stem)]
        with np.load(path) as arrays:
            if arrays and not {key.lower() for key in arrays} & _FIELDS:
                return [Trace(topk_ids=arrays[key], name=key) for key in arrays]
            return [_trace(arrays, arrays.get, path.stem)]


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except Exception as error:  # Damage makes zipfile, pickle and NumPy raise almost anything.
        raise InputError(f"{path} is damaged, or not a trace: {str(error)[:120]}") from None


def _require_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"it holds more than the limit of {MAX_BYTES >> 30} GiB")


def _trace(keys: Iterable[Any], read: Callable[[Any], Any], name: str) -> Trace:
    fields = {str(key).lower(): read(key) for key in keys if str(key).lower() in _FIELDS}
    if not np.array_equal(version := fields.get("version", VERSION), VERSION):
        raise InputError(f"its version is {version!s:.20}, and this moejax reads {VERSION}")
    if "topk_ids" in fields:
        return Trace(
            fields["topk_ids"], experts=np.asarray(fields.get("experts")).item(), name=name
        )
    if "logical_count" not in fields:
        advice = "; record with SGLang's stat mode" if "records" in keys else ""
        raise InputError(f"it has neither topk_ids nor logical_count{advice}")
    trace = Trace(counts=fields["logical_count"], name=name)
    if "version" not in fields and trace.counts.any():  # SGLang dumps its buffer's unused rows too.
        trace.counts = trace.counts[trace.counts.any(axis=(1, 2))]
    return trace
