"""Small jobs for a backend's `Ops`, whose results `doctor` compares with the reference's."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from kernels_pallas.activations import values_of
from kernels_pallas.heads import HeadNorms
from moejax.models.backend import Ops
from moejax.models.batch import Batch
from moejax.models.cache import LayerState
from moejax.models.rotary import Rotary
from moejax.models.router import Router
from moejax.models.shapes import Fixed, Pages, StateShape

Step = Callable[[LayerState, Batch, np.ndarray], tuple[Any, Array]]  # Also given the tokens' rows.


def gaussian(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _last_step(ops: Ops, shape: StateShape, length: int, tokens: int, step: Step) -> Any:
    """The result for the last tokens of two sequences, which have `length` together."""
    entry, (position, sequence) = ops.entry(shape), divmod(jnp.arange(length), 2)
    array = jnp.zeros((2, shape.heads, 4, *entry.shape), entry.dtype)
    table = jnp.array([[2], [1]] if isinstance(shape, Fixed) else [[2, 0], [3, 1]])
    for own in np.split(np.arange(length), [length - tokens]):
        batch = Batch(sequence[own], sequence[own], position[own], sequence[own])
        result, array = step(LayerState(shape, array, table, 1), batch, own)
    return result


def _router(router: Router, tokens: int, ops: Ops) -> Array:
    """With the norm before it."""
    stack, bias = gaussian(2, 64, 1200) / 40, gaussian(2, 64) / 10
    x, _ = ops.normed_inputs(gaussian(2, 1200) / 4 + 1, 1, gaussian(200, 1200)[-tokens:], 1e-6)
    experts, weights, scale = ops.route(router, 8, stack, bias, 1, x)
    return jnp.sum(jax.nn.one_hot(experts, 64) * (weights * scale)[..., None], axis=1)


def _attention(shape: Pages, normed: bool, tokens: int, ops: Ops) -> Array:
    """Each head's values, and then its logarithm. Pages with a stride are read in part."""
    qkv = gaussian(460, (3 + shape.planes) * shape.heads, sum(shape.widths))
    norms = HeadNorms(tuple(gaussian(2, 2, 128) / 4 + 1), 1, 1e-6) if normed else None

    def step(state: LayerState, batch: Batch, own: np.ndarray) -> tuple[Array, Array]:
        rotary, chosen = Rotary(64 * (shape.stride == 1), 1e4)(batch.position), None
        if shape.stride > 1:
            chosen = (batch.position[:, None] + 1) // shape.stride - 1 - np.arange(0, 70, 2)[None]
        operands = qkv[own], rotary, qkv.shape[2] ** -0.5, chosen
        heads, logs, pages = ops.attend_normed(norms, state, batch, *operands)
        return jnp.concatenate([values_of(heads), logs[..., None] / 8], axis=2), pages

    return _last_step(ops, shape, len(qkv), tokens, step)


def _choice(tokens: int, ops: Ops) -> Array:
    """Of whole numbers, so that scores are exact. Each token's row marks its entries."""
    heads, weights = np.round(gaussian(460, 13, 128)), np.round(gaussian(460, 12))

    def step(state: LayerState, batch: Batch, own: np.ndarray) -> tuple[Array, Array]:
        return ops.choose(state, batch, heads[own, 0], heads[own, 1:], weights[own], 50)

    chosen = _last_step(ops, Pages(1, 1, (128,)), len(heads), tokens, step)
    return jax.nn.one_hot(chosen, 256).sum(axis=1)


def _recurrence(name: str, shape: Fixed, tokens: int, ops: Ops) -> Array:
    x, odds = gaussian(50, 512), 1 / (1 + np.exp(gaussian(50, 2, 128)))

    def step(state: LayerState, batch: Batch, own: np.ndarray) -> tuple[Array, Array]:
        if name == "convolve":
            return ops.convolve(state, batch, x[own], x[:4])
        if name == "pool":
            return ops.pool(state, batch, x[own], x[own, ::-1], 4, True)
        return ops.delta_rule(state, batch, x[own], odds[own], odds[own, :, 0])

    return _last_step(ops, shape, len(x), tokens, step)


def _stream_weights(tokens: int, ops: Ops) -> Array:
    return ops.stream_weights(2 * gaussian(tokens, 24), 20, 1e-6)


# Each takes the tokens of a step, and the operations. Latent attention has DeepSeek-V3's widths.
CASES: dict[str, Callable[[int, Ops], Array]] = {
    "the router": functools.partial(_router, Router(True, True, 2.5, 8, 4)),
    "routing by softplus": functools.partial(_router, Router(root_softplus=True)),
    "routing with biased logits": functools.partial(_router, Router(logit_bias=True)),
    "grouped attention": functools.partial(_attention, Pages(2, 2, (128,)), True),
    "windowed attention": functools.partial(_attention, Pages(2, 2, (256,), 90), False),
    "latent attention": functools.partial(_attention, Pages(1, 1, (512, 64)), False),
    "attention with wide heads": functools.partial(_attention, Pages(1, 2, (512,)), False),
    "sparse attention": functools.partial(_attention, Pages(1, 1, (512,), stride=4), False),
    "an indexer's choice": _choice,
    "convolution": functools.partial(_recurrence, "convolve", Fixed(1, (3, 512))),
    "pooling": functools.partial(_recurrence, "pool", Fixed(1, (3, 512))),
    "the delta rule": functools.partial(_recurrence, "delta_rule", Fixed(2, (128, 128))),
    "the weights of streams": _stream_weights,
}
