"""What each device holds, decided from shapes alone, before anything is loaded."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from kernels_pallas.attention import kernel_width
from kernels_pallas.choosing import MOST_SCORES
from kernels_pallas.grouped import unpacked_bytes
from moejax.backends.hybrid.settings import LONG_PROMPT, Hybrid
from moejax.distributed.job import AXIS
from moejax.errors import InputError
from moejax.models.architecture import Architecture
from moejax.models.backend import EXPERT_STACKS
from moejax.models.batch import CHUNKS, Index, capacity_for
from moejax.models.cache import entries_needed
from moejax.models.shapes import FIXED, PAGE, UNLIMITED, Fixed, Layers, StateShape
from moejax.sizes import size
from moejax.store.contents import Stored, derived

_DEFAULT_SHARE = 0.95  # Of what is free, which is seldom in one piece.
LEAST_CACHE_TOKENS, MOST_CACHE_TOKENS = 8192, 65536  # Of a default cache.
# The longer default caches, and the share of the experts that each may displace from a device.
_LONGER_CACHES = {MOST_CACHE_TOKENS: 0, 32768: 0.15, 24576: 0.15, 16384: 0.15}


@dataclasses.dataclass(frozen=True)
class Division:
    """Consecutive layers for each device."""

    depth: int
    devices: int

    @property
    def layers(self) -> int:
        """For each device; the last may have fewer."""
        return -(-self.depth // self.devices)

    def spans(self, layers: Layers) -> list[range]:
        """The places in a list of layers that are each device's."""
        starts = [
            sum(layer is not None and layer < device * self.layers for layer in layers)
            for device in range(self.devices + 1)
        ]
        return list(map(range, starts, starts[1:]))

    def most(self, layers: Layers) -> int:
        """On the device that has the most. Every device has what is outside the layers."""
        return 1 if layers == (None,) else max(map(len, self.spans(layers)))

    def own(self, layers: Layers) -> tuple[Index, Index]:
        """In a program: the start and the end of the span of the device that runs it."""
        if self.devices == 1 or layers == (None,):
            return 0, len(layers)
        spans = jnp.array([(span.start, span.stop) for span in self.spans(layers)], jnp.int32)
        return tuple(spans[jax.lax.axis_index(AXIS)])


@dataclasses.dataclass(frozen=True)
class MemoryPlan:
    """Bytes are for each device."""

    division: Division
    slots: int  # Experts that a device holds,
    needed_slots: int  # and would need for all of its layers'.
    long_prompt: int  # 0 if no step streams.
    cache_tokens: int
    sequences: int  # That there is fixed-size state for.
    dense_bytes: int
    expert_bytes: int
    working_bytes: int  # An estimate: activations, and weights that are streamed or fetched.
    cache_bytes: int
    spare_bytes: float
    served_tokens: int  # Of a cache that never grows, which can use the room that growing needs.

    @property
    def share(self) -> float:
        return self.slots / self.needed_slots

    @property
    def device_bytes(self) -> int:
        return self.dense_bytes + self.expert_bytes + self.working_bytes + self.cache_bytes

    @property
    def chunks(self) -> tuple[int, ...]:
        return _chunks(self.long_prompt)


def held_stacks(stacks: Mapping[str, object]) -> tuple[str, str]:
    """What a device holds of an expert: the base or, of two separate precisions, the higher."""
    return ("gate_up_high", "down_high") if stacks.get("gate_up_high") else ("gate_up", "down")


def device_entry(state: StateShape) -> jax.ShapeDtypeStruct:
    """`Ops.entry` on a GPU."""
    if isinstance(state, Fixed):
        return jax.ShapeDtypeStruct(state.shape, jnp.float32)
    width = sum(map(kernel_width, state.widths))
    return jax.ShapeDtypeStruct((state.planes, state.rows, width), jnp.float16)


def cache_bytes(
    architecture: Architecture,
    division: Division,
    entries: Mapping[int, int],
    entry: Callable[[StateShape], jax.ShapeDtypeStruct] = device_entry,
) -> int:
    """On each device, for so many entries of each window."""
    return sum(
        division.most(state.layers)
        * state.heads
        * entries[state.window]
        * entry(state).size
        * entry(state).dtype.itemsize
        for state in architecture.states.values()
    )


def peak_bytes(architecture: Architecture, division: Division, entries: Mapping[int, int]) -> int:
    """Pages grow by doubling, and for a moment the old ones are there too."""
    pages = {window: count * (window != FIXED) for window, count in entries.items()}
    return sum(cache_bytes(architecture, division, each) for each in (entries, entries, pages)) // 2


