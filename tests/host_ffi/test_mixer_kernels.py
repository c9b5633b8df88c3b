"""Attention and the recurrences on each instruction set, against the reference on equal inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_kernels import BACKENDS, FASTEST, PLAIN, ROUNDING, activations, assert_rows_close

from host_ffi import Host
from moejax import Batch
from moejax.backends.cpu import cpu_backend
from moejax.backends.reference import ReferenceOps
from moejax.models.backend import NOTHING, Backend
from moejax.models.cache import LayerState
from moejax.models.shapes import FIXED, PAGE, Fixed, Pages


def attend(ops, state, batch, qkv, rotary, chosen=None):
    """Each head's values, and then the logarithm of its sum, or 0 where that is empty."""
    heads, logs, pages = ops.attend(state, batch, qkv, rotary, 0.2, chosen)
    return jnp.concatenate([heads, jnp.where(logs > NOTHING, logs, 0)[..., None]], 2), pages


def calling(name, *constants):
    return lambda ops, *operands: getattr(ops, name)(*operands, *constants)


def run_steps(backend, operation, shape, steps, inputs, pages=6):
    """Runs steps of (sequence, position) tokens over two sequences whose entries are shuffled."""
    table = np.random.default_rng(0).permutation(2 if shape.window == FIXED else 2 * pages)
    entry, outputs = backend.ops.entry(shape), []
    array = jnp.zeros((2, shape.heads, len(table), *entry.shape), entry.dtype)

    @jax.jit
    def run(array, batch, *operands):
        state = LayerState(shape, array, jnp.array(table.reshape(2, -1)), 1)
        return operation(backend.ops, state, batch, *operands)

    for seed, (sequence, position) in enumerate(steps):
        output, array = run(
            array, Batch(position, sequence, position, position), *inputs(position, seed)
        )
        outputs.append(output)
    return np.concatenate(outputs)


def assert_kernels_agree(operation, shape, tokens, inputs, share, twin=ROUNDING, cache_bits=16):
    steps = [
        (np.ones(tokens, int), np.arange(tokens)),
        (np.array([1, -1, 0, 0, 1]), np.array([tokens, 9999, 0, 1, tokens + 1])),
    ]
    expected = run_steps(twin, operation, shape, steps, inputs)
    for backend in (cpu_backend(each.ops.host, cache_bits) for each in BACKENDS):
        actual = run_steps(backend, operation, shape, steps, inputs)
        assert_rows_close(actual, expected, share, backend)
        other = cpu_backend(Host(backend.ops.host.isa, 16 if tokens % 2 else 1), cache_bits)
        np.testing.assert_array_equal(run_steps(other, operation, shape, steps, inputs), actual)


class EightBitOps(ReferenceOps):
    def _as_stored(self, entries):
        width = entries.shape[-1]
        blocks = jnp.pad(entries, [(0, 0)] * 3 + [(0, -width % 32)]).reshape(-1, 32)
        least = jnp.abs(blocks).max(axis=1, keepdims=True) / 127
        scales = ((least.view(jnp.uint32) + 0xFFFF) >> 16 << 16).view(jnp.float32)
        rounded = jnp.round(blocks / jnp.where(scales > 0, scales, 1)) * scales
        return rounded.reshape(*entries.shape[:3], -1)[..., :width]


def attention_noise(shape, in_rows=False):
    """A few steps of float16, and in rows four deviations of a score from 16-bit integers.

    There a query and a key each have a norm of 32,750 steps, and here their norms' product is the
    width.
    """
    deviation = 0.2 * sum(shape.widths) * np.sqrt(2 / 12) / 32750
    return 4 * 2.0**-11 + 4 * deviation * (in_rows or shape.planes == 1)


