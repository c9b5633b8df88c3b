"""Expert parallelism on two devices of this process. test_processes.py has real processes."""

import json
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
import tiny_families
from by_layer import FLOAT32, INT8, assert_layers_agree
from hypothesis import given, settings
from hypothesis import strategies as st
from parallel_case import PROMPTS, restless

import moejax
from host_ffi.exchange import Link, marked_steps
from moejax.backends.hybrid.slots import empty_buffer
from moejax.resplit.codebooks import distinct_formats
from moejax.text.prompt_files import read_prompts
from moejax.vexpert.cost import CostModel
from moejax.vexpert.dispatch import count_choices, destinations, pack_slots

IDS = tiny.tokens(30)
TWIN = moejax.Hybrid(device="cpu", kernels="twin")  # Unlike `cpu`, it copies experts to its slots.
IMPACT = moejax.Impact(gains=np.ones((3, 7), np.float32), level=0.1)


class Largest(moejax.Gate):
    """Compares the norms of a token's experts, wherever those ran."""

    needs_norms = True

    def __call__(self, candidates):
        norms = candidates.activation_norms
        return jnp.where(
            norms == norms.max(1, keepdims=True),
            moejax.REFINE,
            moejax.BASE * (norms > norms.min(1, keepdims=True)),
        )


class Alternating(moejax.Gate):
    """Its mask needs every expert's activations, but has no near-ties."""

    needs_neurons = True

    def __call__(self, candidates):
        heard = jnp.abs(candidates.activations).max(axis=2).min(axis=1)[:, None, None] > 0
        return heard & ((jnp.arange(33)[None, None] + candidates.experts[..., None]) % 3 == 0)


@pytest.fixture(scope="module")
def hybrid(store):
    return moejax.load(store, TWIN)


def parallel(store, **options):
    loaded = moejax.load(store, mesh=moejax.distributed.init(), threads=1, **options)
    loaded.executor.placements.history = []
    return loaded


def assert_agree(divided, single, gate, steps=3):
    """Only the order of a sum differs. The placement may change from each step to the next."""
    for _ in range(steps):
        assert_layers_agree(
            divided, single, IDS, gate, FLOAT32 if single.backend == "cpu" else INT8
        )


def assert_loads_as_replayed(divided, policy, **options):
    counts, loads = map(np.stack, zip(*divided.executor.placements.history, strict=True))
    np.testing.assert_array_equal(loads, moejax.replay(counts, policy, devices=2, **options).tokens)


@pytest.mark.parametrize(
    ("options", "gate"),
    [
        ({"policy": "exact", "overlap": True}, IMPACT),
        pytest.param({"policy": "eplb:1"}, Largest(), marks=pytest.mark.exhaustive),
        pytest.param({"policy": "offload:1", "group": 3}, "skip:3", marks=pytest.mark.exhaustive),
        ({"policy": "vanilla", "slots": 0}, "all"),
        ({"policy": "waterfill", "overlap": True}, "neurons:1"),
        pytest.param({"policy": "vanilla"}, Alternating(), marks=pytest.mark.exhaustive),
    ],
    ids=["exact", "eplb", "offload", "vanilla", "neurons", "a mask"],
)
def test_policies_and_gates(store, model, options, gate):
    divided = parallel(store, **options)
    assert_agree(divided, model, gate, steps=4)
    assert_loads_as_replayed(divided, **{k: v for k, v in options.items() if k != "overlap"})


@pytest.mark.exhaustive
def test_dense_layers_between_the_layers_of_a_group(tmp_path):
    tiny_families.save(
        tmp_path / "source", "qwen3_moe", num_hidden_layers=6, mlp_only_layers=[0, 3, 4]
    )
    single = moejax.load(tmp_path / "source", TWIN)
    assert_agree(parallel(single.folder, backend=TWIN, policy=restless, group=3), single, "top:2")


