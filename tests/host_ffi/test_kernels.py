"""Each instruction set against the reference backend, one operation at a time on equal inputs."""

import dataclasses
import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from packing import random_stack, unpack

from host_ffi import Host, instruction_sets
from moejax import BASE, REFINE, SKIP
from moejax.backends.cpu import cpu_backend
from moejax.backends.reference import ReferenceBackend
from moejax.models.activation import SWIGLU, TANH_GELU, Activation
from moejax.models.backend import Choices, ExpertPool
from moejax.resplit.codebooks import codebooks
from moejax.resplit.formats import Packed
from moejax.resplit.rotation import rotate

BACKENDS = [cpu_backend(Host(isa, 3)) for isa in instruction_sets()]
FASTEST, PLAIN, ROUNDING = BACKENDS[0], ReferenceBackend(), ReferenceBackend(emulate_rounding=True)
TOKENS = [1, 2, 31, 33, 513]
# Rounding to int8 adds noise of peak / 127 / sqrt(12), and a rotated group's peak is under 4 rms.
INT8_NOISE = 4 / 127 / np.sqrt(12)


def activations(tokens, width, seed=0):
    """Gaussian rows; the last is all zeros and the one before it all 1e6."""
    x = np.random.default_rng(seed).standard_normal((tokens, width), np.float32)
    if tokens > 2:
        x[-1], x[-2] = 0, 1e6
    return x


def assert_rows_close(actual, expected, share, backend):
    """Each row is within a share of its own norm, so a zero row must be exact."""
    miss = np.linalg.norm(np.float64(actual) - np.float64(expected), axis=-1)
    assert (miss <= share * np.linalg.norm(np.float64(expected), axis=-1)).all(), backend


def check_linear(stack, x):
    expected = jax.jit(ROUNDING.ops.linear)(stack, 1, x)
    # The twin rounds alike, except that a near-tie may fall the other way and move an input a step.
    step = np.abs(rotate(x)).max(axis=1, keepdims=True) / 127
    flip = step * np.abs(rotate(unpack(stack.layout, stack.data[1]))).max()
    for backend in BACKENDS:
        miss = np.abs(jax.jit(backend.ops.linear)(stack, 1, x) - expected)
        assert (miss <= 3 * flip).all(), backend
        assert np.median(miss / np.maximum(flip, 1e-30)) < 0.01, backend


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize(("rows", "columns"), [(96, 33), (33, 96), (70, 1408)])
def test_linear(rows, columns, tokens):
    check_linear(random_stack(2, rows, columns), activations(tokens, columns))


@pytest.mark.parametrize("name", codebooks())
def test_every_format_decodes_alike_in_both_kernels(name):
    stack, x = random_stack(2, 40, 260, name, part=name.count("+")), activations(9, 260)
    check_linear(stack, x)
    for backend in BACKENDS:
        np.testing.assert_array_equal(
            backend.ops.linear(stack, 1, x[:1])[0], backend.ops.linear(stack, 1, x)[0]
        )
        ids = jnp.array([0, 17, 39])
        expected = unpack(stack.layout, stack.data[0])[np.asarray(ids)]
        np.testing.assert_allclose(backend.ops.embed(stack, ids), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["2", "6", "8"])
