"""One layer of the hybrid backend against the reference, on equal inputs with forced actions."""

import functools

import jax
import numpy as np
import pytest
from jax.experimental import io_callback

from host_ffi import Host
from host_ffi.exchange import DONE, STALLED, host_held, outstanding_jobs, release_host
from kernels_pallas.kernels import Kernels
from moejax import BASE, REFINE, SKIP, Hybrid
from moejax.backends.cpu import cpu_backend
from moejax.hardware.checks import TWIN, relative_error
from moejax.hardware.random_experts import RandomExperts, run_layer
from moejax.models.architecture import RoutedExperts

HOST, TOKENS = Host.choose(threads=2), 19
# Two roundings to int8, either of which may settle a near-tie the other way.
TOLERANCE = 0.005


class Case:
    def __init__(self, recipe, bias=False):
        self.experts = RandomExperts(96, RoutedExperts(8, 3, 33, bias=bias), recipe)
        self.chosen, self.x = self.experts.choose(TOKENS), self.experts.inputs(TOKENS)
        self.chosen[::4, 1] = self.chosen[::4, 0]  # As a table of each token's experts may.
        self.actions = np.random.default_rng(2).choice([SKIP, BASE, REFINE], (TOKENS, 3))
        self.actions[:3] = [[SKIP], [BASE], [REFINE]]
        self._twin = self.program(self.executor(TWIN), norms=True)

    def executor(self, backend=None, **settings):
        return self.experts.executor(backend or Hybrid(device="cpu", **settings), HOST)

    def program(self, executor, **options):
        run = jax.jit(functools.partial(run_layer, executor.backend, **options))
        return lambda actions=self.actions: jax.device_get(
            run(executor.params, self.chosen, actions, self.x)
        )

    def check(self, result, expected=None):
        expected = expected or self._twin(result.actions)
        assert (
            result.status in (None, DONE)
            and relative_error(result.mixed, expected.mixed) < TOLERANCE
        )
        if result.norms is not None:
            assert relative_error(result.norms, expected.norms) < TOLERANCE


case_of = functools.cache(Case)


SHARES = [
    {"device_memory": "0%"},
    {"device_memory": "25%"},
    {"device_memory": "100%"},
    {"device_memory": "25%", "long_prompt": 16},
    {"device_memory": "25%", "misses": "fetch"},
]


@pytest.mark.parametrize("settings", SHARES, ids=str)
def test_neurons_at_any_share(settings):
    case, generator = case_of("default"), np.random.default_rng(3)
    mask = generator.random((TOKENS, 3, 33)) < generator.choice([0, 0.3, 1], (TOKENS, 3, 1))
    result, expected = (
        case.program(case.executor(backend, **settings), neurons=mask)() for backend in (None, TWIN)
    )
    np.testing.assert_allclose(result.shares, mask.mean(axis=2) * (case.actions == REFINE), 1e-6)
    case.check(result, expected)


