"""How many threads this process can keep busy."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def available_cores(root: Path = Path("/")) -> int:
    """Counts the physical cores in this process's affinity mask, up to its container's quota."""
    if hasattr(os, "sched_getaffinity"):
        cores = len({_core_of(root, cpu) for cpu in os.sched_getaffinity(0)})
    else:
        cores = os.cpu_count() or 1
    return max(1, int(min([cores, *_quotas(root)])))


def default_threads(gpus: int = 0, sharers: int = 1) -> int:
    """A share of the cores, less one for each GPU, since XLA's thread spins while it waits."""
    return max(1, available_cores() // sharers - gpus)


def _core_of(root: Path, cpu: int) -> str:
    """Hardware threads of one core share its vector units, so they count once."""
    siblings = root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
    return siblings.read_text().strip() if siblings.exists() else str(cpu)


def control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folder of each control group that holds this process, in either version's tree."""
    membership = root / "proc/self/cgroup"
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            tree = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (tree / ancestor for ancestor in (group, *group.parents))


def _quotas(root: Path) -> Iterator[float]:
    """Yields the CPU quota, in cores, of each control group that holds this process."""
    for folder in control_groups(root, "cpu"):
        for files in (["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"]):
            with suppress(FileNotFoundError):
                quota, period = " ".join((folder / file).read_text() for file in files).split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)
