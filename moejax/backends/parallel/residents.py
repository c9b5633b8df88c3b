"""The experts that stay on this process's devices, and moving them when a plan says so."""

import functools
import warnings

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int

from host_ffi.exchange import Link
from moejax.backends.hybrid.weights import fill
from moejax.backends.parallel.weights import BASE_STACKS, empty_buffer, joined
from moejax.models.backend import ExpertPool


class Residents:
    """No other process takes part, so a failure here cannot leave them waiting."""

    def __init__(
        self, link: Link, pool: ExpertPool, mesh: Mesh, shape: tuple[int, ...], experts: int
    ) -> None:
        """`shape` is that of a plan's `resident`."""
        self._link, self._mesh, self._experts = link, mesh, experts
        self._handles = {name: getattr(pool, name).mapping.handle for name in BASE_STACKS}
        self._present = np.full(shape, -1, np.int32)
        self._fill = jax.jit(functools.partial(fill, link), donate_argnums=0)
        self._own = {i: d for i, d in enumerate(mesh.devices.flat) if d in mesh.local_devices}
        self._held = {
            index: {
                name: empty_buffer(getattr(pool, name).layout, shape[0] * shape[2], device)
                for name in BASE_STACKS
            }
            for index, device in self._own.items()
        }

    def differ_from(self, resident: Int[np.ndarray, "L N R"]) -> bool:
        own = list(self._own)
        return not np.array_equal(resident[:, own], self._present[:, own])

    def move(self, resident: Int[np.ndarray, "L N R"]) -> None:
        """Consumes the arrays that `arrays` gave."""
        first = np.arange(len(resident))[:, None] * self._experts
        for index in self._own:
            wanted, present = resident[:, index], self._present[:, index]
            changed = wanted != present
            present[changed] = -1
            matrices = np.where(changed & (wanted >= 0), first + wanted, -1).astype(np.int32)
            self._held[index], statuses = self._fill(
                self._held[index], self._handles, matrices.ravel()
            )
            if status := int(np.max(statuses)):
                warnings.warn(
                    f"device {index} keeps only the experts that did not move, and its host"
                    f" computes the others: {self._link.explain(status)}",
                    stacklevel=2,
                )
            else:
                present[:] = wanted

    def arrays(self) -> dict[str, dict[str, Array] | Array]:
        """A pool's `held` and `slot`."""
        tables = []
        for index, device in self._own.items():
            present = self._present[:, index]
            table = np.full((len(present), self._experts), -1, np.int32)
            table[np.nonzero(present >= 0)[0], present[present >= 0]] = np.flatnonzero(present >= 0)
            tables.append(jax.device_put(table, device))
        held = {
            name: joined([each[name] for each in self._held.values()], self._mesh)
            for name in BASE_STACKS
        }
        return {"held": held, "slot": joined(tables, self._mesh)}
