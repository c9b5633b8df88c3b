"""How a program on a device has the host work, or send it weights, while it goes on computing.

Only data orders XLA's operations. So what starts a job returns arrays again, for the work that must
follow it, and what ends one takes the result of the work that must come first.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt32

from host_ffi.library import Host, library

DONE, FAILED, STALLED, CROWDED = range(4)  # As in csrc/hybrid/transport.h.
MAX_DEADLINE = 86400.0
_TICKET_WORDS = 6
_STATUS = jax.ShapeDtypeStruct((), jnp.int32)

Tree = TypeVar("Tree")
Status = Int[Array, ""]
Buffer = UInt32[Array, "N tiles words"]
PoolStack = tuple[Int[Array, " 1"], np.ndarray]  # A mapping's handle, and its layout's description.


class Job(NamedTuple):
    """The choices that are the host's. csrc/hybrid/job.h reads it."""

    stacks: Sequence[PoolStack | None]  # Base gate and up, low down, their refinement, high down.
    by_neuron: bool  # Whether the last two of those are records.
    activation: Float[np.ndarray, " 4"]
    locations: Int[Array, " E"]
    experts: Int[Array, "T K"]
    actions: Int[Array, "T K"]  # 0 for a choice that is not the host's.
    lacks_base: Bool[Array, "T K"]
    mixing: Float[Array, "T K"] | None  # Without it the job yields base gate and up.
    neurons: Bool[Array, "T K I"] | None = None  # To refine, unless that is all of an expert's.
    rest_elsewhere: Bool[Array, "T K"] | None = None  # The device runs these choices' others.


class Pending(NamedTuple):
    control: Int[Array, " words"]  # A ticket, which the device fills in, and the job.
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
        through: Tree,
        even_if_empty: bool = False,
    ) -> tuple[Pending, Tree]:
        """Sends the inputs of tokens that the job has choices of, and the `given` gate and up.

        The arrays of `through` come back in place, so work that reads them follows the submit.
        They may include `x` and `gate_up`. One that is still read as it was before is copied.
        """
        assert job.stacks[0] is not None
        rows = int(job.stacks[0][1][0])
        words = 0 if job.neurons is None else -(-rows // 64)
        shape = np.array(
            [*job.experts.shape, len(job.locations), x.shape[1], rows, words], np.int32
        )
        control = _control(job, shape, given)
        operands = [control, x, jnp.zeros((0, 0, 0), jnp.float32) if gate_up is None else gate_up]

        # An array that was an operand twice could not also be a result in place.
        passing = {id(leaf): leaf for leaf in [control, *jax.tree.leaves(through)]}
        operands += [leaf for leaf in passing.values() if not any(leaf is o for o in operands)]
        places = {id(operand): place for place, operand in enumerate(operands)}
        results = self.host.call(
            "submit",
            tuple(passing.values()),
            *operands,
            aliases={places[key]: result for result, key in enumerate(passing)},
            has_effect=True,
            shape=shape,
            even_if_empty=even_if_empty,
        )
        passed = dict(zip(passing, results, strict=True))
        pending = Pending(passed[id(control)], shape, job.mixing is not None)
        return pending, jax.tree.map(lambda leaf: passed[id(leaf)], through)

    def wait(self, pending: Pending, after: Array) -> tuple[Array, Status]:
        """The host's mixed outputs [T, D] or gate and up [T K, gate_up]; zeros if it failed."""
        tokens, per_token, _, width, rows, _ = pending.shape.tolist()
        shape = (tokens, width) if pending.finishes else (tokens * per_token, rows)
        _, reply, status = self.host.call(
            "wait",
            (pending.control, jax.ShapeDtypeStruct(shape, jnp.float32), _STATUS),
            *(pending.control, after),
            aliases={0: 0},
            has_effect=True,
            shape=pending.shape,
            finished=pending.finishes,
            deadline=np.float32(self.deadline),
        )
        return reply, status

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
            (buffer, _STATUS),
            *(buffer, after),
            aliases={0: 0},
            has_effect=True,
            deadline=np.float32(self.deadline),
        )

    def mark_step(self, through: Array, *, begins: bool) -> Array:
        """Tells `marked_steps` that the device is in a step, or no longer is.

        It has no effect that JAX knows of, since a program with one is slower to call.
        """
        return self.host.call("mark_step", through, through, aliases={0: 0}, begins=begins)

    def explain(self, status: int) -> str:
        return {
            FAILED: f"a job on the host failed: {library().moejax_last_failure().decode()}",
            STALLED: f"a job on the host did not end within the deadline of {self.deadline:g} s",
            CROWDED: "too many steps were waiting for the host at once",
        }[status]


def _control(job: Job, shape: np.ndarray, given: Array | None) -> Int[Array, " words"]:
    """A blank ticket and then the job. It is only a concatenation, so XLA needs one kernel."""
    assert job.stacks[0] is not None
    absent = np.zeros(1, np.int32), np.zeros_like(job.stacks[0][1])
    handles, descriptions = zip(*(stack or absent for stack in job.stacks), strict=True)
    flags, activation = [job.mixing is not None, job.by_neuron], job.activation.view(np.int32)
    fixed = np.concatenate([[0] * _TICKET_WORDS, shape, flags, activation, *descriptions])
    zeros = jnp.zeros(job.experts.shape, jnp.int32)
    return _flat(
        *(fixed.astype(np.int32), *handles, job.locations),
        *(job.experts, job.actions, job.lacks_base, zeros if given is None else given),
        zeros if job.mixing is None else jax.lax.bitcast_convert_type(job.mixing, jnp.int32),
        *([] if job.neurons is None else [job.rest_elsewhere, _bits(job.neurons)]),
    )


def _bits(mask: Bool[Array, "T K I"]) -> Int[Array, "T K words"]:
    padded = jnp.pad(mask, [(0, 0), (0, 0), (0, -mask.shape[2] % 32)])
    places = jnp.arange(32, dtype=jnp.int32).reshape(1, 1, 1, 32)
    return jnp.sum(padded.reshape(*mask.shape[:2], -1, 32) << places, axis=3, dtype=jnp.int32)


def _flat(*arrays: Any) -> Int[Array, " n"]:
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


def marked_steps() -> int:
    """Zero while no device is in a marked step. It changes as they go on to other steps."""
    return library().moejax_marked_steps()
