"""`trace` and forced routing, against transformers and between backends."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest
import scipy
import tiny
import tiny_families
import torch
from tiny_families import CONFIGS

import moejax
from moejax import InputError

IDS = tiny.tokens(40)  # Two steps.
TAPS = ["stream", "router_logits", "expert_input", "expert_output", "experts"]
exhaustive = pytest.mark.exhaustive


def hooked(theirs):
    """What transformers' modules take and give, as the model runs."""
    seen = {name: [] for name in TAPS[:3]}

    def on_layer(_, __, output):
        seen["stream"].append((output[0] if isinstance(output, tuple) else output)[0])

    def on_router(_, __, outputs):
        scores = (each for each in outputs if each.is_floating_point())
        seen["router_logits"].append(max(scores, key=lambda each: each.shape[-1]))

    def on_experts(_, inputs, __):
        seen["expert_input"].append(inputs[0].reshape(len(IDS), -1).clone())

    hooks = {"DecoderLayer": on_layer, "Router": on_router, "Experts": on_experts}
    for module in theirs.modules():
        for ending, hook in hooks.items():
            if type(module).__name__.endswith(ending):
                module.register_forward_hook(hook)
    return seen


def other_experts(model, own, seed=0):
    """Random ones, except in hashed layers, which transformers cannot be made to leave."""
    layers, tokens, per_token = own.shape
    shape = layers, tokens, model.architecture.experts.count
    forced = np.random.default_rng(seed).random(shape).argsort()[..., :per_token]
    hashed = np.isin(model.architecture.sparse_layers, model.architecture.hashed_layers)
    return np.where(hashed[:, None, None], own, forced), hashed


def assert_as_in_transformers(model, theirs, family):
    own = model.trace(IDS, taps=TAPS)
    forced, hashed = other_experts(model, own["experts"])
    choices, top_k = list(forced[~hashed]), torch.topk

    def forcing(scores, k, *arguments, **options):
        if (scores.shape[-1], k) != (model.architecture.experts.count, forced.shape[2]):
            return top_k(scores, k, *arguments, **options)
        indices = torch.tensor(choices.pop(0)).reshape(*scores.shape[:-1], k)
        return torch.return_types.topk([scores.gather(-1, indices), indices])

    if family != "deepseek_v2":  # Transformers zeroes the weights outside the best groups.
        with mock.patch("torch.topk", forcing), mock.patch("torch.Tensor.topk", forcing):
            expected = tiny.logits_of(theirs, IDS)
        assert not choices
        np.testing.assert_allclose(model.logits(IDS, experts=forced), expected, atol=1e-3)
    seen = hooked(theirs)
    tiny.logits_of(theirs, IDS)
    if family == "gemma4":  # Its router returns probabilities.
        own["router_logits"] = scipy.special.softmax(own["router_logits"], axis=2)
    if family == "qwen4_exp":  # Its streams lie side by side.
        own["stream"] = own["stream"].reshape(*own["stream"].shape[:2], -1)
    for name, layers in seen.items():
        np.testing.assert_allclose(own[name], torch.stack(layers), 1e-3, 1e-3, strict=True)


def test_granite_against_transformers(original):
    assert_as_in_transformers(original, tiny.granite(), "granite")


@exhaustive
@pytest.mark.parametrize("family", CONFIGS)
def test_every_family_against_transformers(saved, family):
    assert_as_in_transformers(moejax.load(saved(family)), tiny_families.make(family), family)


def test_taps_and_a_models_own_routing_change_no_bit(model):
    traced = model.trace(IDS, "top:2", TAPS)
    assert traced.keys() == set(TAPS)
    np.testing.assert_array_equal(traced["experts"], model.routing(IDS, "top:2").experts)
    np.testing.assert_array_equal(
        model.logits(IDS, "top:2", experts=traced["experts"][..., ::-1]), model.logits(IDS, "top:2")
    )


@exhaustive
@pytest.mark.parametrize("family", ["deepseek_v4", "qwen3_moe"])
def test_backends_agree_under_forced_routing(saved, tmp_path, family):
    store = moejax.convert(saved(family), tmp_path / "store").folder
    twin = moejax.load(store, "reference")
    forced = np.roll(twin.routing(IDS, "all").experts, 1, axis=1)
    expected = twin.trace(IDS, "all", TAPS, experts=forced)
    for model in [
        moejax.load(store, "cpu"),
        moejax.load(store, moejax.Hybrid(device="cpu", device_memory="50%", devices=2)),
        moejax.load(store, mesh=moejax.distributed.init(), threads=1),
    ]:
        found = model.trace(IDS, "all", TAPS, experts=forced)
        np.testing.assert_array_equal(np.sort(found.pop("experts")), np.sort(forced))
        for name, array in found.items():
            difference, whole = (array - expected[name], expected[name])
            errors = np.linalg.norm(difference, axis=-1) / np.linalg.norm(whole, axis=-1)
            # Rounding to int8 costs 1.3% in each of up to eight halves. A misplaced row costs 100%.
            assert (np.median(errors, axis=1) < 8 * 0.013).all(), (model.backend, name)


def test_a_trace_holds_little_more_than_its_result(model):
    ids = tiny.tokens(1400)
    model.trace(ids[:512], "top:2", ["stream"])
    tracemalloc.start()
    try:
        size = model.trace(ids, "top:2", ["stream"])["stream"].nbytes
        assert tracemalloc.get_traced_memory()[1] < 1.5 * size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"taps": ["steam"]}, "unknown tap 'steam'; choose among stream, router_logits"),
        ({"taps": "gate_state"}, "the gate has no state"),
        ({"experts": np.zeros((3, 2, 4), int)}, r"\(3, 40, 4\), not int64 of shape \(3, 2, 4\)"),
        ({"experts": np.zeros((3, 40, 4))}, "whole numbers .*, not float64"),
        ({"experts": [[1], [2, 3]]}, "unequal lengths"),
        ({"experts": np.full((3, 40, 4), 7)}, "no expert 7: they run from 0 to 6"),
        ({"experts": np.full((3, 40, 4), -1)}, "no expert -1"),
    ],
)
def test_mistakes(model, options, message):
    with pytest.raises(InputError, match=message):
        model.trace(IDS, "top:2", **options)