@pytest.mark.exhaustive
def test_many_prompts_of_unequal_length_compile_nothing_new(store, model, compilations):
    divided, prompts = parallel(store), [*PROMPTS * 6, tiny.tokens(40).tolist()]
    options = {"gate": "top:2", "max_tokens": 5, "temperature": 0.7, "seed": 3}
    replies = divided.generate(prompts, **options)
    compiled = len(compilations)
    assert divided.generate(prompts, **options) == replies and len(compilations) == compiled
    assert replies[-4:] == model.generate(prompts[-4:], **options)
    assert_loads_as_replayed(divided, "waterfill")
    counts = np.stack([each for each, _ in divided.executor.placements.history])
    unbalanced = moejax.replay(counts, "vanilla", devices=2).balance
    assert divided.describe()["balance"] > unbalanced + 0.02


def test_a_users_loop(store, model):
    def decode(loaded):
        def body(carry, _):
            logits, cache, _ = loaded.step(params, *carry, "top:2")
            return (cache, logits.argmax(axis=-1)), logits.argmax(axis=-1)

        params = loaded.params
        return jax.lax.scan(body, (loaded.new_cache(3, 128), jnp.array([1, 2, 3])), length=4)[1]

    divided = parallel(store, policy="eplb:1")
    kept = divided.params
    assert_agree(divided, model, "top:2")
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(kept))
    np.testing.assert_array_equal(decode(divided), expected := decode(model))
    logits, _, _ = divided.step(kept, divided.new_cache(3, 128), jnp.array([1, 2, 3]), "top:2")
    np.testing.assert_array_equal(logits.argmax(axis=-1), expected[0])


def test_a_users_loop_can_replan(store, model):
    def decode(loaded):
        step = jax.jit(lambda *inputs: loaded.step(*inputs, "top:2"), donate_argnums=1)
        params, cache, tokens = loaded.params, loaded.new_cache(4, 128), [np.arange(4)]
        for _ in range(6):
            logits, cache, routing = step(params, cache, tokens[-1])
            tokens.append(np.asarray(logits).argmax(axis=-1))
            params = loaded.replan(routing)
        return tokens

    divided = parallel(store, policy=restless)
    np.testing.assert_array_equal(decode(divided), decode(model))
    assert_loads_as_replayed(divided, restless)
    assert (np.asarray(divided.params.pool.plan.slots) >= 0).any()


def test_a_step_is_seen_to_end_even_if_its_cache_is_dropped(store):
    divided = parallel(store, policy="vanilla")
    step = jax.jit(lambda *inputs: divided.step(*inputs, "all")[0])
    step(divided.params, divided.new_cache(), jnp.array([1])).block_until_ready()
    assert marked_steps() == 0


def test_a_late_plan_holds_nothing_up_and_serves_when_it_comes(store, model, monkeypatch):
    def stuck(state, counts, topology, cost):
        seen.append(state)
        assert state != 1 or free.wait(300)
        return restless(state, counts, topology, cost)

    free, seen = threading.Event(), []
    divided = parallel(store, policy=stuck)
    placements = divided.executor.placements
    assert_agree(divided, model, "top:2", steps=3)
    monkeypatch.setattr("moejax.engine.placements._PATIENCE", 0)
    old = placements.current
    with pytest.warns(UserWarning, match="keeping the old placement: the policy of process 0 is"):
        assert_agree(divided, model, "top:2", steps=3)
    assert placements.current is old and divided.describe()["steps_with_late_plan"] == 3
    free.set()
    placements._queue[-1].result()
    assert_agree(divided, model, "top:2", steps=1)
    assert placements.current is not old and seen[:3] == [None, 1, 2]


