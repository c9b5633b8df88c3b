"""Byte counts as people read them, and whether a disk has room."""

import math
import shutil
from collections.abc import Mapping
from pathlib import Path

from moejax.errors import InputError


def size(count: float, *, up: bool = False) -> str:
    """With `up` it is never less than the count, so that a user can ask for just that."""
    unit, name = next(
        each
        for each in [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")]
        if count >= each[0] or each[0] == 1e3
    )
    return f"{(math.ceil if up else round)(count / unit * 100) / 100:g} {name}"


def free_disk(path: Path) -> int:
    """On the disk where `path` is, or would be."""
    return shutil.disk_usage(_existing(path)).free


def require_disk(needs: Mapping[str, tuple[Path, int]], advice: str = "") -> None:
    """`needs` has the folder and the bytes of each purpose. Those on one disk add up."""
    disks: dict[int, dict[str, tuple[Path, int]]] = {}
    for purpose, need in needs.items():
        disks.setdefault(_existing(need[0]).stat().st_dev, {})[purpose] = need
    for sharing in disks.values():
        folders, counts = zip(*sharing.values(), strict=True)
        if sum(counts) > (free := free_disk(folders[0])):
            wanted = (
                f"{what} needs {size(n, up=True)} in {at}" for what, (at, n) in sharing.items()
            )
            raise InputError(
                f"not enough disk space: {' and '.join(wanted)}, but {size(free)} are free{advice}"
            )


def _existing(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if each.exists())
