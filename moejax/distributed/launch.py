"""Runs a command as the local processes of one job, and ends them all when one fails."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import IO

from moejax.errors import InputError

COORDINATOR, PROCESSES, PROCESS, NODE, TIMEOUT = (
    f"MOEJAX_{name}" for name in ("COORDINATOR", "PROCESSES", "PROCESS", "NODE", "TIMEOUT")
)
MAX_PROCESSES = 256
_GRACE = 1.0  # Seconds for the others to report, after one has failed.
_FAREWELL = 10.0  # And for a server to notice, and to answer its clients.
_PR_SET_PDEATHSIG = 1


def checked_timeout(seconds: float) -> float:
    if not 1 <= seconds <= 86400:
        raise InputError(f"the timeout must be from 1 to 86400 seconds, not {seconds}")
    return seconds


def launch(
    command: Sequence[str],
    processes: int,
    *,
    nodes: int = 1,
    timeout: float = 300,
    stdin: bytes = b"",
    one_voice: bool = False,
    serves: bool = False,
) -> int:
    """Returns the job's exit status.

    With `one_voice` only process 0 is heard, but for others' warnings and a failure of their own.
    If it `serves`, process 0 is left to answer a signal, and has time to tell clients of a failure.
    """
    if not 1 <= processes <= MAX_PROCESSES:
        raise InputError(f"a job has from 1 to {MAX_PROCESSES} local processes, not {processes}")
    if nodes < 1 or processes % nodes:
        raise InputError(f"{processes} processes do not divide among {nodes} nodes")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {
            COORDINATOR: f"127.0.0.1:{probe.getsockname()[1]}",
            PROCESSES: str(processes),
            "PYTHONUNBUFFERED": "1",  # A process may be killed at any time.
            TIMEOUT: str(checked_timeout(timeout)),
        }
    with contextlib.ExitStack() as stack:
        previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
        stack.callback(signal.signal, signal.SIGTERM, previous)
        children, logs = [], []
        for index in range(processes):
            source, log = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            source.write(stdin)
            source.seek(0)
            own = {PROCESS: str(index), NODE: str(index * nodes // processes)}
            muted = one_voice and index > 0
            child = subprocess.Popen(
                command,
                env=os.environ | shared | own,
                stdin=source,
                stdout=subprocess.DEVNULL if muted else None,
                stderr=log if muted else None,
                process_group=0,
                preexec_fn=_die_with_parent if sys.platform == "linux" else None,
            )
            stack.callback(_end, child)
            children.append(child)
            logs.append(log)
        for number in (signal.SIGTERM, signal.SIGINT) if serves else ():
            previous = signal.signal(number, lambda each, _: children[0].send_signal(each))
            stack.callback(signal.signal, number, previous)
        status = _supervise(children, logs, one_voice)
        with contextlib.suppress(subprocess.TimeoutExpired):
            children[0].wait(_FAREWELL * serves)
        return status


def _supervise(children: list[subprocess.Popen], logs: Sequence[IO[bytes]], one_voice: bool) -> int:
    while not any(statuses := [child.poll() for child in children]):
        if None not in statuses:
            for index, lines in enumerate(map(_lines, logs)):
                sys.stderr.writelines(
                    f"process {index}: {x}" for x in lines if x.startswith("warning")
                )
            return 0
        time.sleep(0.02)
    # A process that was killed comes before those that then gave up on it.
    failed = [(status, index) for index, status in enumerate(statuses) if status]
    status, index = min(failed, key=lambda each: (each[0] > 0, each[0] == -signal.SIGABRT))
    if one_voice and status > 0:
        with contextlib.suppress(subprocess.TimeoutExpired):
            if children[0].wait(_GRACE) == status:
                return status
    sys.stderr.writelines(_lines(logs[index]))
    ending = (
        f"exited with status {status}"
        if status > 0
        else f"was killed by {signal.Signals(-status).name}"
    )
    print(f"error: process {index} {ending}; ending the job", file=sys.stderr)
    return max(status, 1)


def _lines(log: IO[bytes]) -> list[str]:
    log.seek(0)
    return log.read().decode(errors="replace").splitlines(keepends=True)


def _end(child: subprocess.Popen) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.wait()


def _die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
