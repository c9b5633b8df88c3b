"""Adds to the streams what a table has for the last few tokens."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, UInt32

from moejax.models.batch import Batch
from moejax.models.cache import Cache
from moejax.models.layer import Layer
from moejax.models.shapes import Fixed, StackShape, StateShape, vectors
from moejax.models.streams import Stream
from moejax.models.sums import sum_by_halves

MOST_ROWS = 2**31 - 1
_MOST_TAPS = 16
_LIFT = 32  # SiLU leaves a number alone from here on.


@dataclasses.dataclass(frozen=True)
class Ngrams:
    """Each n-gram that ends with a token, from n = 2 to `order`, is hashed to `heads` rows.

    Together the rows give a value, and a key for each stream, which says how much of the value that
    stream takes. A convolution of the result, with taps `order` tokens apart, is added too.
    """

    order: int
    heads: int
    rows: int
    columns: int
    taps: int
    streams: int
    width: int
    separator: int  # Ends a text. It stands for the tokens before it, or before the start.
    variant: str = ""

    @property
    def _lookups(self) -> int:
        return (self.order - 1) * self.heads

    @property
    def _span(self) -> int:
        return (self.taps - 1) * self.order + 1

    def stacks(self, width: int) -> dict[str, StackShape]:
        wide, found = self.streams * width, self._lookups * self.columns
        return {
            "ngram_table": StackShape("table", (self.rows,), self.columns),
            "ngram_multipliers": StackShape("integer", (), self.order, below=2**63),
            "ngram_moduli": StackShape("integer", (), self._lookups, below=self.rows + 1),
            "ngram_offsets": StackShape("integer", (), self._lookups, below=self.rows),
            "ngram_keys_and_value": StackShape("dense", (wide, width), found),
            **vectors(ngram_key_norm=wide, ngram_query_norm=wide, ngram_value_norm=wide),
            "ngram_taps": StackShape("float", (self.taps,), wide),
        }

    def states(self) -> dict[str, StateShape]:
        return {
            "ngram_ids": Fixed(1, (self.order - 1, self.order)),
            "ngram_values": Fixed(1, (self._span - 1, self.streams * self.width)),
        }

    def problem(self) -> str | None:
        if self._span > _MOST_TAPS:
            return f"ple_conv_kernel_size and ngram_size span more than {_MOST_TAPS} tokens"
        if self.rows > MOST_ROWS:
            return f"ngram_vocab_size_base gives a table of more than {MOST_ROWS} rows"
        return None

    def __call__(
        self, layer: Layer, stream: Stream, cache: Cache, batch: Batch
    ) -> tuple[Stream, Cache]:
        ids, cache = self._latest_ids(layer, cache, batch)
        rows = hashed(ids, *map(layer.small_weight, ("ngram_multipliers", "ngram_moduli")))
        rows = ((rows + layer.small_weight("ngram_offsets")[None]) % self.rows).astype(jnp.int32)
        found, status = layer.ops.look_up(layer.stack("ngram_table"), rows)

        tokens, wide = stream.shape
        products = layer.linear("ngram_keys_and_value", found.reshape(tokens, -1))
        keys, value = jnp.split(products, [wide], axis=1)
        keys, _ = layer.norm_streams("ngram_key_norm", keys)
        queries, _ = layer.norm_streams("ngram_query_norm", stream)
        match = sum_by_halves((keys * queries).reshape(tokens, self.streams, -1))
        match /= math.sqrt(self.width)
        match = jnp.sign(match) * jnp.sqrt(jnp.maximum(jnp.abs(match), 1e-6))
        values = (jax.nn.sigmoid(match) * value[:, None]).reshape(stream.shape)

        taps = jnp.zeros((self._span, wide)).at[:: self.order].set(layer.small_weight("ngram_taps"))
        normed, _ = layer.norm_streams("ngram_value_norm", values)
        spread, kept = layer.ops.convolve(layer.state(cache, "ngram_values"), batch, normed, taps)
        cache = layer.with_state(cache, "ngram_values", kept)
        return stream + values + spread, cache.with_status(status)

    def _latest_ids(
        self, layer: Layer, cache: Cache, batch: Batch
    ) -> tuple[Int[Array, "T order"], Cache]:
        """Newest first. A convolution remembers them: channel j has one tap, j tokens back."""
        lifted = jnp.repeat((batch.ids + _LIFT).astype(jnp.float32)[:, None], self.order, axis=1)
        taps = jnp.asarray(np.eye(self.order, dtype=np.float32)[::-1])
        lagged, kept = layer.ops.convolve(layer.state(cache, "ngram_ids"), batch, lifted, taps)
        earlier = jnp.round(lagged[:, 1:]).astype(jnp.int32) - _LIFT
        ended = jnp.cumsum((earlier < 0) | (earlier == self.separator), axis=1) > 0
        ids = jnp.concatenate([batch.ids[:, None], jnp.where(ended, self.separator, earlier)], 1)
        return ids, layer.with_state(cache, "ngram_ids", kept)


def hashed(
    ids: Int[Array, "T order"], multipliers: UInt32[Array, " 2*order"], moduli: UInt32[Array, " N"]
) -> UInt32[Array, "T N"]:
    """Each n-gram's hash, from the shortest on, modulo each of its equal share of the moduli."""
    hashes = _hashes(ids, multipliers)
    hashes = jnp.repeat(hashes, len(moduli) // hashes.shape[1], axis=1)
    return _remainder(hashes, jnp.maximum(moduli, 1)[None])


def _hashes(
    ids: Int[Array, "T order"], multipliers: UInt32[Array, " 2*order"]
) -> UInt32[Array, "T order-1 2"]:
    """Of each n-gram: the XOR of its ids times their multipliers, as a low and a high word."""
    ids, (low, high) = ids.astype(jnp.uint32), multipliers.reshape(-1, 2).T[:, None]
    a, b, c, d = ids >> 16, ids & 0xFFFF, low >> 16, low & 0xFFFF
    middle = (a * d & 0xFFFF) + (b * c & 0xFFFF) + (b * d >> 16)
    carried = a * c + (a * d >> 16) + (b * c >> 16) + (middle >> 16)
    products = jnp.stack([ids * low, ids * high + carried], axis=2).swapaxes(0, 1)
    ends = range(2, len(products) + 1)
    return jnp.stack([functools.reduce(jnp.bitwise_xor, products[:end]) for end in ends], axis=1)


def _remainder(words: UInt32[Array, "T N 2"], moduli: UInt32[Array, "1 N"]) -> UInt32[Array, "T N"]:
    """Bit by bit, because JAX's integers have only 32."""

    def take_bit(place: Array, rest: Array) -> Array:
        rest = 2 * rest + (words[..., 0] >> (31 - place).astype(jnp.uint32) & 1)
        return jnp.minimum(rest, rest - moduli)  # The difference wraps if it would be negative.

    return jax.lax.fori_loop(0, 32, take_bit, words[..., 1] % moduli, unroll=4)
