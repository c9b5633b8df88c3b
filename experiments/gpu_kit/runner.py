"""Runs jobs as processes, and writes down each one's result as it ends.

It imports only the standard library, so nothing that a job does to the GPU can take it down.
"""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

RESULTS, SUMMARY, LOG = "results.jsonl", "summary.txt", "log.txt"
FINDINGS = "GPU_KIT_FINDINGS"  # Names the file to which a job appends JSON objects, one to a line.
GRACE = 2.0  # Seconds for a job that is out of time to print its stacks.
_OUTPUT_BYTES = 100_000  # What the log keeps of one job.

Status = Literal["ok", "failed", "crashed", "timeout", "skipped"]


@dataclasses.dataclass(frozen=True)
class Job:
    name: str
    command: Sequence[str | Path]
    timeout: float
    needs: Sequence[str] = ()  # Earlier jobs, without whose success this one is skipped.
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    status: Status
    seconds: float = 0.0
    reason: str | None = None
    findings: dict[str, Any] = dataclasses.field(default_factory=dict)

    def line(self) -> str:
        figures = [f"{key}={x:.4g}" for key, x in self.findings.items() if isinstance(x, float)]
        details = " ".join([*figures, self.reason or ""])
        return f"{self.status:8}{self.seconds:4.0f} s  {self.name}  {details}".rstrip()


class _Process:
    """A job under way, in a process group of its own."""

    def __init__(self, job: Job, folder: Path, environment: Mapping[str, str], end: float) -> None:
        self.job, self._started = job, time.monotonic()
        self._end, self._aborted = min(end, self._started + job.timeout), False
        self._output, self._findings = folder / "output", folder / "findings"
        folder.mkdir()
        self._findings.touch()
        own = {FINDINGS: str(self._findings), "PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"}
        with self._output.open("wb") as output:
            self._process = subprocess.Popen(
                job.command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=folder,
                env={**environment, **job.environment, **own},
                process_group=0,
            )

    def is_over(self) -> bool:
        """It never waits: a process that is stuck in a driver may outlast even SIGKILL."""
        if self._process.poll() is not None:
            return True
        if not self._aborted and time.monotonic() >= self._end:
            self._aborted = True
            self._process.send_signal(signal.SIGABRT)  # Python then says where each thread is.
        return time.monotonic() >= self._end + GRACE

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(0.2)

    def output(self) -> str:
        size, half = self._output.stat().st_size, _OUTPUT_BYTES // 2
        with self._output.open("rb") as file:
            kept = file.read(half)
            if size > _OUTPUT_BYTES:
                kept += b"\n[...]\n"
                file.seek(size - half)
            return (kept + file.read(half)).decode(errors="replace")

    def result(self, interrupted: bool) -> Result:
        findings: dict[str, Any] = {}
        for line in self._findings.read_text().splitlines():
            with contextlib.suppress(json.JSONDecodeError):  # A crash may cut the last one short.
                findings |= json.loads(line)
        code, reason = self._process.returncode, findings.pop("reason", None)
        status: Status = "ok"
        if self._aborted:
            allowed = self._end - self._started
            limit = "its own limit" if allowed > self.job.timeout - 0.001 else "the deadline"
            status, reason = "timeout", f"stopped at {limit}"
        elif interrupted:
            status, reason = "failed", "the run was interrupted"
        elif code < 0:
            status, reason = "crashed", signal.strsignal(-code)
        elif code:
            last = self.output().strip().rpartition("\n")[2]
            status, reason = "failed", reason or last[:300] or f"exit status {code}"
        seconds = round(time.monotonic() - self._started, 1)
        return Result(self.job.name, status, seconds, reason, findings)


class Runner:
    """Results go to `out`. Each job runs in a new folder in `work`."""

    def __init__(self, out: Path, work: Path, environment: Mapping[str, str]) -> None:
        self._out, self._work, self._environment = out, work, environment
        self._started = 0
        self.results: dict[str, Result] = {}

    def run(self, jobs: Iterable[Job], deadline: float, at_once: int = 1) -> None:
        """In order, but for those that wait for another. `deadline` is a `time.monotonic()`."""
        waiting, running = list(jobs), list[_Process]()
        try:
            while waiting or running:
                for process in [each for each in running if each.is_over()]:
                    running.remove(process)
                    self._finish(process)
                for job in list(waiting):
                    unfinished = {each.name for each in (*waiting, *(p.job for p in running))}
                    if len(running) < at_once and unfinished.isdisjoint(job.needs):
                        waiting.remove(job)
                        running += filter(None, [self._start(job, deadline)])
                time.sleep(0.02)
        finally:
            for process in running:
                self._finish(process, interrupted=True)
            for job in waiting:
                self.record(Result(job.name, "skipped", reason="the run was interrupted"))

    def passed(self, name: str) -> bool:
        return name in self.results and self.results[name].status == "ok"

    def record(self, result: Result) -> None:
        self.results[result.name] = result
        self._append(RESULTS, json.dumps(dataclasses.asdict(result)))
        self.say(result.line())

    def say(self, line: str) -> None:
        self._append(SUMMARY, line)
        print(line, flush=True)

    def _start(self, job: Job, deadline: float) -> _Process | None:
        if lacking := [name for name in job.needs if not self.passed(name)]:
            self.record(Result(job.name, "skipped", reason=f"it needs '{lacking[0]}'"))
        elif time.monotonic() >= deadline:
            self.record(Result(job.name, "skipped", reason="no time was left"))
        else:
            self._started += 1
            self._append(LOG, f"=== {job.name}: started")
            try:
                folder = self._work / f"job-{self._started}"
                return _Process(job, folder, self._environment, deadline)
            except OSError as error:
                self.record(Result(job.name, "failed", reason=str(error)))
        return None

    def _finish(self, process: _Process, interrupted: bool = False) -> None:
        process.kill()  # Also after a success, for whatever it left running.
        self.record(result := process.result(interrupted))
        self._append(LOG, f"=== {result.name}: {result.status}\n{process.output()}".rstrip())

    def _append(self, name: str, text: str) -> None:
        with (self._out / name).open("a", encoding="utf-8") as file:
            print(text, file=file)
