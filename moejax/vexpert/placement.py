"""The cluster that a policy plans for, the plan that it returns, and the check between the two.

Shapes: L layers, E experts, N devices, S slots and R resident experts of one device and layer.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from moejax.errors import InputError

EMPTY = -1
MAX_SIZE = 4096  # Of layers, experts and devices.
MAX_BUFFER = 64  # Experts in one device's slot buffer.
MAX_ENTRIES = 2**22  # Of one plan.


@dataclasses.dataclass(frozen=True, eq=False)
class Topology:
    """A model's layers of experts, and the devices that share them.

    Each run of `group` layers shares one buffer of `group * slots` experts on every device.
    Slots are filled from the `pool`: every expert, a number for each layer, or a mask [L, E].
    `nodes` and `expert_groups` (the router's) matter only to hierarchical EPLB.
    """

    layers: int
    experts: int
    devices: int
    slots: int = 1
    group: int = 2
    pool: int | Bool[np.ndarray, "L E"] | None = None
    nodes: int = 1
    expert_groups: int = 1

    def __post_init__(self) -> None:
        for name in ("layers", "experts", "devices", "slots", "group", "nodes", "expert_groups"):
            least = 0 if name == "slots" else 1
            require_whole(name.replace("_", " "), getattr(self, name), least, MAX_SIZE)
        if max(self.buffer, self.group) > MAX_BUFFER:
            raise InputError(
                f"{self.slots} slots for groups of {self.group} layers are above the limit of"
                f" {MAX_BUFFER} in a buffer"
            )
        if self.layers * (self.experts + self.devices * (1 + self.buffer)) > MAX_ENTRIES:
            raise InputError(f"a plan of this size is above the limit of {MAX_ENTRIES:,} entries")
        if self.devices % self.nodes:
            raise InputError(f"{self.devices} devices do not divide among {self.nodes} nodes")
        if self.experts % self.expert_groups:
            raise InputError(f"{self.experts} experts do not form {self.expert_groups} groups")
        if isinstance(self.pool, np.ndarray):
            if self.pool.shape != (self.layers, self.experts) or self.pool.dtype != bool:
                raise InputError(f"a pool's mask must be bool [{self.layers}, {self.experts}]")
        elif self.pool is not None:
            require_whole("pool", self.pool, 0, self.experts)

    @property
    def buffer(self) -> int:
        """Slots of one device for one group, and so the most that one layer can fill."""
        return self.group * self.slots

    @functools.cached_property
    def homes(self) -> Int[np.ndarray, "N H"]:
        """Each device's own experts: consecutive ones, padded if the counts do not divide."""
        least, extra = divmod(self.experts, self.devices)
        sizes = least + (np.arange(self.devices) < extra)
        table = np.full((self.devices, sizes[0]), EMPTY, np.int32)
        table[np.arange(sizes[0]) < sizes[:, None]] = np.arange(self.experts)
        return table

    @functools.cached_property
    def home_of(self) -> Int[np.ndarray, " E"]:
        return np.nonzero(self.homes >= 0)[0].astype(np.int32)

    @functools.cached_property
    def pooled(self) -> Bool[np.ndarray, "L E"]:
        """A pool given as a number takes every device's first expert, then its second, and on."""
        if isinstance(self.pool, np.ndarray):
            return self.pool
        order = self.homes.T[self.homes.T >= 0]
        mask = np.zeros((self.layers, self.experts), bool)
        mask[:, order[: self.pool]] = True
        return mask

    def home_loads(self, counts: Float[np.ndarray, "*L E"]) -> Float[np.ndarray, "*L N"]:
        """Tokens on each device when no expert has a copy."""
        loads = np.zeros((*counts.shape[:-1], self.devices))
        loads[..., : self.experts] = np.add.reduceat(counts, self.homes[: self.experts, 0], axis=-1)
        return loads

    def by_group(self, values: Float[np.ndarray, "L *rest"]) -> Float[np.ndarray, "groups *rest"]:
        """Sums over the layers of each group."""
        return np.add.reduceat(values, np.arange(0, self.layers, self.group), axis=0)


class Placement(NamedTuple):
    """A plan. `checked` fills in the defaults, after which it is arrays of fixed shapes.

    `slots` names the expert copied into each slot, or -1. `shares` is the fraction of that
    expert's tokens that goes there (by default, as much as to each other copy); its resident
    copies divide the rest. With `waterfill`, each step then moves tokens among the copies until
    the busiest device has as few as it can. `resident` replaces the topology's homes.
    """

    slots: Int[Any, "L N S"]
    shares: Float[Any, "L N S"] = None
    waterfill: Bool[Any, " L"] = False
    resident: Int[Any, "L N R"] = None

    @classmethod
    def at_home(cls, topology: Topology) -> "Placement":
        """No copies."""
        return cls(np.full((topology.layers, topology.devices, topology.buffer), EMPTY, np.int32))


def balance_of(loads: Float[np.ndarray, "*L N"]) -> Float[np.ndarray, "*L"]:
    """The mean over the greatest load of a device; 1 where there is no load."""
    peak = loads.max(axis=-1)
    return np.divide(loads.mean(axis=-1), peak, out=np.ones(peak.shape), where=peak > 0)


def require_whole(name: str, value: object, least: int, most: int) -> None:
    if not isinstance(value, int | np.integer) or not least <= value <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")


def per_expert(
    table: Int[np.ndarray, "L N C"], experts: int, weights: Float[np.ndarray, "L N C"] | None = None
) -> Float[np.ndarray, "L E"]:
    """How often a table names each expert, or the sum of the weights where it does."""
    index = table + 1 + (experts + 1) * np.arange(len(table))[:, None, None]
    flat = None if weights is None else weights.ravel()
    sums = np.bincount(index.ravel(), flat, len(table) * (experts + 1))
    return sums.reshape(len(table), -1)[:, 1:]


def at_copies(
    values: Float[np.ndarray, "L E"], table: Int[np.ndarray, "L N C"]
) -> Float[np.ndarray, "L N C"]:
    """The value of each copy's expert. What an empty place gets has no meaning."""
    return values.take(table + values.shape[1] * np.arange(len(table))[:, None, None])


def checked(plan: Placement, topology: Topology, residents: int | None = None) -> Placement:
    """A complete copy of a valid plan, padded to S = `topology.buffer` and R = `residents`.

    Under a valid plan every token reaches a copy of its expert, and the copies fit.
    """
    if not isinstance(plan, Placement):
        raise InputError(f"a plan must be a Placement, not {type(plan).__name__}")
    layers, experts = topology.layers, topology.experts
    slots = _table("slots", plan.slots, topology, topology.buffer)
    homes = np.broadcast_to(topology.homes, (layers, *topology.homes.shape))
    resident = _table(
        "resident", homes if plan.resident is None else plan.resident, topology, residents
    )
    filled = slots >= 0

    held = np.sort(np.concatenate([resident, slots], axis=-1), axis=-1)
    twice = (held[..., 1:] == held[..., :-1]) & (held[..., 1:] >= 0)
    _refuse(twice, "layer {0} has two copies of one expert on device {1}")
    _refuse(
        topology.by_group(filled @ np.ones(topology.buffer)) > topology.buffer,
        f"group {{0}} of layers needs more than the {topology.buffer} slots of device {{1}}",
    )
    _refuse(
        filled & ~at_copies(topology.pooled, slots),
        "layer {0} copies an expert that is not in the pool to device {1}",
    )
    kept = per_expert(resident, experts)
    copies = kept + per_expert(slots, experts)
    _refuse(copies == 0, "in layer {0}, no device holds expert {1}")

    if plan.shares is None:
        shares = filled / at_copies(copies, slots)
    else:
        shares = _array("shares", plan.shares, "biuf", "numbers")
        if shares.shape != np.shape(plan.slots):
            raise InputError(f"shares have shape {shares.shape}, and slots {np.shape(plan.slots)}")
        shares = np.where(filled, _padded(shares, topology.buffer, 0), 0)
    _refuse(~(shares >= 0), "in layer {0}, a share of device {1} is negative or not a number")
    total = per_expert(slots, experts, shares)
    _refuse(total > 1 + 1e-5, "in layer {0}, the shares of expert {1} add up to more than 1")
    _refuse(
        (kept == 0) & (total < 1 - 1e-5),
        "in layer {0}, expert {1} is resident nowhere, and its shares add up to less than 1",
    )
    waterfill = _array("waterfill", plan.waterfill, "b", "true or false")
    if waterfill.shape not in ((), (layers,)):
        raise InputError(f"waterfill must be one flag or {layers}, not of shape {waterfill.shape}")
    return Placement(slots, shares.astype(np.float32), np.full(layers, waterfill), resident)


def _array(name: str, value: Any, kinds: str, wanted: str) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(f"the rows of {name} differ in length") from None
    if array.dtype.kind not in kinds:
        raise InputError(f"{name} must be {wanted}, not {array.dtype}")
    return array


def _table(name: str, value: Any, topology: Topology, width: int | None) -> np.ndarray:
    table = _array(name, value, "iu", "whole numbers")
    if table.ndim != 3 or table.shape[:2] != (topology.layers, topology.devices):
        raise InputError(
            f"{name} must have shape [{topology.layers} layers, {topology.devices} devices,"
            f" experts], not {list(table.shape)}"
        )
    if width is not None and table.shape[2] > width:
        raise InputError(f"{name} has {table.shape[2]} experts a device; at most {width} fit")
    _refuse(
        (table < EMPTY) | (table >= topology.experts),
        f"in layer {{0}}, {name} of device {{1}} names an expert outside 0 to"
        f" {topology.experts - 1} (-1 is empty)",
    )
    return _padded(
        table.astype(np.int32, order="C"), table.shape[2] if width is None else width, EMPTY
    )


def _padded(table: np.ndarray, width: int, value: int) -> np.ndarray:
    missing = [(0, 0), (0, 0), (0, width - table.shape[2])]
    return np.pad(table, missing, constant_values=value) if width > table.shape[2] else table


def _refuse(wrong: np.ndarray, message: str) -> None:
    if wrong.any():
        raise InputError(message.format(*np.argwhere(wrong)[0]))
