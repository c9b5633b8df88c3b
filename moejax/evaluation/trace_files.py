"""Routing traces as files: ours, arrays of `topk_ids`, and SGLang's `logical_count` dumps."""

import contextlib
import io
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from moejax.errors import InputError
from moejax.evaluation.torch_file import read_dictionary, read_value
from moejax.evaluation.traces import Trace, numbers
from moejax.files import json_object, opened, read_bytes, replacing, text_of
from moejax.text.rows import warn_of_fields
from moejax.vexpert.placement import MAX_SIZE

VERSION = 1
MAX_BYTES = 2**30  # Of a binary file, once unpacked.
_FIELDS = {"version", "experts", "topk_ids", "logical_count"}
# Ours and SGLang's, which no replay depends on.
_HARMLESS = {"topk_weights", "seq_lens", "device_tokens"}
_HARMLESS |= {"rank", "average_utilization_rate_over_window"}
_FEWEST_EXPERTS, _MOST_LAYERS = 8, 128  # Of published models.
_SAMPLED = 2**22  # Values of an array that are looked at to tell what it holds.


def write_trace(path: Path, trace: Trace, **extra: np.ndarray) -> None:
    """An `.npz` file. `extra` arrays, such as `seq_lens`, are for other tools."""
    fields: dict[str, Any] = {"version": VERSION, "experts": trace.experts} | extra
    if trace.topk_ids is None:
        fields["logical_count"] = trace.counts
    else:
        fields["topk_ids"] = trace.topk_ids.astype(np.min_scalar_type(trace.experts - 1))
    with replacing(path) as file:
        np.savez_compressed(file, **fields)


def read_traces(path: Path, experts: int | None = None) -> list[Trace]:
    """The workloads of a file. There is one, unless it is an archive of several arrays.

    The model's number of `experts` settles whether an array without a name holds ids or counts.
    """
    with opened(path) as file:
        if (first := file.peek(1)[:1]) == b"\x80":
            raise InputError(f"{path} is a bare pickle, which is not read; save it with torch.save")
        if first not in (b"P", b"\x93"):
            parsed = json_object(text_of(file, path), path)
            with _naming(path):
                return [_trace(parsed, parsed.get, path)]
        data = io.BytesIO(read_bytes(file, path, MAX_BYTES))
    with _naming(path):
        if first != b"P":
            return [_unnamed(np.load(data), path, path.stem, experts)]
        with zipfile.ZipFile(data) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise InputError(f"it holds more than the limit of {MAX_BYTES >> 30} GiB")
            if any(name.endswith("data.pkl") for name in archive.namelist()):
                saved = read_dictionary(archive)
                return [_trace(saved, lambda key: read_value(saved[key], archive), path)]
        data.seek(0)
        with np.load(data) as arrays:
            if arrays and not {key.lower() for key in arrays} & _FIELDS:
                return [_unnamed(arrays[key], path, key, experts) for key in arrays]
            return [_trace(arrays, arrays.get, path)]


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except Exception as error:  # Damage makes zipfile, pickle and NumPy raise almost anything.
        raise InputError(f"{path} is damaged, or not a trace: {str(error)[:120]}") from None


def _trace(keys: Collection[str], read: Callable[[str], Any], path: Path) -> Trace:
    fields = {key.lower(): read(key) for key in keys if key.lower() in _FIELDS}
    if not np.array_equal(version := fields.get("version", VERSION), VERSION):
        raise InputError(f"its version is {version!s:.20}, and this moejax reads {VERSION}")
    if not (kind := next((key for key in ("topk_ids", "logical_count") if key in fields), None)):
        advice = "; record with SGLang's stat mode" if "records" in keys else ""
        raise InputError(f"it has neither topk_ids nor logical_count{advice}")
    used = {kind, "version", "experts", *_HARMLESS}
    warn_of_fields(path, {key: None for key in keys if key.lower() not in used}, "not replayed")
    experts = np.asarray(fields.get("experts")).item()
    if kind == "topk_ids":
        trace = Trace(fields[kind], experts=experts, name=path.stem)
    else:
        trace = Trace(counts=fields[kind], name=path.stem)
    if experts not in (None, trace.experts):
        raise InputError(f"experts is {experts!r:.20}, but there are counts for {trace.experts}")
    return trace if "version" in fields else _from_elsewhere(trace, path)


def _unnamed(given: Any, path: Path, name: str, experts: int | None) -> Trace:
    shapes = "[tokens, layers, choices] or [steps, layers, experts]"
    array = numbers(f"the array {name}", given, shapes, (2, 3))
    holds_counts = array.shape[-1] == experts if experts else _holds_counts(array, path, name)
    trace = Trace(counts=array, name=name) if holds_counts else Trace(array, name=name)
    return _from_elsewhere(trace, path)


def _holds_counts(array: np.ndarray, path: Path, name: str) -> bool:
    """Rather than ids. It raises unless the values show which.

    A token chooses an expert once, and a trace reaches most experts. A step's counts have the same
    sum in each layer that has experts.
    """
    rows = array.reshape(-1, *array.shape[-2:])
    width, highest = rows.shape[2], float(rows.max())
    rows = rows[:: max(1, rows.size // _SAMPLED)]
    sums, ordered = rows.sum(axis=2, dtype=float), np.sort(rows, axis=2)
    even = np.all((sums == 0) | np.isclose(sums, sums.max(axis=1, keepdims=True), 1e-6, 0))
    alike = np.all((sums == 0)[..., None] | (ordered == ordered.max(axis=1, keepdims=True)))
    conserved = even and not alike
    repeats = np.any(ordered[..., 1:] == ordered[..., :-1])
    if conserved and (repeats or highest >= MAX_SIZE or np.any(rows % 1)):
        return True
    could_be_few_counts = width >= 8 and rows.size < 2 * highest
    reaches_most = 2 * len(np.unique(rows)) > highest and not could_be_few_counts
    if array.ndim == 3 and not conserved and reaches_most:
        if not repeats:
            return False
        if width < min(_FEWEST_EXPERTS, highest):
            message = f"{path}: {name} is read as topk_ids, though a token repeats an expert in it"
            warnings.warn(message, stacklevel=2)
            return False
    raise InputError(
        f"the array {name}, of shape {list(array.shape)}, could hold each token's experts or each"
        f" expert's load. Give the model's number of experts (--experts {width} if these are"
        " loads), or save it in an .npz as topk_ids or as logical_count"
    )


def _from_elsewhere(trace: Trace, path: Path) -> Trace:
    """Other tools dump a buffer's unused rows too, and some put the layers first."""
    if trace.topk_ids is None and trace.counts.any():
        trace.counts = trace.counts[trace.counts.any(axis=(1, 2))]
    if trace.topk_ids is not None and trace.layers > len(trace.topk_ids):
        doubt = (
            f"{trace.name} has {len(trace.topk_ids)} tokens and {trace.layers} layers; if it is"
            " [layers, tokens, choices], swap its first two axes"
        )
        if trace.layers > _MOST_LAYERS:
            raise InputError(doubt)
        warnings.warn(f"{path}: {doubt}", stacklevel=2)
    return trace
