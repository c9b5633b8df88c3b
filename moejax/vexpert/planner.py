"""Running a policy, in a replay or beside a model: its state, and the check on every plan."""

import re
import warnings
from typing import Any

import numpy as np

from moejax.errors import InputError
from moejax.vexpert.cost import CostModel
from moejax.vexpert.placement import Placement, Topology, checked
from moejax.vexpert.policies import Counts, Eplb, Exact, Offload, Policy, PolicyFunction, VExpert
from moejax.vexpert.waterfill import Waterfill

_PLAIN = {"vanilla": Policy, "waterfill": Waterfill, "exact": Exact}
_PERIODIC = {"eplb": Eplb, "offload": Offload, "vexpert": VExpert}


def parse_policy(name: str) -> Policy:
    """A built-in policy. The periodic ones take `name:PERIOD` or `name:PERIOD:WINDOW`."""
    kind, *numbers = (part.strip() for part in name.lower().split(":"))
    if kind in _PLAIN and not numbers:
        return _PLAIN[kind]()
    if (
        kind in _PERIODIC
        and len(numbers) < 3
        and all(re.fullmatch("[0-9]{1,9}", n) for n in numbers)
    ):
        return _PERIODIC[kind](*map(int, numbers))
    raise InputError(
        f"unknown policy {name!r}; choose vanilla, waterfill, exact, or one of eplb, offload and"
        " vexpert, which may have a period, as in eplb:200"
    )


class Planner:
    """Holds the latest valid plan. All plans of one planner have the same shapes and types.

    If a policy fails or returns an invalid plan, a `strict` planner raises. Any other warns, and
    keeps the state and the plan that it had.
    """

    def __init__(
        self, policy: str | PolicyFunction, topology: Topology, cost: CostModel, *, strict: bool
    ) -> None:
        self.policy = parse_policy(policy) if isinstance(policy, str) else policy
        if not callable(self.policy):
            raise InputError(f"a policy is a name or a function, not {type(policy).__name__}")
        self.topology, self.cost, self.strict = topology, cost, strict
        self.late_slots = topology.slots if isinstance(self.policy, Exact) else 0  # For `assign`.
        opening = self.policy if isinstance(self.policy, Policy) else Policy()
        self.placement = checked(opening.start(topology), topology)
        self._state: Any = None
        self._steps = 0

    def observe(self, counts: Counts) -> Placement:
        """Takes one step's counts, summed over all devices, and returns the plan that follows."""
        self._steps += 1
        try:
            self._state, self.placement = self._plan(np.array(counts, np.int64))
        except Exception as error:
            if self.strict:
                raise
            warnings.warn(f"keeping the old placement: {error!r}", stacklevel=2)
        return self.placement

    def _plan(self, counts: Counts) -> tuple[Any, Placement]:
        result = self.policy(self._state, counts, self.topology, self.cost)
        if not isinstance(result, tuple) or len(result) != 2:
            raise InputError("a policy must return its state and a Placement")
        try:
            return result[0], checked(result[1], self.topology, self.placement.resident.shape[-1])
        except InputError as error:
            raise InputError(f"the plan after step {self._steps} is invalid: {error}") from None
