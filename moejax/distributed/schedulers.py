"""Reads a process's place in a job from the variables that Open MPI or SLURM has set."""

import os
import re
import zlib
from typing import NamedTuple

from moejax.errors import InputError

LOOPBACK = "127.0.0.1"


class Seat(NamedTuple):
    processes: int
    process: int
    neighbours: int  # The processes on its machine, itself included,
    local_rank: int  # and which of them it is.
    job: str

    @property
    def gpu(self) -> int | None:
        """None for all that it sees: it is alone on its machine, or was given a share of them."""
        seen = os.environ.get("CUDA_VISIBLE_DEVICES")
        sees_few = seen is not None and len(seen.split(",")) < self.neighbours
        has_share = sees_few or "SLURM_GPUS_PER_TASK" in os.environ
        return None if self.neighbours == 1 or has_share else self.local_rank

    def coordinator(self) -> str:
        """Every process finds the same. The port lies above those that Linux hands out."""
        port = (
            os.environ.get("JAX_COORDINATOR_PORT") or 61440 + zlib.crc32(self.job.encode()) % 4096
        )
        host = LOOPBACK if self.neighbours == self.processes else _first_host()
        return os.environ.get("JAX_COORDINATOR_ADDRESS") or f"{host}:{port}"


def scheduled_seat() -> Seat | None:
    """None unless this is one of several processes. `mpirun` may itself run under SLURM."""
    settings = os.environ
    if int(settings.get("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        names = "SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK"
        size, rank, neighbours, local = (int(settings[f"OMPI_COMM_WORLD_{n}"]) for n in names)
        return Seat(size, rank, neighbours, local, settings.get("PMIX_NAMESPACE", ""))
    if "OMPI_COMM_WORLD_SIZE" in settings or int(settings.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return None
    names = "STEP_NUM_TASKS", "PROCID", "NODEID", "LOCALID"
    size, rank, node, local = (int(settings[f"SLURM_{name}"]) for name in names)
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", settings["SLURM_STEP_TASKS_PER_NODE"])  # 2(x3),1
    tasks = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    job = f"{settings['SLURM_JOB_ID']}.{settings.get('SLURM_STEP_ID')}"
    return Seat(size, rank, tasks[node], local, job)


def _first_host() -> str:
    """Under Open MPI it is where `mpirun` runs, which must therefore have process 0."""
    settings = os.environ
    if "OMPI_COMM_WORLD_SIZE" not in settings:  # From gpu[01-04,07]-ib,other to gpu01-ib.
        return re.sub(r"\[(\w+)[^]]*]", r"\1", settings["SLURM_STEP_NODELIST"]).partition(",")[0]
    if found := (
        re.search(r"tcp6?://(\[[^],]+|[^,:]+)", settings.get("OMPI_MCA_orte_hnp_uri", ""))
        or re.fullmatch(r"\w+-(.+)-\d+@\d+", settings.get("PMIX_NAMESPACE", ""))  # Version 5.
    ):
        return found[1] + "]" * found[1].startswith("[")
    raise InputError("Open MPI does not say where process 0 runs; give the coordinator's host:port")
