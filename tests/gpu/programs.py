"""Whole models at real shapes, as engines with no weights."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from host_ffi import Host
from host_ffi.exchange import Link
from kernels_pallas.kernels import Kernels
from moejax.backends.cpu import Mapped
from moejax.backends.hybrid.backend import HybridBackend
from moejax.backends.hybrid.block_table import blocks_for
from moejax.backends.hybrid.memory import page_shape, plan_memory
from moejax.backends.hybrid.weights import AXIS, DIVIDED, WHOLE, arrange, partitioning, words_shape
from moejax.backends.parallel import weights as parallel
from moejax.backends.parallel.program import CACHE
from moejax.distributed import job
from moejax.engine.decode_loop import stop_table
from moejax.engine.hybrid import HybridEngine
from moejax.engine.mesh import ParallelEngine
from moejax.engine.mesh_loading import parallel_backend, parallel_params
from moejax.engine.placements import Placements
from moejax.engine.sampling import Sampling, stacked
from moejax.models.architecture import Architecture, GroupedQuery, Latent, RoutedExperts, Router
from moejax.models.backend import ExpertPool
from moejax.models.batch import Batch, Cache
from moejax.models.rotary import Rotary
from moejax.resplit.formats import Packed
from moejax.resplit.recipe import load_recipe
from moejax.store.manifest import stored_layouts

GRANITE = Architecture(
    vocabulary=49155,
    width=1024,
    depth=24,
    context=131072,
    attention=GroupedQuery(16, 8, 64, 1 / 64, Rotary(64, 1.5e6)),
    experts=RoutedExperts(32, 8, 512),
    norm_epsilon=1e-6,
    tied_head=True,
)
DEEPSEEK = Architecture(
    vocabulary=129280,
    width=7168,
    depth=61,
    context=163840,
    attention=Latent(128, 512, 1536, 128, 128, 192**-0.5, Rotary(64, 1e4)),
    experts=RoutedExperts(256, 8, 2048, 2048, router=Router(True, True, 2.5, 8, 4)),
    norm_epsilon=1e-6,
    tied_head=False,
    dense_layers=(0, 1, 2),
    dense_width=18432,
)
PAGES = 64


def unloaded(architecture, layouts):
    dense = {}
    for name, stack in architecture.stacks.items():
        if stack.kind == "dense":
            shape = stack.count, layouts[name].tiles, layouts[name].tile_bytes
            dense[name] = Packed(np.empty(shape, np.uint8), layouts[name])  # Never touched.
        elif stack.kind == "float":
            dense[name] = jax.ShapeDtypeStruct((stack.count, *stack.shape), jnp.float32)
    names = layouts.keys() & {field.name for field in dataclasses.fields(ExpertPool)}
    stacks = {name: Mapped(np.ones(1, np.int32), layouts[name], None) for name in names}
    return dense, ExpertPool(**stacks)


class Programs:
    def __init__(self, architecture, settings, mesh, capability):
        layouts = stored_layouts(architecture, load_recipe(settings.recipe))
        self.plan = plan = plan_memory(architecture, layouts, settings, math.inf)
        kernels, link = Kernels("pallas", blocks_for(capability)), Link(Host.choose(), 60)
        backend = HybridBackend(kernels, link, mesh, plan.long_prompt, settings.misses == "fetch")
        dense, pool = unloaded(architecture, layouts)
        self._mesh, arranged = mesh, arrange(architecture, dense, pool, plan)
        self.params = jax.tree.map(self._described, arranged, partitioning(arranged))
        self.engine = HybridEngine(backend, self.params, plan)
        heads = plan.division.layers * mesh.size, architecture.attention.kv_heads
        pages = jax.ShapeDtypeStruct((*heads, PAGES, *page_shape(architecture)), jnp.float16)
        rest = self._whole([np.zeros(shape, np.int32) for shape in [(1, PAGES), (1,), ()]])
        self.cache = Cache(self._described(pages, DIVIDED), *rest)

    def prefill(self, gate, tokens):
        batch = Batch(*[np.zeros(tokens, np.int32)] * 4)
        forward = jax.jit(self.engine.forward, donate_argnames="cache")
        return forward, self.params, self.cache, *self._whole([batch, gate])

    def decode(self, gate):
        settings, stops = stacked([Sampling().arrays()]), stop_table([()])
        rest = [np.zeros(1, np.int32), gate, settings, stops, np.int32(1)]
        return self.engine.decode_program, self.params, self.cache, *self._whole(rest)

    def refill(self):
        pool = self.params.layers.mixture.pool
        handles = {name: pool.stacks[name].handle for name in pool.held}
        return (
            self.engine._refill,
            pool.held,
            handles,
            self._whole(np.zeros(self.plan.slots, np.int32)),
        )

    def _described(self, leaf, spec):
        return jax.ShapeDtypeStruct(
            leaf.shape, leaf.dtype, sharding=jax.NamedSharding(self._mesh, spec)
        )

    def _whole(self, tree):
        return jax.tree.map(lambda leaf: self._described(jnp.asarray(leaf), WHOLE), tree)


class ParallelPrograms(Programs):
    def __init__(self, architecture, settings, mesh, capability):
        self._mesh = mesh = jax.sharding.Mesh(mesh.devices, (job.AXIS,))
        layouts, planner = (
            stored_layouts(architecture, load_recipe("default")),
            settings.planner(architecture, mesh.size, 1),
        )
        kernels, link = Kernels("pallas", blocks_for(capability)), Link(Host.choose(), 60)
        local = HybridBackend(kernels, link, jax.sharding.Mesh(mesh.devices[:1], (AXIS,)))
        backend = parallel_backend(local, planner, settings.overlap)
        params = parallel_params(backend, architecture, *unloaded(architecture, layouts), planner)
        count, mixture = planner.placement.resident.size, params.layers.mixture
        mixture.pool = dataclasses.replace(
            mixture.pool,
            held={
                name: jax.ShapeDtypeStruct(words_shape(layouts[name], count), jnp.uint32)
                for name in parallel.BASE_STACKS
            },
            slot=np.zeros(
                (mesh.size * len(architecture.sparse_layers), architecture.experts.count), np.int32
            ),
        )
        self.params = jax.tree.map(self._described, params, parallel.partitioning(params))
        self.engine = ParallelEngine(backend, mesh, self.params, Placements(planner), None)
        heads = architecture.depth, architecture.attention.kv_heads
        pages = jax.ShapeDtypeStruct((*heads, PAGES, *page_shape(architecture)), jnp.float16)
        rest = self._whole([np.zeros(shape, np.int32) for shape in [(16, 4), (16,), ()]])
        self.cache = Cache(self._described(pages, CACHE.pages), *rest)

    def decode(self, gate):
        def step(*arguments):
            return self.engine.step_program(*arguments, 16 // self._mesh.size)

        rest = [Batch(*[np.zeros(16, np.int32)] * 4), gate]
        return jax.jit(step, donate_argnums=1), self.params, self.cache, *self._whole(rest)
