"""One layer's experts, divided between the device and the host (RapidMoE, Figure 8).

    base gate/up of the critical ─ submit ─┬─ device: the other experts, shared experts ─┬─ wait
                                           └─ host: the critical ones, and the misses ───┘

The device finishes a choice if it has every matrix that the choice needs: in its slots, streamed a
layer ahead, or fetched on demand. The host finishes the rest. Neurons' records never leave the
host, and of an expert that is refined in part, the device runs the other neurons.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from host_ffi.exchange import Buffer, Job, Link, Pending
from kernels_pallas.activations import Inputs, Rounded, values_of
from kernels_pallas.kernels import Kernels
from moejax.backends.cpu import Mapped, host_stacks
from moejax.backends.hybrid.memory import Division
from moejax.backends.hybrid.slots import empty_buffer
from moejax.backends.hybrid.weights import DevicePool
from moejax.models.backend import Choices, ExpertResult, ExpertTask
from moejax.models.batch import Index
from moejax.models.shapes import Layers
from moejax.umia.base import BASE, REFINE, SKIP

Mask = Bool[Array, "T K"]
Staging = dict[str, Buffer]  # For each stack, two layers' experts: even layers, then odd ones.


@dataclasses.dataclass(frozen=True)
class HybridExperts:
    """`Experts`, as one device sees them."""

    kernels: Kernels
    link: Link
    division: Division
    layers: Layers  # That have experts.
    long_prompt: int = 0  # A step of more tokens streams its weights, unless this is 0.
    fetch_misses: bool = False

    open = staticmethod(Mapped.open)

    def begin_step(self, pool: DevicePool, location: Array, tokens: int) -> Staging | None:
        if not 0 < self.long_prompt < tokens:
            return None
        count, first = 2 * location.shape[1], self.division.own(self.layers)[0]
        staging = {name: empty_buffer(pool.stacks[name].layout, count) for name in _lacking(pool)}
        return self._fetch_layer(pool, location, staging, first, jnp.int32(0))[0]

    def run(
        self, pool: DevicePool, task: ExpertTask, staging: Staging | None
    ) -> tuple[ExpertResult, Staging | None]:
        """In streaming: waits for this layer's weights, and starts on the next's before it runs."""
        choices, streams = task.choices, staging is not None
        misses = None if streams else "fetch" if self.fetch_misses else "host"
        layer = ExpertLayer(self.kernels, self.link, pool, choices, misses)
        if staging is not None:
            read = _read_by_products(x := self.kernels.round(task.x))
            staging = {name: layer.finish_fetch(each, read) for name, each in staging.items()}
            staging, read = self._fetch_layer(
                pool, choices.location, staging, choices.layer + 1, read
            )
            task = task._replace(x=_reading(x, read))
            first = choices.layer % 2 * choices.location.shape[1]
            for name, buffer in staging.items():
                layer.add_source(name, buffer, first + choices.experts)
        return layer.run(task), staging

    def _fetch_layer(
        self, pool: DevicePool, location: Array, staging: Staging, layer: Index, x: Array
    ) -> tuple[Staging, Array]:
        """Past the device's last layer nothing is started."""
        started, held, end = {}, pool.held.arrays(), self.division.own(self.layers)[1]
        for name, buffer in staging.items():
            handle = pool.stacks[name].handle * (layer < end)
            matrices = jnp.where((held["slot"][layer] >= 0) & (name in held), -1, location[layer])
            first = layer % 2 * len(matrices)
            started[name], x = self.link.start_fetch(buffer, handle, first, matrices, x)
        return started, x