@pytest.mark.parametrize("norms", [False, True])
@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        *(("default", each) for each in SHARES),
        *(("by-expert", each) for each in SHARES[3:]),
        pytest.param("four-bit", SHARES[3], marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_split_experts_at_any_share(recipe, settings, norms):
    case = case_of(recipe)
    run = case.program(case.executor(**settings), norms=norms)
    for actions in (case.actions, np.full_like(case.actions, BASE)):
        result = run(actions)
        np.testing.assert_array_equal(result.actions, actions)
        case.check(result)


@pytest.mark.parametrize(
    ("baseline", "share", "norms"),
    [
        ("ktransformers", "0%", False),
        ("hybrimoe", "25%", False),
        ("apex-c", "25%", False),
        ("apex-c", "25%", True),
        ("apex-g", "25%", False),
    ],
)
def test_baselines(baseline, share, norms):
    case = case_of(Hybrid(baseline=baseline).recipe)
    executor = case.executor(baseline=baseline, device_memory=share)
    result = case.program(executor, norms=norms)()
    case.check(result)
    held = np.asarray(executor.params.pool.held.arrays()["slot"])[0][case.chosen] >= 0
    promoted = held & (case.actions == BASE) & baseline.startswith("apex")
    assert promoted.any() == baseline.startswith("apex")
    np.testing.assert_array_equal(result.actions, np.where(promoted, REFINE, case.actions))


_BIASED = [
    *(("default", each, gate) for each in SHARES for gate in ("early", "norms", "neurons")),
    *(
        (recipe, each, gate)
        for recipe in ("by-expert", "separate", "unsplit")
        for each in SHARES[1:]
        for gate in ("early", "norms")
    ),
]
_USUAL = [("default", SHARES[1], "early"), ("separate", SHARES[1], "norms")]


@pytest.mark.parametrize(
    ("recipe", "settings", "gate"),
    [
        pytest.param(*each, marks=[pytest.mark.exhaustive] * (each not in _USUAL))
        for each in _BIASED
    ],
    ids=str,
)
def test_biases_are_added_once(recipe, settings, gate):
    case = case_of(recipe, bias=True)
    mask = np.random.default_rng(3).random((TOKENS, 3, 33)) < 0.4
    options = {"neurons": mask} if gate == "neurons" else {"norms": gate == "norms"}
    result = case.program(case.executor(**settings), **options)()
    twin = case.program(case.executor(TWIN), **options)
    case.check(result, twin(result.actions))
    assert relative_error(result.mixed, case_of(recipe)._twin(result.actions).mixed) > 0.1


@pytest.mark.parametrize("norms", [False, True])
def test_separate_precisions_on_the_cpu_backend(norms):
    case = case_of("separate")
    case.check(case.program(case.executor(cpu_backend(HOST)), norms=norms)())


@pytest.mark.parametrize(
    ("settings", "norms", "exchanges"),
    [
        ({}, False, 1),
        ({}, True, 1),
        ({"device_memory": "25%"}, False, 1),
        ({"device_memory": "25%"}, True, 2),
        ({"baseline": "hybrimoe"}, False, 0),
        ({"baseline": "apex-g", "device_memory": "25%"}, False, 0),
        ({"long_prompt": 16}, False, 1),
        ({"long_prompt": 16, "recipe": "by-expert"}, False, 0),
        ({"long_prompt": 16, "device_memory": "25%"}, True, 1),
    ],
    ids=str,
)
def test_exchanges_in_a_layer(settings, norms, exchanges):
    case = case_of(settings.pop("recipe", None) or Hybrid(**settings).recipe)
    executor = case.executor(**settings)
    run = functools.partial(run_layer, executor.backend, norms=norms)
    program = str(jax.make_jaxpr(run)(executor.params, case.chosen, case.actions, case.x))
    assert program.count("moejax_submit") == program.count("moejax_wait") == exchanges


def test_the_device_works_while_the_host_has_a_job():
    """The host is held until the device's last product is done; any other order would stall."""
    case, seen = case_of("default"), []

    def witness(products):
        seen.append(outstanding_jobs())
        release_host()
        return products

    class Watched(Kernels):
        def multiply(self, tiling, *operands, **options):
            products = super().multiply(tiling, *operands, **options)
            is_down = tiling.rows == case.experts.architecture.width
            return io_callback(witness, products, products) if is_down else products

    executor = case.executor(deadline=30)
    executor.backend = executor.setup._replace(
        kernels=Watched("twin", executor.setup.kernels.blocks)
    ).backend
    with host_held():
        outcome = case.program(executor)()
    case.check(outcome)
    assert seen == [1]


@pytest.mark.parametrize("settings", [{}, {"long_prompt": 16}], ids=str)
def test_a_stalled_host_gives_a_status(settings):
    case = case_of("default")
    run = case.program(case.executor(device_memory="0%", deadline=0.2, **settings))
    with host_held():
        result = run()
    assert result.status == STALLED
    while (outcome := run()).status == STALLED:  # Until the host has caught up.
        pass
    case.check(outcome)
