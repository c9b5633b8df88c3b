"""A gate with state, which holds each sequence to a budget, beside one with a fixed level.

python examples/stateful_gate.py STORE
"""

import argparse

import jax.numpy as jnp

import moejax

PROMPTS = ["Why is the sky blue?", "Write quicksort in C.", "Écris un poème sur la mer."]


class Budgeted(moejax.Gate):
    """Raises the level of `Neurons` after a token that refined too much, or else lowers it."""

    neurons: moejax.Neurons
    budget: float
    needs_neurons = True

    def init(self, candidates):
        return {"level": self.neurons.level, "spent": 0.0}

    def update(self, candidates, state):
        mask = self.neurons.replace(level=state["level"])(candidates)
        spent = candidates.count(mask).sum() / mask.shape[2]
        level = state["level"] * jnp.exp(0.1 * (spent / self.budget - 1))
        # `state` is this layer's, from the token before. `state_below` is this token's.
        return mask, {"level": level, "spent": candidates.state_below["spent"] + spent}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store")
parser.add_argument("--budget", type=float, default=1.0, help="Experts' worth of neurons.")
parser.add_argument("--tokens", type=int, default=64)
options = parser.parse_args()

model = moejax.load(options.store)
fixed = model.gate(f"neurons:{options.budget}")
budgeted = Budgeted(fixed, options.budget)
for name, gate in [("fixed", fixed), ("budgeted", budgeted)]:
    replies = dict(model.complete(PROMPTS, gate=gate, max_tokens=options.tokens, ignore_stop=True))
    print(name, "refines", *(f"{replies[n].refined.mean():.3f}" for n in sorted(replies)))

state = model.trace(model.encode(PROMPTS[0]), budgeted, taps=["gate_state"])["gate_state"]
print(f"The prompt's last token spent {state['spent'][-1, -1]:.1f} in {len(state['spent'])} layers")
