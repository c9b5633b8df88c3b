"""Random experts on any backend, and one layer of them with the routing forced."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from host_ffi import Host
from moejax.backends.hybrid.settings import Hybrid
from moejax.engine.caches import CacheAllocator
from moejax.engine.executor import Executor, Limits
from moejax.engine.hybrid import HybridExecutor, prepare
from moejax.models.architecture import RoutedExperts
from moejax.models.backend import Backend, Choices, ExpertResult, ExpertTask, LateGate
from moejax.models.decoder import Decoder
from moejax.models.mixers import Mixer
from moejax.resplit.recipe import load_recipe
from moejax.store.manifest import stored_layouts
from moejax.store.synthetic import map_experts, plain_architecture, random_dense, write_experts
from moejax.umia.base import REFINE, SKIP, Decision


class RandomExperts:
    """Their files last until the end of a `with` block."""

    def __init__(
        self,
        width: int,
        experts: RoutedExperts,
        recipe: str = "default",
        depth: int = 1,
        first: Mixer | None = None,
    ) -> None:
        """`first` takes the place of attention in the first layer."""
        plain = plain_architecture(width, experts, depth)
        self.architecture = dataclasses.replace(
            plain, mixers=(first or plain.mixers[0], *plain.mixers[1:])
        )
        self.layouts = stored_layouts(self.architecture, load_recipe(recipe))
        self._folder = tempfile.TemporaryDirectory()
        write_experts(Path(self._folder.name), self.layouts, depth * experts.count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def executor(self, backend: Backend | Hybrid, host: Host) -> Executor:
        architecture, folder = self.architecture, Path(self._folder.name)
        dense = random_dense(architecture, self.layouts)
        if not isinstance(backend, Hybrid):
            params = Decoder(
                architecture,
                jax.device_put(dense),
                map_experts(folder, self.layouts, backend.experts),
            )
            return Executor(backend, params, CacheAllocator(architecture, backend.ops), Limits())
        setup = prepare(backend, host, architecture, self.layouts)
        return HybridExecutor(
            setup, dense, map_experts(folder, self.layouts, setup.backend.experts)
        )

    def choose(self, *leading: int, seed: int = 0) -> Int[np.ndarray, "... K"]:
        """Distinct experts for each token."""
        experts = self.architecture.experts
        noise = np.random.default_rng(seed).random((*leading, experts.count))
        return noise.argsort()[..., : experts.per_token].astype(np.int32)

    def inputs(self, tokens: int) -> Float[np.ndarray, "T D"]:
        return np.random.default_rng(1).standard_normal(
            (tokens, self.architecture.width), np.float32
        )


def run_layer(
    backend: Backend,
    params: Decoder,
    experts: Int[Array, "T K"],
    actions: Int[Array, "T K"],
    x: Float[Array, "T D"],
    *,
    norms: bool = False,
    neurons: Bool[Array, "T K I"] | None = None,
) -> ExpertResult:
    """The first layer's result. With `norms` the actions come after those.

    Refined experts are refined whole, or only in their `neurons`.
    """
    actions = actions.astype(jnp.int8)
    decision = Decision(actions)
    if neurons is not None:
        counts = neurons.sum(axis=2) * (actions == REFINE)
        decision = Decision.of_neurons(neurons & (counts > 0)[..., None], counts, actions != SKIP)
    late = LateGate.forced(decision) if norms or neurons is not None else None
    early = jnp.ones_like(actions) if late else actions
    mixing = jnp.broadcast_to(1 / (2.0 + jnp.arange(experts.shape[1]))[None], experts.shape)
    biases = params.weights.get("gate_up_bias")
    choices = Choices(params.location, jnp.int32(0), experts, early, biases=biases)
    task = ExpertTask(choices, x, mixing, late)
    staging = backend.experts.begin_step(params.pool, params.location, len(x))
    return backend.experts.run(params.pool, task, staging)[0]


def repeated(executor: Executor) -> Callable[..., Array]:
    """A program that runs the layer once for each entry of `experts`, each after the one before."""

    @jax.jit
    def run(
        params: Decoder, experts: Array, actions: Array, x: Array, neurons: Array | None = None
    ) -> Array:
        def layer(x: Array, chosen: Array) -> tuple[Array, None]:
            result = run_layer(executor.backend, params, chosen, actions, x, neurons=neurons)
            return x + 1e-3 * jnp.tanh(result.mixed), None

        return jax.lax.scan(layer, x, experts)[0]

    return functools.partial(run, executor.params)
