"""The shipped shapes, against the sizes that their makers publish."""

from importlib import resources

import pytest

from moejax.models.families import family_of
from moejax.store.shapes import find_config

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
    "qwen3.5-122b": (122, 0.004),
    "qwen3.5-35b": (35, 0.014),
    "qwen3.5-397b": (397, 0.002),
    "qwen3.8-flash-next": (125 + 51, 0.006),
}


def test_every_shipped_shape_has_its_published_number_of_weights():
    files = (resources.files("moejax.configs") / "models").iterdir()
    assert {file.name.removesuffix(".json") for file in files} == set(PUBLISHED)
    for name, (billions, tolerance) in PUBLISHED.items():
        config = find_config(name)
        parameters = family_of(config).architecture(config).parameters
        assert parameters / 1e9 == pytest.approx(billions, rel=tolerance), name
