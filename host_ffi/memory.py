"""How much memory this process may fill, and mapping files that it cannot hold."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from host_ffi.cores import control_groups
from host_ffi.library import library

_LIMITS = ("memory.limit_in_bytes", "memory.max", "memory.high")


def memory_limit(root: Path = Path("/")) -> int:
    """The machine's memory, up to the limit of each control group that holds this process."""
    files = [folder / name for folder in control_groups(root, "memory") for name in _LIMITS]
    limits = [file.read_text().strip() for file in files if file.exists()]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit != "max")])


@contextlib.contextmanager
def mapping_on_demand(on: bool) -> Iterator[None]:
    """If `on`, a `Mapping` that this thread opens is neither read ahead nor copied to the nodes."""
    library().moejax_map_on_demand(on)
    try:
        yield
    finally:
        library().moejax_map_on_demand(False)
