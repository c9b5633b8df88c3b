"""Every family against transformers, on a prompt that needs each of its mechanisms."""

import functools
import math
import re

import numpy as np
import pytest
import tiny
import tiny_families
import torch
from running import prefilled, token_by_token
from tiny_families import CONFIGS

import moejax

TOLERANCE = 1e-3
# Longer than a page, and than every window, block and budget. Texts end in it, once twice in a row.
IDS = tiny.tokens(140)
IDS[[30, 70, 71]] = tiny.END


def setting(**values):
    """Changes these attributes of every module that has them."""

    def change(model):
        owners = [(m, name) for m in model.modules() for name in values if hasattr(m, name)]
        assert owners
        for module, name in owners:
            setattr(module, name, values[name])

    return change


def filling(pattern, value):
    def change(model):
        found = [each for name, each in model.state_dict().items() if re.search(pattern, name)]
        assert found
        for weights in found:
            weights.fill_(value)

    return change


def replacing(pattern, make):
    def change(model):
        names = [name for name, _ in model.named_modules() if re.search(pattern, name)]
        assert names
        for name in names:
            model.set_submodule(name, make())

    return change


def configured(**changes):
    return changes


_ALL_TOKENS, _NO_WINDOW = setting(index_topk=400), configured(sliding_window=400)
_STREAMS = {
    "weights of streams": filling(r"_hc\.fn", 0),
    "normalised mixing": setting(hc_sinkhorn_iters=1),
}
_DELTA = {"decay": filling("A_log", -30), "convolution": filling(r"attn\.conv1d", 0.25)}
SWITCHES = {
    "minimax_m2": {
        "partial rotary": configured(rotary_dim=20),
        "router's bias": filling("e_score", 0),
    },
    "gpt_oss": {
        "sinks": filling("sinks", -1e4),
        "window": _NO_WINDOW,
        "clamp": setting(limit=math.inf),
        "slope": setting(alpha=1.0),
        "router's bias": filling("router.bias", 0),
        "bias of gate and up": filling("gate_up_proj_bias", 0),
        "bias of down": filling("down_proj_bias", 0),
    },
    "qwen3_5_moe": _DELTA,
    "gemma4": {
        "window": _NO_WINDOW,
        "capped logits": configured(final_logit_softcapping=None),
        "norm of values": replacing("v_norm$", torch.nn.Identity),
        "norms of updates": replacing(r"post_\w+_layernorm$", torch.nn.Identity),
        "norms of branches": replacing(r"post_feedforward_layernorm_\d$", torch.nn.Identity),
        "router's gains": filling("router.scale", 1),
        "experts' factors": filling("per_expert_scale", 1),
        "stream's gain": filling("layer_scalar", 1),
        "still pairs": configured(
            rope_parameters={
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
                "full_attention": {"rope_type": "default", "rope_theta": 1e6},
            }
        ),
    },
    "deepseek_v32": {"indexer": _ALL_TOKENS, "bias of keys": filling("k_norm.bias", 0)},
    "glm_moe_dsa": {
        "indexer": _ALL_TOKENS,
        "the latest choice": filling(r"1\.self_attn.indexer.weights_proj", 1),
    },
    "glm5_next": {
        **_STREAMS,
        **_DELTA,
        "decay by channel": filling("f_b_proj", 0),
        "floor of decay": setting(safe_gate_lower_bound=None),
        "indexer": _ALL_TOKENS,
        "open block": setting(index_kpool_always_select_tail=False),
        "pooling": filling("index_kpool_compress_gate", 0),
        "places in a block": filling("index_kpool_compress_ape", 0),
        "clamp": setting(swiglu_limit=math.inf),
    },
    "qwen4_exp": {
        "indexer": setting(token_budget=400),
        "sigmoid gates": configured(output_gate_type="silu"),
        "gate on streams": filling("input_mix_weight_up", 0),
        "weights of streams": filling("block_inject_weight", 0),
        "table": filling("ngram_embedding", 0),
        "ends of texts": setting(eos_token_id=tiny.END + 1),
        "high bits of hashes": lambda model: [
            each.remainder_(2**31) for n, each in model.state_dict().items() if "multipliers" in n
        ],
        "convolution of values": filling(r"ple\.conv1d", 0),
    },
    "deepseek_v4": {
        **_STREAMS,
        "last weights of streams": filling("hc_head.hc_fn", 0),
        "window": _NO_WINDOW,
        "sinks": filling("sinks", -1e4),
        "indexer": _ALL_TOKENS,
        "pooling": filling(r"compressor\.gate_proj", 0),
        "entries without an indexer": filling(r"2\.self_attn.compressor.kv_norm", 0),
        "places in a block": filling(r"compressor\.position_bias", 0),
        "norm of queries": replacing("q_b_norm$", torch.nn.Identity),
        "hashed routing": filling("tid2eid", 0),
        "score": configured(scoring_func="sigmoid"),
        "clamp": setting(limit=math.inf),
        "stretched rotary": configured(rope_parameters=None),
    },
}


@pytest.fixture(scope="module")
def ours(saved):
    return functools.cache(lambda family: token_by_token(moejax.load(saved(family)), IDS))


@pytest.mark.parametrize("family", CONFIGS)
def test_decoding_matches_transformers(ours, family):
    expected = tiny.logits_of(tiny_families.make(family), IDS)
    np.testing.assert_allclose(ours(family), expected, rtol=0, atol=TOLERANCE)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", CONFIGS)
def test_prefill_matches_transformers(saved, family):
    expected = tiny.logits_of(tiny_families.make(family), IDS)
    found = prefilled(moejax.load(saved(family)), IDS)
    np.testing.assert_allclose(found, expected, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize(
    ("family", "mechanism"), [(family, name) for family in SWITCHES for name in SWITCHES[family]]
)
def test_the_comparison_fails_with_a_mechanism_switched_off(ours, family, mechanism):
    """It is switched off in transformers, where that needs no compiling."""
    switch = SWITCHES[family][mechanism]
    theirs = tiny_families.make(family, **switch if isinstance(switch, dict) else {})
    if callable(switch):
        switch(theirs)
    assert np.abs(ours(family) - tiny.logits_of(theirs, IDS)).max() > 10 * TOLERANCE
