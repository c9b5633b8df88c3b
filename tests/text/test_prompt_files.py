import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moejax import InputError
from moejax.text import prompt_files
from moejax.text.prompt_files import read_numbered_prompts, read_prompts


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


ASKED, GUIDED = turns(("user", "Hi")), turns(("system", "Be brief"), ("user", "Hi"))


@pytest.fixture
def read(tmp_path):
    def read(*rows):
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, ["first", *rows])))
        return read_prompts(tmp_path / "a.jsonl")[1:]

    return read


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"id": 1, "System": "Be brief", "prompt": "Hi"}, GUIDED),
        ({"system": "Be brief", "messages": ASKED}, GUIDED),
        ({"system": "Be brief", "messages": GUIDED}, GUIDED),
        ({"system": None, "prompt": "Hi", "tools": []}, "Hi"),
        ({"prompt": GUIDED}, GUIDED),
        ({"prompt": ["Hi"]}, "Hi"),
        ({"prompt": [1, 2]}, [1, 2]),
        (GUIDED, GUIDED),
        ({"messages": [{"Role": " User", "Content": "Hi"}]}, ASKED),
        (
            {"conversations": [{"from": who, "value": "a"} for who in ("Human", "gpt", "human")]},
            turns(("user", "a"), ("assistant", "a"), ("user", "a")),
        ),
        ({"instruction": "Add", "input": "1, 2"}, "Add\n\n1, 2"),
        ({"instruction": "Hi", "input": "", "system": "Be brief"}, GUIDED),
    ],
)
def test_rows_as_data_sets_have_them(read, row, expected):
    assert read(row) == [expected]


@pytest.mark.parametrize(
    ("row", "expected", "message"),
    [
        ({"instruction": "Hi", "output": "a", "text": "Q: Hi"}, "Hi", "prompts: output, text$"),
        ({"prompt": "Hi", "messages": GUIDED}, GUIDED, "prompts: prompt$"),
        ({"prompt": "a or b?", "choices": ["a", "b"]}, "a or b?", "prompts: choices$"),
        ({"turns": ["Hi", "And?"]}, "Hi", "turns after the first"),
        (turns(("user", "a"), ("gpt", "b")), turns(("user", "a"), ("assistant", "b")), "line 2"),
    ],
)
def test_what_is_left_out_is_named(read, row, expected, message):
    with pytest.warns(UserWarning, match=message):
        assert read(row) == [expected]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": ["a", "b"]}, "a list of 2 texts"),
        ({"prompt": {"text": "a"}}, "no prompt: its prompt is"),
        ({"prompt": "a", "text": "b"}, "both 'prompt' and 'text'"),
        ({"prompt": "a", "Prompt": "b"}, "two fields"),
        ({"prompt": "a", "temperature": 0}, "'temperature'"),
        ({"prompt": "a", "input": "b"}, "'input' beside 'prompt'"),
        ({"messages": ASKED, "tools": [{}]}, "'tools' beside 'messages'"),
        ({"instruction": "a", "history": [["b", "c"]]}, "'history'"),
        ({"system": "Be long", "messages": GUIDED}, "two system messages"),
        ({"system": "a", "prompt": [1]}, "a system message beside token ids"),
        ({"system": ["a"], "prompt": "b"}, ".* as its system, which must be text"),
        ({"messages": json.dumps(ASKED)}, "text as its 'messages'"),
        ({"messages": [{"user": "a"}]}, "a message that lacks"),
        ({"question": "a"}, "no prompt"),
        (None, "no prompt"),
    ],
)
def test_a_row_that_cannot_be_honoured_is_refused_by_its_line(read, row, message):
    with pytest.raises(InputError, match=f"a.jsonl, line 2, has {message}"):
        read(row)


@given(st.lists(st.text(min_size=1), min_size=1), st.sampled_from([None, 1]), st.booleans())
def test_any_layout_of_json_gives_the_rows_and_their_lines(tmp_path_factory, texts, indent, array):
    rows = [{"prompt": text} for text in texts]
    parts = [
        json.dumps(each, indent=indent, ensure_ascii=False) for each in ([rows] if array else rows)
    ]
    (path := tmp_path_factory.getbasetemp() / "rows").write_bytes("\r\n".join(parts).encode())
    starts = [1 + (array + 3 * n if indent else n * (not array)) for n in range(len(rows))]
    assert read_numbered_prompts(path) == list(zip(starts, texts, strict=True))


def test_an_array_of_messages_is_one_conversation(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(GUIDED, indent=2))
    assert read_prompts(tmp_path / "a.json") == [GUIDED]


@pytest.mark.parametrize("line", ["a\n", '{"prompt": "a"}\n'])
def test_rows_past_the_limit_are_not_parsed(tmp_path, monkeypatch, line):
    monkeypatch.setattr(prompt_files, "MAX_PROMPTS", 10)
    size = (tmp_path / "a").write_text(line * 10**6)
    tracemalloc.start()
    with pytest.raises(InputError, match="too many prompts; give from 1 to 10"):
        read_prompts(tmp_path / "a")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * size


def test_a_prompt_past_the_limit_is_refused_by_its_place(read, monkeypatch):
    monkeypatch.setattr(prompt_files, "MAX_PROMPT_BYTES", 10)
    with pytest.raises(InputError, match=r"line 3: prompt 2 .* longer than the limit"):
        read("a" * 10, "a" * 11)


def test_a_table_is_not_taken_for_lines_in_silence(tmp_path):
    (tmp_path / "a.CSV").write_text("prompt\nHi\n")
    with pytest.warns(UserWarning, match="even a header"):
        assert read_prompts(tmp_path / "a.CSV") == ["prompt", "Hi"]
