"""Ways in which files are damaged, and commands killed."""

import contextlib
import itertools
import os
import shutil
import sys


def flip(path, at=0.5, bit=1):
    data = bytearray(path.read_bytes())
    data[int(at * len(data))] ^= bit
    path.write_bytes(data)


def zero_half(path):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-64])


def largest(folder):
    return max(files(folder), key=lambda path: path.stat().st_size)


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@contextlib.contextmanager
def copies_at_each_change(folder, destination, monkeypatch):
    """What a kill would leave: a copy of the folder before each sync, rename and removal."""
    copies, numbers = [], itertools.count()

    def copying(function):
        def call(*arguments, **keywords):
            if "orbax" not in sys._getframe(2).f_code.co_filename or function is rename:
                copies.append(shutil.copytree(folder, destination / f"killed-{next(numbers)}"))
            return function(*arguments, **keywords)

        return call

    rename = os.rename
    with monkeypatch.context() as patch:
        for name in ("fsync", "rename", "replace", "rmdir"):
            patch.setattr(os, name, copying(getattr(os, name)))
        yield copies
