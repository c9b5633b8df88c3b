"""What travels between devices: in rounds, ragged, and in the GPU kernels' narrow types."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from by_layer import FLOAT32, assert_layers_agree
from parallel_case import restless

import moejax
from kernels_pallas.activations import carried, restored, round_plainly
from moejax.backends.parallel import trip, wire
from moejax.distributed.job import AXIS
from moejax.vexpert.cost import CostModel

IDS = tiny.tokens(30)


def on_mesh(store, *backend, **options):
    return moejax.load(store, *backend, mesh=moejax.distributed.init(), threads=1, **options)


def ragged_plainly(rows, output, starts, sent, targets, received, *, axis_name):
    """As JAX defines it, but it spoils everything if the sizes do not match."""
    me, places = jax.lax.axis_index(axis_name), jnp.arange(len(output))
    everyone = jax.lax.all_gather((rows, starts, sent, targets), axis_name)
    for own, start, size, target in zip(
        everyone[0], *(x[:, me] for x in everyone[1:]), strict=True
    ):
        lands = (places >= target) & (places < target + size)
        output = jnp.where(lands[:, None], own[places - target + start], output)
    return jnp.where((everyone[2][:, me] == received).all(), output, 2**31 - 1)


@pytest.mark.parametrize("how", ["rounds", "ragged", "whole"])
def test_no_token_is_lost(store, model, monkeypatch, how):
    if how == "rounds":
        monkeypatch.setattr(wire, "round_rows", lambda *_: 5)
    else:
        monkeypatch.setattr(jax.lax, "ragged_all_to_all", ragged_plainly)
        monkeypatch.setattr("moejax.backends.parallel.experts.Wire", lambda _: wire.Wire(how))
    divided = on_mesh(store, policy=restless, overlap=True)
    for _ in range(4):
        assert_layers_agree(divided, model, IDS, "neurons:1", FLOAT32)


def test_every_token_may_take_the_same_experts(store, model, monkeypatch):
    monkeypatch.setattr(wire, "round_rows", lambda *_: 5)
    divided, shape = on_mesh(store), model.routing(IDS).experts.shape
    experts = np.broadcast_to(np.arange(shape[2]), shape)
    expected = model.trace(IDS, "all", ["expert_output"], experts=experts)["expert_output"][0]
    for _ in range(3):
        found = divided.trace(IDS, "all", ["expert_output"], experts=experts)["expert_output"][0]
        errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
        np.testing.assert_array_less(errors, FLOAT32)


def test_codes_arrive_as_they_were():
    x = round_plainly(np.random.default_rng(0).standard_normal((3, 256), np.float32))
    arrived = restored(carried(x), 256)
    np.testing.assert_array_equal(arrived.factors, x.factors)
    for each in (arrived, round_plainly(arrived.values)):
        np.testing.assert_array_equal(each.codes, x.codes)


def sent_at_32_devices(tokens=256, width=7168, per_token=8, experts=256):
    """The bytes of one round out and back in the compiled program, and the rows that must go."""
    import re

    from moejax.models.backend import Choices, ExpertResult, ExpertTask

    chosen = np.argsort(np.random.default_rng(0).random((tokens, experts)))[:, :per_token]
    target = np.int32(chosen * 32 // experts)

    def layer(x):
        choices = Choices(None, 0, jnp.int32(chosen), jnp.ones(chosen.shape, jnp.int8))
        task = ExpertTask(choices, round_plainly(x), x[:, :per_token])
        own = trip.Trip(task, jnp.asarray(target), slice(None), wire.Wire("rounds"))
        return own.bring_back(ExpertResult(own.arrived.x.values, None, None)).mixed

    mesh = moejax.distributed.init()
    specs = {"in_specs": jax.P(AXIS), "out_specs": jax.P(AXIS), "check_vma": False}
    step = jax.jit(jax.shard_map(layer, mesh=mesh, **specs))
    text = step.lower(jax.ShapeDtypeStruct((32 * tokens, width), jnp.float32)).compile().as_text()
    results = "".join(re.findall(r"= (.*) all-to-all\(", text))
    words = sum(np.prod(json.loads(each)) for each in re.findall(r"u32(\[[\d,]+])", results))
    return 4 * int(words), sum(len(set(row)) for row in target.tolist())


def test_bytes_at_32_devices(record_property):
    script = "import test_wire; print(list(test_wire.sent_at_32_devices()))"
    settings = {
        "JAX_NUM_CPU_DEVICES": "32",
        "JAX_PLATFORMS": "cpu",
        "PYTHONPATH": ":".join(sys.path),
    }
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | settings)
    (sent, rows), cost = json.loads(printed), CostModel.load("bases")
    assert sent == 32 * wire.round_rows(256, 8, 32) * cost.token_bytes
    record_property("of the least", ratio := sent / (rows * 3 * 7168))
    assert 1 < ratio < 1.5
    # The cost model draws each choice apart, and leaves out a device's rows for itself.
    assert cost.exchange_bytes(256 * 8, 32) == pytest.approx(
        rows * cost.token_bytes * 31 / 32, 0.02
    )
