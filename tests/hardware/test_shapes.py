"""The shipped shapes, against the sizes that their makers publish; settings, and changing them."""

from importlib import resources

import pytest

from moejax import InputError
from moejax.models.families import family_of
from moejax.store.shapes import find_config, with_changes, with_moe_layers

# Billions of weights. A figure is rounded, and may count a vision tower or a layer for drafts.
PUBLISHED = {
    "deepseek-v3": (671, 0.002),
    "deepseek-v3.2": (671, 0.002),
    "deepseek-v4-flash": (284, 0.002),
    "deepseek-v4-pro": (1600, 0.03),
    "gemma-4-26b": (25.2, 0.002),
    "glm-4.7-flash": (30, 0.01),
    "glm-5": (744, 0.001),
    "glm-5.2": (744, 0.001),
    "glm-5.3-flash": (320, 0.03),
    "gpt-oss-120b": (116.83, 0.0001),
    "gpt-oss-20b": (20.91, 0.0003),
    "kimi-k2": (1026, 0.001),
    "kimi-k2.5": (1026, 0.001),
    "minimax-m2": (229, 0.002),
    "qwen3-235b": (235, 0.002),
    "qwen3-30b": (30.5, 0.002),
    "qwen3.5-122b": (122, 0.004),
    "qwen3.5-35b": (35, 0.014),
    "qwen3.5-397b": (397, 0.002),
    "qwen3.8-flash-next": (125 + 51, 0.006),
}


def architecture_of(config):
    return family_of(config).architecture(config)


def test_every_shipped_shape_has_its_published_number_of_weights():
    files = (resources.files("moejax.configs") / "models").iterdir()
    assert {file.name.removesuffix(".json") for file in files} == set(PUBLISHED)
    for name, (billions, tolerance) in PUBLISHED.items():
        parameters = architecture_of(find_config(name)).parameters
        assert parameters / 1e9 == pytest.approx(billions, rel=tolerance), name


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma-4-26b", "enable_moe_block", False),
        ("gpt-oss-20b", "is_causal", False),
        ("qwen3.5-35b", "per_layer_config", {"3": {"head_dim": 128}}),
        ("minimax-m2", "layernorm_mlp_beta", 2.0),
        ("glm-5.3-flash", "mhc", False),
        ("glm-5.3-flash", "mla_use_nope", False),
        ("glm-5.3-flash", "linear_attn_config", {"full_attn_layers": [2]}),
        ("glm-5.3-flash", "linear_attn_config", {"use_full_rank_gate": True}),
        ("deepseek-v4-flash", "rope_interleave", False),
        ("deepseek-v4-flash", "first_k_dense_replace", 1),
        ("deepseek-v4-flash", "compress_rope_parameters", {"rope_theta": 1e4}),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(name, key, value):
    with pytest.raises(InputError, match=key):
        architecture_of(with_changes(find_config(name), {key: value}))


def test_a_change_reaches_a_setting_under_any_of_its_names():
    for key in ("top_k_experts", "num_experts_per_tok", "text_config.top_k_experts"):
        changed = with_changes(find_config("gemma-4-26b"), {key: 3})
        assert architecture_of(changed).experts.per_token == 3
    changed = with_changes(find_config("glm-5"), {"num_experts": 16, "tie_word_embeddings": True})
    assert architecture_of(changed).experts.count == 16 and architecture_of(changed).tied_head
    inner = {"num_heads": 64, "full_attn_layers": list(range(3, 45, 4))}
    published = with_changes(find_config("glm-5.3-flash"), {"linear_attn_config": inner})
    for key in ("linear_num_heads", "linear_attn_config.num_heads"):
        cut = with_moe_layers(with_changes(published, {key: 8}), 1)
        assert [mixer.value_heads for mixer in architecture_of(cut).mixers[:3]] == [8] * 3
    assert inner["num_heads"] == 64
    for key in ("linear_attn_config.heads", "hidden_size.inner", "vision_config.depth"):
        with pytest.raises(InputError, match="is not a key"):
            with_changes(published, {key: 1})
