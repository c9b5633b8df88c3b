"""Each of the newer mechanisms through calibration, every gate and the server."""

import numpy as np
import openai
import pytest
import tiny

import moejax
from moejax.serving.server import running

pytestmark = pytest.mark.exhaustive
TEXT, OTHER = tiny.text(300), tiny.text(300)[::-1]


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4", "glm5_next", "qwen4_exp", "deepseek_v4"])
def test_calibrating_gating_and_serving(saved, tmp_path, family):
    tiny.add_tokenizer(source := tiny.copy(saved(family), tmp_path))
    (tmp_path / "text.txt").write_text(TEXT)
    store = moejax.convert(source, tmp_path / "store", calibration=tmp_path / "text.txt").folder
    moejax.calibrate(moejax.load(store), TEXT, windows=2)
    model, original = moejax.load(store), moejax.load(source)
    found = {
        gate: moejax.evaluate(model, OTHER, gate=gate, reference=original, windows=2)
        for gate in ("none", "all", "top:1", "impact:1", "umia:1", "neurons:1")
    }
    none, every, *gated = found.values()
    for each in gated:
        assert every.kl < each.kl < none.kl and each.mean_refined == pytest.approx(1, abs=0.4)
    ids = tiny.tokens(32)
    np.testing.assert_array_equal(model.logits(ids, "neurons:3"), model.logits(ids, "all"))

    expected = model.generate("Hi", max_tokens=8, temperature=0)
    with (
        running(model, name="tiny", sequences=2, cache_tokens=512, chunk=32) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client,
    ):
        asked = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 8}
        replies = [client.chat.completions.create(model="tiny", **asked) for _ in range(2)]
    assert [reply.choices[0].message.content for reply in replies] == [expected] * 2
    assert replies[1].usage.prompt_tokens_details.cached_tokens > 0
