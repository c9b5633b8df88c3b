"""An agent's turns find their earlier prompts in the cache. No model runs, so they can be long."""

import numpy as np
import pytest
from benchmarks.agent_turns import Agent, bookkeeper, converse

MODELS = [
    "qwen3.5-35b",
    "gemma-4-26b",
    pytest.param("gpt-oss-20b", marks=pytest.mark.exhaustive),
    pytest.param("deepseek-v4-flash", marks=pytest.mark.exhaustive),
]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("sequences", "agents", "others", "system"),
    [(1, 1, 0, 9000), (2, 1, 3, 1500), (16, 3, 12, 4000)],
    ids=["alone", "queued", "interleaved"],
)
def test_a_turn_reuses_what_the_template_keeps(model, sequences, agents, others, system):
    scheduler, generator = bookkeeper(model, sequences=sequences), np.random.default_rng(0)
    templates = ["drops reasoning", "rewrites calls", "keeps all"][:agents]
    turns = converse(scheduler, [Agent(each, system, generator) for each in templates], 9, others)
    assert any(turn.shared < turn.earlier for turn in turns)
    for earlier, shared, cached in turns:
        assert cached >= 0.95 * (earlier if shared >= 0.95 * earlier else shared)


def test_long_conversations_that_have_ended_give_way_to_a_short_one():
    scheduler, generator = bookkeeper("qwen3.5-35b", sequences=4), np.random.default_rng(0)
    for _ in range(3):
        converse(scheduler, [Agent("rewrites calls", 20000, generator)], 3, 0)
    turns = converse(scheduler, [Agent("drops all reasoning", 600, generator)], 6, 0)
    assert all(turn.cached >= 0.95 * turn.earlier for turn in turns)
