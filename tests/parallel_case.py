"""What the processes of a test job run: `python parallel_case.py MODE ARGUMENT...`."""

import os
import signal
import sys
import time
from pathlib import Path

import by_layer
import jax
import numpy as np

import moejax
from moejax.distributed import job
from moejax.engine import placements

PROMPTS = [[5, 9, 200, 17, 3, 44, 8, 100, 7], [77], list(range(30, 52))]


def restless(state, counts, topology, cost):
    """Other copies on every step: none, or a device's whole buffer in one layer of a group."""
    generator = np.random.default_rng(step := state or 0)
    slots = np.full((topology.layers, topology.devices, topology.buffer), -1)
    for first in range(0, topology.layers, topology.group):
        for device in range(topology.devices):
            layer = min(first + generator.integers(topology.group), topology.layers - 1)
            foreign = generator.permutation(np.flatnonzero(topology.home_of != device))
            count = generator.integers(topology.buffer + 1)
            slots[layer, device, :count] = foreign[:count]
    return step + 1, moejax.Placement(slots, waterfill=bool(step % 2))


def agree(mesh, store, output):
    placements._PATIENCE = 300
    if jax.process_index() == 1:  # If it needs converting, this is the process that does it.
        moejax.load(store, "cpu")
    job.gather(None)
    model = moejax.load(store, mesh=mesh, policy=restless)
    model.executor.placements.history = history = []
    single, ids = moejax.load(store, "cpu"), np.array(PROMPTS[2])
    with by_layer.watching():  # The first device has the first sequence.
        logits = model.logits(ids, gate="top:2")
    if jax.process_index() == 0:
        errors, _ = by_layer.errors_of_watched(single, ids, "top:2")
        np.testing.assert_array_less(errors, by_layer.FLOAT32)
    replies = model.generate(PROMPTS, gate="top:2", max_tokens=8, ignore_stop=True)
    counts, loads = map(np.stack, zip(*history, strict=True))
    sampling = {"temperature": 2, "seed": -1, "logit_bias": dict.fromkeys(range(100), 100)}
    drawn = model.generate([1], gate="top:2", max_tokens=8, presence_penalty=1, **sampling)
    assert max(drawn) < 100 and job.gather(drawn) == [drawn] * jax.process_count()
    nodes = model.describe()["nodes"]
    np.savez(
        f"{output}/{jax.process_index()}.npz",
        replies=replies,
        logits=logits,
        counts=counts,
        loads=loads,
        nodes=nodes,
    )


def fail(mesh, how, folder):
    Path(folder, str(os.getpid())).touch()
    job.gather(None)
    if jax.process_index() == 1:
        if how == "sleep":
            time.sleep(600)
        os.kill(os.getpid(), signal.SIGSTOP)
    job.gather(None)


def own_loop(mesh, store):
    """One process's policy hangs, and later the process itself does."""

    def stuck(state, counts, topology, cost):
        time.sleep(600 * (state == 1 and jax.process_index()))
        return restless(state, counts, topology, cost)

    model = moejax.load(store, mesh=mesh, policy=stuck)
    step = jax.jit(lambda *inputs: model.step(*inputs, "top:2"), donate_argnums=1)
    params, cache, ids = model.params, model.new_cache(2, 128), np.arange(2)
    for _ in range(6):
        _, cache, routing = step(params, cache, ids)
        params = model.replan(routing)
    checksums = job.gather(model.executor.placements.current.checksum)
    assert len(set(checksums)) == 1 and model.describe()["steps_with_late_plan"]
    print("replanned")
    job.current().watchdog._timeout = 2
    time.sleep(600 * jax.process_index())
    jax.block_until_ready(step(params, cache, ids))


def one_step(mesh, store):
    moejax.load(store, mesh=mesh).logits([1], gate="all")


def count(mesh):
    line = f"{jax.process_index()} of {mesh.size}: {job.gather_number(7 * jax.process_index())}\n"
    print(line, end="")  # In one write, which the other process's cannot split.


def differ(mesh, store):
    try:
        moejax.load(store, mesh=mesh).logits([jax.process_index()])
    except moejax.InputError as error:
        print(error)
    moejax.load(store, mesh=mesh, slots=1 + jax.process_index())


if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", True)
    globals()[sys.argv[1]](moejax.distributed.init(), *sys.argv[2:])
