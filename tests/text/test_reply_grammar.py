"""Whatever a grammar lets a model write reads back as what was asked for."""

import json
import random
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest
from dialects import CASES, END, VOCABULARIES, family, parts, steps, tool

from moejax.errors import OptionError


class Place(pydantic.BaseModel, extra="forbid"):
    city: Annotated[str, pydantic.Field(max_length=3)]
    near: "Place | None" = None


class Trip(pydantic.BaseModel, extra="forbid"):
    note: str | None = None
    days: Annotated[int, pydantic.Field(ge=1, le=30)]
    code: Annotated[str, pydantic.Field(pattern="^[0-9]{2}/[a-c]$")]
    to: Place | None = None
    by: Literal["rail", "1", 2] = "rail"
    fast: list[bool] = []


TRIP = {"name": "trip", "parameters": Trip.model_json_schema()}
TOOLS = [TRIP, {"name": "ping"}]
PLAN = ("trip", {"days": 2, "code": "12/a"})
SCHEMA = {"type": "json_schema", "json_schema": {"name": "trip", "schema": TRIP["parameters"]}}


def wander(model, rng, **options):
    """A reply of random tokens that the grammar allows, with a leaning to those that end things."""
    prepared = model.prepare(**options)
    matcher, reply = prepared.request.grammar.matcher(), prepared.reply()
    marks = f"{model.written('', 'a', [PLAN])}{END}"
    endings = [marks[start:] for start in range(len(marks)) if marks[start] in '<\n"}]']
    wished = []
    while not reply.stopped:
        assert reply.length < 4000, reply.text
        if not wished and rng.random() < 0.7:
            wished = model.tokens(rng.choice(endings)[:32])
        if not wished or not matcher.allowed[token := wished.pop(0)]:
            token, wished = int(rng.choice(np.flatnonzero(matcher.allowed))), []
        reply.push(*steps([token])[0])
        if not reply.stopped:
            matcher.advance(token)
    return reply


def allows(model, text, **options):
    matcher = model.prepare(**options).request.grammar.matcher()
    for token in model.tokens(text):
        if not matcher.allowed[token]:
            return False
        matcher.advance(token)
    return bool(matcher.allowed[model.tokens(END)[0]])


@pytest.mark.parametrize(("name", "vocabulary"), CASES)
def test_a_forced_reply_has_valid_calls_and_nothing_else(name, vocabulary):
    rng, model = random.Random(name + vocabulary), family(name, vocabulary)
    named = {"type": "function", "function": {"name": "trip"}}
    for choice, thinks in [("required", None), (named, True), (named, False), ("required", None)]:
        switch = {"enable_thinking": thinks}
        reply = wander(model, rng, tools=TOOLS, tool_choice=choice, chat_template_kwargs=switch)
        assert reply.tool_calls and not reply.answer.strip(), reply.text
        assert choice == "required" or [call.name for call in reply.tool_calls] == ["trip"]
        for call in reply.tool_calls:
            if call.name == "trip":
                Trip.model_validate_json(json.dumps(call.arguments), strict=True)
            else:
                assert call.arguments == {}


@pytest.mark.parametrize(("name", "vocabulary"), CASES)
def test_the_grammar_allows_what_the_template_writes(name, vocabulary):
    model, forced = family(name, vocabulary), {"tools": TOOLS, "tool_choice": "required"}
    full = ("trip", {"note": "a\n<b>"} | PLAN[1] | {"by": 2, "fast": [True]})
    calls = [full] if name == "harmony" else [full, ("ping", {}), PLAN]
    assert allows(model, model.written("", "hm" * (vocabulary != "spelled"), calls), **forced)
    assert not allows(model, model.written(calls=[("trip", {"days": 2})]), **forced)
    assert not allows(model, model.written("No."), **forced)
    twice = model.written(calls=[PLAN, PLAN])
    assert not allows(model, twice, parallel_tool_calls=False, **forced)


@pytest.mark.parametrize(("name", "vocabulary"), CASES)
def test_a_strict_tool_leaves_the_choice_but_not_the_arguments(name, vocabulary):
    model, tools = family(name, vocabulary), [TRIP | {"strict": True}]
    assert allows(model, model.written("A < b."), tools=tools)
    assert allows(model, model.written("A < b." * (name != "harmony"), "", [PLAN]), tools=tools)
    assert not allows(model, model.written(calls=[("trip", {"days": 2})]), tools=tools)
    assert model.prepare(tools=TOOLS).request.grammar is None


