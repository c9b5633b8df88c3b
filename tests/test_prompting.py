"""A prompt's options, as the Python API takes them."""

import json

import pytest
import tiny

import moejax
from moejax.errors import ContextError, OptionError
from moejax.prompting import Options

TEMPLATE = (
    "{{ style }}{{ reasoning_effort }}{{ '[quick]' if enable_thinking is false }}"
    "{% for tool in tools or [] %}<tool_call>{{ tool.function.name }}{% endfor %}" + tiny.TEMPLATE
)
HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
JSON = {"type": "json_schema", "json_schema": {"schema": {"type": "object", **SCHEMA}}}


def switch(on: bool):
    """Works the light.

    Args:
        on: Whether it is to shine.
    """


@pytest.fixture(scope="module")
def chatty(model, tmp_path_factory):
    folder = tiny.copy(model.folder, tmp_path_factory.mktemp("chatty"))
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    return moejax.Model(folder, model.identity, model.executor, lambda _: model.neuron_levels)


def prepare(model, prompt=HI, context=None, max_tokens=8, **options):
    asked = Options.of(max_tokens, **options)
    return model.prompter.prepare([prompt], model.gate(), asked, context)[0].request


def test_a_tool_loop_runs_on_a_python_function(chatty):
    forced = {"tools": [switch], "tool_choice": "switch", "max_tokens": 300}
    message = chatty.generate(HI, **forced)
    reply = chatty.stream(HI, **forced)
    [call] = [piece.tool_call for piece in reply.pieces() if piece.tool_call]
    assert call.name == "switch" and call.arguments in ({"on": True}, {"on": False})
    assert reply.message == message and reply.finish_reason == "tool_calls"
    result = {"role": "tool", "tool_call_id": call.id, "content": "Done."}
    prompt = prepare(chatty, [*HI, message, result], tools=[switch]).prompt.tolist()
    assert f"{json.dumps(call.arguments)}}}\n</tool_call>" in chatty.tokenizer.decode(prompt)


def test_each_of_a_list_follows_the_schema(chatty):
    replies = chatty.generate(["a", HI], response_format=JSON, temperature=1, max_tokens=300)
    replies.append(chatty.generate("a", chat=False, response_format=JSON, max_tokens=300))
    assert all(json.loads(each) in ({"n": 1}, {"n": 2}) for each in replies)


def test_without_a_seed_each_of_a_list_has_its_own(chatty):
    options = {"temperature": 1, "max_tokens": 8, "ignore_stop": True}
    first, second = chatty.generate([[1], [1]], **options)
    assert first != second
    assert [first, second] == [chatty.generate([1], seed=seed, **options) for seed in (0, 1)]
    assert chatty.generate([[1], [1]], seed=0, **options) == [first, first]


@pytest.mark.parametrize(
    ("options", "start"),
    [
        ({"chat_template_kwargs": {"style": "terse"}, "reasoning_effort": "low"}, "terselow<|"),
        ({"reasoning_effort": "none"}, "[quick]<|"),
        ({"tools": [switch]}, "<tool_call>switch<|"),
        ({"tools": [switch], "tool_choice": "none"}, "<|"),
    ],
)
def test_options_reach_the_template(chatty, options, start):
    prompt = prepare(chatty, **options).prompt.tolist()
    assert chatty.tokenizer.decode(prompt, special=True).startswith(start)


def test_a_final_message_is_left_open(chatty):
    chat = [*HI, {"role": "assistant", "content": "Well,"}]
    prompt = prepare(chatty, chat, continue_final_message=True).prompt.tolist()
    assert chatty.tokenizer.decode(prompt, special=True).endswith("<|role|>assistant\nWell,")


def test_a_reply_is_cut_to_the_context_and_a_prompt_is_refused_by_it(chatty):
    assert prepare(chatty, [1] * 60, context=64, max_tokens=32000).max_tokens == 4
    for prompt in ([1] * 64, [1] * 65, "a" * 65, [{"role": "user", "content": "a" * 8_000_000}]):
        with pytest.raises(ContextError, match="context of 64"):
            prepare(chatty, prompt, context=64)


def test_one_long_prompt_among_many_is_named(chatty):
    prompts = [[1], [1] * 2000, [1]]
    for run in [
        lambda: chatty.complete(prompts),
        lambda: chatty.prefill(chatty.new_cache(3, 128), prompts),
        lambda: chatty.score([([1], each) for each in prompts]),
    ]:
        with pytest.raises(moejax.InputError, match=r"^prompt 1 .*context"):
            run()


@pytest.mark.parametrize(
    ("option", "options"),
    [
        ("max_tokens", {"max_tokens": 0}),
        ("top_p", {"temperature": 1, "top_p": 2}),
        ("logit_bias", {"logit_bias": {tiny.VOCABULARY: 1}}),
        ("stop", {"stop": [1]}),
        ("stop_token_ids", {"stop_token_ids": [-1]}),
        ("prompt", {"prompt": ""}),
        ("messages", {"prompt": [{"role": "user"}]}),
        ("tools", {"tools": switch}),
        ("tools", {"tools": [switch, switch]}),
        ("tools", {"tools": [lambda x: x]}),
        ("tools", {"tools": [{"name": "a b"}]}),
        ("tools", {"tools": [{"type": "web_search"}]}),
        ("tools", {"tools": [{"name": "a", "input_schema": SCHEMA}]}),
        ("tools", {"tools": [{"name": "a", "parameters": {"type": "string"}}]}),
        ("tools", {"tools": [switch], "chat": False, "prompt": "Hi"}),
        ("tool_choice", {"tool_choice": "required"}),
        ("tool_choice", {"tools": [switch], "tool_choice": {"function": {"name": "other"}}}),
        ("response_format", {"response_format": "json_object"}),
        ("response_format", {"response_format": {"type": "json_schema"}}),
        ("response_format", {"response_format": JSON, "continue_final_message": True}),
        (
            "response_format",
            {"tools": [switch], "response_format": {"type": "json_schema", "schema": {"type": 1}}},
        ),
        ("chat_template_kwargs", {"chat_template_kwargs": {"messages": []}}),
        ("chat_template_kwargs", {"chat_template_kwargs": ["a"]}),
        ("reasoning_effort", {"prompt": [1], "reasoning_effort": "low"}),
    ],
)
def test_a_refusal_names_its_option(chatty, option, options):
    with pytest.raises(OptionError) as refusal:
        prepare(chatty, **options)
    assert refusal.value.option == option
