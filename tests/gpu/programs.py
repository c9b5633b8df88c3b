"""Whole models at real shapes, as programs with no weights."""

import dataclasses
import functools
import json
import math
from importlib import resources

import jax
import jax.numpy as jnp
import numpy as np

from host_ffi import Host
from host_ffi.exchange import Link
from kernels_pallas.kernels import Kernels
from moejax.backends.cpu import Mapped
from moejax.backends.hybrid.block_table import blocks_for
from moejax.backends.hybrid.memory import Division, device_entry, held_stacks, plan_memory
from moejax.backends.hybrid.slots import DIVIDED, WHOLE, Held, fill
from moejax.backends.hybrid.weights import DevicePool, arrange, partitioning
from moejax.backends.parallel import program
from moejax.engine.caches import CacheAllocator
from moejax.engine.decode_loop import LoopInputs, stop_table
from moejax.engine.executor import Executor
from moejax.engine.forks import Forks
from moejax.engine.hybrid import HybridExecutor, Setup
from moejax.engine.mesh_loading import mesh_parts
from moejax.engine.sampling import Sampling, stacked
from moejax.engine.steering import DTYPES, Steering
from moejax.models.architecture import Architecture, GroupedQuery, Latent, RoutedExperts, Router
from moejax.models.asking import gate_needs, state_name
from moejax.models.backend import EXPERT_STACKS, ExpertPool
from moejax.models.batch import Batch
from moejax.models.cache import Cache
from moejax.models.decoder import Decoder
from moejax.models.families import family_of
from moejax.models.rotary import Rotary
from moejax.models.shapes import FIXED, PAGE
from moejax.models.tables import Table
from moejax.resplit.formats import Packed
from moejax.resplit.recipe import load_recipe
from moejax.store.contents import derived
from moejax.store.manifest import stored_layouts

GRANITE = Architecture(
    vocabulary=49155,
    width=1024,
    context=131072,
    mixers=(GroupedQuery(16, 8, 64, 1 / 64, Rotary(64, 1.5e6)),) * 24,
    experts=RoutedExperts(32, 8, 512),
    norm_epsilon=1e-6,
    tied_head=True,
)
DEEPSEEK = Architecture(
    vocabulary=129280,
    width=7168,
    context=163840,
    mixers=(Latent(128, 512, 1536, 128, 128, 192**-0.5, Rotary(64, 1e4)),) * 61,
    experts=RoutedExperts(256, 8, 2048, 2048, router=Router(True, True, 2.5, 8, 4)),
    norm_epsilon=1e-6,
    tied_head=False,
    dense_layers=(0, 1, 2),
    dense_width=18432,
)
QWEN3 = Architecture(
    vocabulary=151936,
    width=4096,
    context=40960,
    mixers=(GroupedQuery(64, 4, 128, 128**-0.5, Rotary(128, 1e6), norms="head"),) * 94,
    experts=RoutedExperts(128, 8, 1536),
    norm_epsilon=1e-6,
    tied_head=False,
)


def shipped(name):
    config = json.loads((resources.files("moejax.configs") / f"models/{name}.json").read_text())
    return family_of(config).architecture(config)


def words_shape(layout, count):
    return count, layout.tiles, layout.tile_bytes // 4


def unloaded(architecture, layouts):
    dense = {}
    for name, stack in architecture.stacks.items():
        if stack.kind == "dense":
            shape = stack.count, layouts[name].tiles, layouts[name].tile_bytes
            dense[name] = Packed(np.empty(shape, np.uint8), layouts[name])  # Never touched.
        elif stack.kind == "table":
            dense[name] = Table(np.ones(1, np.int32), stack.columns, None)
        elif stack.is_plain:
            dtype = jnp.float32 if stack.kind == "float" else jnp.uint32
            dense[name] = jax.ShapeDtypeStruct((stack.count, *stack.shape), dtype)
    if factors := derived(architecture, layouts).get("error_factors"):
        dense["error_factors"] = jax.ShapeDtypeStruct(factors.shape, factors.dtype)
    names = layouts.keys() & set(EXPERT_STACKS)
    stacks = {name: Mapped(np.ones(1, np.int32), layouts[name], None) for name in names}
    return dense, ExpertPool(**stacks)


