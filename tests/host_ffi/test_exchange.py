"""What a submit and a wait ask of XLA. tests/native checks what they carry."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from host_ffi import Host
from host_ffi.exchange import DONE, FAILED, Job, Link

LINK = Link(Host.choose(threads=1), 60)
TOKENS, CHOICES, WIDTH, ROWS = 5, 2, 24, 14


def job_of(actions):
    """It names no weights, so it fails if it reaches the host."""
    stack = np.zeros(1, np.int32), np.int32([ROWS, *[0] * 68])
    routing = jnp.arange(3), actions * 2, actions, actions > 1, actions * 0.5
    return Job([stack, stack, None, None], False, np.zeros(4, np.float32), *routing)


def operands(action=0):
    actions = np.zeros((TOKENS, CHOICES), np.int32)
    actions[-1, -1] = action
    x = np.arange(TOKENS * WIDTH, dtype=np.float32).reshape(TOKENS, WIDTH)
    return actions, x, np.ones((TOKENS, CHOICES, ROWS), np.float32)


def exchange(actions, x, gate_up, passing=lambda x, gate_up: (), **options):
    through = passing(x, gate_up)
    pending, through = LINK.submit(
        job_of(actions), x, gate_up, actions > 0, through=through, **options
    )
    return *LINK.wait(pending, actions), through


@pytest.mark.parametrize(
    ("action", "even_if_empty", "expected"),
    [(0, False, DONE), (0, True, FAILED), (1, False, FAILED)],
)
def test_an_empty_job_reaches_the_host_only_on_request(action, even_if_empty, expected):
    reply, status, _ = exchange(*operands(action), even_if_empty=even_if_empty)
    assert status == expected and reply.shape == (TOKENS, WIDTH) and not reply.any()


def test_the_control_needs_no_reduction_and_the_wait_nothing():
    steps = [each.primitive.name for each in jax.make_jaxpr(exchange)(*operands()).eqns]
    assert steps[-2:] == ["ffi_call"] * 2 and steps.count("concatenate") == 1
    assert not any(name.startswith("reduce") for name in steps)


@pytest.mark.usefixtures("optimized")
class TestPassingThrough:
    @pytest.mark.parametrize(
        ("passing", "arrays"),
        [
            (lambda x, gate_up: x, 2),
            (lambda x, gate_up: {"both": (gate_up, x), "again": x, "nothing": None}, 2),
            (lambda x, gate_up: [x.astype(jnp.int8)] * 2, 3),
        ],
        ids=["the inputs", "repeated operands", "another array"],
    )
    def test_arrays_come_back_from_the_submit_without_a_copy(self, passing, arrays):
        def run(actions, x, gate_up):
            return exchange(actions, x + 1, gate_up + 1, passing)

        actions, x, gate_up = operands()
        program = jax.make_jaxpr(run)(actions, x, gate_up).jaxpr
        submit, _ = (each for each in program.eqns if each.primitive.name == "ffi_call")
        assert set(program.outvars[2:]) <= set(submit.outvars)
        compiled = jax.jit(run).lower(actions, x, gate_up).compile()
        # One kernel makes the control, and one each of the arrays.
        before = compiled.as_text().partition("ENTRY")[2].partition("moejax_submit")[0]
        assert len(re.findall(r" (?:fusion|copy)\(", before)) == 1 + arrays
        found = compiled(actions, x, gate_up)[2]
        jax.tree.map(np.testing.assert_array_equal, found, passing(x + 1, gate_up + 1))
