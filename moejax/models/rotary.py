"""Rotary position embeddings, with linear or YaRN scaling (Peng et al. 2023)."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Turns the first `width` values of a head: value i together with value i + width / 2."""

    width: int
    theta: float
    stretch: float = 1.0  # Divides the frequencies,
    ramp: tuple[float, float] | None = None  # or in YaRN fades in between these two of them.
    gain: float = 1.0
    still_pairs: int = 0  # The last so many do not turn.

    def frequencies(self) -> Float[np.ndarray, " half"]:
        pairs = np.arange(self.width // 2, dtype=np.float32)
        plain = 1 / np.float32(self.theta) ** (2 * pairs / self.width)
        plain[len(plain) - self.still_pairs :] = 0
        if self.ramp is None:
            return plain / self.stretch
        low, high = self.ramp
        share = np.clip((pairs - low) / (high - low or 0.001), 0, 1)
        return plain / self.stretch * share + plain * (1 - share)

    def problem(self) -> str | None:
        if self.width % 2 or not self.width:
            return f"the rotary part of a head must have an even, positive width, not {self.width}"
        return None

    def pair_with(self, turns: float, positions: int) -> float:
        """The number of the pair, a fraction, that makes so many turns in so many positions."""
        return self.width / 2 * math.log(positions / (2 * math.pi * turns), self.theta)

    def __call__(self, positions: Int[Array, " T"]) -> Float[Array, "T 2 half"]:
        """Cosines and sines."""
        angles = positions[:, None].astype(jnp.float32) * self.frequencies()[None]
        return jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1) * self.gain


def turn(heads: Float[Array, "T H d"], rotary: Float[Array, "T 2 half"]) -> Float[Array, "T H d"]:
    half = rotary.shape[2]
    low, high, rest = jnp.split(heads, [half, 2 * half], axis=-1)
    cosines, sines = rotary[:, :1], rotary[:, 1:]
    return jnp.concatenate([low * cosines - high * sines, high * cosines + low * sines, rest], -1)


def pairs_apart(heads: Float[Array, "T H d"], width: int) -> Float[Array, "T H d"]:
    """Reorders the first `width` values, whose pairs are neighbours, for `turn`."""
    return jnp.concatenate([heads[..., 0:width:2], heads[..., 1:width:2], heads[..., width:]], 2)


def turn_last_neighbours(
    heads: Float[Array, "T H d"], rotary: Float[Array, "T 2 half"]
) -> Float[Array, "T H d"]:
    """Turns the end of each head, whose pairs are neighbours, and keeps its order."""
    rest, pairs = jnp.split(heads, [heads.shape[2] - 2 * rotary.shape[2]], axis=2)
    turned = jnp.split(turn(pairs_apart(pairs, pairs.shape[2]), rotary), 2, axis=2)
    return jnp.concatenate([rest, jnp.stack(turned, axis=3).reshape(pairs.shape)], axis=2)
