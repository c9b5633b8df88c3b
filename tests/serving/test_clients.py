"""Tools, reasoning and JSON through each API, with the official clients."""

import json

import anthropic
import openai
import pydantic
import pytest
import tiny
from http_calls import CHAT, HI, MESSAGES, RESPONSES, SHAPES, call

import moejax
from moejax.engine.sequence import Sequence
from moejax.serving.server import running

TEMPLATE = """\
{% if tools %}<|role|>tools
{{ tools | tojson }} <tool_call>{"name": ..., "arguments": ...}</tool_call><|end|>{% endif %}
{% for message in messages %}<|role|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{ message.content }}{% for call in message.tool_calls or [] %}
<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>{% endfor %}
{% if add_generation_prompt %}<|role|>assistant{{ reasoning_effort }}
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""
CITY = {"properties": {"city": {"enum": ["Oslo", "Köln"]}}, "additionalProperties": False}
CITY |= {"type": "object", "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Now.", "parameters": CITY}
TOOLS = {
    CHAT: [{"type": "function", "function": FUNCTION}],
    RESPONSES: [{"type": "function", **FUNCTION}],
    MESSAGES: [{"name": "weather", "description": "Now.", "input_schema": CITY}],
}
ARGUMENTS = [{"city": "Oslo"}, {"city": "Köln"}]
FIRST = "<think>Two cities.</think>Wait." + "".join(
    f'<tool_call>{{"name": "weather", "arguments": {{"city": "{each["city"]}"}}}}</tool_call>'
    for each in ARGUMENTS
)
SECOND = "<think>Done.</think>Cold, é."
START = "<|role|>system\nBe brief.<|end|><|role|>user\nHi<|end|>"
ROUND = (
    f"{START}<|role|>assistant\n{FIRST}<|end|><|role|>tool\nOslo<|end|><|role|>tool\nKöln<|end|>"
)
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def url(model, tmp_path_factory):
    folder = tiny.copy(model.folder, tmp_path_factory.mktemp("agent"))
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    agent = moejax.Model(folder, model.identity, model.executor, lambda _: model.neuron_levels)
    with running(agent, **SHAPES, api_key="key") as url:
        yield url


@pytest.fixture(scope="module")
def gpt(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0) as client:
        client._strict_response_validation = True
        yield client


@pytest.fixture(scope="module")
def claude(url):
    with anthropic.Anthropic(base_url=url, api_key="key", max_retries=0) as client:
        client._strict_response_validation = True
        yield client


@pytest.fixture
def recite(model, monkeypatch):
    """Replaces the tokens of the next replies with these texts'. Returns the prompts as text."""
    accept, scripts, prompts = Sequence.accept, {}, []

    def recite(*replies):
        def replaced(sequence, position, token, *rest):
            prompt = sequence.request.prompt
            if sequence.request not in scripts:
                scripts[sequence.request] = model.tokenize(replies[len(prompts)] + "<|end|>")
                prompts.append(model.tokenizer.decode(prompt.tolist(), special=True))
            script = scripts[sequence.request] + [0]
            return accept(sequence, position, script[len(sequence.ids) - len(prompt)], *rest)

        monkeypatch.setattr(Sequence, "accept", replaced)
        return prompts

    return recite


def post(url, path, body):
    status, reply = call(url, path, body, Authorization="Bearer key")
    assert status == 200, reply
    return reply


def assert_a_round(prompts):
    """Every API gives the model the same prompts."""
    offer = f"<|role|>tools\n{json.dumps(TOOLS[CHAT], ensure_ascii=False)} "
    assert [each.partition("<tool_call>")[0] for each in prompts] == [offer] * 2
    turns = [each.partition("<|end|>")[2] for each in prompts]
    assert turns == [f"{START}<|role|>assistant\n", f"{ROUND}<|role|>assistant\n"]


