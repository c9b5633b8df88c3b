"""What a way of placing experts leaves to the host: experts, bytes and seconds for a token.

Choices are counted on the model's own routing. Seconds are those counts times the measured time of
each kind of work on this machine's host, at the model's shape.
"""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness.figures import Results
from harness.run import Run
from jaxtyping import Array, Bool, Int

from host_ffi import Host
from moejax import BASE, REFINE, Gate, Model
from moejax.backends.cpu import CpuExperts, cpu_backend, host_devices
from moejax.evaluation.speed import seconds
from moejax.hardware.random_experts import RandomExperts
from moejax.models.architecture import RoutedExperts
from moejax.models.backend import Choices
from moejax.resplit.recipe import load_recipe
from rapidmoe.measures import in_turns

Mask = Bool[np.ndarray, "L T K"]
WHOLE = "unsplit"  # The recipe of the baselines' 4-bit experts.
_CALLS = 256


def expert_bytes(width: int, inner: int, recipe: str) -> dict[str, int]:
    """Of each kind of work: a `whole` expert, its `base`, or the `refinement` of that."""

    def sizes(name: str) -> dict[str, int]:
        stacks = load_recipe(name).expert_layouts(width, inner)
        return {stack: layout.nbytes for stack, layout in stacks.items()}

    split = sizes(recipe)
    base = split["gate_up"] + split["down"]
    return {
        "whole": sum(sizes(WHOLE).values()),
        "base": base,
        "refinement": sum(split.values()) - base,
    }


class HostWork:
    def __init__(self, run: Run) -> None:
        self._run, self._model, settings = run, run.inputs.model, run.settings
        shape = self._model.architecture.width, self._model.architecture.experts.width
        self._windows = self._model.windows(run.inputs.text(), settings.windows, settings.size)
        self.bytes = expert_bytes(*shape, settings.recipe)
        count = max(8, int(settings.pool_megabytes * 1e6 // self.bytes["whole"]))
        host = Host.choose(threads=run.inputs.options.threads)
        self.seconds = run.timed(_time, host, *shape, count, settings.recipe, settings.rounds)

    def routing(self, gate: str, share_held: float) -> tuple[Mask, Mask]:
        """The choices that are refined, and those that miss a cache of the most used experts."""
        model, usage = self._model, self._model.calibration.usage
        found = [self._run.saved.once(_route, model, model.gate(gate), w) for w in self._windows]
        experts, refined = (np.hstack([each[k] for each in found]) for k in ("experts", "refined"))
        rank = np.argsort(np.argsort(-usage, axis=None)).reshape(usage.shape)
        missing = rank >= round(share_held * usage.size)
        return refined, missing[np.arange(len(usage))[:, None, None], experts]

    def cost(self, **work: Mask) -> Results:
        """For a token, given the choices that need each kind of work."""
        counts = {kind: mask.sum(axis=(0, 2)).mean() for kind, mask in work.items()}
        return {
            "experts_a_layer": {kind: mask.sum(axis=2).mean() for kind, mask in work.items()},
            "host_bytes": sum(count * self.bytes[kind] for kind, count in counts.items()),
            "host_seconds": sum(n * np.array(self.seconds[kind]) for kind, n in counts.items()),
        }


def _route(model: Model, gate: Gate, ids: Int[np.ndarray, " T"]) -> Results:
    """Of a window's second half, as decode steps."""
    routing = model.routing(ids, gate, decode_from=(half := len(ids) // 2))
    return {"experts": routing.experts[:, half:], "refined": routing.refined[:, half:]}


def _time(host: Host, width: int, inner: int, count: int, recipe: str, rounds: int) -> Results:
    """Seconds for one expert of one token, in calls of two, from a pool larger than the cache."""
    backend, shape = CpuExperts(host), RoutedExperts(count, 2, inner)
    chosen = np.resize(np.random.default_rng(0).permutation(count), (_CALLS, 1, 2))

    @functools.partial(jax.jit, static_argnums=0)
    def layers(action: int, params: Any, chosen: Array, x: Array) -> Array:
        def layer(x: Array, experts: Array) -> tuple[Array, None]:
            choices = Choices(params.location, 0, experts, jnp.full_like(experts, action))
            base = jnp.full((1, 2, 2 * inner), x[0, 0])  # For refinement, the device sends this.
            if action == BASE:
                base, _ = backend.start(params.pool, choices, x, norms=False)
            mixed = backend.finish(params.pool, choices, x, base, jnp.ones((1, 2)))
            return x + 1e-3 * jnp.tanh(mixed), None

        return jax.lax.scan(layer, x, chosen)[0]

    def timing(action: int, pool: RandomExperts) -> Any:
        arguments = pool.executor(cpu_backend(host), host).params, chosen, pool.inputs(1)
        return lambda: seconds(lambda: layers(action, *arguments).block_until_ready()) / chosen.size

    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.default_device(host_devices()[0]))
        whole, split = (
            stack.enter_context(RandomExperts(width, shape, r)) for r in (WHOLE, recipe)
        )
        kinds = {"whole": (BASE, whole), "base": (BASE, split), "refinement": (REFINE, split)}
        return dict(zip(kinds, in_turns([timing(*k) for k in kinds.values()], rounds), strict=True))