@pytest.mark.parametrize("name", ["qwen_json", "harmony", "gemma4"])
@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_the_answer_follows_the_schema_after_any_reasoning(name, vocabulary):
    rng, model = random.Random(name + vocabulary), family(name, vocabulary)
    for thinks in (None, True, False):
        options = {"response_format": SCHEMA, "chat_template_kwargs": {"enable_thinking": thinks}}
        Trip.model_validate_json(wander(model, rng, **options).answer, strict=True)
    thoughtful, any_object = model.written("{}", "hm"), {"type": "json_object"}
    assert allows(model, thoughtful, response_format=any_object) == (vocabulary != "spelled")
    if name != "harmony":  # Its prompt ends alike with and without reasoning before it.
        assert not allows(model, thoughtful, response_format=any_object, reasoning_effort="none")
    assert not allows(model, model.written("[]"), response_format=any_object)


def test_granite_may_spell_its_tag_and_is_then_held_to_a_strict_tool():
    model, tools = family("granite"), [TRIP | {"strict": True}]
    good, bad = (
        model.written(calls=[call]).replace("<|tool_call|>", "<tool_call>")
        for call in (PLAN, ("trip", {}))
    )
    assert parts(model.read(good, tools=tools)) == ("", "", [PLAN])
    for choice in ("auto", "required"):
        assert allows(model, good, tools=tools, tool_choice=choice)
        assert not allows(model, bad, tools=tools, tool_choice=choice)


def test_a_call_too_large_to_force_is_refused_with_the_limit():
    many = tool("f", **{f"a{index}": {} for index in range(257)})
    large = tool("f", **{f"a{n}": {"$ref": "#/$defs/a", "title": f"{n}"} for n in range(200)})
    large["function"]["parameters"]["$defs"] = {"a": {"type": "integer"}}
    for offered, limit in [(many, "256 arguments"), (large, "1048576 characters")]:
        with pytest.raises(OptionError, match=limit):
            family("qwen_xml").prepare(tools=[offered], tool_choice="required")


def test_reasoning_cannot_be_ended_by_spelling_its_tag():
    model = family("qwen_json")
    options = {"response_format": SCHEMA, "chat_template_kwargs": {"enable_thinking": True}}
    matcher = model.prepare(**options).request.grammar.matcher()
    for token in model.tokens("hm</think"):
        matcher.advance(token)
    assert not matcher.allowed[model.tokens(">")[0]]


def test_with_tools_and_a_schema_a_reply_is_one_or_the_other():
    model, options = family("qwen_json"), {"tools": TOOLS, "response_format": SCHEMA}
    texts = [model.written(calls=[PLAN]), json.dumps(PLAN[1]), "No."]
    assert [allows(model, text, **options) for text in texts] == [True, True, False]
    assert parts(model.read(texts[1], **options)) == ("", texts[1], [])


def test_names_stay_text_in_a_grammar():
    model, key = family("qwen_xml"), "KEY\\ | /x/ é"
    tools = [tool("NAME.INDEX", [key], **{key: {"const": 'a" | "b'}})]
    reply = wander(model, random.Random(0), tools=tools, tool_choice="required")
    assert {json.dumps(each) for each in parts(reply)[2]} == {
        json.dumps(["NAME.INDEX", {key: 'a" | "b'}])
    }


@pytest.mark.parametrize("name", ["qwen_json", "qwen_xml", "gemma4"])
@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"a": {"type": "text"}}},
        {"properties": {"a": {"$ref": "#/$defs/none"}}},
        {"properties": {"a": {"type": "string", "pattern": "("}}},
        {"properties": {"a": {"type": "string", "minLength": "1"}}},
        {
            "properties": {"a": {"type": "string", "minLength": 3, "maxLength": 2}},
            "required": ["a"],
        },
        {"properties": {"a": {"enum": []}}, "required": ["a"]},
        {"properties": {"a": 5}},
        {"properties": [], "required": 5},
        {"properties": {"a": json.loads('{"items":' * 70 + "{}" + "}" * 70)}},
    ],
    ids=range(9),
)
def test_a_faulty_schema_of_a_forced_tool_is_refused(name, parameters):
    with pytest.raises(OptionError) as refusal:
        family(name).prepare(tools=[{"name": "f", "parameters": parameters}], tool_choice="f")
    assert refusal.value.option == "tools"
