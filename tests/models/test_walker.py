import jax
import jax.numpy as jnp
from hypothesis import given
from hypothesis import strategies as st

from moejax.models.walker import walk

patterns = st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=4), st.integers(1, 3))


@given(st.lists(patterns, min_size=1, max_size=3), st.none() | st.tuples(*[st.integers(0, 20)] * 2))
def test_every_layer_in_the_span_is_visited_once_in_order(parts, only):
    kinds, visited = [kind for period, repeats in parts for kind in period * repeats], []
    with jax.disable_jit():
        walk(kinds, lambda kind, place, _: visited.append((int(place), kind)), None, only)
    assert visited == list(enumerate(kinds))[slice(*only or [None])]


def test_a_period_is_traced_once():
    traced = []
    walk("ddd" + "lllf" * 12, lambda kind, _, x: traced.append(kind) or x, jnp.float32(0))
    assert traced == ["d", "l", "f"]
