"""What a step takes and returns: tokens, and their routing."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from moejax.umia.base import DECODE, PREFILL, REFINE

if TYPE_CHECKING:
    from moejax.models.cache import Cache

Index = Int[Array, ""] | int
CHUNKS = (32, 128, 512)  # Prompts run in steps of these sizes, so few programs are compiled.


def capacity_for(length: int, least: int = 1024) -> int:
    """A power of two, because each capacity is compiled for."""
    return max(least, 1 << (length - 1).bit_length())


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """T tokens of any sequences. Each sees its sequence's cache up to its own position."""

    ids: Int[Array, " T"]
    sequence: Int[Array, " T"]  # Negative marks padding, which changes nothing.
    position: Int[Array, " T"]
    phase: Int[Array, " T"]  # PREFILL or DECODE; only gates look at it.
    outputs: Int[Array, " N"] | None = None  # The tokens whose logits are wanted; default all.
    # Whether it is known that no device of a mesh has more than its equal share of the tokens.
    evenly_divided: bool = dataclasses.field(default=False, metadata={"static": True})
    # Whether it is known that no sequence has two of the tokens.
    one_each: bool = dataclasses.field(default=False, metadata={"static": True})
    seconds: Float[Array, " T"] | None = None  # For `Candidates`; by default 0.
    experts: Int[Array, "L T K"] | None = None  # To take in place of the routers' choices.
    taps: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})

    @classmethod
    def prompt(cls, ids: Int[Array, " T"]) -> "Batch":
        """The first tokens of sequence 0."""
        zeros = jnp.zeros(len(ids), jnp.int32)
        return cls(ids, zeros, jnp.arange(len(ids), dtype=jnp.int32), zeros + PREFILL)

    @classmethod
    def continuing(cls, cache: "Cache", ids: Int[Array, " S"]) -> "Batch":
        """One decode token for each sequence of a cache."""
        ids, lengths = jnp.asarray(ids, jnp.int32), cache.lengths
        if ids.shape != lengths.shape:
            raise ValueError(
                f"expected one token for each of the cache's {len(lengths)} sequences,"
                f" not an array of shape {ids.shape}"
            )
        sequences, phase = jnp.arange(len(ids), dtype=jnp.int32), jnp.full_like(ids, DECODE)
        return cls(ids, sequences, lengths, phase, evenly_divided=True, one_each=True)

    def take(self, rows: Int[Array, "*N"]) -> "Batch":
        """Some of the tokens. A row past the last gives padding."""
        fills = (self.ids, 0), (self.sequence, -1), (self.position, 0), (self.phase, 0)
        fields: list[Any] = [jnp.take(field, rows, fill_value=fill) for field, fill in fills]
        seconds = None if self.seconds is None else jnp.take(self.seconds, rows, fill_value=0)
        experts = None if self.experts is None else jnp.take(self.experts, rows, 1, mode="clip")
        taken = Batch(*fields)
        return dataclasses.replace(
            taken, one_each=self.one_each, seconds=seconds, experts=experts, taps=self.taps
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routing:
    """What the router and the gate chose, in the L layers that have experts."""

    experts: Int[Array, "L T K"]
    weights: Float[Array, "L T K"]  # Largest first, summing to 1.
    actions: Int[Array, "L T K"]
    stream_norm: Float[Array, "L T"]
    activation_norms: Float[Array, "L T K"] | None  # If the gate asked for them.
    scale: Float[Array, "L T"]
    shares: Float[Array, "L T K"] | None = None  # Of each expert's neurons, if it chose those.
    taps: dict[str, Float[Array, "layers T n"]] = dataclasses.field(default_factory=dict)

    @property
    def mixing(self) -> Float[Array, "L T K"]:
        """What the experts' outputs were multiplied by."""
        return self.weights * self.scale[..., None]

    @property
    def refined(self) -> Bool[Array, "L T K"]:
        """In whole or in part."""
        return self.actions == REFINE

    @property
    def amounts(self) -> Array:
        """How much of each expert was refined: `shares` or, under a gate of experts, `refined`."""
        return self.refined if self.shares is None else self.shares