class ExpertLayer:
    """Traces one layer. `misses` leaves what the device lacks to the "host", or to a "fetch"."""

    def __init__(
        self,
        kernels: Kernels,
        link: Link,
        pool: DevicePool,
        choices: Choices,
        misses: str | None,
    ) -> None:
        self._kernels, self._link, self._pool, self._choices = kernels, link, pool, choices
        self._locations, held = choices.location[choices.layer], pool.held.arrays()
        slots = held["slot"][choices.layer][choices.experts]
        self._is_held = slots >= 0
        # For each stack, buffers on the device and each choice's place in them, or -1.
        self._sources: dict[str, list[tuple[Buffer, Int[Array, "T K"]]]] = {
            name: [(held[name], slots)] if name in held else [] for name in pool.stacks
        }
        self._leaves_misses = bool(_lacking(pool)) and misses == "host"
        self._uses_host = self._leaves_misses or pool.neurons is not None
        self._fetch_misses = misses == "fetch"
        self._status = jnp.int32(0)  # The worst of its exchanges and fetches.

    def add_source(self, name: str, buffer: Buffer, places: Int[Array, "T K"]) -> None:
        """Matrices of one stack, for the choices that have none on the device yet."""
        self._sources[name].append((buffer, jnp.where(self._has(name), -1, places)))

    def run(self, task: ExpertTask) -> ExpertResult:
        pool, x, actions = self._pool, self._kernels.round(task.x), task.choices.actions
        gate_up = norms = neurons = shares = None
        bias = task.choices.bias

        def biased(products: Array) -> Array:
            return products if bias is None else products + bias

        if late := task.late:
            gate_up, x = self._whole_base(x, actions != SKIP)
            gate_up = biased(gate_up)
            norms = None if late.by_neuron else jnp.linalg.norm(pool.activation(gate_up), axis=-1)
            actions, neurons, shares = late.decide(gate_up if norms is None else norms)
        replaces = pool.gate_up_high is not None
        if replaces:  # What a device holds is then the higher precision, which costs no more.
            actions = jnp.where(self._is_held & (actions == BASE), jnp.int8(REFINE), actions)
        refined = (actions == REFINE) & (pool.refinement is not None)
        plain = (actions != SKIP) & ~refined
        based = plain if replaces else plain | refined
        refinement = "gate_up_high" if replaces else "gate_up_residual"
        low = plain if neurons is None else based
        needs = {"down": low, refinement: refined, "down_high": refined}
        self._fetch(needs if late else needs | {"gate_up": based})

        if gate_up is not None and replaces:
            gate_up = jnp.where(based[..., None], gate_up, 0 if bias is None else bias)

        own = plain & self._has("down") | refined & self._has("down_high")
        if self._uses_host:
            hosts = (plain | refined) & ~own
            given = hosts & based & (self._has("gate_up") | bool(late))
            sent = gate_up
            if sent is None and self._sources["gate_up"] and pool.refinement:
                sent = self._multiply("gate_up", given, x)
            job = self._job(actions * hosts, hosts & based & ~given, task.mixing)
            if bias is not None:  # The host adds its products to what it is given.
                sent, given = gate_up if late else bias if sent is None else sent + bias, hosts
            if neurons is not None:
                job = job._replace(neurons=neurons, rest_elsewhere=self._has("down"))
            pending, (read, gate_up) = self._link.submit(
                job,
                values_of(x),
                *(() if sent is None else (sent, given)),
                through=(_read_by_products(x), gate_up),
            )
            x = _reading(x, read)

        if gate_up is None:
            gate_up = biased(self._multiply("gate_up", own & based, x))
        elif neurons is not None:
            gate_up = jnp.where(jnp.tile(neurons, (1, 1, 2)), 0, gate_up)
        if pool.down_high:
            gate_up += self._multiply(refinement, own & refined, x)
        hidden = self._kernels.activate(pool.activation, gate_up)
        outputs = self._multiply("down", low, hidden)
        if pool.down_high:
            outputs += self._multiply("down_high", own & refined, hidden)
        mixed = jnp.sum(outputs * task.mixing[..., None], axis=1)
        if task.shared:
            mixed += task.shared(x)
        if self._uses_host:
            mixed += self._wait(pending, mixed if task.shared else outputs)  # One fusion fewer.
        return ExpertResult(mixed, actions, norms, self._status, shares)

    def _whole_base(self, x: Inputs, wanted: Mask) -> tuple[Float[Array, "T K gate_up"], Inputs]:
        """For a late gate. Experts that the device lacks cost an exchange."""
        self._fetch({"gate_up": wanted})
        if not (self._leaves_misses and "gate_up" in _lacking(self._pool)):
            return self._multiply("gate_up", wanted, x), x
        lacking = wanted & ~self._has("gate_up")
        job = self._job(lacking * BASE, lacking, None)
        pending, read = self._link.submit(job, values_of(x), through=_read_by_products(x))
        gate_up = self._multiply("gate_up", wanted, x := _reading(x, read))
        return gate_up + self._wait(pending, gate_up).reshape(gate_up.shape), x

    def _has(self, name: str) -> Mask:
        found = jnp.zeros(self._choices.experts.shape, bool)
        for _, places in self._sources.get(name, []):
            found |= places >= 0
        return found

    def _multiply(self, name: str, wanted: Mask, x: Inputs) -> Float[Array, "T K M"]:
        """Zeros for the choices that are not wanted, or not on the device."""
        layout = self._pool.stacks[name].layout
        products = jnp.zeros((*wanted.shape, layout.rows))
        for buffer, places in self._sources[name]:
            matrices, distinct = (
                jnp.where(wanted, places, -1),
                min(len(self._locations), len(buffer)),
            )
            products += self._kernels.multiply(
                layout.tiling, buffer, matrices, x, distinct=distinct
            )
        return products

    def _job(self, actions: Array, lacks_base: Mask, mixing: Array | None) -> Job:
        choices = self._locations, self._choices.experts, actions, lacks_base
        return Job(*host_stacks(self._pool), self._pool.activation.describe(), *choices, mixing)

    def _fetch(self, needs: dict[str, Mask]) -> None:
        """Copies what some choices need to the device, if that is how misses are served."""
        experts, count = self._choices.experts, len(self._locations)
        for name in sorted(needs.keys() & _lacking(self._pool)) if self._fetch_misses else ():
            stack, missing = self._pool.stacks[name], needs[name] & ~self._has(name)
            asked = jnp.zeros(count, bool).at[experts].max(missing)
            [chosen] = jnp.nonzero(asked, size=min(count, experts.size), fill_value=-1)
            matrices = jnp.where(chosen < 0, -1, self._locations[chosen])
            buffer = empty_buffer(stack.layout, len(chosen))
            buffer = self.finish_fetch(
                *self._link.start_fetch(buffer, stack.handle, 0, matrices, asked)
            )
            places = jnp.where(missing, jnp.cumsum(asked)[experts] - 1, -1)
            self._sources[name].append((buffer, places))

    def _wait(self, pending: Pending, after: Array) -> Array:
        reply, status = self._link.wait(pending, after)
        self._status = jnp.maximum(self._status, status)
        return reply

    def finish_fetch(self, buffer: Buffer, after: Array) -> Buffer:
        buffer, status = self._link.finish_fetch(buffer, after)
        self._status = jnp.maximum(self._status, status)
        return buffer


def _read_by_products(x: Inputs) -> Array:
    """If this passes through a call, the products of `_reading` it come after that call."""
    return x.codes if isinstance(x, Rounded) else x


def _reading(x: Inputs, passed: Array) -> Inputs:
    return dataclasses.replace(x, codes=passed) if isinstance(x, Rounded) else passed


def _lacking(pool: DevicePool) -> list[str]:
    """The stacks that a device can multiply by, and does not hold of every expert."""
    held = pool.held.arrays() if pool.complete else ()
    return [name for name in pool.stacks if name != "neurons" and name not in held]
