"""Reading a reply as reasoning, answer and tool calls."""

import json
import random

import pydantic
import pytest
from dialects import CASES, END, FAMILIES, VOCABULARIES, Family, family, parts, steps, tool

from moejax.errors import OptionError
from moejax.text.call_formats import FORMATS
from moejax.text.dialect import Dialect
from moejax.text.reader import Reader

KINDS = {
    "text": {"type": "string"},
    "-n": {"type": "integer"},
    "ratio": {"type": "number"},
    "flag": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    "items": {"type": "array"},
    "more": {"type": "object"},
}
TOOLS = [tool("note", **KINDS), tool("note-all.v2", **KINDS), tool("ping")]
NOTE = ("note", {"text": "Oslo"})
WORDS = ["a", " ", "\n", "é", "🙂", "42", "true", '"', "\\", "{", "]", "<", "k:", ",", "</think>"]


def some_text(rng, words=WORDS):
    return "".join(rng.choices(words, k=rng.randrange(6)))


def some_call(rng):
    inner = {"a b": [some_text(rng), None, 1.5], "c": {}}
    values = some_text(rng), rng.randrange(-9, 99), 0.25, rng.choice([True, None]), [inner], inner
    arguments = {key: value for key, value in zip(KINDS, values, strict=True) if rng.random() < 0.5}
    return rng.choice([("note", arguments), ("note-all.v2", arguments), ("ping", {})])


def joined(pieces):
    calls = [piece.tool_call for piece in pieces if piece.tool_call]
    return "".join(p.reasoning for p in pieces), "".join(p.answer for p in pieces), calls


def test_every_format_is_tried():
    assert FAMILIES.keys() == FORMATS.keys()


@pytest.mark.parametrize(("name", "vocabulary"), CASES)
def test_a_message_that_the_template_writes_reads_back_as_itself(name, vocabulary):
    rng, model = random.Random(name + vocabulary), family(name, vocabulary)
    assert Dialect(model.tokenizer).calls is FORMATS[name]
    for _ in range(8):
        reasoning, answer = (some_text(rng, WORDS[:-1]).strip() for _ in range(2))
        calls = [some_call(rng) for _ in range(rng.randrange(2 if name == "harmony" else 4))]
        reply = model.read(model.written(answer, reasoning, calls), tools=TOOLS)
        assert parts(reply) == (reasoning, answer, calls)
        assert reply.finish_reason == ("tool_calls" if calls else "stop")
        assert len({call.id for call in reply.tool_calls}) == len(calls)


@pytest.mark.parametrize(("name", "vocabulary"), CASES)
def test_streamed_pieces_join_to_the_whole_however_the_text_is_damaged(name, vocabulary):
    rng, model = random.Random(name + vocabulary), family(name, vocabulary)
    dialect = Dialect(model.tokenizer)
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
    for _ in range(12):
        text = ""
        for _ in range(2):
            whole = model.written(some_text(rng), some_text(rng), [some_call(rng)])
            start = rng.randrange(len(whole))
            text += whole[:start] + whole[start + rng.choice([0, 0, 1, 9, 999]) :]
        start, parallel = rng.randrange(len(text) * 3), rng.random() < 0.8
        stop = text[start : start + 5]
        prepared = model.prepare(tools=TOOLS, stop=stop, parallel_tool_calls=parallel)
        reply = prepared.reply(steps(model.tokens(text + END)))
        reasoning, answer, calls = joined(list(reply.pieces()))
        assert (reasoning, answer, calls) == (reply.reasoning, reply.answer, reply.tool_calls)
        assert not stop or stop not in reply.text
        reader = Reader(dialect, schemas, parallel=parallel)
        ending = model.tokens(END)[0] if reply.length > len(reply.token_ids) else None
        *texts, whole_calls = joined(reader.feed(reply.text) + reader.close(ending))
        assert parts(reply) == (*texts, [call[:2] for call in whole_calls])


@pytest.mark.parametrize(("name", "vocabulary"), CASES)
def test_what_is_no_call_of_an_offered_tool_stays_text(name, vocabulary):
    model = family(name, vocabulary)
    whole = model.written(calls=[NOTE])
    cut_off = [whole[:end] for end in range(0, len(whole), 7)] + [whole[:-1]]
    malformed = whole.replace("Oslo", "Oslo" + "".join(set(whole) & set('"'))).replace("</", "<")
    unknown = model.written(calls=[("launch", {})])
    for text in [*cut_off, unknown, *[malformed] * (name != "gemma4")]:
        assert parts(model.read(text, tools=TOOLS)) == ("", text, [])
    assert parts(model.read(whole)) == ("", whole, [])
    assert parts(model.read(whole, tools=TOOLS, tool_choice="none")) == ("", whole, [])


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "note", "arguments": {"ratio": NaN}}',
        '{"name": "note", "arguments": {"ratio": 1e999}}',
        '{"name": "note", "arguments": {"text": "\\ud800"}}',
        '{"name": "note", "arguments": [1]}',
        '{"name": ["note"], "arguments": {}}',
        '{"name": "note", "text": "Oslo"}',
        '{"name": "note", "arguments": {"items": ' + "[" * 2000 + "]" * 2000 + "}}",
    ],
    ids=range(7),
)
def test_a_malformed_call_stays_text_beside_a_good_one(body):
    model, bad = family("qwen_json"), f"Well.\n<tool_call>{body}</tool_call>"
    assert parts(model.read(bad + model.written(calls=[NOTE]), tools=TOOLS)) == ("", bad, [NOTE])


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "harmony"])
def test_a_fault_spares_the_calls_before_it(name):
    model = family(name)
    unknown = model.written(calls=[NOTE, NOTE, ("launch", {"text": "Lima"})])
    cut_off = unknown.replace("launch", "note").partition("Lima")[0] + "Lima"
    for text in (unknown, cut_off):
        _, answer, calls = parts(model.read(text, tools=TOOLS))
        assert calls == [NOTE, NOTE] and text.endswith(answer)
        assert "Lima" in answer and "Oslo" not in answer


