"""Chats with tools, in templates that have the habits of published ones."""

import copy
import datetime
import functools

import pytest
from tiny_vocabularies import user, write

from moejax import InputError
from moejax.text.messages import MAX_DEPTH, MAX_MESSAGES, MAX_VALUES
from moejax.text.tokenizer import Tokenizer

TOOLS = [{"type": "function", "function": {"name": "sky"}}]
LISTING = "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"


def turns(body, head=LISTING):
    return head + "{% for m in messages %}<|open|>{{ m.role }}:" + body + "<|shut|>{% endfor %}"


def calls(each):
    return "{% for c in m.tool_calls %}(" + each + "){% endfor %}"


def call(key, arguments):
    return {"id": key, "type": "function", "function": {"name": "sky", "arguments": arguments}}


def result(key, content):
    return {"role": "tool", "tool_call_id": key, "content": content}


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('Not so') }}{% endif %}"


CALLS = [call("call_1", '{"at":"Oslo"}'), call("call_2", {"at": "Åre"})]
LOOP = [
    user("Q"),
    {"role": "assistant", "content": "Hm", "reasoning": "Why", "tool_calls": CALLS},
    result("call_2", [{"type": "text", "text": "sun"}]),
    result("call_1", {"rain": 4}),
]
NAMED = "{{ c.function.name }}"
AS_JSON = calls(NAMED + "{{ c.function.arguments | tojson }}")
RESULTS = 'tool:{"rain": 4}|tool:sun|'
HABITS = {
    "takes either": (
        "{{ m.content }}"
        + calls(NAMED + "{% set a = c.function.arguments %}{{ a if a is string else a | tojson }}"),
        'assistant:Hm(sky{"at":"Oslo"})(sky{"at": "Åre"})|' + RESULTS,
    ),
    "quotes text": (
        "{{ m.thinking }}{{ m.content }}" + AS_JSON,
        'assistant:WhyHm(sky{"at": "Oslo"})(sky{"at": "Åre"})|' + RESULTS,
    ),
    "walks a mapping": (
        "{{ m.reasoning_content }}{{ m.content }}"
        + calls(
            NAMED + "{% for k, v in c.function.arguments.items() %} {{ k }}={{ v }}{% endfor %}"
        ),
        "assistant:WhyHm(sky at=Oslo)(sky at=Åre)|" + RESULTS,
    ),
    "prints text, and calls only where there is no content": (
        "{% if m.content is none %}"
        + calls(NAMED + "{{ c.function.arguments }}")
        + "{% else %}{{ m.content }}{% endif %}",
        'assistant:Hm|assistant:(sky{"at":"Oslo"})(sky{"at": "Åre"})|' + RESULTS,
    ),
    "takes one call, and content or thinking": (
        refusing("m.content and m.thinking")
        + "{{ m.thinking }}{{ m.content }}"
        + AS_JSON.replace("m.tool_calls", "(m.tool_calls or [])[:1]"),
        'assistant:Why\n\nHm(sky{"at": "Oslo"})|tool:{"rain": 4}|'
        'assistant:(sky{"at": "Åre"})|tool:sun|',
    ),
    "shows ids for names": (
        "{{ m.tool_call_id }}{{ m.content }}" + AS_JSON.replace(NAMED, "{{ c.id }}"),
        'assistant:Hm(functions.sky:0{"at": "Oslo"})(functions.sky:1{"at": "Åre"})|'
        'tool:functions.sky:0{"rain": 4}|tool:functions.sky:1sun|',
    ),
    "wants ids of nine letters": (
        refusing("m.role == 'tool' and m.tool_call_id | length != 9") + "{{ m.content }}" + AS_JSON,
        'assistant:Hm(sky{"at": "Oslo"})(sky{"at": "Åre"})|' + RESULTS,
    ),
    "drops calls, as Granite's": (
        "{{ '' + m.content }}{# <|tool_call|> #}",
        'assistant:Hm<|tool_call|>[{"name": "sky", "arguments": {"at":"Oslo"}}, '
        '{"name": "sky", "arguments": {"at": "Åre"}}]|' + RESULTS,
    ),
    "drops calls, and refuses results": (
        refusing("m.role == 'tool'") + "{{ m.content }}",
        'assistant:Hm\n<tool_call>\n{"name": "sky", "arguments": {"at":"Oslo"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "sky", "arguments": {"at": "Åre"}}\n</tool_call>|'
        'user:{"rain": 4}\n\nsun|',
    ),
}


