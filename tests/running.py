"""A model's logits at every position, by two routes."""

import jax
import jax.numpy as jnp
import numpy as np

from moejax import Batch


def token_by_token(model, ids, gate=None):
    def step(cache, token):
        logits, cache, _ = model.step(model.params, cache, token[None], model.gate(gate))
        return cache, logits[0]

    return np.asarray(jax.lax.scan(step, model.new_cache(1, len(ids)), jnp.array(ids))[1])


def prefilled(model, ids):
    step = jax.jit(model.step)
    return step(model.params, model.new_cache(1, len(ids)), Batch.prompt(jnp.array(ids)))[0]