@pytest.mark.parametrize("name", ["qwen_json", "qwen_xml", "glm47"])
def test_an_argument_may_hold_the_tag_that_closes_a_call(name):
    model, call = family(name), ("note", {"text": "  a </tool_call>\n<think>\n"})
    assert parts(model.read(model.written(calls=[call]), tools=TOOLS)) == ("", "", [call])


def test_gemma_may_write_none_for_null():
    model, call = family("gemma4"), ("note", {"flag": None, "text": "None"})
    text = model.written(calls=[call]).replace("null", "None")
    assert parts(model.read(text, tools=TOOLS)) == ("", "", [call])


def test_an_argument_that_is_not_closed_does_not_swallow_the_next():
    model = family("qwen_xml")
    text = model.written(calls=[("note", {"text": "a", "-n": 1})]).replace("</parameter>", "", 1)
    assert parts(model.read(text, tools=TOOLS)) == ("", text, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"allOf": [{"$ref": "#/$defs/code"}]}, "12", "12"),
        ({"$ref": "#/$defs/loop"}, "12", 12),
        ({}, "[1]", [1]),
        ({}, '"a"', '"a"'),
    ],
)
def test_a_bare_argument_gets_its_type_from_the_schema(schema, text, value):
    model, offered = family("minimax"), tool("note", key=schema)
    loop = {"anyOf": [{"$ref": "#/$defs/loop"}, {"type": "integer"}]}
    offered["function"]["parameters"]["$defs"] = {"code": {"type": "string"}, "loop": loop}
    [call] = model.read(model.written(calls=[("note", {"key": text})]), tools=[offered]).tool_calls
    assert json.dumps(call.arguments) == json.dumps({"key": value})


@pytest.mark.parametrize("name", ["qwen_json", "kimi"])
def test_without_parallel_calls_the_first_ends_the_reply(name):
    model = family(name)
    text = model.written(calls=[NOTE, ("ping", {})]) + "More."
    reply = model.read(text, tools=TOOLS, parallel_tool_calls=False)
    assert parts(reply) == ("", "", [NOTE]) and reply.finish_reason == "tool_calls"
    assert "More" not in reply.text


def test_pieces_come_as_soon_as_they_are_certain():
    model, seen = family("qwen_json"), []
    reply = model.prepare(tools=TOOLS).reply()
    for text in ["<think>hm", "</think>A <tool_call> is", model.written(calls=[NOTE])]:
        for step in steps(model.tokens(text)):
            reply.push(*step)
        seen.append(parts(reply))
    said = "A <tool_call> is"
    assert seen == [("hm", "", []), ("hm", said, []), ("hm", said, [NOTE])]


@pytest.mark.parametrize(
    ("name", "thinks", "text", "reasoning", "answer"),
    [
        ("qwen_json", None, "\n<think>\nhm\n</think>\n\n  x = 1\n", "hm", "  x = 1\n"),
        ("qwen_json", None, " Use <think>a</think>. ", "", " Use <think>a</think>. "),
        ("qwen_json", None, "<think>cut </th", "cut </th", ""),
        ("qwen_json", True, "hm</think> 42", "hm", "42"),
        ("qwen_json", False, "42", "", "42"),
        ("gemma4", True, "hm<channel|>42", "hm", "42"),
        ("harmony", True, "hm<|end|><|start|>assistant<|channel|>final<|message|>42", "hm", "42"),
        ("harmony", None, "<|channel|>final <|constrain|>json<|message|>{}", "", "{}"),
    ],
)
def test_reasoning_comes_apart_and_the_text_stays_whole(name, thinks, text, reasoning, answer):
    reply = family(name).read(text, chat_template_kwargs={"enable_thinking": thinks})
    assert (reply.text, reply.reasoning, reply.answer) == (text, reasoning, answer)