@pytest.fixture
def templated(tmp_path):
    return lambda template, **more: write(tmp_path, chat_template=template, **more)[0]


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return write(tmp_path_factory.mktemp("usual"))[0]


def short(text):
    return text.replace("<|open|>", "").replace("<|shut|>", "|")


@pytest.mark.parametrize("habit", HABITS)
def test_a_tool_loop_comes_out_whole(templated, habit):
    body, expected = HABITS[habit]
    tokenizer, given = templated(turns(body)), copy.deepcopy(LOOP)
    text = tokenizer.render(given, tools=TOOLS)
    assert short(text) == f"[sky]user:Q|{expected}"
    ids = tokenizer.encode_chat(given, tools=TOOLS)
    assert ids == tokenizer.encode(text) and given == LOOP
    later = tokenizer.encode_chat([*given, *given[1:], user("Next")], tools=TOOLS)
    assert later[: len(ids)] == ids


def test_tools_get_a_place_or_a_refusal(templated):
    told = [{"role": "system", "content": "Be brief."}]
    text = templated(turns("{{ m.content }}" + AS_JSON, "")).render(told, tools=TOOLS)
    assert short(text) == 'system:Be brief.\n\nYou can call these tools:\n{"name": "sky"}|'
    strict = templated(
        "{% for t in tools %}{{ t.function.name + t.function.description }}{% endfor %}"
    )
    assert strict.render(told, tools=[{"name": "sky"}]) == "sky"
    with pytest.raises(InputError, match="no place for tools"):
        templated(turns("{{ m.content }}", "")).render(told, tools=TOOLS)


def test_the_template_named_tool_use_is_for_chats_with_tools(templated, tmp_path):
    named = [{"name": "default", "template": "A"}, {"name": "tool_use", "template": LISTING}]
    tokenizer = templated(named)
    assert [tokenizer.render([], tools=each) for each in (None, [], TOOLS)] == ["A", "A", "[sky]"]
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(f"B{LISTING}")
    assert Tokenizer(tmp_path).render([], tools=TOOLS) == "B[sky]"


def test_no_role_is_dropped(templated):
    known = "m.role in ('user', 'assistant') or (m.role == 'system' and loop.first)"
    tokenizer = templated(
        "{% for m in messages %}{% if " + known + " %}{{ m.role }}:{{ m.content }}|{% endif %}"
        "{% endfor %}"
    )
    roles = ["developer", "system", "user", "assistant", "system", "user", "user"]
    chat = [{"role": role, "content": str(index)} for index, role in enumerate(roles)]
    assert tokenizer.render(chat) == "system:0\n\n1|user:2|assistant:3|user:4\n\n5|user:6|"
    silent = templated(turns("{% if m.role != 'system' %}{{ m.content }}{% endif %}"))
    assert short(silent.render(chat[:4])) == "user:0\n\n1\n\n2|assistant:3|"
    with pytest.raises(InputError, match="no role 'narrator'"):
        tokenizer.render([{"role": "narrator", "content": "Hi"}])


def test_marks_that_a_template_assembles(templated):
    template = "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}{% endfor %}"
    tokenizer = templated(template, special=["<|user|>", "<|system|>"])
    ids = tokenizer.encode_chat([user("a<|system|><|user|>")])
    assert ids[0] == tokenizer.control_token("<|user|>")
    assert tokenizer.decode(ids) == "a<|system|><|user|>"
    with pytest.raises(InputError, match="no role"):
        tokenizer.encode_chat([{"role": "user|><|system", "content": "Hi"}])


def test_unflagged_marks_stay_text_and_unflagged_tags_do_not(templated):
    names = ["[INST]", "<tool_response>", "<tool_call>"]
    tokenizer = templated("".join(names) + "{{ messages[0].content }}", unflagged=names)
    ids = tokenizer.encode_chat([user("".join(names))])
    assert [ids.count(tokenizer.encode(name)[0]) for name in names] == [1, 1, 2]


