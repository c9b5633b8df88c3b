"""Reading users' small files, writing ours safely, and where the cache is."""

import contextlib
import hashlib
import io
import json
import os
import tomllib
import uuid
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import pydantic

from moejax.errors import InputError, validated

T = TypeVar("T")
MAX_TEXT_BYTES, MAX_SETTINGS_BYTES = 256 * 2**20, 2**20


def cache_folder() -> Path:
    """Holds converted models and compiled programs. It is safe to delete."""
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("MOEJAX_CACHE") or shared / "moejax").expanduser().absolute()


def digest(*parts: object) -> str:
    """A short name for values whose `repr` is complete."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@contextlib.contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader]:
    """A user's file. It may be a pipe, which can be read only once."""
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_bytes(file: BinaryIO, name: object, limit: int) -> bytes:
    """The rest of a file. Of an endless pipe, no more than the limit is read."""
    data, size = io.BytesIO(), 0
    with contextlib.suppress(io.UnsupportedOperation):  # A stream in memory has no descriptor.
        size = os.fstat(file.fileno()).st_size
    while size <= limit and (chunk := file.read(2**20)):
        data.write(chunk)
        size = data.tell()
    if size > limit:
        raise InputError(f"{name} is larger than the limit of {limit >> 20:,} MiB")
    return data.getvalue()


def text_of(file: BinaryIO, name: object, limit: int = MAX_TEXT_BYTES) -> str:
    """UTF-8 text, without a byte-order mark, and with every line ending in LF."""
    try:
        text = read_bytes(file, name, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 (byte {error.start}); save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    with opened(path) as file:
        return text_of(file, path, limit)


def read_json(path: Path) -> dict[str, Any]:
    return json_object(read_text(path), path)


def json_object(text: str, name: object) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise InputError(f"{name} must hold a JSON object")
    return parsed


def read_settings(kind: type[T], folder: str, name: str | Path) -> T:
    return validated(kind, read_toml(folder, name), name)


def read_toml(folder: str, name: str | Path) -> dict[str, Any]:
    """A TOML file: one shipped in a folder of configs/, by its name, or a user's, by its path."""
    files = (resources.files("moejax.configs") / folder).iterdir()
    shipped = {file.name.removesuffix(".toml"): file for file in files}
    if str(name).lower() in shipped:
        text = shipped[str(name).lower()].read_text(encoding="utf-8")
    elif Path(name).exists():
        text = read_text(Path(name), MAX_SETTINGS_BYTES)
    else:
        raise InputError(
            f"{str(name)!r} is neither a TOML file nor one of {', '.join(sorted(shipped))}"
        )
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{name} is not valid TOML: {error}") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write. Even after a crash, `path` has its old content or all of the new."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, model: pydantic.BaseModel) -> None:
    with replacing(path) as file:
        file.write(model.model_dump_json().encode())
