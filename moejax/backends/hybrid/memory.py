"""What each device holds, decided from shapes alone, before anything is loaded."""

import dataclasses
import math
from collections.abc import Mapping

from moejax.backends.hybrid.settings import LONG_PROMPT, Hybrid
from moejax.engine.executor import CHUNKS, capacity_for
from moejax.errors import InputError
from moejax.models.architecture import Architecture, Latent, StackShape
from moejax.models.batch import PAGE
from moejax.resplit.formats import Layout
from moejax.sizes import size
from moejax.store.contents import Stored

_DEFAULT_SHARE = 0.95  # Of what is free, which is seldom in one piece.


@dataclasses.dataclass(frozen=True)
class Division:
    """Consecutive layers for each device."""

    depth: int
    devices: int

    @property
    def layers(self) -> int:
        """For each device; the last may have fewer."""
        return -(-self.depth // self.devices)

    def spans(self, stack: StackShape) -> list[range]:
        """The layers that each device has of a stack, counting only those that have the stack."""
        starts = [
            sum(layer is not None and layer < device * self.layers for layer in stack.layers)
            for device in range(self.devices + 1)
        ]
        return list(map(range, starts, starts[1:]))

    def most(self, stack: StackShape) -> int:
        """Entries on the device that has the most. Every device has what is outside the layers."""
        return 1 if stack.layers == (None,) else max(map(len, self.spans(stack))) * stack.per_layer


@dataclasses.dataclass(frozen=True)
class MemoryPlan:
    """Bytes are for each device."""

    division: Division
    slots: int  # Experts that a device holds,
    needed_slots: int  # and would need for all of its layers'.
    long_prompt: int  # 0 if no step streams.
    dense_bytes: int
    expert_bytes: int
    working_bytes: int  # An estimate: activations, and weights that are streamed or fetched.
    cache_bytes: int
    spare_bytes: float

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


def kernel_width(width: int) -> int:
    """The next that the attention kernel can take."""
    return max(16, 1 << (width - 1).bit_length())


def page_shape(architecture: Architecture) -> tuple[int, int, int]:
    """Of one head's page: keys and values, or latents beside their rotary keys."""
    shape = architecture.attention
    parts = (shape.rank, shape.rotary.width) if isinstance(shape, Latent) else (shape.head_dim,)
    return shape.planes, PAGE, sum(map(kernel_width, parts))


def cache_bytes(architecture: Architecture, division: Division, pages: int) -> int:
    heads = division.layers * architecture.attention.kv_heads
    return heads * pages * math.prod(page_shape(architecture)) * 2


def plan_memory(
    architecture: Architecture, layouts: Mapping[str, Layout], settings: Hybrid, available: float
) -> MemoryPlan:
    """`layouts` has every stored stack, and `available` is what a device has free."""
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
        (division.most(stack) if stack.kind == "dense" else stack.count)
        * Stored(stack, layouts.get(name)).entry_bytes
        for name, stack in stacks.items()
        if stack.kind != "expert"
    )
    pages = capacity_for(min(settings.cache_tokens, architecture.context), 1024) // PAGE
    # A cache grows by doubling, and for a moment the old one is there too.
    cache = cache_bytes(architecture, division, pages) * 3 // 2
    needed, held = division.most(stacks["gate_up"]), held_stacks(layouts)
    slot = sum(layouts[name].nbytes for name in held)
    whole = sum(
        each.nbytes for name, each in layouts.items() if name.startswith(("gate_up", "down"))
    )

    def attempt(long_prompt: int, complete: bool) -> MemoryPlan:
        copies = 2 if long_prompt else 1 if settings.misses == "fetch" else 0
        staging = copies * architecture.experts.count * (whole - slot * complete)
        working = staging + _activation_bytes(architecture, _chunks(long_prompt)[-1])
        room = budget - dense - cache - working
        fitting = int(min(needed, max(room, 0) // slot)) if math.isfinite(room) else needed
        slots = needed if complete else fitting if share is None else math.ceil(share * needed)
        return MemoryPlan(
            division,
            slots,
            needed,
            long_prompt,
            dense,
            slots * slot,
            working,
            cache,
            room - slots * slot,
        )

    def best(long_prompt: int) -> MemoryPlan:
        complete = attempt(long_prompt, complete=True)
        fits = complete.spare_bytes >= 0 if share is None else share == 1
        return complete if fits else attempt(long_prompt, complete=False)

    plan = best(settings.long_prompt or 0)
    if settings.long_prompt is None and architecture.context > LONG_PROMPT:
        # Streaming's buffers may take the place of a quarter of the experts, but no more.
        streaming = best(LONG_PROMPT)
        if streaming.spare_bytes >= 0 and streaming.slots >= 0.75 * plan.slots:
            plan = streaming
    if plan.spare_bytes < 0:
        raise InputError(
            f"a device needs {size(plan.device_bytes, up=True)}, but"
            f" the{' default' * (asked is None)} budget is {size(budget)}: dense weights"
            f" take {size(dense)}, a cache of {pages * PAGE} tokens {size(cache)}, working memory"
            f" {size(plan.working_bytes)} and experts {size(plan.expert_bytes)}"
        )
    return plan


def _chunks(long_prompt: int) -> tuple[int, ...]:
    """The engine takes a chunk that is more than half full."""
    if not long_prompt:
        return CHUNKS
    return (*(n for n in CHUNKS if n <= long_prompt), 2 * long_prompt)


def _activation_bytes(architecture: Architecture, tokens: int) -> int:
    experts, width = architecture.experts, architecture.width
    widest = max(sum(s.parts) for s in architecture.stacks.values() if s.layers != (None,))
    widest = max(widest, architecture.attention.heads * page_shape(architecture)[2])
    floats = experts.per_token * (8 * experts.width + 4 * width + 4 * architecture.depth)
    return 4 * (
        tokens * (floats + 4 * widest + 8 * width) + 3 * CHUNKS[1] * architecture.vocabulary
    )