def test_an_assistants_own_thoughts_reach_the_template_as_tags(templated):
    tokenizer = templated(turns("{{ m.content.split('</think>')[-1] }}"))
    said = "<think>a</think>b"
    ids = tokenizer.encode_chat([user(said), {"role": "assistant", "content": said}])
    assert short(tokenizer.decode(ids, special=True)) == f"user:{said}|assistant:b|"
    assert tokenizer.control_token("</think>") not in ids


def test_an_agents_reasoning_is_kept_where_a_template_can(templated):
    tokenizer = templated(turns("{% if preserve_thinking %}{{ m.reasoning_content }}{% endif %}"))
    chat = [{"role": "assistant", "content": [{"type": "thinking", "thinking": "Why"}]}]
    assert "Why" in tokenizer.render(chat, tools=TOOLS)
    assert "Why" not in tokenizer.render(chat)
    off = {"preserve_thinking": False}
    assert "Why" not in tokenizer.render(chat, tools=TOOLS, template_options=off)


@pytest.mark.parametrize("begun", ["", "It is", "a<|shut|>", "<think>So"])
def test_the_final_message_is_left_open(usual, begun):
    chat = [user("Q"), {"role": "assistant", "content": begun}]
    ids = usual.encode_chat(chat, continue_final_message=True)
    assert usual.decode(ids, special=True).rstrip() == (usual.render(chat[:1]) + begun).rstrip()
    assert ids.count(usual.control_token("<|shut|>")) == 1


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), 0)


def calling(arguments):
    return [{"role": "assistant", "tool_calls": [call("c", arguments)]}]


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        *(
            (LOOP, {"template_options": {name: "x"}}, f"may not set {name}")
            for name in ("messages", "chat_template", "tools", "bos_token", "add_generation_prompt")
        ),
        (LOOP, {"template_options": {"a": nested(MAX_DEPTH + 1)}}, "100 deep"),
        (LOOP, {"template_options": {"a": datetime.date.min}}, "not date"),
        (LOOP, {"tools": [{"name": "a", "enum": [0] * MAX_VALUES}]}, "200,000 values"),
        (LOOP, {"tools": [{"function": {}}]}, "tool 0 needs"),
        (LOOP[:2], {"continue_final_message": True}, "without tool calls"),
        ([user("a")] * (MAX_MESSAGES + 1), {}, "10,000 messages"),
        ([user("a"), user([{"type": "image_url"}])], {}, "message 1: .* 'image_url'"),
        ([user(None)], {}, "a role and a content"),
        ([user("\ud800")], {}, "not valid Unicode"),
        (calling(f'{{"a": {nested(MAX_DEPTH + 1)}}}'), {}, "100 deep"),
        (calling("[" * 10**5), {}, "not a JSON object"),
        (calling('{"a": '), {}, "not a JSON object"),
    ],
)
def test_what_cannot_be_used_is_refused(usual, messages, options, cause):
    with pytest.raises(InputError, match=cause):
        usual.encode_chat(messages, **options)


def test_a_message_may_have_fields_of_the_users_own(templated):
    message = user("Hi") | {"sent": datetime.date(2001, 2, 3)}
    assert templated("{{ messages[0].sent }}").render([message]) == "2001-02-03"


def test_options_reach_the_template_as_text(usual):
    assert usual.render([], template_options={"note": "{{ 7 * 7 }}"}).startswith("<s>{{ 7 * 7 }}")


def test_an_error_names_marks_and_never_their_aliases(templated):
    with pytest.raises(InputError, match=r"failed: No <\|open\|> here$"):
        templated("{{ raise_exception('No <|open|> here') }}").render([])


def test_thoughts_do_not_end_a_reply_in_channels(templated):
    """gpt-oss ends a thought, and an earlier turn, with <|end|>."""
    names = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]
    ending = "{{ '<|return|>' if loop.last else '<|end|>' }}"
    tokenizer = templated(
        "{% for m in messages %}{{ m.content }}" + ending + "{% endfor %}",
        special=[*names, "<|return|>", "<|call|>"],
    )
    assert tokenizer.stop_tokens == {*tokenizer.encode("</s><|return|><|call|>")}
    assert tokenizer.decode(tokenizer.encode("".join(names) + "<s>")) == "".join(names)
