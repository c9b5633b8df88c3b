"""What the host pool needs of memory, and what happens when it cannot have it."""

import warnings
from collections.abc import Mapping

from host_ffi.memory import memory_limit
from moejax.errors import InputError
from moejax.sizes import size

_USABLE_SHARE, _PROGRAM_BYTES = 0.9, 2**29


def usable_bytes(memory: float) -> float:
    """What is left for weights and caches beside the system and the program."""
    return max(_USABLE_SHARE * memory - _PROGRAM_BYTES, 0)


def require_memory_for_original(count: int) -> None:
    """Unquantized weights are read whole, and cannot be paged."""
    if count > (usable := usable_bytes(memory_limit())):
        raise InputError(
            f"the original weights take at least {size(count)} of memory, and {size(usable)} can be"
            " used; run a split store, which can also be its own reference"
        )


def bytes_in_use(pool: Mapping[str, int], held: Mapping[str, float]) -> int:
    """`pool` has each stack's bytes. The share that devices hold is read only to fill them."""
    return round(sum(count * (1 - held.get(name, 0)) for name, count in pool.items()))


def stacks_to_preload(
    pool: Mapping[str, int], held: Mapping[str, float], other_bytes: int, memory: int
) -> set[str]:
    """Those that are read at once. The page cache brings the others in as they are used."""
    room = usable_bytes(memory) - other_bytes
    if sum(pool.values()) <= room:
        return set(pool)
    if (needed := bytes_in_use(pool, held)) <= room:
        return {name for name in pool if not held.get(name)}
    warnings.warn(
        f"the experts take {size(needed)}, but {size(max(room, 0))} of this process's"
        f" {size(memory)} of memory are left for them; the rest is read from disk as it is needed,"
        " which can be many times slower. `moejax plan` estimates the rates",
        stacklevel=2,
    )
    return set()