@streamed_or_not
def test_a_tool_loop_of_chat_completions(gpt, recite, stream):
    prompts, messages = recite(FIRST, SECOND), [{"role": "system", "content": "Be brief."}, *HI]

    def ask():
        options = {"model": "tiny", "messages": messages, "tools": TOOLS[CHAT], "max_tokens": 32000}
        if not stream:
            return gpt.chat.completions.create(**options)
        with gpt.chat.completions.stream(**options, stream_options={"include_usage": True}) as live:
            return live.get_final_completion()

    [choice] = (first := ask()).choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Two cities.", "Wait.")
    assert choice.finish_reason == "tool_calls"
    assert 0 < first.usage.completion_tokens_details.reasoning_tokens < FIRST.index("Wait")
    calls = choice.message.tool_calls
    assert [json.loads(each.function.arguments) for each in calls] == ARGUMENTS
    assert len({each.id for each in calls}) == 2
    messages.append(choice.message.model_dump())
    for each, arguments in zip(calls, ARGUMENTS, strict=True):
        messages.append({"role": "tool", "tool_call_id": each.id, "content": arguments["city"]})
    [choice] = (second := ask()).choices
    assert (choice.message.content, choice.finish_reason) == ("Cold, é.", "stop")
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
    assert_a_round(prompts)


@streamed_or_not
def test_a_tool_loop_of_responses(gpt, recite, stream):
    prompts, items = recite(FIRST, SECOND), [*HI]

    def ask():
        options = {"model": "tiny", "instructions": "Be brief.", "tools": TOOLS[RESPONSES]}
        if not stream:
            return gpt.responses.create(**options, input=items)
        with gpt.responses.stream(**options, input=items) as live:
            events, whole = list(live), live.get_final_response()
        assert [each.sequence_number for each in events] == list(range(len(events)))
        deltas = [each.delta for each in events if each.type == "response.output_text.delta"]
        done = [each.item.id for each in events if each.type == "response.output_item.done"]
        assert "".join(deltas) == whole.output_text and done == [each.id for each in whole.output]
        return whole

    thought, _, *calls = (first := ask()).output
    assert (thought.content[0].text, first.output_text) == ("Two cities.", "Wait.")
    assert [json.loads(each.arguments) for each in calls] == ARGUMENTS
    items += first.output
    for each, arguments in zip(calls, ARGUMENTS, strict=True):
        result = {"call_id": each.call_id, "output": arguments["city"]}
        items.append({"type": "function_call_output", **result})
    assert ((second := ask()).output_text, second.status) == ("Cold, é.", "completed")
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
    assert_a_round(prompts)


@streamed_or_not
def test_a_tool_loop_of_messages(claude, recite, stream):
    prompts, messages = recite(FIRST, SECOND), [*HI]
    options = {"model": "tiny", "system": "Be brief.", "tools": TOOLS[MESSAGES]}

    def ask():
        if not stream:
            return claude.messages.create(**options, messages=messages, max_tokens=999)
        with claude.messages.stream(**options, messages=messages, max_tokens=999) as live:
            return live.get_final_message()

    thought, text, *calls = (first := ask()).content
    assert (thought.thinking, text.text, first.stop_reason) == ("Two cities.", "Wait.", "tool_use")
    assert thought.signature and [each.input for each in calls] == ARGUMENTS
    results = [
        {"type": "tool_result", "tool_use_id": each.id, "content": each.input["city"]}
        for each in calls
    ]
    messages += [{"role": "assistant", "content": first.content}]
    messages += [{"role": "user", "content": results}]
    second = ask()
    assert (second.content[1].text, second.stop_reason) == ("Cold, é.", "end_turn")
    counted, usage = claude.messages.count_tokens(**options, messages=messages), second.usage
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    assert usage.cache_read_input_tokens > 0 and usage.output_tokens == len(SECOND.encode()) + 1
    assert_a_round(prompts)


