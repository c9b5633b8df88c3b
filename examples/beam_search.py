"""Beam search as one compiled loop: each step forks the cache to follow the likeliest beams.

python examples/beam_search.py STORE "Why is the sky blue?"
"""

import argparse
import functools

import jax
import jax.numpy as jnp

import moejax


@functools.partial(jax.jit, static_argnames=("model", "steps"), donate_argnames="cache")
def search(model, params, gate, cache, logits, stops, steps):
    """Every sequence of the cache has the prompt. Returns it, the beams, and their scores."""
    width, vocabulary = len(cache.lengths), logits.shape[-1]
    is_stop = jnp.zeros(vocabulary, bool).at[stops].set(True)

    def extend(carry, place):
        cache, logits, beams, scores = carry
        last = beams[:, place - 1, None]
        repeat = jnp.where(jnp.arange(vocabulary)[None] == last, 0, -jnp.inf)
        # A beam that has ended keeps its score, and repeats its stop token.
        gains = jnp.where(is_stop[last] & (place > 0), repeat, jax.nn.log_softmax(logits))
        scores, best = jax.lax.top_k((scores[:, None] + gains).ravel(), width)
        sources, tokens = jnp.divmod(best, vocabulary)
        logits, cache, _ = model.step(params, model.fork(cache, sources), tokens, gate)
        return (cache, logits, beams[sources].at[:, place].set(tokens), scores), None

    scores = jnp.full(width, -jnp.inf, jnp.float32).at[0].set(0)  # At first all beams are alike.
    start = cache, jnp.tile(logits, (width, 1)), jnp.zeros((width, steps), jnp.int32), scores
    (cache, _, beams, scores), _ = jax.lax.scan(extend, start, jnp.arange(steps))
    return cache, beams, scores


def beam_search(model, prompt, width, steps, gate=None):
    """The likeliest replies as token ids, best first, each with its log-probability."""
    ids, gate, stops = model.encode(prompt), model.gate(gate), sorted(model.stop_tokens)
    logits, cache = model.prefill(model.new_cache(1, len(ids) + steps, gate), [ids], gate)
    cache = model.fork(cache, [0] * width)
    cache, beams, scores = search(model, model.params, gate, cache, logits, jnp.int32(stops), steps)
    model.check(cache)
    replies = [[token for token in beam if token not in stops] for beam in beams.tolist()]
    return list(zip(replies, scores.tolist(), strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--width", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=32)
    parser.add_argument("--gate")
    options = parser.parse_args()
    model = moejax.load(options.store)
    settings = options.prompt, options.width, options.max_tokens, options.gate
    for reply, score in beam_search(model, *settings):
        print(f"{score:.3f} {model.tokenizer.decode(reply)!a}")
