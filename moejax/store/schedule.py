"""Runs one step of a conversion on a few threads, and records how far it has come."""

import collections
import ctypes
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import jax
import scipy.linalg  # noqa: F401  JAX's LAPACK, which must be loaded before its threads are limited.
from threadpoolctl import threadpool_limits

from moejax.store.writer import StoreWriter

_COMMIT_SECONDS = 30.0  # About the most work that an interruption loses.


class Schedule:
    """Jobs come in the same order on every run. Each is measured in rows of weights, because
    the size of a job depends on the number of cores.

    The rounding itself takes all cores, for one job at a time. The other workers meanwhile read,
    rotate, gather statistics and write.
    """

    def __init__(self, writer: StoreWriter, cores: int, report: Callable[[int], None]) -> None:
        self._writer, self._report = writer, report
        self._workers = min(2 + cores // 16, 4)
        self._blas_threads = max(1, cores // self._workers)  # More would spin, waiting for a core.
        self._pool = ThreadPoolExecutor(self._workers)
        self._pending: collections.deque[tuple[Future, int]] = collections.deque()
        self._rows, self._committed_at = 0, time.monotonic()
        self._device = jax.config.values["jax_default_device"]  # New threads do not inherit it.

    def __enter__(self) -> Self:
        self._limits = threadpool_limits(self._blas_threads, "blas")
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        with self._limits, self._pool:
            if failure is None:
                self.wait()
        # Or glibc would keep what each step's threads freed, and memory would grow with depth.
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)

    def skip(self, rows: int) -> bool:
        """Passes over the next rows, if an earlier run wrote them all."""
        done = self._rows + rows <= self._writer.rows_done
        self._rows += rows * done
        return done

    def submit(self, rows: int, job: Callable[[], None]) -> None:
        """Returns once a worker has the job, unless it is skipped."""

        def run() -> None:
            with jax.default_device(self._device):
                job()

        if not self.skip(rows):
            self.wait(self._workers - 1)
            self._rows += rows
            self._pending.append((self._pool.submit(run), self._rows))

    def wait(self, still_running: int = 0) -> None:
        while len(self._pending) > still_running:
            job, rows = self._pending.popleft()
            job.result()
            if time.monotonic() - self._committed_at >= _COMMIT_SECONDS:
                self._writer.commit_rows(rows)
                self._committed_at = time.monotonic()
                self._report(rows)