class Programs:
    def __init__(self, architecture, settings, mesh, capability, sequences=1):
        layouts = stored_layouts(architecture, load_recipe(settings.recipe))
        self.plan = plan = plan_memory(architecture, layouts, settings, math.inf)
        kernels, self._link = Kernels("pallas", blocks_for(capability)), Link(Host.choose(), 60)
        dense, pool = unloaded(architecture, layouts)
        pool, self._mesh = DevicePool(**vars(pool), complete=plan.share == 1), mesh
        self._describe(
            Decoder(architecture, arrange(architecture, dense, plan.division), pool), plan.slots
        )
        self.cache = self._cache(architecture, plan.division, DIVIDED, sequences, plan.cache_tokens)
        # Its own constructor would put weights on the devices.
        self._executor = executor = object.__new__(HybridExecutor)
        executor.setup = Setup(
            architecture, kernels, self._link, mesh, plan, settings.misses == "fetch"
        )
        Executor.__init__(executor, executor.setup.backend, self.params, None, None)

    def make_room_for(self, gate):
        architecture, count = self.params.architecture, len(self.cache.lengths)
        state = architecture.state(name := state_name(gate_needs(gate, architecture)))
        array = np.zeros((len(state.layers), 1, count, *state.shape), np.float32)
        self.cache.arrays[name] = self._described(array, DIVIDED)
        self.cache.tables[FIXED] = self._whole(np.zeros((count, 1), np.int32))

    def prefill(self, gate, tokens):
        batch = Batch(*[np.zeros(tokens, np.int32)] * 4)
        return self._executor._run, self.params, self.cache, *self._whole([batch, gate])

    def decode(self, gate):
        count = len(self.cache.lengths)
        settings, stops = stacked([Sampling().arrays()] * count), stop_table([()] * count)
        shape = count, self.params.architecture.vocabulary
        steering = Steering(*(np.zeros(shape, dtype) for dtype in DTYPES))
        rows = LoopInputs(np.zeros(count, np.int32), settings, steering, stops, np.int32(1))
        return self._executor._decode, self.params, self.cache, *self._whole([rows, gate])

    def fork(self):
        """And a cut, in a loop."""
        architecture, ops = self.params.architecture, self._executor.backend.ops
        forks = Forks(CacheAllocator(architecture, ops, self._mesh, self.plan))

        def body(cache, sources):
            return forks.truncate(forks.fork(cache, sources), cache.lengths - 1), None

        loop = jax.jit(lambda *inputs: jax.lax.scan(body, *inputs)[0], donate_argnums=0)
        return loop, self.cache, self._whole(np.zeros((3, len(self.cache.lengths)), np.int32))

    def refill(self):
        pool = self.params.pool
        buffers = {name: each for name, each in pool.held.arrays().items() if name != "slot"}
        handles = {name: pool.stacks[name].handle for name in buffers}
        matrices = self._whole(np.zeros(self.plan.slots, np.int32))
        return (
            jax.jit(functools.partial(fill, self._link), donate_argnums=0),
            buffers,
            handles,
            matrices,
        )

    def _describe(self, params, slots):
        stacks, devices = params.pool.stacks, self._mesh.size
        held = {
            name: jax.ShapeDtypeStruct(
                words_shape(stacks[name].layout, devices * slots), jnp.uint32
            )
            for name in held_stacks(stacks)
        }
        held["slot"] = np.tile(np.int32(params.location), (devices, 1))
        params.pool = dataclasses.replace(params.pool, held=Held(lambda: held))
        self.params = jax.tree.map(self._described, params, partitioning(params))

    def _cache(self, architecture, division, spec, sequences, tokens=8192):
        arrays, count = {}, tokens // PAGE
        for name, state in architecture.states.items():
            entry, layers = device_entry(state), division.devices * division.most(state.layers)
            shape = layers, state.heads, 4 if state.window == FIXED else count, *entry.shape
            arrays[name] = self._described(jax.ShapeDtypeStruct(shape, entry.dtype), spec)
        pages = count // sequences
        tables = {
            w: np.zeros((sequences, 1 if w == FIXED else pages), np.int32)
            for w in architecture.windows
        }
        rest = self._whole([tables, np.zeros(sequences, np.int32), np.int32(0)])
        return Cache(arrays, *rest, pages * PAGE)

    def _described(self, leaf, spec):
        return jax.ShapeDtypeStruct(
            leaf.shape, leaf.dtype, sharding=jax.NamedSharding(self._mesh, spec)
        )

    def _whole(self, tree):
        return jax.tree.map(lambda leaf: self._described(jnp.asarray(leaf), WHOLE), tree)


class ParallelPrograms(Programs):
    def __init__(self, architecture, settings, mesh, capability):
        self._mesh, planner = mesh, settings.planner(architecture, mesh.size, 1)
        weights = unloaded(architecture, stored_layouts(architecture, load_recipe("default")))
        sides = Kernels("pallas", blocks_for(capability)), Link(Host.choose(), 60)
        self._backend, params = mesh_parts(architecture, *weights, sides, planner, settings.overlap)
        size, stacks = mesh.size * planner.topology.buffer, params.pool.stacks
        first = {
            name: jax.ShapeDtypeStruct(words_shape(stacks[name].layout, size), jnp.uint32)
            for name in held_stacks(stacks)
        }
        usual = np.zeros(params.location.shape, np.float32)
        params.pool = dataclasses.replace(
            params.pool, first=Held(lambda: first), usually_refined=usual
        )
        self._describe(params, planner.placement.resident.size // mesh.size)
        self.cache = self._cache(architecture, Division(architecture.depth, 1), program.ENTRIES, 16)

    def decode(self, gate):
        step = jax.jit(
            functools.partial(program.forward, self._backend, self._mesh), donate_argnums=1
        )
        rest = [Batch(*[np.zeros(16, np.int32)] * 4, evenly_divided=True), gate]
        return step, self.params, self.cache, *self._whole(rest)
