"""How a program on a device has the host work, or send it weights, while it goes on computing.

Only data orders XLA's operations. So what starts a job returns arrays again, for the work that must
follow it, and what ends one takes the result of the work that must come first.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from host_ffi.library import Host, library

DONE, FAILED, STALLED, CROWDED = range(4)  # As in csrc/hybrid/transport.h.
MAX_DEADLINE = 86400.0
_CONTROL_ROW = 256
_TICKET = jax.ShapeDtypeStruct((3,), jnp.int32)

Status = Int[Array, ""]
Buffer = UInt32[Array, "N tiles words"]
PoolStack = tuple[Int[Array, " 1"], np.ndarray]  # A mapping's handle, and its layout's description.


class Job(NamedTuple):
    """The choices that are the host's. csrc/hybrid/job.h reads it."""

    stacks: Sequence[PoolStack | None]  # Base gate and up, low down, their refinement, high down.
    replaces: bool  # The refinement of gate and up is not a residual, but whole.
    activation: Float[np.ndarray, " 4"]
    locations: Int[Array, " E"]
    experts: Int[Array, "T K"]
    actions: Int[Array, "T K"]  # 0 for a choice that is not the host's.
    lacks_base: Bool[Array, "T K"]
    mixing: Float[Array, "T K"] | None  # Without it the job yields base gate and up.


class Pending(NamedTuple):
    ticket: Int[Array, " 3"]
    marks: Int[Array, " rows"]  # The rows of the reply that the host fills.
    shape: np.ndarray
    finishes: bool


@dataclasses.dataclass(frozen=True)
class Link:
    """Each device that runs these gets threads of its own. `deadline` is in seconds."""

    host: Host
    deadline: float

    def submit(
        self,
        job: Job,
        x: Float[Array, "T D"],
        gate_up: Float[Array, "T K gate_up"] | None = None,
        given: Bool[Array, "T K"] | None = None,
        *,
        even_if_empty: bool = False,
    ) -> tuple[Pending, Array, Array | None]:
        """Sends the inputs of tokens that the job has choices of, and the `given` gate and up."""
        assert job.stacks[0] is not None
        rows = int(job.stacks[0][1][0])
        shape = np.array([*job.experts.shape, len(job.locations), x.shape[1], rows], np.int32)
        finishes, own = job.mixing is not None, job.actions != 0
        mixing = jnp.zeros(own.shape) if job.mixing is None else job.mixing
        fields: list[Array | np.ndarray] = [shape, np.array([finishes, job.replaces])]
        fields.append(job.activation.view(np.int32))
        for stack in job.stacks:
            fields += stack or [np.zeros(1 + len(job.stacks[0][1]))]
        fields += [job.locations, job.experts, job.actions, job.lacks_base]
        control = _flat(*fields, jax.lax.bitcast_convert_type(mixing, jnp.int32))
        control = jnp.pad(control, (0, -len(control) % _CONTROL_ROW)).reshape(-1, _CONTROL_ROW)

        tokens = _flat(own.any(axis=1))
        sent = jnp.zeros((0, rows)) if gate_up is None else gate_up.reshape(-1, rows)
        x, sent, ticket = self.host.call(
            "submit",
            (x, sent, _TICKET),
            *(x, tokens, sent, _flat(np.zeros(0) if given is None else given), control),
            jnp.int32(own.any() | even_if_empty),
            aliases={0: 0} if gate_up is None else {0: 0, 2: 1},
            has_effect=True,
            shape=shape,
        )
        pending = Pending(ticket, tokens if finishes else _flat(job.lacks_base), shape, finishes)
        return pending, x, None if gate_up is None else sent.reshape(gate_up.shape)

    def wait(self, pending: Pending, after: Array) -> tuple[Array, Status]:
        """The host's mixed outputs [T, D] or gate and up [T K, gate_up]; zeros if it failed."""
        width = int(pending.shape[3 if pending.finishes else 4])
        reply, receipt = self.host.call(
            "wait",
            (jax.ShapeDtypeStruct((len(pending.marks), width), jnp.float32), _TICKET),
            *(pending.ticket, pending.marks, after),
            has_effect=True,
            shape=pending.shape,
            finished=pending.finishes,
            deadline=np.float32(self.deadline),
        )
        return reply, receipt[1]

    def start_fetch(
        self,
        buffer: Buffer,
        handle: Array,
        first: Array | int,
        matrices: Int[Array, " n"],
        x: Array,
    ) -> tuple[Buffer, Array]:
        """Starts to copy each matrix, unless it is -1, to the buffer's places from `first` on.

        A handle of zero starts nothing. Any other fetch must be finished. `x` passes through.
        """
        operands = buffer, _flat(handle, first, matrices), x
        return self.host.call(
            "start_fetch", (buffer, x), *operands, aliases={0: 0, 2: 1}, has_effect=True
        )

    def finish_fetch(self, buffer: Buffer, after: Array) -> tuple[Buffer, Status]:
        return self.host.call(
            "finish_fetch",
            (buffer, jax.ShapeDtypeStruct((), jnp.int32)),
            *(buffer, after),
            aliases={0: 0},
            has_effect=True,
            deadline=np.float32(self.deadline),
        )

    def explain(self, status: int) -> str:
        return {
            FAILED: f"a job on the host failed: {library().moejax_last_failure().decode()}",
            STALLED: f"a job on the host did not end within the deadline of {self.deadline:g} s",
            CROWDED: "too many steps were waiting for the host at once",
        }[status]


def _flat(*arrays: Array | np.ndarray | int) -> Int[Array, " n"]:
    return jnp.concatenate([jnp.ravel(each).astype(jnp.int32) for each in map(jnp.asarray, arrays)])


def driver_problem() -> str | None:
    """What keeps the CUDA transport from running here, if anything does."""
    message = library().moejax_open_cuda_driver()
    return message and message.decode()


@contextlib.contextmanager
def host_held() -> Iterator[None]:
    """Meanwhile the host starts no job of any device, as if it had stalled."""
    library().moejax_hold_lanes(1)
    try:
        yield
    finally:
        release_host()


def release_host() -> None:
    library().moejax_hold_lanes(0)


def outstanding_jobs() -> int:
    return library().moejax_outstanding_jobs()