def test_a_call_inside_reasoning_counts_only_if_that_is_never_closed():
    model = family("qwen_json")
    call = model.written(calls=[NOTE])
    assert parts(model.read(f"<think>hm{call}", tools=TOOLS)) == ("hm", "", [NOTE])
    assert parts(model.read(f"<think>hm{call}</think>No", tools=TOOLS)) == (f"hm{call}", "No", [])
    cut_off = model.prepare(tools=TOOLS).reply(steps(model.tokens(f"<think>hm{call}"))).finish()
    assert parts(cut_off) == (f"hm{call}", "", [])


def test_only_a_chat_is_divided_and_a_user_opens_no_reasoning():
    model, text = family("qwen_json"), "<think>hm</think>42"
    assert parts(model.read(text, chat=False)) == ("", text, [])
    assert parts(model.read("42", "What is <think>")) == ("", "42", [])


@pytest.mark.parametrize(
    ("begun", "reasoning", "answer"),
    [("<think>So", " it is", "42"), ("<think>hm</think>So", "", " it is</think>42")],
)
def test_a_continued_message_goes_on_where_it_was(begun, reasoning, answer):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": begun}]
    reply = family("qwen_json").read(" it is</think>42", chat, continue_final_message=True)
    assert parts(reply) == (reasoning, answer, [])


def test_a_clients_own_objects_serve_as_messages(tmp_path):
    class Message(pydantic.BaseModel):
        role: str = "assistant"
        content: tuple[dict, ...] = ({"type": "text", "text": "<think>So"},)

    model, asked = Family(tmp_path, "qwen_json"), {"role": "Human", "content": "Hi"}
    model.prompter._architecture.windows = [8]
    prepared = model.prepare([asked, Message()], continue_final_message=True)
    assert prepared.request.question_end == len(model.prepare().request.prompt)
    assert prepared.reply(steps(model.tokens(" it is"))).finish().reasoning == " it is"


def test_harmony_names_the_tool_before_or_after_the_channel():
    thought = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
    call = ' to=functions.note<|channel|>commentary json<|message|>{"text":"Oslo"}<|call|>'
    assert parts(family("harmony").read(thought + call, tools=TOOLS)) == ("hm", "", [NOTE])


def test_a_template_that_shows_no_call_leaves_it_to_the_vocabulary(tmp_path):
    plain = "{{ tools }}{% for message in messages %}{{ message.content }}{% endfor %}"
    text = family("kimi").written(calls=[NOTE])
    assert parts(Family(tmp_path, "kimi", chat_template=plain).read(text, tools=TOOLS))[2] == [NOTE]
    with pytest.raises(OptionError, match="response_template"):
        Family(tmp_path, "kimi", "spelled", chat_template=plain).prepare(tools=TOOLS)
    with pytest.raises(OptionError, match="no place for tools"):
        Family(tmp_path, "kimi", chat_template="{{ messages[0].content }}").prepare(tools=TOOLS)


OWN = {
    "start_anchor": "assistant:",
    "fields": {
        "thinking": {"open": "<|muse|>", "close": "<|done|>"},
        "tool_calls": {
            "open_pattern": r"<\|use\|>(?P<name>\w+)\n",
            "close": ["<|used|>", END],
            "content": "kv-lines",
            "repeats": True,
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {},
    },
}


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_a_checkpoint_describes_its_own_replies(tmp_path, vocabulary):
    tags = ["<|muse|>", "<|done|>", "<|use|>", "<|used|>"]
    model = Family(tmp_path, "qwen_json", vocabulary, tags, response_template=OWN)
    call, unknown = "<|use|>note\n-n: 3\ntext: 4", "<|use|>launch\nat: once<|used|>"
    text = f"<|muse|>hm<|done|>So. {call}<|used|>{unknown}{call}"
    made = ("note", {"-n": 3, "text": "4"})
    assert parts(model.read(text, tools=TOOLS)) == ("hm", f"So. {unknown}", [made, made])
    cut_off = model.prepare(tools=TOOLS).reply(steps(model.tokens(call))).finish()
    assert parts(cut_off) == ("", call, [])


def test_a_response_template_for_a_known_format_loses_no_white_space(tmp_path):
    calls = {
        "open_pattern": r"\s*<tool_call>\s*<function=(?P<name>\w+)>",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"=(?P<key>\w+)>\s*(?P<value>.*?)\s*</"},
        "transform": {"name": "{name}", "arguments": "{content}"},
    }
    own = {"start_anchor": "assistant:", "fields": {"tool_calls": calls}}
    model, call = Family(tmp_path, "qwen_xml", response_template=own), ("note", {"text": "  a\n"})
    assert parts(model.read(model.written("So.", "", [call]), tools=TOOLS)) == ("", "So.", [call])


def test_a_faulty_response_template_is_named_and_stops_no_chat(tmp_path):
    faulty = Family(tmp_path, "qwen_json", response_template={"fields": OWN["fields"]})
    with pytest.warns(UserWarning, match=r"response_template: .*start_anchor"):
        assert faulty.read("42").answer == "42"
    assert Family(tmp_path, "qwen_json", response_template="### Reply:").read("42").answer == "42"
