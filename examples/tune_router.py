"""Tunes a store's routers on a text, saves them into a copy of the store, and runs that on `cpu`.

python examples/tune_router.py STORE TEXT OUTPUT
"""

import argparse
from pathlib import Path

import numpy as np
import optax
from flax import nnx

import moejax

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store")
parser.add_argument("text", type=Path)
parser.add_argument("output", help="A new folder.")
parser.add_argument("--steps", type=int, default=16)
parser.add_argument("--tokens", type=int, default=128, help="In each step.")
parser.add_argument("--learning-rate", type=float, default=1e-5)
options = parser.parse_args()

model = moejax.load(options.store, "reference")  # The backend that has gradients.
text = options.text.read_text(encoding="utf-8-sig")
held_out, *windows = model.windows(text, 1 + options.steps, options.tokens)
if not windows:
    parser.error(f"the text needs at least {2 * options.tokens} tokens")
routers = nnx.All(nnx.Param, nnx.PathContains("router"))
optimizer = nnx.Optimizer(model.params, optax.adam(options.learning_rate), wrt=routers)


def surprise(logits, ids):
    return optax.softmax_cross_entropy_with_integer_labels(logits[:-1], ids[1:]).mean()


def loss(params, ids):
    logits, _, _ = model.step(params, model.new_cache(1, len(ids)), moejax.Batch.prompt(ids), "all")
    return surprise(logits, ids)


@nnx.jit
def train(params, optimizer, ids):
    optimizer.update(params, nnx.grad(loss, argnums=nnx.DiffState(0, routers))(params, ids))


for step in range(options.steps):
    train(model.params, optimizer, windows[step % len(windows)])

for name, folder in [("before", model.folder), ("after", model.save(options.output))]:
    on_cpu = moejax.load(folder, "cpu")
    trained, unseen = (surprise(on_cpu.logits(ids, "all"), ids) for ids in (windows[0], held_out))
    print(f"{name}: perplexity {np.exp(trained):.2f} trained on, {np.exp(unseen):.2f} held out")
