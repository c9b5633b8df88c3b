"""How much of an agent's earlier prompt each of its turns finds in the cache.

The real scheduler keeps the books of a real model's state, but no weights run: tokens are random.
"""

import argparse
import itertools
import json
from importlib import resources
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

import moejax
from moejax.backends.hybrid.memory import MOST_CACHE_TOKENS
from moejax.engine.executor import Limits
from moejax.engine.pools import common_length
from moejax.engine.requests import Request
from moejax.engine.scheduler import Scheduler
from moejax.models.architecture import Architecture
from moejax.models.families import family_of

TEMPLATES = ("keeps all", "rewrites calls", "drops reasoning", "drops all reasoning")
_GATE, _CALLS = moejax.Top(2), 4  # The user speaks again after so many replies.
_ASSISTANT, _THINK = [1, 2, 3], [4, 5]


class Turn(NamedTuple):
    earlier: int  # Tokens of the prompt before this one,
    shared: int  # those of them that this one begins with,
    cached: int  # and those of them that did not run again.


class Agent:
    """Its template is one of `TEMPLATES`. Qwen3's drops the reasoning before the last question."""

    def __init__(self, template: str, system: int, generator: np.random.Generator) -> None:
        self._template, self.generator = template, generator
        self._settled, self._recent = self.text(system, system), list[list[int]]()

    def text(self, least: int, most: int) -> list[int]:
        return self.generator.integers(9, 999, self.generator.integers(least, most + 1)).tolist()

    def request(self) -> Request:
        prompt = [*self._settled, *itertools.chain(*self._recent), *_ASSISTANT, *_THINK]
        asked = len(self._settled + _ASSISTANT + _THINK)
        return Request(np.array(prompt), _GATE, len(self.text(40, 400)), question_end=asked)

    def hear(self, reply: list[int]) -> None:
        """A reply is reasoning and then a call of 20 tokens, and a tool's result follows it."""
        reasoning, call = _THINK + reply[:-20], reply[-20:]
        if self._template == "rewrites calls":
            call = [*call[:10], 6, *call[10:]]
        if self._template == "drops all reasoning":
            reasoning = []
        self._recent += [_ASSISTANT, reasoning, call + self.text(20, 400)]
        if len(self._recent) == 3 * _CALLS:
            if self._template == "drops reasoning":
                del self._recent[1::3]
            self._settled += itertools.chain(*self._recent)
            self._recent = []


def shipped(model: str) -> Architecture:
    config = json.loads((resources.files("moejax.configs") / f"models/{model}.json").read_text())
    return family_of(config).architecture(config)


class _Bookkeeper:
    """An executor without weights."""

    def __init__(self, model: str) -> None:
        self.architecture = shipped(model)
        self.limits = Limits(cache_tokens=MOST_CACHE_TOKENS)
        arrays = dict.fromkeys(self.architecture.states)
        self.caches = SimpleNamespace(
            partitions=1, allocate=lambda *_: arrays, copy=lambda *_: None
        )
        self.caches.name_for = lambda _: None
        self.refill_slots, self.steering = lambda: None, lambda _: None
        self._generator, self.sizes_run = np.random.default_rng(0), set[int]()

    def run(self, cache: Any, batch: Any, gate: Any) -> Any:
        amounts = np.zeros((1, len(batch.ids), 1))
        return amounts[0], cache, SimpleNamespace(amounts=amounts)

    def decode(self, cache: Any, rows: Any, gate: Any) -> Any:
        tokens = self._generator.integers(9, 999, (rows.limit, len(rows.first)))
        return SimpleNamespace(cache=cache, tokens=tokens, refined=0 * tokens[..., None], hidden=0)

    def sample(self, hidden: np.ndarray, *_: Any) -> np.ndarray:
        return self._generator.integers(9, 999, len(hidden))


def bookkeeper(model: str, **sizes: Any) -> Scheduler:
    return Scheduler(_Bookkeeper(model), **{"run_seconds": 1e9} | sizes)  # type: ignore[arg-type]


def converse(scheduler: Scheduler, agents: list[Agent], turns: int, others: int) -> list[Turn]:
    """The agents' requests arrive together, followed by so many short ones from other clients."""
    found, earlier, first = [], dict[Agent, np.ndarray](), agents[0]
    for _ in range(turns):
        own = [agent.request() for agent in agents]
        strangers = [Request(np.array(first.text(20, 300)), _GATE, 10) for _ in range(others)]
        updates: dict[Request, list[Any]] = {request: [] for request in own + strangers}
        for request in updates:
            scheduler.add(request)
        while not scheduler.is_idle:
            for update in scheduler.step():
                if update.error:
                    raise update.error
                updates[update.request].append(update)
        for agent, request in zip(agents, own, strict=True):
            if agent in earlier:
                shared = common_length(earlier[agent], request.prompt)
                cached = min(updates[request][0].cached, shared)
                found.append(Turn(len(earlier[agent]), shared, cached))
            earlier[agent] = request.prompt
            agent.hear([update.token for update in updates[request]])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    models = ["qwen3-235b", "qwen3.5-35b", "gpt-oss-20b", "gemma-4-26b", "deepseek-v4-flash"]
    parser.add_argument("--models", nargs="+", default=models)
    parser.add_argument("--turns", type=int, default=13)
    options = parser.parse_args()
    print("The least share of the earlier prompt, of that part which the template keeps")
    for model in options.models:
        for name, groups, system, others, sequences in [
            ("alone, on one sequence", [[each] for each in TEMPLATES], 30000, 0, 1),
            ("with 20 others a turn", [[each] for each in TEMPLATES], 30000, 20, 16),
            ("four agents and 8 others", [list(TEMPLATES)], 3000, 8, 16),
        ]:
            turns, generator = [], np.random.default_rng(0)
            for templates in groups:
                agents = [Agent(each, system, generator) for each in templates]
                scheduler = bookkeeper(model, sequences=sequences)
                turns += converse(scheduler, agents, options.turns, others)
            shares = [turn.cached / turn.shared for turn in turns]
            print(f"{model:18} {name:25} {min(shares):.3f}, on average {np.mean(shares):.3f}")


if __name__ == "__main__":
    main()