def attention_inputs(heads, shape, turned, size=None):
    def inputs(position, seed):
        width = sum(shape.widths)
        qkv = activations(len(position) + 2, (heads + shape.planes * shape.heads) * width, seed)[
            :-2
        ]
        angles = np.outer(position, np.linspace(0, size is None, turned // 2)).astype(np.float32)
        qkv = qkv if size is None else np.full_like(qkv, size)
        return qkv.reshape(len(position), -1, width), np.stack([np.cos(angles), np.sin(angles)], 1)

    return inputs


@pytest.mark.parametrize(
    ("tokens", "heads", "shape", "turned"),
    [
        (2, 3, Pages(3, 2, (6,)), 6),
        (31, 5, Pages(1, 2, (80,)), 22),
        (33, 40, Pages(1, 2, (24,)), 24),
        (513, 4, Pages(2, 2, (64,)), 64),
        (300, 3, Pages(1, 2, (6,), window=150), 6),
        (140, 2, Pages(2, 2, (6,), window=1), 6),
        (140, 3, Pages(1, 1, (29, 18)), 18),  # Latent attention.
        (9, 40, Pages(1, 1, (512, 64)), 64),
        (130, 17, Pages(1, 1, (512,), window=128), 0),
        (9, 8, Pages(1, 2, (512,)), 512),
    ],
)
def test_attention(tokens, heads, shape, turned):
    inputs = attention_inputs(heads, shape, turned)
    assert_kernels_agree(attend, shape, tokens, inputs, attention_noise(shape))


@pytest.mark.parametrize(
    ("tokens", "heads", "shape", "turned"),
    [
        (150, 4, Pages(2, 2, (80,)), 64),
        (140, 5, Pages(1, 2, (6,), window=100), 6),
        (140, 3, Pages(1, 1, (70, 18)), 18),
    ],
)
def test_attention_to_an_8_bit_cache(tokens, heads, shape, turned):
    def inputs(position, seed):
        """Nothing turns, so that both sides round the same values."""
        qkv, _ = attention_inputs(heads, shape, turned)(position, seed)
        return qkv, np.tile(np.float32([[1], [0]]), (len(position), 1, turned // 2))

    twin = Backend("", EightBitOps(), None)
    assert_kernels_agree(attend, shape, tokens, inputs, attention_noise(shape), twin, 8)


@pytest.mark.parametrize("shape", [Pages(1, 2, (8,), window=1200), Pages(1, 1, (8, 8))])
def test_long_attention_has_the_same_bits_however_its_pages_are_shared(shape):
    inputs, positions = attention_inputs(2, shape, 8), np.arange(18 * PAGE - 7)
    everything = inputs(positions, 0)

    def last(threads, cuts):
        steps = [(np.zeros_like(each), each) for each in np.split(positions, cuts)]
        backend = cpu_backend(Host(FASTEST.ops.host.isa, threads))
        own = lambda position, _: [each[position] for each in everything]  # noqa: E731
        return run_steps(backend, attend, shape, steps, own, pages=18)[-40:]

    whole = last(1, [])
    for threads in (1, 5):  # By runs of pages, and by single pages.
        np.testing.assert_array_equal(last(threads, positions[[-40, -1]]), whole)


def random_lists(position, seed, stride, block, size):
    """Of blocks of entries that are written, with gaps anywhere. Some have all, and some none."""
    generator, lists = np.random.default_rng(seed), np.full((len(position), size), -1)
    for own, written in zip(lists, (position + 1) // stride, strict=True):
        share = generator.choice([0, 0.1, 0.6, 1])
        wanted = np.repeat(generator.random(written // block + 1) < share, block)[:written]
        entries = np.flatnonzero(wanted)[:size]
        own[np.sort(generator.choice(size, len(entries), replace=False))] = entries
    return lists[:, ::-1] if seed else lists


@pytest.mark.parametrize(
    ("tokens", "heads", "shape", "turned", "block"),
    [
        (301, 35, Pages(1, 1, (29, 18)), 18, 1),
        (420, 24, Pages(2, 2, (20,)), 6, 4),
        pytest.param(150, 2, Pages(1, 2, (6,), stride=16), 6, 1, marks=pytest.mark.exhaustive),
        (703, 3, Pages(1, 1, (40,), stride=4), 0, 1),
        pytest.param(400, 3, Pages(1, 1, (40,), stride=128), 0, 1, marks=pytest.mark.exhaustive),
    ],
)
def test_attention_to_chosen_entries(tokens, heads, shape, turned, block):
    def inputs(position, seed):
        chosen = random_lists(position, seed, shape.stride, block, 290)
        return *attention_inputs(heads, shape, turned)(position, seed), chosen

    assert_kernels_agree(attend, shape, tokens, inputs, attention_noise(shape, in_rows=True))


def test_attention_refuses_an_entry_that_is_not_written():
    shape, steps = Pages(1, 1, (8,), stride=4), [(np.zeros(1, int), np.array([6]))]
    inputs = attention_inputs(2, shape, 0)
    with pytest.raises(Exception, match="has not been written"):
        run_steps(FASTEST, attend, shape, steps, lambda *at: (*inputs(*at), np.array([[0, 1]])))
    with pytest.raises(Exception, match="need chosen entries"):
        run_steps(FASTEST, attend, shape, steps, inputs)


@pytest.mark.parametrize(
    ("tokens", "heads", "width", "stride", "count"),
    [(700, 13, 20, 1, 9), (601, 1, 3, 1, 270), (501, 4, 128, 4, 17), (700, 7, 5, 32, 3)],
)
def test_choosing(tokens, heads, width, stride, count):
    def inputs(position, seed):
        """Small integers, so that scores are exact and often equal."""
        shapes = (width,), (heads, width), (heads,)
        integers = np.random.default_rng(seed).integers
        return [np.float32(integers(-2, 3, (len(position), *shape))) for shape in shapes]

    shape = Pages(1, 1, (width,), stride=stride)
    assert_kernels_agree(calling("choose", count), shape, tokens, inputs, 0)


@pytest.mark.parametrize("size", [0.0, 1e6])
def test_attention_stays_finite_on_extreme_activations(size):
    shape, steps = Pages(1, 2, (8,)), [(np.zeros(130, int), np.arange(130))]
    for backend in [ROUNDING, *BACKENDS]:
        heads = run_steps(backend, attend, shape, steps, attention_inputs(2, shape, 8, size))
        np.testing.assert_allclose(heads[..., :-1], min(size, 65504), rtol=1e-5)


@pytest.mark.parametrize(
    ("sequence", "position", "message"), [(2, 0, "not in the cache"), (0, PAGE, "capacity")]
)
def test_attention_refuses_tokens_outside_the_cache(sequence, position, message):
    shape, steps = Pages(1, 2, (8,)), [(np.array([sequence]), np.array([position]))]
    arguments = attend, shape, steps, attention_inputs(2, shape, 8), 1
    with pytest.raises(Exception, match=message):
        run_steps(FASTEST, *arguments)
    assert np.isnan(run_steps(PLAIN, *arguments)[..., :-1]).all()


def gaussian(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def test_turning_the_last_neighbours():
    heads, rotary = jnp.array(gaussian(0, 70, 9, 37)), gaussian(1, 70, 2, 13)
    actual = FASTEST.ops.turn_last_neighbours(heads, rotary)
    assert_rows_close(actual, PLAIN.ops.turn_last_neighbours(heads, rotary), 4 * 2.0**-24, FASTEST)


@pytest.mark.parametrize(("tokens", "taps", "channels"), [(1, 4, 33), (2, 2, 7), (70, 4, 1100)])
def test_convolution(tokens, taps, channels):
    def inputs(position, seed):
        return gaussian(seed, len(position), channels), gaussian(9, taps, channels)

    assert_kernels_agree(
        calling("convolve"), Fixed(1, (taps - 1, channels)), tokens, inputs, 32 * 2.0**-24
    )


@pytest.mark.parametrize(
    ("tokens", "channels", "block", "overlap"),
    [(11, 7, 4, False), (30, 300, 4, True), (131, 130, 128, False)],
)
def test_pooling(tokens, channels, block, overlap):
    def inputs(position, seed):
        return gaussian(seed, len(position), channels), 9 * gaussian(
            seed + 2, len(position), channels
        )

    operation, share = calling("pool", block, overlap), 8 * block * 2.0**-24
    assert_kernels_agree(operation, Fixed(1, (3, channels)), tokens, inputs, share)


@pytest.mark.parametrize(
    ("tokens", "key_heads", "shape", "decays"),
    [
        (1, 1, Fixed(1, (3, 5)), 1),
        (40, 2, Fixed(6, (21, 70)), 1),
        (41, 2, Fixed(4, (21, 70)), 21),
        (65, 2, Fixed(4, (128, 128)), 1),
    ],
)
def test_the_delta_rule(tokens, key_heads, shape, decays):
    def inputs(position, seed):
        width = 2 * key_heads * shape.shape[0] + shape.heads * shape.shape[1]
        gates = np.random.default_rng(seed).random(
            (2, len(position), shape.heads, decays), np.float32
        )
        return gaussian(seed, len(position), width), gates[0] ** 0.1, gates[1, ..., 0]

    # No step lengthens an error, so at worst those of all steps add up.
    assert_kernels_agree(
        calling("delta_rule"), shape, tokens, inputs, (tokens + 2) * 128 * 2.0**-24
    )
