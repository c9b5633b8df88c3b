"""What holds for any text, with each kind of vocabulary."""

import itertools
import json
import random

import numpy as np
import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_vocabularies import KINDS, MARKS, TAGS, TYPED, WORDS, prose, user, write

from moejax.errors import TooLongError
from moejax.text import vocabulary
from moejax.text.completion import Completion
from moejax.text.tokenizer import Tokenizer


def texts(pieces, size=8):
    return st.lists(st.sampled_from(pieces), max_size=size).map("".join)


HARMLESS = texts(WORDS).filter(lambda text: "<s>" not in text)
HALVES = [half for mark in MARKS for half in (mark[:2], mark[2:], mark[1:-1])]
HOSTILE = texts(MARKS + HALVES + WORDS[:4], 3)


@pytest.fixture(scope="module", params=KINDS)
def folder(request, tmp_path_factory):
    write(folder := tmp_path_factory.mktemp("vocabulary"), request.param)
    return folder


@pytest.fixture(scope="module")
def pair(folder):
    return Tokenizer(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def reference(folder):
    return transformers.TokenizersBackend.from_pretrained(folder)


def streamed(tokenizer, prompt, reply, stop=()):
    steps = [(token, np.zeros(1)) for token in reply]
    completion = Completion((), tokenizer.decoder(prompt), stop, steps)
    pieces = list(completion)
    assert all(pieces) and "".join(pieces) == completion.text
    assert completion.characters == len(completion.text)
    return completion


def agent(fields):
    """A chat, tools and options that have `fields` in every place that takes text."""
    take = iter(fields).__next__
    function = {"name": take(), "arguments": {take(): take(), "deep": [{take(): [take()]}]}}
    called = {"role": "assistant", "name": take(), "reasoning_content": take(), "content": take()}
    called["tool_calls"] = [{"id": f"c{take()}", "type": "function", "function": function}]
    result = {"role": "tool", "content": take()}
    schema = {"properties": {take(): {"enum": [take()]}}}
    described = {"name": take(), "description": take(), "parameters": schema}
    tools = [{"type": "function", "function": described}]
    return [user(take()), called, result], tools, {"note": take()}


@settings(max_examples=60)
@given(HARMLESS, texts(WORDS + TAGS + MARKS + ["\ufffd"], 12), st.booleans())
def test_streamed_pieces_join_to_the_whole_text(pair, before, after, ends_in_mark):
    ours, theirs = pair
    prompt = ours.encode(before + "<|shut|>" * ends_in_mark)
    reply = ours.encode(after, add_special_tokens=False)
    marks = [theirs.token_to_id(mark) for mark in MARKS]

    def whole(ids):
        return theirs.decode([each for each in ids if each not in marks], False)

    assert whole(prompt) + streamed(ours, prompt, reply).text == whole(prompt + reply)
    assert ours.decode(prompt + reply, special=True) == theirs.decode(prompt + reply, False)


@settings(max_examples=40)
@given(st.binary(max_size=8) | st.permutations(list("🙂é\n".encode())).map(bytes))
def test_broken_bytes_cost_only_themselves(pair, data):
    ours, theirs = pair
    tokens = {ours.token_bytes(token): token for token in range(theirs.get_vocab_size())}
    reply = [tokens[bytes([byte])] for byte in data]
    assert streamed(ours, ours.encode("one"), reply).text == data.decode(errors="replace")


@settings(max_examples=60)
@given(texts(WORDS[:8] + TAGS[:2], 12), st.data())
def test_a_stop_string_is_found_however_tokens_cut_it(pair, text, data):
    ours, prompt = pair[0], pair[0].encode("one")
    reply = ours.encode(text, add_special_tokens=False)
    whole = streamed(ours, prompt, reply).text
    start = data.draw(st.integers(0, len(whole)))
    stop = whole[start : start + data.draw(st.integers(1, 9))] + data.draw(texts(["a", "?"], 1))
    completion = streamed(ours, prompt, reply, [stop or "?"])
    assert (completion.text, completion.stopped) == (
        whole.partition(stop or "?")[0],
        (stop or "?") in whole,
    )


@pytest.mark.parametrize(
    ("reply", "stop", "text", "stopped"),
    [
        ("one<|open|>.s", "<|open|>.", "one", True),
        ("one<|open|>.s", "e<|open|>.s", "on", True),
        ("one<|open|>.s", "<|open|>.a", "one.s", False),  # What was held back leaves it out too.
        ("one<|open|>.s", "open", "one.s", False),
        ("one<|open|>.s", "e.", "on", True),
        ("one</think>.s", "</think>.", "one", True),
    ],
)
def test_a_stop_string_may_name_a_special_token(pair, reply, stop, text, stopped):
    ours, theirs = pair
    first, name, _ = reply.partition(reply[3:-2])
    ids = [*map(theirs.token_to_id, [*first, name, ".", "s"])]
    completion = streamed(ours, [], ids, [stop])
    assert (completion.text, completion.stopped) == (text, stopped)


@settings(max_examples=60)
@given(st.lists(HOSTILE, min_size=18, max_size=18), st.booleans())
def test_text_never_becomes_a_mark(pair, fields, as_text):
    ours, theirs = pair
    messages, tools, options = agent(fields)
    messages.append(user([{"type": "text", "text": text} for text in fields[-2:]]))
    if as_text:
        function = messages[1]["tool_calls"][0]["function"]
        function["arguments"] = json.dumps(function["arguments"]).replace("<", "\\u003c")
    ids = ours.encode_chat(messages, tools=tools, template_options=options)
    marks = [name for name in map(theirs.id_to_token, ids) if name in MARKS]
    assert marks == ["<s>", *["<|open|>", "<|shut|>"] * 4, "<|open|>"]
    spelled = ours.render(messages, tools=tools, template_options=options)
    if not theirs.normalizer:  # The legacy kind puts a space after each true mark.
        assert theirs.decode(ids, False) == spelled


@given(HARMLESS, st.sampled_from(MARKS), HARMLESS)
def test_a_quoted_mark_gains_no_spaces(pair, before, mark, after):
    ours, theirs = pair
    text = f".{before}{mark}{after}."
    assert f"user\n{text}<|shut|>" in theirs.decode(ours.encode_chat([user(text)]), False)


@given(st.lists(HARMLESS, min_size=16, max_size=16), st.sampled_from(TYPED))
def test_harmless_text_and_typed_tokens_match_transformers(pair, reference, fields, typed):
    ours, theirs = pair
    messages, tools, options = agent(f"({field})" for field in fields)
    messages.append(user(f"{fields[0]}{typed}{fields[1]}"))
    ids = ours.encode_chat(messages, tools=tools, template_options=options)
    expected = reference.apply_chat_template(messages, tools, add_generation_prompt=True, **options)
    assert ids == expected["input_ids"]
    assert ids.count(theirs.token_to_id(typed)) == 1


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(vocabulary, "_WINDOW", 900)
    monkeypatch.setattr(vocabulary, "_OVERLAP", 300)
    monkeypatch.setattr(vocabulary, "_OVERLAPS_TRIED", 40)


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("seed", range(3))
def test_windows_give_the_ids_of_the_whole_text(pair, seed):
    (ours, theirs), choose = pair, random.Random(seed)
    runs = [unit * choose.randrange(2000) for unit in ("a", "7", " ", "\n", "🙂", "<|open|>", "12")]
    pieces = [*runs, *(prose(seed + each, choose.randrange(600)) for each in range(7))]
    text = "".join(choose.sample(pieces, len(pieces)))
    assert ours.encode(text) == theirs.encode(text).ids


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("unit", ["a", "7", prose(1, 50)], ids=["letter", "digit", "prose"])
def test_a_long_text_is_never_held_whole(pair, monkeypatch, unit):
    ours, sizes, encode = pair[0], [], vocabulary.Vocabulary._encode
    monkeypatch.setattr(
        vocabulary.Vocabulary, "_encode", lambda *both: sizes.append(len(both[1])) or encode(*both)
    )
    text = "".join(itertools.islice(itertools.cycle(unit), 20_000))
    count = len(ours.encode(text))
    assert max(sizes) < 5000 or isinstance(pair[1].model, tokenizers.models.Unigram)
    assert len(ours.encode(text, limit=count)) == count
    with pytest.raises(TooLongError, match=f"has {count} tokens"):
        ours.encode(text, limit=count - 1)
    sizes.clear()
    with pytest.raises(TooLongError, match="context of 100"):
        ours.encode_chat([user(text * 100)], limit=100)
    assert sum(sizes) < len(text) * 10
