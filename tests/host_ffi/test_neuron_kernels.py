"""The kernels that gather records and head rows, on each instruction set, against plain twins."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from packing import random_stack, unpack
from test_kernels import (
    BACKENDS,
    FASTEST,
    INT8_NOISE,
    PLAIN,
    ROUNDING,
    Experts,
    activations,
    assert_rows_close,
)

from host_ffi import Host
from host_ffi.timing import timed_stages
from moejax import BASE, REFINE, SKIP
from moejax.backends.cpu import cpu_backend
from moejax.models.activation import SWIGLU, TANH_GELU, Activation
from moejax.models.head import BANNED, MOVED, RAISED, SHORTLIST, SplitHead, likeliest
from moejax.models.neuron_errors import neuron_errors
from moejax.resplit.codebooks import distinct_formats
from moejax.resplit.formats import Packed
from moejax.resplit.records import RecordLayout, by_row, make_records, split_records


class Neurons(Experts):
    """Each choice refines its own share of the neurons, from none to all."""

    def __init__(self, folder, tokens, width, inner, formats=("2+2", "5")):
        super().__init__(folder, tokens, width, inner)
        del self.stacks["gate_up_residual"], self.stacks["down_high"]
        self.residual = random_stack(12, 2 * inner, width, formats[0], part=-1, seed=2)
        self.columns = random_stack(12, inner, width, formats[1], seed=4)
        layout = RecordLayout(self.residual.layout, self.columns.layout)
        pairs = zip(self.residual.data, self.columns.data, strict=True)
        self.stacks["neurons"] = Packed(np.stack([make_records(layout, *p) for p in pairs]), layout)
        generator = np.random.default_rng(0)
        shares = generator.choice([0, 0.01, 0.2, 0.7, 1, 1], (tokens, 3, 1))
        shares[0] = 0.3
        self.choices = self.choices._replace(neurons=generator.random((tokens, 3, inner)) < shares)

    def finish(self, backend, rows=slice(None), **changes):
        own = {
            name: getattr(self.choices, name)[rows] for name in ("experts", "actions", "neurons")
        }
        choices = self.choices._replace(**own | changes)
        return _finish(backend, self.pool(backend), choices, self.x[rows], self.mixing[rows])


@functools.partial(jax.jit, static_argnums=0)
def _finish(backend, pool, choices, x, mixing):
    gate_up, _ = backend.experts.start(pool, choices, x, norms=False)
    return backend.experts.finish(pool, choices, x, gate_up, mixing)


@hypothesis.given(
    st.integers(1, 40), st.integers(1, 1200), st.sampled_from(list(distinct_formats()))
)
def test_records_keep_every_weight(inner, width, name):
    stacks = random_stack(1, 2 * inner, width, name), random_stack(1, inner, width, name, seed=1)
    layout = RecordLayout(*(each.layout for each in stacks))
    records = make_records(layout, *(each.data[0] for each in stacks))
    assert records.shape == (inner, layout.tile_bytes) and layout.tile_bytes % 64 == 0
    for stack, tiles in zip(stacks, split_records(layout, records), strict=True):
        np.testing.assert_array_equal(
            by_row(stack.layout, tiles), by_row(stack.layout, stack.data[0])
        )


def test_the_reference_refines_exactly_the_chosen_neurons(tmp_path):
    case = Neurons(tmp_path, 9, 96, 33)
    expected = np.zeros_like(case.x)
    for (token, rank), action in np.ndenumerate(case.choices.actions):
        index = case.choices.location[1, case.choices.experts[token, rank]]
        stacks = case.stacks["gate_up"], case.stacks["down"], case.residual, case.columns
        base, low, residual, columns = (unpack(s.layout, s.data[index]) for s in stacks)
        chosen = case.choices.neurons[token, rank] & (action == REFINE)
        gate, up = np.split((base + np.tile(chosen, 2)[:, None] * residual) @ case.x[token], 2)
        down = np.where(chosen[None], columns.T, low)
        share = case.mixing[token, rank] * (action != SKIP)
        expected[token] += share * (down @ np.asarray(jax.nn.silu(gate) * up))
    assert_rows_close(case.finish(PLAIN), expected, 1e-4, PLAIN)


@pytest.mark.parametrize(
    ("tokens", "width", "inner"), [(1, 4700, 33), (33, 96, 700), (200, 1100, 150)]
)
def test_neurons(tmp_path, tokens, width, inner):
    case = Neurons(tmp_path, tokens, width, inner)
    expected = case.finish(ROUNDING)
    for backend in BACKENDS:
        assert_rows_close(case.finish(backend), expected, 2 * INT8_NOISE, backend)


@pytest.mark.parametrize(
    "formats",
    [
        ("2+2.5", "3.5"),
        ("4", "6"),
        *(
            pytest.param((split, whole), marks=pytest.mark.exhaustive)
            for split, whole in zip(["2+2", "2+3"] * 6, distinct_formats(), strict=False)
        ),
    ],
    ids=str,
)
def test_other_formats(tmp_path, formats):
    case = Neurons(tmp_path, 33, 200, 33, formats)
    expected = case.finish(ROUNDING)
    for backend in BACKENDS:
        assert_rows_close(case.finish(backend), expected, 2 * INT8_NOISE, backend)


def test_no_batch_or_thread_changes_a_bit(tmp_path):
    """The large batch sums in place and shares unpacked weights. A single token does neither."""
    case = Neurons(tmp_path, 500, 1100, 700)
    for backend in BACKENDS:
        together = case.finish(backend)
        for threads, rows in [(1, slice(0, 1)), (7, slice(3, 20)), (16, slice(None))]:
            other = cpu_backend(Host(backend.experts.host.isa, threads))
            np.testing.assert_array_equal(case.finish(other, rows), together[rows])


@pytest.mark.parametrize("formats", [("4", "6"), ("1.5+2.5", "3")], ids=str)
def test_records_that_a_prompt_shares_give_the_same_bits(tmp_path, formats):
    """Rows have more groups than any vector has lanes."""
    case = Neurons(tmp_path, 700, 2300, 70, formats)
    for backend in BACKENDS:
        with timed_stages() as stages:
            together = np.asarray(case.finish(backend))
        read = stages["residual gate and up"].bytes_read + stages["high down"].bytes_read
        assert read <= case.stacks["neurons"].data.nbytes
        for token in (0, 150, 699):
            rows = slice(token, token + 1)
            np.testing.assert_array_equal(case.finish(backend, rows), together[rows])


def test_full_and_empty_masks_are_whole_experts_and_bases(tmp_path):
    case = Neurons(tmp_path, 33, 96, 700)
    every, actions = np.ones_like(case.choices.neurons), case.choices.actions
    whole = case.finish(FASTEST, neurons=None)
    bases = case.finish(FASTEST, neurons=None, actions=np.minimum(actions, BASE))
    np.testing.assert_array_equal(case.finish(FASTEST, neurons=every), whole)
    np.testing.assert_array_equal(case.finish(FASTEST, neurons=~every), bases)
    assert (whole != bases).any()


def test_only_the_chosen_records_count(tmp_path):
    case = Neurons(tmp_path, 1, 96, 700)
    clean, records = case.finish(FASTEST), case.stacks["neurons"].data
    place = case.choices.location[1, case.choices.experts[0, 0]], case.choices.neurons[0, 0]
    kept = records[place]
    records[:] = 0xFF  # Scales are then NaN.
    assert np.isnan(case.finish(FASTEST)).all()
    records[place] = kept
    np.testing.assert_array_equal(case.finish(FASTEST), clean)


@pytest.mark.parametrize("activation", [SWIGLU, TANH_GELU, Activation(1.702, limit=0.5, offset=1)])
def test_choosing_neurons(activation):
    generator = np.random.default_rng(0)
    factors = generator.uniform(size=(2, 6, 3, 77)) * np.array([0.01, 0.02, 1])[:, None]
    factors, experts = (
        factors.astype(jnp.bfloat16).view(np.uint16),
        generator.integers(6, size=(9, 3)),
    )
    x, gate_up = activations(11, 96)[:9], generator.standard_normal((9, 3, 154), np.float32)
    bounds = generator.uniform(0, 1, (9, 3)).astype(np.float32)
    bounds[0] = 0, np.inf, -1
    errors = neuron_errors(activation, factors, 1, experts, jnp.linalg.norm(x, axis=1), gate_up)
    clear = ~np.isclose(errors, bounds[..., None], rtol=1e-5, atol=0)
    for backend in BACKENDS:
        marks, counts = backend.ops.choose_neurons(
            activation, factors, 1, experts, x, gate_up, bounds
        )
        np.testing.assert_array_equal(marks[clear], (errors >= bounds[..., None])[clear])
        np.testing.assert_array_equal(counts, marks.sum(axis=2))
        assert counts[0].tolist() == [77, 0, 77] and 0.1 < marks.mean() < 0.9


def test_a_mask_needs_records(tmp_path):
    case = Experts(tmp_path, 1, 96, 33)
    case.choices = case.choices._replace(neurons=np.ones((1, 3, 33), bool))
    with pytest.raises(Exception, match="cannot be refined by neuron"):
        jax.block_until_ready(case.run(FASTEST))


@pytest.mark.parametrize("tokens", [1, 5])
def test_the_split_head_redoes_the_likeliest_rows(tokens):
    whole, base = random_stack(1, 9001, 200, "6"), random_stack(1, 9001, 200, seed=1)
    head = SplitHead(whole, by_row(whole.layout, whole.data[0]), base)
    x, offsets = activations(tokens, 200), np.arange(tokens, dtype=np.float32)[:, None] + 1
    for backend in BACKENDS:
        exact, rough = (np.asarray(backend.ops.linear(each, 0, x)) for each in (whole, base))
        chosen = np.asarray(likeliest(rough))
        assert 0.7 * SHORTLIST < chosen[0].sum() < 1.3 * SHORTLIST
        np.testing.assert_array_equal(
            backend.ops.likely_logits(head, offsets, x), np.where(chosen, exact, rough + offsets)
        )
        shares = {0: 0.4, MOVED: 0.1, RAISED: 0.05, BANNED: 0.4, BANNED | RAISED: 0.05}
        marks = np.random.default_rng(0).choice(
            np.uint8([*shares]), exact.shape, p=[*shares.values()]
        )
        chosen = np.asarray(likeliest(rough, marks))
        assert 0.7 * SHORTLIST < chosen[0, marks[0] == 0].sum() < 1.3 * SHORTLIST
        assert chosen[marks == RAISED].all() and not chosen[marks >= BANNED].any()
        np.testing.assert_array_equal(
            backend.ops.likely_logits(head, offsets, x, marks),
            np.where(chosen, exact, rough + offsets),
        )
