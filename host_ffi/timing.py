"""Measures the kernels' stages, and the memory that feeds them."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from host_ffi.library import Host, Mapping, library


class Stage(NamedTuple):
    seconds: float
    bytes_read: float  # Of weights and cache.


@contextlib.contextmanager
def timed_stages() -> Iterator[dict[str, Stage]]:
    """On exit, the dictionary has the totals of every kernel call that the process made."""
    stages: dict[str, Stage] = {}
    library().moejax_start_timing()
    try:
        yield stages
    finally:
        for line in library().moejax_stop_timing().decode().splitlines():
            name, seconds, bytes_read = line.split("\t")
            stages[name] = Stage(float(seconds), float(bytes_read))


def read_bandwidth(host: Host, mappings: Sequence[Mapping]) -> float:
    """Bytes a second when the host's threads do nothing but read, with the best prefetch."""
    times = []
    for prefetch_bytes in (0, 2048, 16384):
        started = time.perf_counter()
        for mapping in mappings:
            arguments = host.isa.encode(), host.threads, int(mapping.handle[0]), prefetch_bytes
            if message := library().moejax_read_mapping(*arguments):
                raise ValueError(message.decode())
        times.append(time.perf_counter() - started)
    return sum(mapping.nbytes for mapping in mappings) / min(times)
