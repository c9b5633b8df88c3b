"""Keeps the schedulers of a job's processes alike: the first hears clients, and tells the rest."""

import dataclasses
import itertools
from typing import Any, Literal, NamedTuple

import numpy as np

from moejax.distributed import job
from moejax.engine.requests import Request, Update
from moejax.engine.sampling import Sampling
from moejax.engine.scheduler import Scheduler
from moejax.model import Model
from moejax.store.saved_gates import gate_as_json, gate_from_json
from moejax.umia.base import Gate


class Command(NamedTuple):
    verb: Literal["add", "cancel", "stop"]
    request: Any = None


class Relay:
    """Every process calls `step` as often as the first, which alone gives it commands."""

    def __init__(self, model: Model, scheduler: Scheduler, default_gate: Gate) -> None:
        self.scheduler, self._model, self._default_gate = scheduler, model, default_gate
        self.is_shared = job.current().watchdog.is_running
        self._numbers: dict[Request, int] = {}  # Of those that have not ended.
        self._count = itertools.count()

    def step(self, commands: list[Command]) -> list[Update] | None:
        """Obeys the commands, and runs a step if there is work. Returns None after a stop."""
        if self.is_shared and max(job.gather_number(len(commands))):
            told = job.gather([self._written(each) for each in commands])[0]
            commands = commands or [self._read(*each) for each in told]
        for verb, request in commands:
            if verb == "stop":
                return None
            if verb == "add":
                self.scheduler.add(request)
            elif request in self._numbers or not self.is_shared:  # The others forget ended ones.
                self.scheduler.cancel(request)
                self._numbers.pop(request, None)
        updates = [] if self.scheduler.is_idle else self.scheduler.step()
        for update in updates:
            if update.last:
                self._numbers.pop(update.request, None)
        return updates

    def follow(self) -> None:
        """What the other processes do, until the first one stops."""
        while self.step([]) is not None:
            pass

    def _written(self, command: Command) -> tuple[str, int | None, dict[str, Any] | None]:
        verb, request = command
        if verb != "add":
            return verb, self._numbers.get(request), None
        number = self._numbers[request] = next(self._count)
        return (
            verb,
            number,
            vars(request)
            | {
                "prompt": request.prompt.tolist(),
                # The default may be the user's own code, which every process has loaded.
                "gate": None if request.gate is self._default_gate else gate_as_json(request.gate),
                "sampling": dataclasses.asdict(request.sampling),
                "stops": sorted(request.stops),
                "grammar": request.grammar and request.grammar.lark,
            },
        )

    def _read(self, verb: Any, number: int, fields: dict[str, Any] | None) -> Command:
        if fields is None:
            return Command(verb, next((r for r, n in self._numbers.items() if n == number), None))
        gate, lark = fields["gate"], fields["grammar"]
        fields |= {
            "prompt": np.array(fields["prompt"], np.int32),
            "gate": self._model.gate(gate_from_json(gate)) if gate else self._default_gate,
            "sampling": Sampling(**fields["sampling"]),
            "grammar": lark and self._model.prompter.grammar(lark),
        }
        self._numbers[request := Request(**fields)] = number
        return Command(verb, request)
