"""What `--gate` may name beyond the built-in gates. Only this module runs a gate's file."""

import contextlib
import functools
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moejax.errors import InputError
from moejax.files import cache_folder, digest, opened, read_bytes
from moejax.store.hub import is_hub_id, local_path, open_snapshot
from moejax.store.saved_gates import GATES, read_gates
from moejax.umia.base import Gate, as_gate
from moejax.umia.names import OwnGate, is_saved_name, split_gate_name, unknown_gate

_MOST_BYTES = 64 * 2**20


def gate_option(text: str) -> str:
    """Refuses what it can at once. A file runs only once JAX has been set up for the model."""
    file, _, name = (part.strip() for part in text.rpartition(":"))
    if text.strip().lower().endswith(".py") or (file.lower().endswith(".py") and not name):
        raise InputError(f"say which gate of the file to use, as in {file or text}:NAME")
    if not file.lower().endswith(".py"):
        split_gate_name(text)
        return text
    _compiled(path := local_path(file).absolute())
    return OwnGate(text, functools.cache(functools.partial(_gate_in, path, name)))


def require_saved(names: list[str], model: str, revision: str | None) -> None:
    """Refuses a name that no store of this model can have, before a download or a conversion."""
    for name in filter(is_saved_name, names):
        key = name.strip().lower()
        own = open_snapshot(model, revision).folder if is_hub_id(model) else local_path(model)
        if key not in (saved := read_gates(own)) and not _is_in_cache(key):
            raise unknown_gate(name, saved)


def _is_in_cache(name: str) -> bool:
    """A checkpoint's gates are in the store that it was converted to."""
    for path in cache_folder().glob(f"stores/*/*/{GATES}"):
        with contextlib.suppress(InputError):
            if name in read_gates(path.parent):
                return True
    return False


def _gate_in(path: Path, name: str) -> Gate:
    defined = vars(_module(path))
    if name not in defined:
        own = [n for n, each in defined.items() if _is_own_gate(each, defined["__name__"])]
        raise InputError(f"{path} defines no {name!r}{'; it has ' * bool(own)}{', '.join(own)}")
    found = defined[name]
    if isinstance(found, type) and issubclass(found, Gate):
        with _running(path):
            found = found()
    try:
        return as_gate(found)
    except InputError as error:
        raise InputError(f"{path}:{name}: {error}") from None


def _is_own_gate(value: Any, module: str) -> bool:
    is_defined_there = callable(value) and getattr(value, "__module__", None) == module
    return is_defined_there or isinstance(value, Gate)


@functools.cache
def _module(path: Path) -> types.ModuleType:
    module = types.ModuleType(name := f"gates_{digest(path)}")
    module.__file__, sys.modules[name] = str(path), module
    sys.path.append(str(path.parent))  # As a script may, it can import what is beside it.
    code = _compiled(path)
    with _running(path):
        exec(code, vars(module))
    return module


def _compiled(path: Path) -> types.CodeType:
    with opened(path) as file:
        source = read_bytes(file, path, _MOST_BYTES)
    with _running(path):
        return compile(source, path, "exec", dont_inherit=True)


@contextlib.contextmanager
def _running(path: Path) -> Iterator[None]:
    """What the file prints must not spoil a command's JSON."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" at line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        where = lines[-1] if lines else ""
        raise InputError(f"{path} raised {type(error).__name__}{where}: {error}") from None
