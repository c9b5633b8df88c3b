"""Measurements on disk, each under a name made of everything that it depends on.

So an interrupted experiment resumes, experiments share what they have in common, and a change to
a setting, a gate or a policy measures only what it touches.
"""

import dataclasses
import hashlib
import json
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pydantic

import moejax
from moejax.files import digest, read_json, replacing

VERSION = 1


class Saved:
    def __init__(self, folder: Path, *, fresh: bool) -> None:
        self._folder, self._fresh = folder, fresh
        self._written: set[str] = set()

    def get(self, key: str, *, fresh: bool = False) -> Any:
        """None if it has not been measured or, with `fresh`, not by this process."""
        path = self._folder / f"{key}.json"
        if not path.exists() or ((fresh or self._fresh) and key not in self._written):
            return None
        return read_json(path)["value"]

    def put(self, key: str, value: Any) -> Any:
        """Returns the value as `get` will: with lists for arrays and tuples."""
        self._folder.mkdir(parents=True, exist_ok=True)
        write(self._folder / f"{key}.json", {"version": VERSION, "value": value})
        self._written.add(key)
        return self.get(key)

    def once(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Calls a function that returns JSON or arrays, unless that call's result is saved."""
        found = self.get(key := key_of(function, arguments, options))
        return self.put(key, function(*arguments, **options)) if found is None else found


def write(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps(content, indent=1, default=lambda array: array.tolist(), allow_nan=False)
    with replacing(path) as file:
        file.write(text.encode())


def key_of(*parts: Any) -> str:
    return digest(VERSION, _plain(parts))


def _plain(value: Any) -> Any:
    """A stand-in whose `repr` is complete, and the same in every process."""
    match value:
        case None | bool() | int() | float() | str() | bytes():
            return value
        case moejax.Model():
            return value.identity, value.backend
        case np.ndarray() | np.generic() | jax.Array():
            return value.shape, hashlib.sha256(np.asarray(value).tobytes()).hexdigest()
        case list() | tuple():
            return [_plain(each) for each in value]
        case set() | frozenset():
            return sorted(repr(_plain(each)) for each in value)
        case Mapping():
            return sorted((name, _plain(each)) for name, each in value.items())
        case pydantic.BaseModel():
            return _plain(value.model_dump())
        case jax.tree_util.Partial():
            return _plain((value.func, value.args, value.keywords))
        case type() | types.FunctionType() if value.__module__.partition(".")[0] == "moejax":
            return value.__qualname__
        case type():
            methods = {n: m for n, m in vars(value).items() if isinstance(m, types.FunctionType)}
            return value.__qualname__, [(n, _plain(m.__code__)) for n, m in methods.items()]
        case types.FunctionType():
            captured = [cell.cell_contents for cell in value.__closure__ or ()]
            return _plain((value.__code__, value.__defaults__, captured))
        case types.CodeType():
            return _plain((value.co_code, value.co_consts, value.co_names))
        case types.EllipsisType() | slice():
            return repr(value)
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return _plain((type(value), fields))
    raise TypeError(f"a saved measurement cannot depend on a {type(value).__name__}")
