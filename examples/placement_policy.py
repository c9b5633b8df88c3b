"""Divides the experts among processes, under a placement policy of one's own that has state.

moejax launch -n 2 examples/placement_policy.py STORE
"""

import argparse

import jax
import numpy as np

import moejax

PROMPTS = ["Why is the sky blue?", "Name three rivers.", "Count to ten.", "Write a haiku."]
seen = []  # Each step's tokens for each expert, to compare with no copies at the end.


def copy_the_busiest(heat, counts, topology, cost):
    """Copies to each device the expert of the others that has lately had the most tokens."""
    seen.append(counts)
    heat = counts if heat is None else 0.8 * heat + counts  # [layers, experts]
    at_home = topology.home_of[None, :] == np.arange(topology.devices)[:, None]
    busiest = np.where(at_home[None], -1, heat[:, None]).argmax(axis=2)  # [layers, devices]
    return heat, moejax.Placement(busiest[..., None], waterfill=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("store")
parser.add_argument("--max-tokens", type=int, default=32)
options = parser.parse_args()

mesh = moejax.distributed.init()
if mesh.size < 2:
    parser.error("start it with `moejax launch -n 2`")
model = moejax.load(options.store, mesh=mesh, policy=copy_the_busiest)
replies = model.generate(PROMPTS, gate="top:2", max_tokens=options.max_tokens, ignore_stop=True)
if jax.process_index() == 0:  # Every process makes the same calls, and gets all the results.
    plain = moejax.replay(np.stack(seen), "vanilla", devices=mesh.size).balance
    print(*map(ascii, replies), sep="\n")
    print(f"balance on {mesh.size} devices: {model.describe()['balance']:.3f}")
    print(f"balance without copies: {plain:.3f}")
