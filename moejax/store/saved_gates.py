"""The gates that a store keeps, in one sealed JSON file of numbers and the names of built-in rules.

A gate's name is a key in that file, and never part of a path.
"""

import base64
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Final, Literal

import jax
import numpy as np
import pydantic

from moejax.errors import InputError, validated
from moejax.files import MAX_TEXT_BYTES, read_json
from moejax.models.architecture import Architecture
from moejax.models.asking import gate_needs
from moejax.models.learned import Learned
from moejax.progress import quietly
from moejax.store.checksums import CHANGED, is_seal_broken, write_sealed
from moejax.store.manifest import check_version, require_store
from moejax.umia.base import Gate, Parameters
from moejax.umia.gates import Averaged, Impact, Neurons, Paced, Threshold, Top
from moejax.umia.modulators import Spatial, Temporal
from moejax.umia.names import SAVED_NAME, name_to_save, unknown_gate

GATES = "moejax-gates.json"
REMEDY = "restore that file, or delete it and save the gates again"
_VERSION: Final = 1
_MOST_GATES = 256
_RULES: dict[str, type[Parameters]] = {
    rule.__name__: rule
    for rule in (Averaged, Impact, Learned, Neurons, Paced, Spatial, Temporal, Threshold, Top)
}


class _Array(pydantic.BaseModel):
    dtype: Literal["<f4", "<i4"]
    shape: list[pydantic.NonNegativeInt]
    data: str  # In base64.


class _Rule(pydantic.BaseModel, ser_json_inf_nan="strings"):
    rule: str
    fields: "dict[str, int | float | _Array | _Rule | list[_Rule] | None]"


class _File(pydantic.BaseModel, ser_json_inf_nan="strings"):
    version: Literal[1] = _VERSION
    gates: Annotated[
        dict[Annotated[str, pydantic.Field(pattern=f"^{SAVED_NAME}$")], _Rule],
        pydantic.Field(max_length=_MOST_GATES),
    ]


def save_gate(folder: Path, name: str, gate: Gate, architecture: Architecture) -> None:
    """Replaces any gate of that name."""
    from moejax.store.writer import claim  # Loading a model does not wait for Orbax.

    require_store(folder)
    name, written = name_to_save(name), _written(gate)
    _require_fit(f"the gate {name!r}", gate, architecture)
    with claim(folder, quietly):
        gates = {each: _written(kept) for each, kept in read_gates(folder).items()}
        if len(gates := gates | {name: written}) > _MOST_GATES:
            raise InputError(f"a store keeps at most {_MOST_GATES} gates; reuse a name")
        if len((file := _File(gates=gates)).model_dump_json()) > MAX_TEXT_BYTES - 2**10:
            raise InputError(f"a store's gates may take at most {MAX_TEXT_BYTES >> 20} MiB")
        write_sealed(folder / GATES, file)


def saved_gate(folder: Path, name: str, architecture: Architecture) -> Gate:
    if name not in (gates := read_gates(folder)):
        raise unknown_gate(name, gates)
    _require_fit(f"the saved gate {name!r}", gates[name], architecture)
    return gates[name]


def read_gates(folder: Path) -> Mapping[str, Gate]:
    """The file is parsed again only when it has changed."""
    if not (path := folder / GATES).exists():
        return {}
    status = path.stat()
    return _parsed(path, status.st_ino, status.st_size, status.st_ctime_ns)


@functools.lru_cache(4)
def _parsed(path: Path, *_: int) -> dict[str, Gate]:
    try:
        data = read_json(path)
    except InputError as error:
        raise InputError(f"{error}; {REMEDY}") from None
    check_version(path, data, _VERSION)
    try:
        # Unlike the other records, this one had a seal from its first version on.
        if is_seal_broken(data | {"checksum": data.get("checksum")}):
            raise InputError(f"{path} {CHANGED}")
        gates = {name: _built(each) for name, each in validated(_File, data, path).gates.items()}
        if strays := [name for name, each in gates.items() if not isinstance(each, Gate)]:
            raise ValueError(f"{strays[0]} is not a gate")
    except InputError as error:
        raise InputError(f"{error}; {REMEDY}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid ({error}); {REMEDY}") from None
    return gates


def gate_as_json(gate: Gate) -> str:
    return _written(gate).model_dump_json()


def gate_from_json(text: str) -> Gate:
    return _built(_Rule.model_validate_json(text))


def _written(node: Any) -> Any:
    if node is None or isinstance(node, int | float):
        return _number(node)
    if isinstance(node, np.ndarray | jax.Array):
        array = _number(np.asarray(node, "<i4" if node.dtype.kind in "biu" else "<f4"))
        data = base64.b64encode(array.tobytes()).decode()
        return _Array(dtype=array.dtype.str, shape=list(array.shape), data=data)
    if type(node) is tuple and all(map(callable, node)):
        return [_written(each) for each in node]
    if isinstance(node, list | tuple):
        return _written(np.asarray(node))
    if _RULES.get(type(node).__name__) is not type(node):
        own = getattr(node, "rule", node)
        own = getattr(own, "func", own)
        name = getattr(own, "__name__", type(own).__name__)
        raise InputError(
            f"a store holds no code, so it cannot keep {name}; build the gate from"
            f" {', '.join(_RULES)}, or use yours with --gate FILE.py:NAME"
        )
    fields = {name: _written(getattr(node, name)) for name in node._fields}
    return _Rule(rule=type(node).__name__, fields=fields)


def _built(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_built, value))
    if isinstance(value, _Array):
        array = np.frombuffer(base64.b64decode(value.data, validate=True), value.dtype)
        return _number(array.reshape(value.shape))
    if not isinstance(value, _Rule):
        return _number(value)
    if (rule := _RULES.get(value.rule)) is None:
        raise ValueError(f"{value.rule!r:.60} is not a rule of this version of moejax")
    if value.fields.keys() != set(rule._fields):
        raise ValueError(f"{value.rule} must have the fields {', '.join(rule._fields)}")
    vars(node := object.__new__(rule)).update({n: _built(v) for n, v in value.fields.items()})
    return node


def _number(value: Any) -> Any:
    if value is not None and np.isnan(np.asarray(value, np.float64)).any():
        raise InputError("a saved gate cannot hold NaN")
    return value


@functools.lru_cache(_MOST_GATES)
def _require_fit(what: str, gate: Gate, architecture: Architecture) -> None:
    """A file may come from anyone, so its fields may be of any type and shape."""
    try:
        jax.eval_shape(lambda own: gate_needs(own, architecture) and None, gate)
    except Exception as error:
        raise InputError(f"{what} does not fit this model: {error!s:.200}") from None
