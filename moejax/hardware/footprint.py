"""Where a model's bytes would be on some machine, counted as the writer and the loader count."""

import dataclasses
import functools
import math
from typing import NamedTuple

from moejax.backends.cpu import host_entry
from moejax.backends.hybrid.memory import (
    LEAST_CACHE_TOKENS,
    Division,
    MemoryPlan,
    cache_bytes,
    held_stacks,
    plan_memory,
    planned_entries,
    planned_sequences,
)
from moejax.backends.hybrid.settings import Hybrid
from moejax.errors import InputError
from moejax.models.architecture import Architecture
from moejax.models.batch import CHUNKS, capacity_for
from moejax.resplit.recipe import Recipe
from moejax.resplit.records import by_row_shape
from moejax.store.contents import contents
from moejax.store.manifest import stored_layouts
from moejax.store.pool import bytes_in_use
from moejax.umia.latency import Capacity


class Footprint(NamedTuple):
    """Bytes are for all devices together. Without a GPU, the device is the CPU."""

    gpus: int
    base_share: float
    device_bytes: int
    host_bytes: int
    memory_bytes: int
    disk_bytes: int
    dense_bytes: int
    base_bytes: int
    refinement_bytes: int
    cache_bytes: int
    working_bytes: int
    table_bytes: int  # Only on disk.

    @property
    def paged_bytes(self) -> int:
        """Of `memory_bytes`, those that the page cache can drop and read again."""
        return self.host_bytes + self.base_bytes * (not self.gpus)


def footprint(
    architecture: Architecture,
    recipe: Recipe,
    settings: Hybrid,
    capacity: Capacity,
    gpus: int | None,
) -> tuple[Footprint, str | None]:
    """Also says why the GPUs would refuse the model, if they would; it is then the least it needs.

    `gpus` is by default the fewest that hold the whole base, or else all.
    """
    if gpus is not None and not 0 <= gpus <= capacity.gpus:
        raise InputError(f"{gpus} GPUs were asked for, but the machine has {capacity.gpus}")
    stored = contents(architecture, recipe)
    pool = {name: each.nbytes for name, each in stored.items() if each.is_expert}
    dense = sum(each.nbytes for each in stored.values() if not each.has_own_file)
    tables = sum(each.nbytes for each in stored.values() if each.is_table)
    base, experts = sum(pool[name] for name in held_stacks(pool)), sum(pool.values())
    if capacity.gpus and gpus != 0:
        counts = [gpus] if gpus else list(range(1, min(capacity.gpus, architecture.depth) + 1))
        plan, problem = _on_gpus(architecture, recipe, settings, counts, capacity.gpu_bytes)
        gpus, share = plan.division.devices, plan.share
        device, cache = gpus * plan.device_bytes, gpus * plan.cache_bytes
        working = gpus * plan.working_bytes
    elif settings.device_memory is not None:
        raise InputError("device memory is a budget for GPUs, and this plan has none")
    else:
        gpus, share, problem = 0, 1.0, None
        cache = _host_cache_bytes(architecture, settings)
        head = stored_layouts(architecture, recipe)[architecture.head]
        working = math.prod(by_row_shape(head)) * ("head_base" in stored)
        device = dense + base + cache + working
    host = bytes_in_use(pool, dict.fromkeys(held_stacks(pool), share))
    totals = device, host, host + device * (not gpus), dense + experts + tables
    parts = dense, base, experts - base, cache, working, tables
    return Footprint(gpus, share, *totals, *parts), problem


def _on_gpus(
    architecture: Architecture, recipe: Recipe, settings: Hybrid, counts: list[int], free: float
) -> tuple[MemoryPlan, str | None]:
    attempt = functools.partial(plan_memory, architecture, stored_layouts(architecture, recipe))
    for count in counts:
        asked, problem = dataclasses.replace(settings, devices=count), None
        try:
            plan = attempt(asked, free)
        except InputError as error:
            least = dataclasses.replace(asked, device_memory="0%", long_prompt=0)
            plan, problem = attempt(least, math.inf), str(error)
        if plan.share == 1:
            break
    return plan, problem


def _host_cache_bytes(architecture: Architecture, settings: Hybrid) -> int:
    capacity = capacity_for(min(settings.cache_tokens or LEAST_CACHE_TOKENS, architecture.context))
    entries = planned_entries(architecture, capacity, planned_sequences(settings), CHUNKS[-1])
    return cache_bytes(architecture, Division(architecture.depth, 1), entries, host_entry)
