"""Replans beside the running steps, and keeps account of the load."""

import collections
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from moejax.distributed import job
from moejax.errors import HostError
from moejax.vexpert.placement import Placement, balance_of
from moejax.vexpert.planner import LAG, Planner


class Replanner:
    """Every process sees the same counts and runs the same policy, so they need not confer.

    Set `history` to a list, and each step's counts [L, E] and loads [L, N] are added to it.
    """

    def __init__(self, planner: Planner) -> None:
        self.planner, self._thread = planner, ThreadPoolExecutor(1)
        first: Future[Placement] = Future()
        first.set_result(planner.placement)
        self._queue = collections.deque([first] * LAG)
        self.history: list[tuple[np.ndarray, np.ndarray]] | None = None
        self._tokens = np.zeros(planner.topology.devices, np.int64)
        self._totals: collections.Counter[str] = collections.Counter()

    def upcoming(self) -> Placement:
        """The plan from the step `LAG` before the next. One that is late is waited for."""
        started = time.perf_counter()
        try:
            plan = self._queue[0].result(timeout := job.current().timeout)
        except TimeoutError:
            raise HostError(
                f"the policy of process {jax.process_index()} made no plan in {timeout:g} s"
            ) from None
        self._totals.update({"waiting": time.perf_counter() - started})
        return plan

    def observe(self, counts: Int[np.ndarray, "L E"], loads: Int[np.ndarray, "L N"]) -> None:
        self._queue.popleft()
        self._queue.append(self._thread.submit(self._plan, counts))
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
        }

    def _plan(self, counts: np.ndarray) -> Placement:
        started = time.perf_counter()
        plan = self.planner.observe(counts)
        self._totals.update({"planning": time.perf_counter() - started})
        return plan
