"""Chooses the next token."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from moejax.engine.steering import PENALTIES, Steering, steered
from moejax.errors import InputError

RANDOM = -1  # As a seed.
_FEW = 64  # Up to so many of the likeliest tokens lie in as many of the best blocks.
_COLDEST = 1e-30  # A lower temperature is greedy.


@dataclasses.dataclass(frozen=True)
class Sampling:
    """They apply in the order bias, repetition, frequency and presence, temperature, and then the
    filters top-k, top-p and min-p. A temperature or a top-p of 0 is greedy.
    """

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    presence_penalty: float = 0.0  # Taken from the logit of a token that is in the reply,
    frequency_penalty: float = 0.0  # and this once for each time that it is there.
    # Divides the logit of a token in the prompt or the reply, or multiplies it if it is negative.
    repetition_penalty: float = 1.0
    # Added to logits. Its keys are token ids, as numbers or, as in JSON, as text.
    logit_bias: Mapping[Any, float] | None = dataclasses.field(default=None, hash=False)

    def __post_init__(self) -> None:
        for name, valid, wanted in [
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", 0 <= self.top_k < 2**31, "0 (no limit) or more"),
            ("top_p", 0 <= self.top_p <= 1, "from 0 to 1"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("seed", RANDOM <= self.seed < 2**64, "from 0 to 2^64 - 1, or -1 for a random one"),
            ("presence_penalty", -2 <= self.presence_penalty <= 2, "from -2 to 2"),
            ("frequency_penalty", -2 <= self.frequency_penalty <= 2, "from -2 to 2"),
            ("repetition_penalty", 0.01 <= self.repetition_penalty <= 100, "from 0.01 to 100"),
        ]:
            if not valid:
                raise InputError(f"{name} must be {wanted}, not {getattr(self, name)}")
        object.__setattr__(self, "logit_bias", _checked_bias(self.logit_bias))

    def check(self, vocabulary: int) -> None:
        """Raises if a model with so many tokens lacks one that has a bias."""
        if (token := max(self.logit_bias or [0])) >= vocabulary:
            raise InputError(
                f"logit_bias has the token id {token}, outside the vocabulary, which runs from 0"
                f" to {vocabulary - 1}"
            )

    def arrays(self) -> dict[str, np.ndarray]:
        """The settings as arguments of `sample`, so that changing one does not recompile."""
        assert self.seed != RANDOM
        floats = {name: getattr(self, name) for name in ("top_p", "min_p", *PENALTIES)}
        floats["temperature"] = self.temperature if self.top_p else 0
        return {name: np.array(value, np.float32) for name, value in floats.items()} | {
            "top_k": np.array(self.top_k, np.int32),
            "seed": np.array(divmod(self.seed, 2**32), np.uint32),
            "steers": np.array(False),  # Whether its row of `Steering` is to be read.
        }


def _checked_bias(bias: Any) -> dict[int, float] | None:
    if not isinstance(bias, Mapping | None):
        raise InputError("logit_bias must map token ids to numbers")
    for token, amount in (bias or {}).items():
        if not re.fullmatch("[0-9]{1,10}", str(token)):
            raise InputError(f"the keys of logit_bias must be token ids, not {token!r:.40}")
        if not (isinstance(amount, int | float | np.number) and -100 <= amount <= 100):
            raise InputError(f"logit_bias must be from -100 to 100, not {amount!r:.40}")
    return {int(token): float(amount) for token, amount in bias.items()} if bias else None


def stacked(settings: Sequence[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """The `arrays` of several, for `sample_rows`."""
    return {name: np.array([each[name] for each in settings]) for name in settings[0]}


def sample(
    logits: Float[Array, " V"], position: Int[Array, ""], settings: dict[str, Array]
) -> Int[Array, ""]:
    """The token for `position`. Its randomness depends on only the seed and that position.

    Nothing is sorted. A token is drawn, and kept if the filters allow it; if they do not, they
    allow none that is as unlikely, and the next draw is among the rest. Few draws are needed.
    """
    # Outside the branch: fused with the subtraction, XLA's CPU backend takes ten times as long.
    largest = logits.max()

    def draw() -> Array:
        odds = jnp.exp((logits - largest) / settings["temperature"])
        top_k, top_p = settings["top_k"], settings["top_p"]
        odds = _likeliest(odds, top_k, active=(top_k > 0) & (top_p < 1))  # Top-p needs their mass.
        wanted = jnp.where(top_p < 1, top_p * odds.sum(), jnp.inf)
        key = jax.random.wrap_key_data(settings["seed"], impl="threefry2x32")

        def attempt(state: tuple[Array, ...]) -> tuple[Array, ...]:
            key, rejected, _, _ = state
            key = jax.random.fold_in(key, position)
            token = _pick(key, jnp.where((odds > rejected) & (odds >= settings["min_p"]), odds, 0))
            above = odds > odds[token]
            count, mass = above.sum(), jnp.where(above, odds, 0).sum()
            allowed = (count == 0) | (mass < wanted) & ((top_k == 0) | (count < top_k))
            return key, odds[token], token, allowed

        start: tuple[Array, ...] = (key, jnp.float32(0), jnp.int32(0), jnp.bool(False))
        return jax.lax.while_loop(lambda state: ~state[3], attempt, start)[2]

    greedy = settings["temperature"] < _COLDEST
    return jax.lax.cond(greedy, lambda: _first_highest(logits), draw)


@jax.jit
def sample_rows(
    logits: Float[Array, "N V"],
    positions: Int[Array, " N"],
    settings: dict[str, Array],
    steering: Steering,
) -> Int[Array, " N"]:
    """Each row has settings of its own. One whose logits are not finite gives -1."""

    def of_row(row: Array) -> Array:
        own = {name: each[row] for name, each in settings.items()}
        adjusted = jax.lax.cond(
            own["steers"],
            lambda: steered(logits[row], own, Steering(*(each[row] for each in steering))),
            lambda: logits[row],
        )
        return sample(adjusted, positions[row], own)

    tokens = jax.lax.map(of_row, jnp.arange(len(logits)))
    return jnp.where(jnp.isfinite(logits.sum(axis=1)), tokens, -1)


def sample_at_once(
    least_kept: Callable[[Array, Array, Array], Array],
    logits: Float[Array, "N V"],
    positions: Int[Array, " N"],
    settings: dict[str, Array],
    steering: Steering,
) -> Int[Array, " N"]:
    """`sample_rows` for a GPU, which waits for the host at each branch and loop of a program.

    It has neither. `least_kept` is the kernel that finds where top-k and top-p cut.
    """
    are_finite = jnp.isfinite(logits).all(axis=1)
    logits = jax.vmap(steered)(logits, settings, steering)
    greedy = settings["temperature"] < _COLDEST
    temperature = jnp.where(greedy, 1, settings["temperature"])[:, None]
    odds = jnp.exp((logits - logits.max(axis=1, keepdims=True)) / temperature)
    limits = jnp.where(greedy, 0, settings["top_k"]), jnp.where(greedy, 1, settings["top_p"])
    least = jnp.maximum(least_kept(odds, *limits), settings["min_p"])[:, None]
    keys = jax.random.wrap_key_data(settings["seed"], impl="threefry2x32")
    keys = jax.vmap(jax.random.fold_in)(keys, positions)
    drawn = jax.vmap(_pick)(keys, jnp.where(odds >= least, odds, 0))
    tokens = jnp.where(greedy, jnp.argmax(logits, axis=1).astype(jnp.int32), drawn)
    return jnp.where(are_finite, tokens, -1)


def _first_highest(logits: Float[Array, " V"]) -> Int[Array, ""]:
    """`argmax`, which XLA's CPU backend does not vectorise as it does `max`."""
    size = 1 << len(logits).bit_length() // 2
    blocks = jnp.pad(logits, (0, -len(logits) % size), constant_values=-jnp.inf).reshape(-1, size)
    block = jnp.argmax(blocks.max(axis=1))
    return (block * size + jnp.argmax(blocks[block])).astype(jnp.int32)


