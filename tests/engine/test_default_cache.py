"""The default cache holds an agent's prompt where there is room, and costs little until then."""

import math
from pathlib import Path

import pytest
from benchmarks.agent_turns import shipped

import moejax
from moejax.backends.hybrid.memory import plan_memory
from moejax.engine.caches import host_cache_tokens
from moejax.resplit.recipe import load_recipe
from moejax.store.manifest import stored_layouts


def test_a_host_with_less_memory_has_a_smaller_cache(model):
    token = sum(each.nbytes for each in model.new_cache(1, 128).arrays.values()) / 128
    memories = [math.inf, 65536 * token * 2, 0]
    ample, some, none = (
        host_cache_tokens(model.params, model.executor.backend.ops, each) for each in memories
    )
    assert 65536 == ample > some > none == 16384


def test_a_new_cache_on_cpu_is_zeros_that_take_no_memory(model):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    assert not any(each.any() for each in model.new_cache(3, 200).arrays.values())
    before = resident()
    arrays = model.new_cache(1, 2**20).arrays
    assert resident() - before < sum(each.nbytes for each in arrays.values()) / 4


@pytest.mark.parametrize(
    ("name", "gigabytes", "tokens"),
    [("qwen3.5-35b", 24, 65536), ("qwen3-235b", 32, 49152), ("qwen3-235b", 12, 12288)],
)
def test_a_device_takes_a_longer_cache_if_it_displaces_few_experts(name, gigabytes, tokens):
    architecture = shipped(name)
    layouts = stored_layouts(architecture, load_recipe("default"))
    default, least = (
        plan_memory(architecture, layouts, moejax.Hybrid(cache_tokens=each), gigabytes * 1e9)
        for each in (None, 8192)
    )
    assert (default.served_tokens, least.served_tokens) == (tokens, 8192)
    assert default.spare_bytes >= 0 and default.share >= least.share - 0.15