def test_a_random_model_is_forced_to_call(gpt, claude):
    common = {"model": "tiny", "extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}
    common["extra_body"]["seed"] = 0
    named = {"type": "function", "function": {"name": "weather"}}
    [choice] = gpt.chat.completions.create(
        **common, messages=HI, tools=TOOLS[CHAT], tool_choice=named
    ).choices
    [item] = gpt.responses.create(
        **common,
        input="Hi",
        tools=TOOLS[RESPONSES],
        tool_choice="required",
        parallel_tool_calls=False,
    ).output
    forced = {"type": "any", "disable_parallel_tool_use": True}
    [block] = claude.messages.create(
        **common, messages=HI, tools=TOOLS[MESSAGES], tool_choice=forced, max_tokens=999
    ).content
    [written] = choice.message.tool_calls
    assert choice.message.content is None
    for found in (json.loads(written.function.arguments), json.loads(item.arguments), block.input):
        assert found in ARGUMENTS


def test_a_random_model_follows_a_schema(gpt, claude):
    class Verdict(pydantic.BaseModel):
        cold: bool

    common = {"model": "tiny", "extra_body": {"seed": 0}}
    chat = gpt.chat.completions.parse(
        **common, messages=HI, response_format=Verdict, reasoning_effort="none"
    )
    response = gpt.responses.parse(
        **common, input="Hi", text_format=Verdict, reasoning={"effort": "none"}
    )
    message = claude.messages.parse(
        **common, messages=HI, output_format=Verdict, thinking={"type": "disabled"}, max_tokens=999
    )
    for found in (chat.choices[0].message.parsed, response.output_parsed, message.parsed_output):
        assert isinstance(found, Verdict)


def test_a_begun_turn_is_continued(url, claude, recite):
    prompts, begun = recite(*[" yes; no"] * 3), [*HI, {"role": "assistant", "content": "Well,"}]
    options = {"continue_final_message": True, "add_generation_prompt": False}
    [choice] = post(url, CHAT, {"messages": begun} | options)["choices"]
    assert choice["message"]["content"] == " yes; no"
    reply = claude.messages.create(model="tiny", messages=begun, max_tokens=9, stop_sequences=[";"])
    assert [block.text for block in reply.content] == [" yes"]
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", ";")
    post(url, MESSAGES, {"messages": [*HI, {"role": "assistant", "content": ""}], "max_tokens": 1})
    opened = "<|role|>user\nHi<|end|><|role|>assistant\n"
    assert prompts == [f"{opened}Well,"] * 2 + [opened]


def test_a_stop_sequence_may_be_a_special_token(claude, recite):
    recite("ok<|role|>user", "ok")
    options = {"model": "tiny", "messages": HI, "max_tokens": 9, "stop_sequences": ["<|role|>"]}
    replies = [claude.messages.create(**options) for _ in range(2)]
    assert [each.stop_sequence for each in replies] == ["<|role|>", None]


def test_a_call_that_is_cut_off_or_malformed_is_text(gpt, claude, recite):
    broken = '<tool_call>{"name": "weather", "arguments": {city}}</tool_call>'
    recite(broken, FIRST, FIRST)
    [choice] = gpt.chat.completions.create(model="tiny", messages=HI, tools=TOOLS[CHAT]).choices
    assert (choice.message.content, choice.finish_reason) == (broken, "stop")
    *_, last = gpt.responses.create(
        model="tiny", input="Hi", tools=TOOLS[RESPONSES], max_output_tokens=50, stream=True
    )
    assert (last.type, last.response.output[-1].status) == ("response.incomplete", "incomplete")
    message = claude.messages.create(
        model="tiny", messages=HI, tools=TOOLS[MESSAGES], max_tokens=50
    )
    assert message.stop_reason == "max_tokens"
    assert message.content[-1].text == last.response.output_text == FIRST[FIRST.index("Wait") : 50]


def texts(kind, *texts, **fields):
    return [{"type": kind, "text": text, **fields} for text in texts]


def test_a_request_as_claude_code_makes_it(url, recite):
    prompts = recite("a", '<tool_call>{"name": "later", "arguments": {}}</tool_call>')
    cached = {"cache_control": {"type": "ephemeral"}}
    later = {"name": "later", "input_schema": {"type": "object"}, "defer_loading": True}
    body = {
        "system": texts("text", "x-anthropic-billing-header: cch=1;", "Be", "brief.", **cached),
        "messages": [*HI, {"role": "system", "content": texts("text", "Linux", **cached)}],
        "tools": [TOOLS[MESSAGES][0] | cached, later],
        "metadata": {"user_id": "a"},
        "max_tokens": 32000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }
    post(url, f"{MESSAGES}?beta=true", body)
    ending = "system\nBe\n\nbrief.<|end|><|role|>user\nHi\n\nLinux<|end|><|role|>assistanthigh\n"
    assert prompts[0].endswith(ending) and "later" not in prompts[0]
    use = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "is_error": True}
    result["content"] = [{"type": "tool_reference", "tool_name": "later"}]
    body["messages"] += [{"role": "assistant", "content": [use]}]
    body["messages"] += [{"role": "user", "content": [result, *texts("text", "Go")]}]
    assert post(url, MESSAGES, body)["content"][0]["name"] == "later"
    assert prompts[1].startswith(prompts[0].removesuffix("high\n"))
    definition = '{"name": "later", "parameters": {"type": "object"}}'
    assert f"tool\nError: {definition}<|end|><|role|>user\nGo<|end|>" in prompts[1]


