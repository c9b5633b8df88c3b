"""Ends a job that waits too long for one of its processes, and says which."""

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

import jax

from host_ffi.exchange import marked_steps

_BEAT = 0.25  # Seconds.
_PREFIX = "moejax/beat/"


def abandon(status: int) -> NoReturn:
    """Exits at once. An orderly exit would wait for the other processes."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


class Watchdog:
    """Each process publishes a pulse, and how many times it has come to wait for the others.

    A step that a user's own program runs is seen by the marks that it leaves.
    """

    def __init__(self) -> None:
        self.is_running = False
        self._arrivals, self._deadline = 0, float("inf")
        self._exiting = threading.Event()
        self.farewell: Callable[[str], None] | None = None  # Is told why, before the job ends.

    def start(self, client: Any, process: int, processes: int, timeout: float) -> None:
        self._client, self._process, self._processes = client, process, processes
        self._timeout, self.is_running = timeout, True
        marked_steps()  # Loads the library in this thread.
        # Apart, because a pulse hangs if the coordinator does.
        threading.Thread(target=self._watch, daemon=True).start()
        (beating := threading.Thread(target=self._beat, daemon=True)).start()
        # A thread that returns from JAX's C++ while Python shuts down aborts the process.
        atexit.register(beating.join, 8 * _BEAT)
        atexit.register(self._exiting.set)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Around work that every process must join, in the same order."""
        if not self.is_running:
            yield
            return
        self._arrivals += 1
        self._deadline = time.monotonic() + self._timeout
        try:
            yield
        except (jax.errors.JaxRuntimeError, ValueError):
            # A collective fails as soon as a peer's connection closes.
            if blame := self._blame(late=False):
                self._give_up(blame)
            raise
        finally:
            self._deadline = float("inf")

    def _progress(self) -> int:
        return 2 * self._arrivals + bool(marked_steps())

    def _beat(self) -> None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # The job has ended.
            while not self._exiting.is_set():
                pulse = f"{self._progress()} {time.monotonic()}"
                self._client.key_value_set(f"{_PREFIX}{self._process}", pulse, allow_overwrite=True)
                self._exiting.wait(_BEAT)

    def _watch(self) -> None:
        step, deadline = 0, float("inf")
        while time.monotonic() < min(deadline, self._deadline):
            time.sleep(_BEAT)
            if (now := marked_steps()) != step:
                step, deadline = now, time.monotonic() + self._timeout if now else float("inf")
        blame = self._blame(late=True) or "every process is in the step, but it has not ended"
        self._give_up(f"{blame}, after a wait of {self._timeout:g} s")

    def _blame(self, *, late: bool) -> str | None:
        def pulses() -> list[str]:
            found = {
                key.rpartition("/")[2]: v for key, v in self._client.key_value_dir_get(_PREFIX)
            }
            return [found.get(str(index), "0") for index in range(self._processes)]

        try:
            reader = ThreadPoolExecutor(1)
            before = reader.submit(pulses).result(8 * _BEAT)
            time.sleep(8 * _BEAT)
            after = reader.submit(pulses).result(8 * _BEAT)
        except (TimeoutError, jax.errors.JaxRuntimeError):
            return "process 0, the coordinator, has died or is stopped"
        silent = [index for index, pulse in enumerate(after) if pulse == before[index]]
        behind = [
            i for i, pulse in enumerate(after) if late and int(pulse.split()[0]) < self._progress()
        ]
        if silent:
            return f"process {', '.join(map(str, silent))} has died or is stopped"
        return f"process {', '.join(map(str, behind))} has not joined the step" if behind else None

    def _give_up(self, reason: str) -> NoReturn:
        print(f"error: {reason} (seen by process {self._process})", file=sys.stderr)
        if self.farewell:
            self.farewell(reason)
        abandon(1)
