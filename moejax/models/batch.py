"""What a step takes and returns: tokens, the cache of their sequences, and their routing."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from moejax.umia.base import DECODE, PREFILL, REFINE

PAGE = 128


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """Keys and values of S sequences, in pages of `PAGE` positions."""

    pages: Array  # [layers, kv_heads, pages, planes, ...]; the backend chooses the rest.
    page_table: Int[Array, "S P"]
    lengths: Int[Array, " S"]
    status: Int[Array, ""]  # Not zero once a job on the host has failed; `Model.check` says why.
    staging: Any = None  # What a backend carries from layer to layer, within a step.

    @classmethod
    def around(cls, pages: Array, sequences: int) -> "Cache":
        """Empty sequences that share out the pages equally."""
        table = np.arange(pages.shape[2], dtype=np.int32).reshape(sequences, -1)
        return cls(pages, *jax.device_put((table, np.zeros(sequences, np.int32), np.int32(0))))

    @property
    def capacity(self) -> int:
        """Positions that each sequence can hold."""
        return self.page_table.shape[1] * PAGE

    def page_of(self, batch: "Batch") -> tuple[Int[Array, " T"], Bool[Array, " T"]]:
        """Each token's page, and whether it fits. Padding and misfits get one past the last."""
        fits = (batch.position >= 0) & (batch.position < self.capacity)
        fits &= batch.sequence < len(self.page_table)
        page = self.page_table[batch.sequence, batch.position // PAGE]
        return jnp.where((batch.sequence >= 0) & fits, page, self.pages.shape[2]), fits


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """T tokens of any sequences. Each sees its sequence's cache up to its own position."""

    ids: Int[Array, " T"]
    sequence: Int[Array, " T"]  # Negative marks padding, which changes nothing.
    position: Int[Array, " T"]
    phase: Int[Array, " T"]  # PREFILL or DECODE; only gates look at it.
    outputs: Int[Array, " N"] | None = None  # The tokens whose logits are wanted; default all.
    # Whether it is known to have one token for each sequence, which bounds a device's share of it.
    one_each: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def prompt(cls, ids: Int[Array, " T"]) -> "Batch":
        """The first tokens of sequence 0."""
        zeros = jnp.zeros(len(ids), jnp.int32)
        return cls(ids, zeros, jnp.arange(len(ids), dtype=jnp.int32), zeros + PREFILL)

    @classmethod
    def continuing(cls, cache: Cache, ids: Int[Array, " S"]) -> "Batch":
        """One decode token for each sequence of the cache."""
        ids = jnp.asarray(ids, jnp.int32)
        if ids.shape != cache.lengths.shape:
            raise ValueError(
                f"expected one token for each of the cache's {len(cache.lengths)} sequences,"
                f" not an array of shape {ids.shape}"
            )
        sequences = jnp.arange(len(ids), dtype=jnp.int32)
        return cls(ids, sequences, cache.lengths, jnp.full_like(ids, DECODE), one_each=True)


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

    @property
    def mixing(self) -> Float[Array, "L T K"]:
        """What the experts' outputs were multiplied by."""
        return self.weights * self.scale[..., None]

    @property
    def refined(self) -> Bool[Array, "L T K"]:
        return self.actions == REFINE
