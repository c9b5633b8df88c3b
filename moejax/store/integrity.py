"""Whether a store's files are as they were written, edited by their user, or damaged."""

import re
from collections.abc import Iterable
from pathlib import Path

from moejax.errors import InputError
from moejax.files import read_json, read_text
from moejax.store.checksums import CHANGED, checksum_of
from moejax.store.manifest import Manifest, damaged, size_problem

EDITED = "was edited"


def examine(folder: Path, manifest: Manifest, name: str, *, in_pool: bool = False) -> str | None:
    """None for a file that is as it was written, `EDITED`, or else what is wrong with it."""
    path, checksum = folder / name, manifest.checksums.get(name)
    problem = file_problem(path, manifest.files[name], checksum, in_pool=in_pool)
    if problem and manifest.is_editable(name) and path.exists():
        return parsing_problem(path) or EDITED
    return problem


def file_problem(
    path: Path, size: int, checksum: str | None, *, in_pool: bool = False
) -> str | None:
    try:
        if (problem := size_problem(path, size, editable=False)) or checksum is None:
            return problem
        return None if checksum_of(path, in_pool=in_pool) == checksum else CHANGED
    except OSError as error:
        return f"cannot be read ({error.strerror})"


def require_intact(
    folder: Path, manifest: Manifest, names: Iterable[str], *, in_pool: bool = False
) -> None:
    for name in names:
        if (found := examine(folder, manifest, name, in_pool=in_pool)) not in (None, EDITED):
            raise damaged(folder, f"{name} {found}")


def parsing_problem(path: Path) -> str | None:
    """Of JSON settings or a chat template."""
    import jinja2  # Not at the top: only an edited file needs it.

    try:
        if path.suffix == ".json":
            read_json(path)
        elif "\0" in (text := read_text(path)):
            return "is not text"
        else:  # Templates' own tag `generation` has the syntax of an empty `with`.
            plain = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", text)
            jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    except InputError as error:
        return str(error).removeprefix(f"{path} ")
    except jinja2.TemplateSyntaxError as error:
        return f"is truncated or is not a valid template (line {error.lineno}: {error.message})"
    return None
