"""Chooses the next token."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from moejax.errors import InputError


@dataclasses.dataclass(frozen=True)
class Sampling:
    """Temperature 0 is greedy. Filters apply after it, in the order top-k, top-p, min-p."""

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0

    def __post_init__(self) -> None:
        for name, valid, wanted in [
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", 0 <= self.top_k < 2**31, "0 (no limit) or more"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("seed", 0 <= self.seed < 2**64, "from 0 to 2^64 - 1"),
        ]:
            if not valid:
                raise InputError(f"{name} must be {wanted}, not {getattr(self, name)}")

    def arrays(self) -> dict[str, np.ndarray]:
        """The settings as arguments of `sample`, so that changing one does not recompile."""
        floats = {name: getattr(self, name) for name in ("temperature", "top_p", "min_p")}
        return {name: np.array(value, np.float32) for name, value in floats.items()} | {
            "top_k": np.array(self.top_k, np.int32),
            "seed": np.array(divmod(self.seed, 2**32), np.uint32),
        }


def sample(
    logits: Float[Array, " V"], position: Int[Array, ""], settings: dict[str, Array]
) -> Int[Array, ""]:
    """The token for `position`. Its randomness depends on only the seed and that position."""

    def draw() -> Array:
        scores = (logits - logits.max()) / settings["temperature"]
        odds, top_k, top_p = jnp.exp(scores), settings["top_k"], settings["top_p"]
        odds = _trim(odds, top_k > 0, lambda kept: jnp.sum(kept > 0) >= top_k)
        wanted = top_p * odds.sum()
        odds = _trim(odds, top_p < 1, lambda kept: kept.sum() >= wanted)
        allowed = (odds > 0) & (odds >= settings["min_p"])
        key = jax.random.wrap_key_data(settings["seed"], impl="threefry2x32")
        key = jax.random.fold_in(key, position)
        return jax.random.categorical(key, jnp.where(allowed, scores, -jnp.inf)).astype(jnp.int32)

    greedy = settings["temperature"] < 1e-30
    return jax.lax.cond(greedy, lambda: jnp.argmax(logits).astype(jnp.int32), draw)


def _trim(odds: Array, active: Array, enough: Callable[[Array], Array]) -> Array:
    """Zeroes odds below the highest cut that leaves `enough`.

    Positive floats order as their bits do, so the cut is found bit by bit. On a CPU that is far
    faster than sorting a vocabulary.
    """
    bits = jax.lax.bitcast_convert_type(odds, jnp.int32)

    def raise_cut(index: Array, cut: Array) -> Array:
        higher = cut | jnp.int32(2**29) >> index.astype(jnp.int32)
        return jnp.where(enough(jnp.where(bits >= higher, odds, 0)), higher, cut)

    cut = jax.lax.fori_loop(0, jnp.where(active, 30, 0), raise_cut, jnp.int32(0))
    return jnp.where(bits >= cut, odds, 0)
