"""The real model. `make test-granite` runs these."""

import pytest
import torch
import transformers

import moejax

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
pytestmark = [pytest.mark.granite, pytest.mark.usefixtures("optimized")]


def test_greedy_text_matches_transformers():
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    ids = theirs.generate(**prompt, max_new_tokens=24, do_sample=False)[0].tolist()
    del theirs
    length = prompt["input_ids"].shape[1]
    ours = moejax.load(GRANITE)
    assert ours.encode(messages).tolist() == ids[:length]
    assert ours.generate(messages, max_tokens=24) == tokenizer.decode(ids[length:])