@pytest.mark.parametrize("gate", ["top:1", pytest.param("neurons:1", marks=pytest.mark.exhaustive)])
def test_refinement_counts_as_load(store, model, gate):
    def everywhere(state, counts, topology, cost):
        others = [np.flatnonzero(topology.home_of != device) for device in (0, 1)]
        slots = [np.pad(each, (0, 4 - len(each)), constant_values=-1) for each in others]
        return state, moejax.Placement(np.tile(slots, (topology.layers, 1, 1)), waterfill=True)

    def balance(refinement):
        cost = CostModel.load().model_copy(update={"refinement": refinement})
        divided = parallel(store, policy=everywhere, slots=4, cluster=cost)
        assert_agree(divided, model, gate)
        loads = divided.executor.placements.history[-1][1]
        return loads.sum(axis=1), loads.mean() / loads.max(axis=1).mean()

    routing, (loads, evenness) = model.routing(IDS, gate), balance(20)
    expected = routing.experts[0].size + 20 * routing.amounts.sum(axis=(1, 2))
    np.testing.assert_allclose(loads, expected, atol=1)
    assert evenness >= expected.min() / (expected.min() + 2 * 21)  # Within one refined choice.


def test_each_devices_buffer_is_made_on_it():
    layout = moejax.resplit.formats.Layout(16, 128, distinct_formats()["4"])
    with jax.transfer_guard_device_to_device("disallow_explicit"):
        assert empty_buffer(layout, 2, device := jax.devices()[1]).devices() == {device}


@pytest.mark.parametrize(
    ("gate", "exchanges"),
    [
        ("top:2", 2),
        (IMPACT, 2),
        (Largest(), 4),
        (moejax.Impact(lambda c: c.activation_norms.max(1), gains=IMPACT.gains), 4),
        ("neurons:1", 2),
        (moejax.Neurons(lambda c: c.activations.max(2)), 4),
    ],
    ids=["router", "impact", "largest", "impact modulated", "neurons", "neurons modulated"],
)
def test_all_to_alls_in_a_layer(store, gate, exchanges):
    divided = parallel(store, policy="exact")
    step = jax.make_jaxpr(lambda cache: divided.step(divided.params, cache, jnp.array([1]), gate))
    assert str(step(divided.new_cache())).count("all_to_all[") == exchanges


def assert_collectives_form_a_chain(jaxpr):
    """Returns whether it has any."""
    after, count = {}, 0  # The last collective that each value depends on.
    for step in jaxpr.eqns:
        latest = max((after.get(id(each), 0) for each in step.invars), default=0)
        inner = [getattr(each, "jaxpr", each) for each in step.params.values()]
        nested = [assert_collectives_form_a_chain(each) for each in inner if hasattr(each, "eqns")]
        if any(nested) or step.primitive.name.startswith(("all_", "psum", "pmax")):
            assert latest == count and (any(nested) or len(step.invars) == 1), step.primitive
            latest = count = count + 1
        after |= dict.fromkeys(map(id, step.outvars), latest)
    return count > 0


def test_each_collective_waits_for_the_one_before(store):
    divided = parallel(store, overlap=True)
    step = jax.make_jaxpr(lambda cache: divided.step(divided.params, cache, jnp.arange(4), IMPACT))
    assert assert_collectives_form_a_chain(step(divided.new_cache(4)).jaxpr)


@pytest.mark.parametrize(
    "policy",
    [
        restless,
        pytest.param("exact", marks=pytest.mark.exhaustive),
        pytest.param("eplb:1", marks=pytest.mark.exhaustive),
    ],
)
def test_the_host_computes_nothing_that_a_device_was_to_hold(store, hybrid, monkeypatch, policy):
    """So they agree by the slots' contents, and not by the fallback for a failed copy."""
    submit = Link.submit

    def refining_only(link, job, *arguments, **options):
        lost = jnp.where(job.lacks_base, jnp.nan, job.mixing)
        return submit(link, job._replace(mixing=lost), *arguments, **options)

    monkeypatch.setattr(Link, "submit", refining_only)
    assert_agree(parallel(store, backend=TWIN, policy=policy), hybrid, "top:2", steps=6)


