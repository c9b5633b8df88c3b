"""The baseline that DeepSeek's EPLB describes: resident replicas, packed onto nodes and devices."""

import numpy as np
from jaxtyping import ArrayLike, Float, Int

from moejax.errors import InputError
from moejax.vexpert.placement import EMPTY, MAX_SIZE, per_expert, require_whole

MAX_REPLICAS = 2**16


def rebalance_experts(
    weight: Float[ArrayLike, "L E"],
    num_replicas: int,
    num_groups: int,
    num_nodes: int,
    num_gpus: int,
) -> tuple[Int[np.ndarray, "L P"], Int[np.ndarray, "L E X"], Int[np.ndarray, "L E"]]:
    """EPLB's function, returning int64 NumPy arrays.

    They are the expert of each replica, the replicas of each expert (padded with -1), and their
    number. If the groups divide among the nodes, each group stays within one node. Two replicas
    of an expert share a device only if it has more places than there are experts to put in them.
    """
    table = replicate_and_pack(weight, num_replicas, num_groups, num_nodes, num_gpus)
    physical = table.reshape(len(table), -1)
    counts = per_expert(table, np.shape(weight)[1])
    order = np.argsort(physical, axis=1, kind="stable")
    expert, layer = np.take_along_axis(physical, order, axis=1), np.arange(len(table))[:, None]
    rank = np.arange(num_replicas) - (counts.cumsum(axis=1) - counts)[layer, expert]
    replicas = np.full((*counts.shape, counts.max()), EMPTY, np.int64)
    replicas[layer, expert, rank] = order
    return physical, replicas, counts


def nodes_used(groups: int, nodes: int) -> int:
    """Placement is flat, as on one node, unless the groups divide among the nodes."""
    return 1 if groups % nodes else nodes


def replicate_and_pack(
    weight: Float[ArrayLike, "L E"], replicas: int, groups: int, nodes: int, devices: int
) -> Int[np.ndarray, "L N R"]:
    try:
        load = np.asarray(weight).astype(float)
    except ValueError:
        raise InputError("the load must be numbers, in rows of one length") from None
    if load.ndim != 2 or not load.size or not (np.isfinite(load) & (load >= 0)).all():
        raise InputError("the load must be [layers, experts], finite and not negative")
    layers, experts = load.shape
    for name, value in [("groups", groups), ("nodes", nodes), ("devices", devices)]:
        require_whole(f"the number of {name}", value, 1, MAX_SIZE)
    require_whole("the number of replicas", replicas, experts, MAX_REPLICAS)
    if (nodes := nodes_used(groups, nodes)) == 1:
        groups = 1
    for count, things, parts, places in [
        (replicas, "replicas", devices, "devices"),
        (devices, "devices", nodes, "nodes"),
        (experts, "experts", groups, "groups"),
    ]:
        if count % parts:
            raise InputError(f"{count} {things} do not divide among {parts} {places}")

    members = np.arange(experts).reshape(groups, -1)
    by_node = _pack(load[:, members].sum(axis=-1), np.ones((layers, groups), int), nodes, 1)
    local = members[by_node].reshape(layers * nodes, -1)
    load = np.take_along_axis(load.repeat(nodes, axis=0), local, axis=1)

    alike = -(-(replicas // devices) // local.shape[1])  # Replicas of an expert on one device.
    copies, row = np.ones(local.shape, int), np.arange(len(local))
    for _ in range((replicas - experts) // nodes):
        # The small term spreads the replicas of a layer that has no load.
        heat = np.where(copies < alike * devices // nodes, (load + 1e-30) / copies, -1)
        copies[row, heat.argmax(axis=1)] += 1
    packed = _pack(load / copies, copies, devices // nodes, alike)
    return local[row[:, None, None], packed].reshape(layers, devices, -1)


def _pack(
    weight: Float[np.ndarray, "rows kinds"],
    copies: Int[np.ndarray, "rows kinds"],
    bins: int,
    alike: int,
) -> Int[np.ndarray, "rows bins size"]:
    """Heaviest first, into the lightest bin with room and fewer than `alike` of that kind."""
    row = np.arange(len(weight))
    order = np.argsort(-weight, axis=1, kind="stable")
    items = order.ravel().repeat(copies[row[:, None], order].ravel()).reshape(len(row), -1)
    size = items.shape[1] // bins
    packed = np.full((len(row), bins, size), EMPTY, np.int64)
    loads = np.zeros((len(row), bins))
    used, same = np.zeros(loads.shape, int), np.zeros(loads.shape, int)
    for turn, kind in enumerate(items.T):
        same[kind != items[:, turn - 1]] = 0
        allowed = (used < size) & (same < alike)
        chosen, placed = np.where(allowed, loads, np.inf).argmin(axis=1), kind.copy()
        same[row, chosen] += allowed.any(axis=1)
        for stuck in np.flatnonzero(~allowed.any(axis=1)):
            # Every bin with room has this kind. Put it in a full one, and move an item from there.
            chosen[stuck] = np.argmin(used[stuck])
            full = np.where(same[stuck] < alike, loads[stuck], np.inf).argmin()
            there = packed[stuck, full]
            fits = (there[:, None] == packed[stuck, chosen[stuck]]).sum(axis=1) < alike
            place = np.flatnonzero(fits)[-1]
            placed[stuck], there[place] = there[place], kind[stuck]
            loads[stuck, full] += weight[stuck, kind[stuck]] - weight[stuck, placed[stuck]]
            same[stuck, full] += 1
        packed[row, chosen, used[row, chosen]] = placed
        used[row, chosen] += 1
        loads[row, chosen] += weight[row, placed]
    return packed
