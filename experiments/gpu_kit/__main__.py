"""Installs the kit in a temporary folder, checks the GPU, and times a random model on it."""

import argparse
import collections
import contextlib
import dataclasses
import os
import platform
import re
import resource
import shutil
import signal
import site
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path
from typing import Any

from gpu_kit.plan import FULL, REHEARSAL, STORE_BYTES_PER_LAYER, Plan, Scale
from gpu_kit.runner import RESULTS, Job, Result, Runner

KIT = Path(__file__).resolve().parents[1]
_VERSION = "{}.{}".format(*sys.version_info)
_CLEANING_UP = 15  # Seconds that are kept for stopping the last job and deleting the stores.
_UNTIMED_SHARE = 0.5  # Of the run, at most, so that checks that hang leave time for the rest.


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT", help="a folder for the results")
    parser.add_argument("--rehearse", action="store_true", help="small, on the CPU, offline")
    parser.add_argument(
        "--only", default="", metavar="REGEX", help="the jobs to run, besides those they need"
    )
    parser.add_argument("--seconds", type=int, help=f"for the whole run [{FULL.seconds}]")
    parser.add_argument("--layers", type=int, help=f"of the random model [{FULL.layers}]")
    options = parser.parse_args()
    try:
        re.compile(options.only)
    except re.error as error:
        parser.error(f"--only is no regular expression: {error}")
    for name, least in [("seconds", 2 * _CLEANING_UP), ("layers", 1)]:
        if vars(options)[name] is not None and vars(options)[name] < least:
            parser.error(f"--{name} must be at least {least}")
    if not (KIT / "wheels" / _VERSION).is_dir():
        carried = " and ".join(sorted(each.name for each in KIT.glob("wheels/3.*"))) or "nothing"
        parser.error(f"this is Python {_VERSION}, but the kit is for {carried}; set PYTHON")
    if (options.out / RESULTS).exists():
        parser.error(f"{options.out} holds an earlier run; name another folder")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make {options.out}: {error.strerror}")
    return options


def scratch_folder(scale: Scale) -> str:
    """In memory if the stores fit there twice over, since a slow disk would eat the run's time."""
    memory, needed = Path("/dev/shm"), 2 * STORE_BYTES_PER_LAYER * (scale.layers + 1)
    usable = memory.is_dir() and os.access(memory, os.W_OK) and "TMPDIR" not in os.environ
    # The kit's libraries are loaded from the same folder.
    if usable and not os.statvfs(memory).f_flag & os.ST_NOEXEC:
        return str(memory) if shutil.disk_usage(memory).free > needed else tempfile.gettempdir()
    return tempfile.gettempdir()


def fresh_python(folder: Path) -> Path:
    """It sees this environment's packages but not its .pth files, and so no editable install."""
    venv.create(folder, symlinks=True)
    borrowed = [*site.getsitepackages(), site.getusersitepackages()]
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(x for x in borrowed if x in sys.path))
    return folder / "bin" / "python"


def offline_prefix() -> list[str]:
    """What starts a command with no network, if this user may."""
    for prefix in (["unshare", "-n"], ["unshare", "-rn"]):
        with contextlib.suppress(OSError):
            if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
                return prefix
    return []


def environment(plan: Plan, rehearsing: bool) -> dict[str, str]:
    inherited = [] if rehearsing else os.environ.get("PYTHONPATH", "").split(os.pathsep)
    own = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(plan.site), str(KIT), *inherited])),
        # Every job imports JAX, whose install may be read-only and have no bytecode.
        "PYTHONPYCACHEPREFIX": str(plan.work / "bytecode"),
        "PYTHONDONTWRITEBYTECODE": "",
        "MOEJAX_CACHE": str(plan.work / "cache"),
        "TMPDIR": str(plan.work),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "HF_HUB_OFFLINE": "1",
        "PIP_NO_INDEX": "1",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    }
    if rehearsing:
        own |= {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    return {**os.environ, **own}


def describe_machine(runner: Runner, plan: Plan, deadline: float) -> None:
    facts: dict[str, Any] = {
        "commit": (KIT / "commit.txt").read_text().strip(),
        "arguments": sys.argv[1:],
        "scale": dataclasses.asdict(plan.scale),
        "python": platform.python_version(),
        "system": platform.platform(),
        "cpus": len(os.sched_getaffinity(0)),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "scratch": str(plan.work),
        "scratch_free_bytes": shutil.disk_usage(plan.work).free,
    }
    runner.record(Result("machine", "ok", findings=facts))
    tools = [["lscpu"]]
    if plan.scale.device == "gpu":
        tools += [["nvidia-smi", "-q"], ["nvcc", "--version"]]
    runner.run([Job(command[0], command, 15) for command in tools], deadline, len(tools))


def selected(jobs: list[Job], others: list[Job], pattern: str) -> list[Job]:
    """Those of `jobs` that match, or that a matching one of either list needs."""
    wanted = [job for job in (*jobs, *others) if re.search(pattern, job.name)]
    return [job for job in jobs if any(job.name in (each.name, *each.needs) for each in wanted)]


def run(runner: Runner, plan: Plan, only: str, started: float) -> int:
    seconds = plan.scale.seconds - _CLEANING_UP
    deadline = started + seconds
    describe_machine(runner, plan, deadline)
    wheels = [*KIT.glob("wheels/*.whl"), *KIT.glob(f"wheels/{_VERSION}/*.whl")]
    runner.run(plan.preparation(wheels), deadline, at_once=2)
    for name in ("install", "list of checks"):
        if not runner.passed(name):
            hint = " Without a GPU, use --rehearse." * (plan.scale.device == "gpu")
            runner.say(f"Nothing can run. {name}: {runner.results[name].reason}.{hint}")
            return 2

    checks = runner.results["list of checks"].findings["checks"]
    untimed = selected(plan.untimed(checks), plan.timed(False), only)
    if not untimed and not selected(plan.timed(False), [], only):
        runner.say(f"No job's name matches {only!r}.")
        return 2
    at_once = min(8, max(2, len(os.sched_getaffinity(0)) // 2))
    runner.run(untimed, started + _UNTIMED_SHARE * seconds, at_once)
    checks_passed = all(runner.passed(f"check {name}") for name in checks)
    runner.run(selected(plan.timed(checks_passed), [], only), deadline)

    counts = collections.Counter(result.status for result in runner.results.values())
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    runner.say(f"{tally}, in {time.monotonic() - started:.0f} s.")
    return int(set(counts) != {"ok"})


def main() -> int:
    started, options = time.monotonic(), parse()
    changes = {name: vars(options)[name] for name in ("seconds", "layers") if vars(options)[name]}
    scale = dataclasses.replace(REHEARSAL if options.rehearse else FULL, **changes)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A job's dump would take minutes.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(
        prefix="gpu-kit-", dir=scratch_folder(scale), ignore_cleanup_errors=True
    ) as folder:
        work, out = Path(folder).resolve(), options.out.resolve()
        offline = offline_prefix() if options.rehearse else []
        python = fresh_python(work / "venv") if options.rehearse else sys.executable
        plan = Plan(scale, [*offline, python], work, out)
        runner = Runner(out, work, environment(plan, options.rehearse))
        if options.rehearse:
            runner.say("A rehearsal on the CPU: its rates say nothing about a GPU.")
            runner.say(
                "The network is off."
                if offline
                else "The network is ON, as unshare is not allowed; pip and the hub are offline."
            )
        return run(runner, plan, options.only, started)


if __name__ == "__main__":
    sys.exit(main())
