"""An experiment's settings: its file in configs/experiments/, and what the command changes."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from moejax import InputError
from moejax.errors import validated
from moejax.files import read_text

FOLDER = Path(__file__).parents[2] / "configs" / "experiments"


def load_settings(names: Sequence[str], changes: Sequence[str], *, quick: bool) -> dict[str, Any]:
    """Of each experiment. A change such as `windows=8` applies to all that have that setting."""
    settings = {}
    for name in names:
        settings[name] = _read(name, quick)
    for change in changes:
        key, _, text = (part.strip() for part in change.partition("="))
        owners: list[dict[str, Any]] = [each for each in settings.values() if key in each]
        if not owners:
            known = ", ".join(sorted({key for each in settings.values() for key in each}))
            raise InputError(f"there is no setting {key!r}; choose from {known}")
        for each in owners:
            each[key] = _like(each[key], key, text)
    return settings


def _read(name: str, quick: bool) -> dict[str, Any]:
    """A file's settings, over those of the file that it `extends`."""
    table = _parse(read_text(path := FOLDER / f"{name}.toml"), path)
    shared = _read(table.pop("extends"), quick) if "extends" in table else {}
    smaller = table.pop("quick", {})
    return shared | table | (smaller if quick else {})


def _like(old: Any, key: str, text: str) -> Any:
    """A value of the old one's kind."""
    if isinstance(old, str):
        return text.strip("'\"")
    kind: Any = list[type(old[0])] if isinstance(old, list) else type(old)  # type: ignore[misc]
    new = validated(kind, _parse(f"value = {text}", f"--set {key}")["value"], f"--set {key}")
    if new == []:
        raise InputError(f"{key} needs at least one value")
    before, after = (min(each) if isinstance(each, list) else each for each in (old, new))
    if type(before) in (int, float) and not (after > 0 or after == before == 0):
        raise InputError(f"{key} must be {'above' if before > 0 else 'at least'} 0")
    return new


def _parse(text: str, origin: object) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{origin} is not valid TOML: {error}") from None