@pytest.mark.parametrize("tokens", [1, 2])
def test_largest_levels_times_largest_inputs_do_not_saturate(name, tokens):
    stack = random_stack(2, 16, 128, name)
    planes = stack.layout.format.planes
    top = 31 if len(planes) == 1 else 127 if name == "6" else 255
    levels = [top - top // 2, top // 2] if len(planes) == 2 else [top]
    planes = [
        dataclasses.replace(plane, tables=((level,) * 16,) * 2)
        for plane, level in zip(planes, levels, strict=True)
    ]
    format = dataclasses.replace(stack.layout.format, planes=tuple(planes))
    stack = Packed(stack.data, dataclasses.replace(stack.layout, format=format))
    check_linear(stack, np.tile(np.eye(1, 128, dtype=np.float32), (tokens, 1)))


@pytest.mark.parametrize(("tokens", "width"), [(1, 33), (33, 96), (513, 1408)])
def test_norm_and_router(tokens, width):
    x, gains = activations(tokens, width), activations(2, width, 1)
    router = activations(2 * 11, width, 2).reshape(2, 11, width)
    for backend in BACKENDS:
        for actual, expected in zip(
            backend.ops.rms_norm(gains, 1, x, 1e-6),
            PLAIN.ops.rms_norm(gains, 1, x, 1e-6),
            strict=True,
        ):
            np.testing.assert_allclose(actual, expected, rtol=1e-5)
        assert_rows_close(
            backend.ops.linear(router, 0, x), PLAIN.ops.linear(router, 0, x), 1e-5, backend
        )


class Experts:
    """Two layers of six experts, stored in shuffled order. Expert 5 is never chosen."""

    def __init__(self, folder, tokens, width, inner, activation=SWIGLU):
        self.activation = activation
        self.folder, generator = folder, np.random.default_rng(tokens)
        self.stacks = {
            "gate_up": random_stack(12, 2 * inner, width, "2+2", seed=1),
            "gate_up_residual": random_stack(12, 2 * inner, width, "2+2", part=1, seed=2),
            "down": random_stack(12, width, inner, "2", seed=3),
            "down_high": random_stack(12, width, inner, "4", seed=4),
        }
        experts = generator.permuted(np.tile(np.arange(5), (tokens, 1)), axis=1)[:, :3]
        actions = generator.choice([SKIP, BASE, REFINE], (tokens, 3))
        actions[0] = REFINE, BASE, SKIP
        self.choices = Choices(generator.permutation(12).reshape(2, 6), 1, experts, actions)
        self.x = activations(tokens, width)
        self.mixing = generator.uniform(0.1, 1, (tokens, 3)).astype(np.float32)

    def pool(self, backend):
        mapped = {}
        for name, stack in self.stacks.items():
            (path := self.folder / name).unlink(missing_ok=True)
            stack.data.tofile(path)
            mapped[name] = backend.experts.open(path, stack.layout)
        return ExpertPool(**mapped, activation=self.activation)

    def run(self, backend, pool=None):
        return _run_experts(backend, pool or self.pool(backend), self.choices, self.x, self.mixing)


@functools.partial(jax.jit, static_argnums=0)
def _run_experts(backend, pool, choices, x, mixing):
    gate_up, norms = backend.experts.start(pool, choices, x, norms=True)
    return gate_up, norms, backend.experts.finish(pool, choices, x, gate_up, mixing)


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize(("width", "inner"), [(96, 33), (33, 1408), (1408, 96)])
def test_experts(tmp_path, tokens, width, inner):
    case = Experts(tmp_path, tokens, width, inner)
    expected = case.run(ROUNDING)
    for backend in BACKENDS:
        for actual, wanted in zip(case.run(backend), expected, strict=True):
            assert_rows_close(actual, wanted, 2 * INT8_NOISE, backend)


@pytest.mark.parametrize("activation", [TANH_GELU, Activation(1.702, limit=0.5, offset=1.0)])
def test_other_activations(tmp_path, activation):
    case = Experts(tmp_path, 33, 96, 33, activation)
    expected = case.run(ROUNDING)
    for backend in BACKENDS:
        for actual, wanted in zip(case.run(backend), expected, strict=True):
            assert_rows_close(actual[:-2], wanted[:-2], 2 * INT8_NOISE, backend)


def test_reference_experts_follow_the_paper(tmp_path):
    case = Experts(tmp_path, 9, 96, 33)
    expected = np.zeros_like(case.x)
    for (token, rank), action in np.ndenumerate(case.choices.actions):
        index = case.choices.location[1, case.choices.experts[token, rank]]
        matrix = {name: unpack(s.layout, s.data[index]) for name, s in case.stacks.items()}
        gate_up = matrix["gate_up"] + (action == REFINE) * matrix["gate_up_residual"]
        gate, up = np.split(gate_up @ case.x[token], 2)
        down = matrix["down_high" if action == REFINE else "down"]
        share = case.mixing[token, rank] * (action != SKIP)
        expected[token] += share * (down @ np.asarray(jax.nn.silu(gate) * up))
    assert_rows_close(case.run(PLAIN)[2], expected, 1e-4, PLAIN)


@pytest.mark.parametrize("tokens", [1, 33])
def test_only_refined_experts_read_their_residual(tmp_path, tokens):
    case = Experts(tmp_path, tokens, 96, 33)
    favourite = case.choices.experts[0, 0]
    actions = np.where(case.choices.experts == favourite, REFINE, BASE)
    case.choices = case.choices._replace(actions=actions)
    clean = case.run(FASTEST)[2]
    # With the files cut to this one expert's matrix, a read of any other is out of range.
    location = case.choices.location.copy()
    first, mine = np.argwhere(location == 0)[0], location[1, favourite]
    location[tuple(first)], location[1, favourite] = mine, 0
    for name, stack in case.stacks.items():
        stack.data[[0, mine]] = stack.data[[mine, 0]]
        if name in ("gate_up_residual", "down_high"):
            case.stacks[name] = Packed(stack.data[:1], stack.layout)
    case.choices = case.choices._replace(location=location)
    np.testing.assert_array_equal(case.run(FASTEST)[2], clean)
    case.choices = case.choices._replace(actions=np.full_like(actions, REFINE))
    with pytest.raises(Exception, match="location is out of range"):
        jax.block_until_ready(case.run(FASTEST))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("experts", np.array([[0, 6, 1]]), "expert id is out of range"),
        ("experts", np.array([[-1, 0, 1]]), "expert id is out of range"),
        ("actions", np.array([[1, 3, 1]]), "unknown action"),
        ("actions", np.array([[1, 1]]), "wrong shape"),
        ("layer", 2, "layer is out of range"),
        ("location", np.full((2, 6), 12), "location is out of range"),
    ],
)
def test_handlers_refuse_bad_choices(tmp_path, field, value, message):
    case = Experts(tmp_path, 1, 96, 33)
    case.choices = case.choices._replace(**{field: value})
    with pytest.raises(Exception, match=message):
        jax.block_until_ready(case.run(FASTEST))


def test_a_pool_stays_mapped_exactly_as_long_as_its_programs(tmp_path):
    case = Experts(tmp_path, 2, 96, 33)
    pool = case.pool(FASTEST)
    handle = np.array(pool.gate_up.handle)
    program = jax.jit(lambda pool: FASTEST.experts.start(pool, case.choices, case.x, norms=False))
    expected, structure = np.array(program(pool)[0]), jax.tree.structure(pool)
    del pool
    gc.collect()
    np.testing.assert_array_equal(program(structure.unflatten([handle] * 4))[0], expected)

    def is_mapped():
        with open("/proc/self/maps") as maps:  # noqa: PTH123
            return str(tmp_path) in maps.read()

    assert is_mapped()
    del program, structure
    jax.clear_caches()
    gc.collect()
    assert not is_mapped()
