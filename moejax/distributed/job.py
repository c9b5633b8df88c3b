"""This process's place in a job, and what the job's processes tell each other outside programs."""

import contextlib
import ctypes
import dataclasses
import functools
import itertools
import json
import os
import socket
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import TracebackType
from typing import Any

import jax
import numpy as np
from jax._src import distributed, xla_bridge
from jax._src.lib import _jax
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from moejax.distributed.launch import (
    COORDINATOR,
    NODE,
    PROCESS,
    PROCESSES,
    TIMEOUT,
    checked_timeout,
)
from moejax.distributed.programs import compile_apart
from moejax.distributed.schedulers import LOOPBACK, scheduled_seat
from moejax.distributed.watchdog import Watchdog, abandon
from moejax.errors import InputError

AXIS = "experts"


@dataclasses.dataclass(frozen=True)
class Job:
    nodes: int = 1
    sharers: int = 1  # Processes that may run on this one's cores, itself included.
    timeout: float = 300
    watchdog: Watchdog = dataclasses.field(default_factory=Watchdog)


_job = Job()
_exchanges = itertools.count()


def current() -> Job:
    return _job


def init(
    coordinator: str | None = None,
    processes: int | None = None,
    process: int | None = None,
    *,
    timeout: float | None = None,
) -> Mesh:
    """Joins the job, and returns a mesh of all its devices. Call it before JAX computes anything.

    Under `moejax launch`, SLURM or Open MPI it needs no arguments, and alone it is a job of one
    process. `coordinator` is process 0's host:port. The job ends when a process has waited
    `timeout` seconds for another.
    """
    global _job
    settings = os.environ
    if coordinator is None and COORDINATOR in settings:
        coordinator, processes, process = (
            settings[COORDINATOR],
            int(settings[PROCESSES]),
            int(settings[PROCESS]),
        )
    timeout = checked_timeout(float(settings.get(TIMEOUT, 300)) if timeout is None else timeout)
    if (coordinator or scheduled_seat()) and not jax.distributed.is_initialized():
        _join(coordinator, processes, process, timeout)
    if jax.process_count() > 1 and not _job.watchdog.is_running:
        watchdog = Watchdog()
        watchdog.start(
            distributed.global_state.client, jax.process_index(), jax.process_count(), timeout
        )
        sys.excepthook = _end_at_once
        _job = Job(timeout=timeout, watchdog=watchdog)
        machine = socket.gethostname()
        cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else [0]
        everyone = gather({"machine": machine, "node": settings.get(NODE, machine), "cores": cores})
        neighbours = [each for each in everyone if each["machine"] == machine]
        sharers = sum(not set(cores).isdisjoint(each["cores"]) for each in neighbours)
        _job = Job(len({each["node"] for each in everyone}), sharers, timeout, watchdog)
        if len(neighbours) > 1:
            # Placing the pool on NUMA nodes would give each process a copy; a mapping is shared.
            os.environ.setdefault("MOEJAX_NODES", "0")
        _connect()
    return Mesh(np.array(jax.devices()), (AXIS,))


def _join(
    coordinator: str | None, processes: int | None, process: int | None, timeout: float
) -> None:
    if coordinator is not None and not coordinator.rpartition(":")[2].isdecimal():
        raise InputError(
            f"the coordinator is a host and a port, as in node0:1234, not {coordinator}"
        )
    gpu = process if coordinator and coordinator.startswith(f"{LOOPBACK}:") else None
    if seat := scheduled_seat():
        coordinator, gpu = coordinator or seat.coordinator(), seat.gpu if gpu is None else gpu
        processes, process = (
            processes or seat.processes,
            seat.process if process is None else process,
        )
    if coordinator is None or processes is None or process is None or not 0 <= process < processes:
        raise InputError("with a coordinator, give the number of processes and this one's, from 0")
    if processes == 1:
        return
    if xla_bridge.backends_are_initialized():
        raise InputError("join the job before JAX computes anything")
    loopback = coordinator.startswith(f"{LOOPBACK}:")
    compile_apart()
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(
        coordinator,
        processes,
        process,
        local_device_ids=gpu,
        cluster_detection_method="deactivate",  # It would give a machine's only task one GPU.
        initialization_timeout=max(60, int(timeout)),
        heartbeat_timeout_seconds=int(timeout) + 30,  # Later than the watchdog, which says more.
        shutdown_timeout_seconds=86400,  # One process may go on to save or plot.
        coordinator_bind_address=coordinator if loopback else None,
    )
    if loopback or jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
        with ThreadPoolExecutor(1) as thread:
            collectives = thread.submit(_start_gloo, LOOPBACK if loopback else None).result()
        factory = functools.partial(xla_bridge.make_cpu_client, collectives)
        xla_bridge.register_backend_factory("cpu", factory, priority=0, fail_quietly=False)


def _start_gloo(address: str | None) -> Any:
    """By default it listens at the address of the machine's name.

    Its thread inherits this one's policy. If it could preempt the thread that woke it, it would
    spin on that one's lock for a whole time slice, in every collective.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # Then it is only slower.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    return _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=address)


def _connect() -> None:
    """Runs a first collective. Gloo greets on standard output then, where results belong."""
    sys.stdout.flush()
    results = os.dup(1)
    try:
        with Path(os.devnull).open("wb") as nowhere, _job.watchdog.waiting():
            os.dup2(nowhere.fileno(), 1)
            multihost_utils.sync_global_devices("moejax")
            ctypes.CDLL(None).fflush(None)
    finally:
        os.dup2(results, 1)
        os.close(results)


def _end_at_once(
    kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    sys.__excepthook__(kind, error, trace)
    abandon(130 if kind is KeyboardInterrupt else 1)


def gather(value: Any) -> list[Any]:
    """Every process's value, which is small and plain enough for JSON."""
    if jax.process_count() == 1:
        return [value]
    client, number = distributed.global_state.client, next(_exchanges)
    assert client is not None
    client.key_value_set(f"moejax/{number}/{jax.process_index()}", json.dumps(value))
    with _job.watchdog.waiting():
        keys = (f"moejax/{number}/{index}" for index in range(jax.process_count()))
        values = [json.loads(client.blocking_key_value_get(each, 2**31 - 1)) for each in keys]
    if number:  # Everyone has come this far, and so has read the one before.
        client.key_value_delete(f"moejax/{number - 1}/{jax.process_index()}")
    return values


def gather_number(number: int) -> list[int]:
    """As `gather`, for 32 bits, in one collective: quick enough for every step of a large job."""
    if jax.process_count() == 1:
        return [number]
    program, sharding, owners = _gathering()
    own = np.array([number], np.int32)
    with _job.watchdog.waiting():
        numbers = program(
            jax.make_array_from_callback((jax.device_count(),), sharding, lambda _: own)
        )
        return np.asarray(numbers)[owners].tolist()


@functools.cache
def _gathering() -> tuple[Any, jax.NamedSharding, np.ndarray]:
    """Also returns the first device of each process."""
    mesh = Mesh(np.array(jax.devices()), (AXIS,))
    owners = np.unique([each.process_index for each in jax.devices()], return_index=True)[1]
    program = jax.jit(lambda numbers: numbers, out_shardings=jax.NamedSharding(mesh, jax.P()))
    return program, jax.NamedSharding(mesh, jax.P(AXIS)), owners


def require_agreement(settings: Mapping[str, str]) -> None:
    """Raises in every process, unless all have the same settings."""
    first, *others = gather(settings)
    for index, other in enumerate(others, start=1):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise InputError(
                    f"processes 0 and {index} differ in their {name}:"
                    f" {first.get(name)} against {other.get(name)}"
                )