def _pick(key: Array, odds: Float[Array, " V"]) -> Int[Array, ""]:
    """Draws a block and then a token of it, which takes far less noise than one for each token."""
    size = 1 << len(odds).bit_length() // 2
    blocks = jnp.pad(odds, (0, -len(odds) % size)).reshape(-1, size)
    noise = jax.random.gumbel(key, (size + len(blocks),), jnp.float32)
    block = jnp.argmax(jnp.log(blocks.sum(axis=1)) + noise[size:])
    return (block * size + jnp.argmax(jnp.log(blocks[block]) + noise[:size])).astype(jnp.int32)


def _likeliest(odds: Array, count: Array, *, active: Array) -> Array:
    """Zeroes all but `count` odds. Positive floats order as their bits do, which gives the cut."""

    def cut_among(some: Array) -> Array:
        bits = jax.lax.bitcast_convert_type(some, jnp.int32)

        def raise_cut(index: Array, cut: Array) -> Array:
            higher = cut | jnp.int32(2**29) >> index.astype(jnp.int32)
            return jnp.where(jnp.sum(bits >= higher) >= count, higher, cut)

        cut = jax.lax.fori_loop(0, 30, raise_cut, jnp.int32(0))
        return jax.lax.bitcast_convert_type(cut, jnp.float32)

    def cut_in_best_blocks() -> Array:
        blocks = jnp.pad(odds, (0, -len(odds) % _FEW)).reshape(-1, _FEW)
        _, best = jax.lax.top_k(blocks.max(axis=1), min(_FEW, len(blocks)))
        return cut_among(blocks[jax.lax.optimization_barrier(best)].ravel())

    ways = lambda: jnp.float32(0), cut_in_best_blocks, lambda: cut_among(odds)
    cut = jax.lax.switch(jnp.where(active, 1 + (count > _FEW), 0), ways)
    return jnp.where(odds >= cut, odds, 0)