def planned_entries(
    architecture: Architecture, tokens: int, sequences: int, step: int
) -> dict[int, int]:
    """For sequences that have so many tokens together, with a snapshot for each."""
    return {
        window: 2 * sequences
        if window == FIXED
        else min(-(-tokens // PAGE), sequences * entries_needed(window, tokens, step))
        for window in architecture.windows
    }


def planned_sequences(settings: Hybrid) -> int:
    """How many a budget has fixed-size state and sliding windows for."""
    tokens = capacity_for(settings.cache_tokens or LEAST_CACHE_TOKENS)
    return settings.sequences or min(tokens // 512, 16)


def plan_memory(
    architecture: Architecture, layouts: Mapping[str, Any], settings: Hybrid, available: float
) -> MemoryPlan:
    """`layouts` has every stored stack, and `available` is what a device has free."""
    context = capacity_for(architecture.context)

    def plan_for(tokens: int) -> MemoryPlan:
        return _plan(architecture, layouts, settings, available, min(tokens, context))

    plan = least = plan_for(capacity_for(settings.cache_tokens or LEAST_CACHE_TOKENS))
    if settings.cache_tokens:
        return plan
    for tokens, displaced in _LONGER_CACHES.items():
        with contextlib.suppress(InputError):
            longer = plan_for(tokens)
            still_streams = longer.long_prompt >= least.long_prompt
            if least.share - longer.share <= displaced and (displaced or still_streams):
                plan = longer
                break
    served = min(plan.cache_tokens * 3 // 2, MOST_CACHE_TOKENS, context)
    return dataclasses.replace(plan, served_tokens=served)


def _plan(
    architecture: Architecture,
    layouts: Mapping[str, Any],
    settings: Hybrid,
    available: float,
    tokens: int,
) -> MemoryPlan:
    if settings.devices > architecture.depth:
        raise InputError(f"{architecture.depth} layers cannot occupy {settings.devices} devices")
    division, stacks = Division(architecture.depth, settings.devices), architecture.stacks
    asked, share = settings.budget()
    if asked is not None and asked > available:
        raise InputError(
            f"the budget is {size(asked)}, but JAX has only {size(available)} free;"
            " XLA_CLIENT_MEM_FRACTION sets its share of a GPU"
        )
    budget = _DEFAULT_SHARE * available if asked is None else asked

    dense = sum(
        (division.most(stack.layers) * stack.per_layer if stack.kind == "dense" else stack.count)
        * Stored(stack, layouts.get(name)).entry_bytes
        for name, stack in stacks.items()
        if stack.kind not in ("expert", "table")
    )
    needed = division.most(architecture.sparse_layers) * architecture.experts.count
    held = held_stacks(layouts)
    slot = sum(layouts[name].nbytes for name in held)
    whole = sum(layouts[name].nbytes for name in layouts.keys() & set(EXPERT_STACKS) - {"neurons"})
    factors = derived(architecture, layouts).get("error_factors")
    dense += factors.nbytes if factors else 0

    unpacked = max(
        unpacked_bytes(layouts[name].tiling, stack.per_layer)
        for name, stack in stacks.items()
        if stack.kind == "dense"
    )

    def attempt(long_prompt: int, complete: bool) -> MemoryPlan:
        copies = 2 if long_prompt else 1 if settings.misses == "fetch" else 0
        staging = copies * architecture.experts.count * (whole - slot * complete)
        step = _chunks(long_prompt)[-1]
        working = staging + unpacked + _activation_bytes(architecture, step)
        working += _choice_bytes(architecture, step, tokens)
        sequences = planned_sequences(settings)
        entries = planned_entries(architecture, tokens, sequences, step)
        cache = peak_bytes(architecture, division, entries)
        room = budget - dense - cache - working
        fitting = int(min(needed, max(room, 0) // slot)) if math.isfinite(room) else needed
        slots = needed if complete else fitting if share is None else math.ceil(share * needed)
        sizes = dense, slots * slot, working, cache, room - slots * slot
        return MemoryPlan(division, slots, needed, long_prompt, tokens, sequences, *sizes, tokens)

    def best(long_prompt: int) -> MemoryPlan:
        complete = attempt(long_prompt, complete=True)
        fits = complete.spare_bytes >= 0 if share is None else share == 1
        return complete if fits else attempt(long_prompt, complete=False)

    plan = best(settings.long_prompt or 0)
    lacks = plan.share < 1 or "neurons" not in layouts
    if settings.long_prompt is None and architecture.context > LONG_PROMPT and lacks:
        # Streaming's buffers may take the place of a quarter of the experts, but no more.
        streaming = best(LONG_PROMPT)
        if streaming.spare_bytes >= 0 and streaming.slots >= 0.75 * plan.slots:
            plan = streaming
    if plan.spare_bytes < 0:
        raise InputError(
            f"a device needs {size(plan.device_bytes, up=True)}, but"
            f" the{' default' * (asked is None)} budget is {size(budget)}: dense weights"
            f" take {size(dense)}, a cache of {tokens} tokens {size(plan.cache_bytes)} while it"
            f" grows, working memory {size(plan.working_bytes)}"
            f" and experts {size(plan.expert_bytes)}"
        )
    return plan


def _chunks(long_prompt: int) -> tuple[int, ...]:
    """The engine takes a chunk that is more than half full."""
    if not long_prompt:
        return CHUNKS
    return (*(n for n in CHUNKS if n <= long_prompt), 2 * long_prompt)


def _choice_bytes(architecture: Architecture, tokens: int, context: int) -> int:
    """For sparse attention: the keys' scores, and a few copies of each token's list of entries."""
    entries = {"scores": 0, "places": 0}
    for scan in (scan for mixer in architecture.mixers for scan in mixer.scans()):
        if scan.keeps:
            seen = context // scan.stride if scan.most == UNLIMITED else scan.most
            entries[scan.keeps] = max(entries[scan.keeps], tokens * seen)
    return 4 * (min(entries["scores"], MOST_SCORES) + 3 * entries["places"])


def _activation_bytes(architecture: Architecture, tokens: int) -> int:
    experts, width = architecture.experts, architecture.width
    widest = max(
        sum(s.parts) * s.per_layer
        for s in architecture.stacks.values()
        if s.kind == "dense" and s.layers != (None,)
    )
    floats = experts.per_token * (8 * experts.width + 4 * width + 4 * architecture.depth)
    return 4 * (
        tokens * (floats + 4 * widest + 8 * width * architecture.streams.count)
        + 3 * CHUNKS[1] * architecture.vocabulary
    )