def test_a_failed_copy_or_plan_gives_a_warning_and_the_right_result(store, hybrid, monkeypatch):
    def failing(state, counts, topology, cost):
        return restless(state, counts, topology, cost) if state is None else 1 / 0

    divided, start = parallel(store, backend=TWIN, policy=failing, group=1), Link.start_fetch

    def out_of_range(link, buffer, handle, first, matrices, x):
        return start(link, buffer, handle, first, jnp.where(matrices < 0, -1, 10**6), x)

    monkeypatch.setattr(Link, "start_fetch", out_of_range)
    with pytest.warns(UserWarning) as caught:
        assert_agree(divided, hybrid, "top:2", steps=4)
        divided.executor.placements.upcoming()
    messages = " ".join(str(each.message) for each in caught)
    assert "keeping the old placement: ZeroDivisionError" in messages
    assert "a copy to the slots of device" in messages


_route = jax.jit(destinations)


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.booleans())
def test_every_copy_gets_exactly_its_tokens(seed, skewed):
    generator = np.random.default_rng(seed)
    held = np.array([[0, 1, 4], [2, 3, 0], [4, -1, 0]])
    experts = np.argsort(generator.random((3, 6, 5)) * (not skewed), axis=-1)[..., :2]
    live = generator.random(experts.shape) < 0.8
    counts = np.stack([count_choices(*each, 5) for each in zip(experts, live, strict=True)])
    taken = np.zeros_like(held)
    for expert, total in enumerate(counts.sum(axis=0)):
        copies = np.sum(held == expert)
        taken[held == expert] = generator.multinomial(total, generator.dirichlet(np.ones(copies)))
    earlier = np.cumsum(counts, axis=0) - counts
    target = np.stack(
        [_route(*each, held, taken) for each in zip(experts, live, earlier, strict=True)]
    )
    assert ((target >= 0) == live).all()
    for (device, copy), expert in np.ndenumerate(held):
        assert np.sum((target == device) & (experts == expert)) == taken[device, copy]


def test_a_groups_slots_share_one_buffer_and_groups_take_turns():
    slots = jnp.array([[-1, -1], [3, 1], [2, -1], [-1, 0], [1, -1]])
    places, matrices = pack_slots(slots, jnp.arange(20).reshape(5, 4), group=2)
    assert places.tolist() == [[-1, -1], [0, 1], [2, -1], [-1, 3], [0, -1]]
    assert matrices.tolist() == [[7, 5], [10, 12], [17, -1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh": None, "policy": "exact"}, "policy needs a mesh"),
        ({"backend": "reference"}, "needs the cpu or the hybrid backend"),
        ({"backend": moejax.Hybrid(device_memory="50%")}, "only settings are"),
        ({"slots": -1}, "slots must be a whole number"),
    ],
    ids=str,
)
def test_bad_settings(store, options, message):
    with pytest.raises(moejax.InputError, match=message):
        moejax.load(store, **{"mesh": moejax.distributed.init()} | options)


def test_files_of_prompts(run, store, model, tmp_path):
    rows = [
        {"Prompt": "a"},
        "b",
        {"turns": ["c", "d"]},
        {"messages": [{"role": "user", "content": "e"}]},
    ]
    path = tmp_path / "prompts.JSONL"
    path.write_bytes(("\ufeff" + "\r\n\r\n".join(map(json.dumps, rows))).encode())
    assert read_prompts(path) == ["a", "b", "c", rows[3]["messages"]]
    replies = run("generate", store, "--prompts", path, "--max-tokens", 3, "--json")["replies"]
    assert [each["text"] for each in replies] == [model.generate(p, max_tokens=3) for p in "abce"]
    (plain := tmp_path / "prompts.txt").write_text("a \n\n b\n")
    assert read_prompts(plain) == ["a", "b"]
    for text, message in [("\n", "has 0 prompts"), ('"a"\n{"id": 1}', "line 2, has no prompt")]:
        path.write_text(text)
        with pytest.raises(moejax.InputError, match=message):
            read_prompts(path)
