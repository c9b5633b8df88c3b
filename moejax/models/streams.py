"""Residual streams: how each half of a layer reads its input from them, and writes its update.

Several streams lie side by side in one array. Each begins as a copy of the token's embedding.
"""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from kernels_pallas.activations import Inputs
from moejax.models.layer import Layer
from moejax.models.shapes import StackShape, vectors
from moejax.models.sums import sum_in_turn

Half = Literal["attention", "feed_forward"]
Stream = Float[Array, "T streams*D"]
Update = Float[Array, "T D"]


class Reading(NamedTuple):
    x: Inputs  # [T, D]
    norm: Float[Array, " T"]  # That the input had before it was normalised.
    write: Callable[[Update], Stream]


class Streams(Protocol):
    """A frozen dataclass of sizes and constants."""

    @property
    def count(self) -> int: ...

    def stacks(self, half: Half, width: int) -> dict[str, StackShape]: ...

    def final_stacks(self, width: int) -> dict[str, StackShape]: ...

    def read(self, layer: Layer, half: Half, stream: Stream) -> Reading: ...

    def final(self, outside: Layer, stream: Stream) -> Float[Array, "T D"]:
        """The output head's input."""


@dataclasses.dataclass(frozen=True)
class Single:
    """One stream, to which updates are added.

    In a `sandwich` each update is normed first, and a layer ends by scaling the stream.
    """

    sandwich: bool = False

    count = 1

    def stacks(self, half: Half, width: int) -> dict[str, StackShape]:
        return {
            **vectors(**{f"{half}_norm": width}),
            **vectors(self.sandwich, **{f"{half}_update_norm": width}),
            **vectors(self.sandwich and half == "feed_forward", stream_gain=1),
        }

    def final_stacks(self, width: int) -> dict[str, StackShape]:
        return vectors(final_norm=width)

    def read(self, layer: Layer, half: Half, stream: Stream) -> Reading:
        def write(update: Update) -> Stream:
            if not self.sandwich:
                return stream + update * layer.architecture.residual_multiplier
            total = stream + layer.norm(f"{half}_update_norm", update)
            return total if half == "attention" else total * layer.small_weight("stream_gain")[None]

        return Reading(*layer.normed_inputs(f"{half}_norm", stream), write)

    def final(self, outside: Layer, stream: Stream) -> Float[Array, "T D"]:
        return outside.norm("final_norm", stream)


@dataclasses.dataclass(frozen=True)
class HyperConnections:
    """Each token has weights of its own for reading, writing and mixing: see `stream_weights`."""

    count: int
    rounds: int
    epsilon: float
    weighted_end: bool  # Whether the head reads as a layer does, or else takes the streams' mean.

    def stacks(self, half: Half, width: int) -> dict[str, StackShape]:
        weights = self._stacks(half, self.count * (self.count + 2), 3, width)
        return weights | vectors(**{f"{half}_norm": width})

    def final_stacks(self, width: int) -> dict[str, StackShape]:
        weights = self._stacks("final", self.count, 1, width) if self.weighted_end else {}
        return weights | vectors(final_norm=width)

    def read(self, layer: Layer, half: Half, stream: Stream) -> Reading:
        count, streams = self.count, stream.reshape(len(stream), self.count, -1)
        logits = self._logits(layer, half, stream, [count, count, count**2])
        weights = layer.ops.stream_weights(logits, self.rounds, self.epsilon)
        reading, writing, mixing = jnp.split(weights[..., None], [count, 2 * count], axis=1)

        def write(update: Update) -> Stream:
            mixed = sum_in_turn(mixing.reshape(-1, count, count, 1) * streams[:, :, None], 1)[:, 0]
            return (mixed + writing * update[:, None]).reshape(stream.shape)

        x = sum_in_turn(reading * streams, 1)[:, 0]
        return Reading(*layer.normed_inputs(f"{half}_norm", x), write)

    def final(self, outside: Layer, stream: Stream) -> Float[Array, "T D"]:
        streams = stream.reshape(len(stream), self.count, -1)
        if not self.weighted_end:
            return outside.norm("final_norm", sum_in_turn(streams, 1)[:, 0] / self.count)
        weights = jax.nn.sigmoid(self._logits(outside, "final", stream, [self.count]))
        x = sum_in_turn((weights[..., None] + self.epsilon) * streams, 1)[:, 0]
        return outside.norm("final_norm", x)

    def _stacks(self, name: str, rows: int, parts: int, width: int) -> dict[str, StackShape]:
        return {
            f"{name}_streams": StackShape("float", (rows,), self.count * width),
            **vectors(**{f"{name}_streams_scale": parts, f"{name}_streams_bias": rows}),
        }

    def _logits(self, layer: Layer, name: str, stream: Stream, parts: list[int]) -> Array:
        products = layer.linear(f"{name}_streams", layer.bare_norm(stream)[0])
        scales = layer.small_weight(f"{name}_streams_scale")
        scales = jnp.concatenate([jnp.full(size, scales[n]) for n, size in enumerate(parts)])
        return layer.biased(f"{name}_streams_bias", products * scales[None])


@dataclasses.dataclass(frozen=True)
class GatedStreams:
    """The input is the mean of the normed streams, under a gate of low rank on each channel.

    Each stream takes the update with a weight of its own. Streams do not mix.
    """

    count: int
    rank: int

    def stacks(self, half: Half, width: int) -> dict[str, StackShape]:
        writing = StackShape("float", (self.count,), self.count * width)
        return self._stacks(half, width) | {f"{half}_streams": writing}

    def final_stacks(self, width: int) -> dict[str, StackShape]:
        return self._stacks("final", width)

    def read(self, layer: Layer, half: Half, stream: Stream) -> Reading:
        x, normed, norms = self._gated(layer, half, stream)
        writing = 2 * jax.nn.sigmoid(layer.linear(f"{half}_streams", normed) / self.count)

        def write(update: Update) -> Stream:
            return stream + (writing[..., None] * update[:, None]).reshape(stream.shape)

        return Reading(x, sum_in_turn(norms, 1)[:, 0] / self.count, write)

    def final(self, outside: Layer, stream: Stream) -> Float[Array, "T D"]:
        return self._gated(outside, "final", stream)[0]

    def _stacks(self, name: str, width: int) -> dict[str, StackShape]:
        return {
            **vectors(**{f"{name}_norm": self.count * width}),
            f"{name}_gate_down": StackShape("dense", (self.rank,), self.count * width),
            f"{name}_gate_up": StackShape("dense", (self.count * width,), self.rank),
        }

    def _gated(self, layer: Layer, name: str, stream: Stream) -> tuple[Array, Stream, Array]:
        normed, norms = layer.norm_streams(f"{name}_norm", stream)
        hidden = jax.nn.silu(layer.linear(f"{name}_gate_down", normed) / self.count)
        gated = jax.nn.sigmoid(layer.linear(f"{name}_gate_up", hidden)) * normed
        x = sum_in_turn(gated.reshape(len(stream), self.count, -1), 1)[:, 0] / self.count
        return x, normed, norms