def test_a_request_as_codex_makes_it(url, recite):
    written = '<tool_call>{"name": "sky__weather", "arguments": {"city": "Oslo"}}</tool_call>'
    prompts = recite(written, "b")
    body = {
        "input": [
            {"type": "message", "id": "1", "role": role, "content": texts("input_text", text)}
            for role, text in [("developer", "Be"), ("developer", "brief."), ("user", "Hi")]
        ],
        "tools": [
            {"type": "namespace", "name": "sky", "description": "", "tools": TOOLS[RESPONSES]},
            {"type": "web_search", "external_web_access": False},
        ],
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a",
        "client_metadata": {"turn_id": "a"},
    }
    [item] = post(url, RESPONSES, body)["output"]
    assert (item["namespace"], item["name"]) == ("sky", "weather")
    assert "system\nBe\n\nbrief.<|end|>" in prompts[0] and "web_search" not in prompts[0]
    result = {"type": "function_call_output", "call_id": item["call_id"], "output": "Cold"}
    post(url, RESPONSES, body | {"input": [*body["input"], item, result]})
    assert prompts[1].startswith(f"{prompts[0]}{written}<|end|><|role|>tool\nCold")


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"model": "other"}, anthropic.NotFoundError, "this server has 'tiny'"),
        ({"max_tokens": None}, anthropic.BadRequestError, "max_tokens: Field required"),
        ({"system": "a" * 2000}, anthropic.BadRequestError, "prompt is too long"),
        ({"system": [{"type": "image"}]}, anthropic.BadRequestError, "system.0.type"),
        ({"tools": [{"type": "bash_20250124"}]}, anthropic.BadRequestError, "bash_20250124"),
        ({"container": "a"}, anthropic.BadRequestError, "container = 'a' is not supported"),
    ],
)
def test_refusals_have_anthropics_shape(claude, fields, error, message):
    with pytest.raises(error, match=message) as refusal:
        claude.messages.create(model="tiny", messages=HI, max_tokens=1, extra_body=fields)
    body = refusal.value.body
    assert body["type"] == "error" and body["error"].keys() == {"type", "message"}


def test_a_prompt_that_is_too_long_can_be_counted(claude):
    counted = claude.messages.count_tokens(model="tiny", messages=HI, system="a" * 2000)
    assert counted.input_tokens == 2000 + len("Rsystem\nERuser\nHiERassistant\n")
