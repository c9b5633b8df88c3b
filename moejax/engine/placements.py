"""Replans beside the running steps, and keeps account of the load."""

import atexit
import collections
import concurrent.futures
import threading
import time
import warnings
import weakref
import zlib
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from moejax.distributed import job
from moejax.vexpert.placement import Placement, balance_of
from moejax.vexpert.planner import Planner
from moejax.vexpert.policies import LAG

_PATIENCE = 0.5  # Seconds that steps may wait for plans in all,
_REFUND = 0.01  # of which they earn back this share of their own time.
_MEMORY = 16  # Steps over which the refinement of each expert is averaged.
_unfinished: weakref.WeakSet[Future] = weakref.WeakSet()
# A thread that returns from JAX's C++ while Python shuts down aborts the process.
atexit.register(lambda: concurrent.futures.wait(list(_unfinished), 2))

Refined = Float[np.ndarray, "L E"]
Stage = Callable[[Placement, Refined], dict[str, Any]]


class Staged(NamedTuple):
    plan: Placement
    fields: dict[str, Any]  # Of the devices' pool, and already on them.
    checksum: int


class Replanner:
    """Every process runs the same policy on the same counts, and they adopt a plan together.

    `stage` puts a plan on the devices, with the mean refinement of each expert.
    Set `history` to a list, and each step's counts [L, E] and loads [L, N] are added to it.
    """

    def __init__(self, planner: Planner, stage: Stage) -> None:
        self.planner, self._stage, topology = planner, stage, planner.topology
        self._recent = np.zeros((2, topology.layers, topology.experts))  # Refined, and chosen.
        self.current = self._staged(planner.placement)
        first: Future[Staged] = Future()
        first.set_result(self.current)
        self._queue = collections.deque([first] * (LAG - 1))
        self.history: list[tuple[np.ndarray, np.ndarray]] | None = None
        self._patience, self._clock = _PATIENCE, time.perf_counter()
        self._tokens = np.zeros(topology.devices, np.int64)
        self._totals: collections.Counter[str] = collections.Counter()

    def upcoming(self) -> Staged:
        """The plan from the step `LAG` before the next, unless some process does not have it."""
        if len(self._queue) < LAG:
            return self.current
        started, due = time.perf_counter(), self._queue[0]
        self._patience = min(self._patience + _REFUND * (started - self._clock), _PATIENCE)
        concurrent.futures.wait([due], max(self._patience, 0))
        self._clock = time.perf_counter()
        self._patience -= self._clock - started
        self._totals.update({"waiting": self._clock - started})
        checksums = job.gather_number(due.result().checksum if due.done() else -1)
        if late := [str(process) for process, each in enumerate(checksums) if each < 0]:
            self._totals.update({"late": 1})
            _keep(f"the policy of process {', '.join(late)} is late")
            return self.current
        self._queue.popleft()
        if len(set(checksums)) > 1:
            _keep("the processes' policies made different plans")
        else:
            self.current = due.result()
        return self.current

    def observe(
        self, counts: Int[np.ndarray, "L E"], refined: Refined, loads: Int[np.ndarray, "L N"]
    ) -> None:
        """While a plan is late, the policy is not shown the steps that run."""
        if len(self._queue) < LAG:
            future: Future[Staged] = Future()
            work = self._queue[-1], future, counts, refined
            self._queue.append(future)
            _unfinished.add(future)
            threading.Thread(target=self._plan, args=work, daemon=True).start()
        busy = loads.any(axis=1)
        self._tokens += loads.sum(axis=0)
        self._totals.update(
            {"steps": 1, "layers": busy.sum(), "balance": balance_of(loads)[busy].sum()}
        )
        if self.history is not None:
            self.history.append((counts, loads))

    def summary(self) -> dict[str, Any]:
        """Of all steps so far. Times are for one step."""
        totals, steps = self._totals, max(self._totals["steps"], 1)
        return {
            "steps": totals["steps"],
            "balance": float(totals["balance"] / totals["layers"]) if totals["layers"] else None,
            "tokens_per_device": self._tokens.tolist(),
            "planning_s": totals["planning"] / steps,
            "waiting_for_plan_s": totals["waiting"] / steps,
            "steps_with_late_plan": totals["late"],
        }

    def _plan(
        self, before: Future[Staged], future: Future[Staged], counts: np.ndarray, refined: Refined
    ) -> None:
        staged, started = before.result(), time.perf_counter()
        try:
            self._recent = self._recent * (1 - 1 / _MEMORY) + np.stack([refined, counts])
            refinement = self.planner.cost.refinement
            plan = self.planner.observe(counts + np.rint(refinement * refined))
            if refinement or not all(map(np.array_equal, plan, staged.plan)):
                staged = self._staged(plan)
        except Exception as error:  # Such as a device without room for the first group's slots.
            _keep(repr(error))
        finally:
            self._totals.update({"planning": time.perf_counter() - started})
            future.set_result(staged)

    def _staged(self, plan: Placement) -> Staged:
        usual = (self._recent[0] / np.maximum(self._recent[1], 1e-9)).astype(np.float32)
        checksum = zlib.crc32(b"".join(each.tobytes() for each in plan)) >> 1
        return Staged(plan, self._stage(plan, usual), checksum)


def _keep(reason: str) -> None:
    warnings.warn(f"keeping the old placement: {reason}", stacklevel=1)
