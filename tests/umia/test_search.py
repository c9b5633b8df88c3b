import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moejax import InputError
from moejax.umia.latency import load_hardware
from moejax.umia.search import Limits, Prompt, Setting, frontier_search, level_grid

LATENCY = load_hardware("paper").latency
ALPHAS = np.linspace(1.025, 1.5, 20)


def prompts_of(seed, variety=0.1):
    generator = np.random.default_rng(seed)
    return [
        Prompt(*(np.sort(generator.lognormal(centre, 0.5, size)) for size in (800, 200)), 8)
        for centre in generator.normal(-2, variety, 6)
    ]


def loss_of(prompts, carry_over):
    """KL falls with r; `carry_over` is how much a coarse prefill harms the decode after it."""
    whole = Prompt.pooled(prompts)

    def losses(setting):
        prefill, decode = np.exp(-0.5 * np.array(whole.refined(setting)))
        return prefill, decode + carry_over * prefill

    return losses


def exhaustive(prompts, losses, limits, levels, alphas):
    whole = Prompt.pooled(prompts)
    feasible = [
        setting
        for setting in itertools.starmap(Setting, itertools.product(levels, alphas))
        if LATENCY.prefill(whole.refined(setting)[0]) <= limits.prefill
        and LATENCY.decode(whole.refined(setting)[1]) <= limits.decode
    ]
    return min(np.dot(losses(setting), (1.5, 1)) for setting in feasible)


def test_the_estimator_is_equation_2():
    assert [LATENCY.prefill(r) for r in (0, 1, 2, 6)] == pytest.approx([0.7, 0.85, 1, 3])
    assert [LATENCY.decode(r) for r in (0, 2, 6)] == pytest.approx([0.76, 1, 2.6])


@given(seed=st.integers(0, 999), prefill=st.floats(1.5, 4), decode=st.floats(0.8, 4))
def test_early_stopping_is_within_one_grid_step_of_an_exhaustive_search(seed, prefill, decode):
    prompts, limits = prompts_of(seed), Limits(LATENCY.prefill(prefill), LATENCY.decode(decode))
    losses, levels = loss_of(prompts, 0.5), level_grid(prompts, 60)
    found = frontier_search(prompts, losses, LATENCY, limits, levels, ALPHAS)
    refined = Prompt.pooled(prompts).refined(found)
    assert refined[0] <= prefill + 1e-9 and refined[1] <= decode + 1e-9
    best = exhaustive(prompts, losses, limits, levels, ALPHAS)
    assert best <= np.dot(losses(found), (1.5, 1)) <= best * 1.02


@pytest.mark.parametrize("seed", range(4))
def test_early_stopping_equals_an_exhaustive_search_under_equal_limits(seed):
    prompts, limits = prompts_of(seed), Limits(1.0, 1.0)
    losses, levels = loss_of(prompts, 0.5), level_grid(prompts, 60)
    found = frontier_search(prompts, losses, LATENCY, limits, levels, ALPHAS)
    assert np.dot(losses(found), (1.5, 1)) == exhaustive(prompts, losses, limits, levels, ALPHAS)


def test_early_stopping_misses_when_a_coarse_alpha_overshoots():
    """A slightly higher Θ meets the decode limit with α near 1, but is never looked at."""
    scores = prompts_of(0)[0].prefill
    prompts, limits, alphas = [Prompt(scores, scores, 8)], Limits(1.0, 0.97), [1.01, 1.5]
    losses, levels = loss_of(prompts, 0), level_grid(prompts, 200)
    found = frontier_search(prompts, losses, LATENCY, limits, levels, alphas)
    best = exhaustive(prompts, losses, limits, levels, alphas)
    assert np.dot(losses(found), (1.5, 1)) > 1.05 * best


def test_the_tightest_limits_refine_nothing_and_tighter_ones_say_what_would_work():
    prompts = prompts_of(0)
    search = lambda *limits: frontier_search(  # noqa: E731
        prompts, loss_of(prompts, 0), LATENCY, Limits(*limits), level_grid(prompts)
    )
    assert Prompt.pooled(prompts).refined(search(0.7, 0.76)) == (0, 0)
    with pytest.raises(InputError, match=r"decode latency of 0\.5.*0\.76"):
        search(1, 0.5)
