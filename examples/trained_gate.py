"""Trains an NNX module as a gate, and compares it with the rule that it started from.

python examples/trained_gate.py STORE ORIGINAL TRAINING_TEXT OTHER_TEXT
"""

import argparse
from pathlib import Path

import jax.numpy as jnp
from flax import nnx

import moejax

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store")
parser.add_argument("original", help="The checkpoint that it was converted from.")
parser.add_argument("training_text", type=Path)
parser.add_argument("other_text", type=Path)
parser.add_argument("--budget", type=float, default=3, help="Experts to refine.")
parser.add_argument("--windows", type=int, default=16, help="To train on.")
parser.add_argument("--steps", type=int, default=300)
options = parser.parse_args()


class Probe(nnx.Module):
    """Scores an expert by its activation's size, and by what a probe makes of the token."""

    needs_norms = True

    def __init__(self, layers, width):
        self.weights = nnx.Param(jnp.zeros((layers, width)))
        self.biases = nnx.Param(jnp.zeros(layers))

    def __call__(self, candidates, level):
        x, layer = candidates.expert_input, candidates.layer
        token = jnp.mean(x * self.weights[layer][None], axis=1) + self.biases[layer]
        size = candidates.weights * candidates.activation_norms / candidates.stream_norm[:, None]
        return size * jnp.exp(token)[:, None] >= level  # Training goes through this comparison.


model, original = moejax.load(options.store), moejax.load(options.original)
text, other = (
    path.read_text(encoding="utf-8-sig") for path in (options.training_text, options.other_text)
)
probe = Probe(len(model.architecture.sparse_layers), model.architecture.width)
settings = {"windows": options.windows, "steps": options.steps}
gates = {
    "untrained": moejax.fit(model, probe, text, options.budget),
    "trained": moejax.train_gate(
        model, probe, text, options.budget, reference=original, **settings
    ),
}
for name, gate in gates.items():
    quality = moejax.evaluate(model, other, gate=gate, reference=original)
    print(f"{name}: KL {quality.kl:.4f}, with {quality.mean_refined:.2f} experts refined")
