import contextlib
import json
import os
import threading
import tracemalloc

import pytest

from moejax import InputError
from moejax.files import read_text
from moejax.text.corpus import cut_windows, read_corpus

ROWS = [
    {"id": "a1", "Text": "one\ntwo"},
    {"question": "three", "answer": "é", "task_id": "x", "score": 1},
    {"messages": [{"role": "user", "content": "four"}]},
]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)


@pytest.mark.parametrize("name", ["a.jsonl", "A.JSONL", "a.txt"])
@pytest.mark.parametrize("text", [LINES, "\ufeff\r\n" + LINES.replace("\n", "\r\n \r\n") + "\r\n"])
def test_json_lines_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    with pytest.warns(UserWarning, match="these are joined: question, answer$"):
        assert read_corpus(tmp_path / name) == "one\ntwo\n\nthree\né\n\nfour"


@pytest.mark.parametrize("name", ["a.json", "a.txt"])
@pytest.mark.parametrize("indent", [None, 0, 2])
@pytest.mark.filterwarnings("error")
def test_arrays_and_indented_rows_are_read_as_json_lines_are(tmp_path, name, indent):
    rows = [{"id": "a", "text": "one"}, {"conversations": [{"from": "human", "value": "two"}]}]
    parts = [json.dumps(each, indent=indent) for each in (rows, *rows)]
    for text in (parts[0], "\n\ufeff".join(parts[1:])):
        (tmp_path / name).write_text(text)
        assert read_corpus(tmp_path / name) == "one\n\ntwo"


def test_what_is_left_out_or_not_parsed_is_said(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": ""}\n{"text": "a"}\n{"text": null}\n{"ids": [1]}')
    with pytest.warns(UserWarning, match="2 of the rows have no text, the first on line 3"):
        assert read_corpus(tmp_path / "a.jsonl") == "a"
    (tmp_path / "a.jsonl").write_text('{"id": "x", "Title": "b", "text": "a", "score": 1}')
    with pytest.warns(UserWarning, match="and not these: title$"):
        assert read_corpus(tmp_path / "a.jsonl") == "a"
    (tmp_path / "a.txt").write_text(text := '{\n "name": "a"\n}\nand then prose')
    with pytest.warns(UserWarning, match="line 4, is not JSON .* read as plain text"):
        assert read_corpus(tmp_path / "a.txt") == text


def test_plain_text_loses_only_its_mark_and_line_endings(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbf{a}\r\n\r\nb\r")
    assert read_corpus(tmp_path / "a.txt") == "{a}\n\nb\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \r\n", "has no text"),
        (b'{"text": 1}', "has no text"),
        (b'{"text": "a"}\n\n{"text": ', "line 3, is not JSON"),
        (b'[\n{"text": "a"},\n{"text": "b"}', "line 3, is not JSON"),
        (b'["a" "b"]', "line 1, is not JSON"),
        (b'{"text": "a", "text": "b"}', "line 1, has the field 'text' twice"),
        (b"[" * 100000, "line 1, is not JSON"),
        ("a".encode("utf-16"), "not UTF-8"),
    ],
    ids=range(8),
)
def test_unusable_files(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_corpus(tmp_path / "a.jsonl")


def test_windows_are_the_first_or_are_spread_and_read_only_what_they_need():
    text, seen = "".join(letter * 10000 for letter in "abcd"), []

    def encode(excerpt):
        seen.append(len(excerpt))
        return [ord(letter) - 97 for letter in excerpt]

    assert cut_windows(text, encode, 4, 8)[:, 0].tolist() == [0, 0, 0, 0]
    assert cut_windows(text, encode, 4, 8, spread=True)[:, 0].tolist() == [0, 1, 2, 3]
    assert max(seen) < 1000
    assert cut_windows("a" * 20, encode, 4, 8).shape == (2, 8)
    with pytest.raises(InputError, match="has 7 tokens, and at least 8 are needed"):
        cut_windows("a" * 7, encode, 4, 8)


def test_token_ids_are_never_cut_in_two():
    text = ",".join(["100", "200", "300"] * 5000)
    assert set(cut_windows(text, None, 7, 16, spread=True).ravel()) == {100, 200, 300}


def test_text_of_long_tokens_is_not_tokenized_whole():
    seen = []

    def encode(excerpt):
        seen.append(len(excerpt))
        return [0] * (len(excerpt) // 50)

    for spread in (False, True):
        assert cut_windows(" " * 10**6, encode, 4, 8, spread=spread).shape == (4, 8)
    assert max(seen) <= 2 * 4 * 8 * 50


def test_an_endless_pipe_is_read_only_up_to_the_limit(tmp_path):
    def write():
        with contextlib.suppress(BrokenPipeError), (tmp_path / "pipe").open("wb", 0) as pipe:
            while True:
                pipe.write(b"a" * 2**16)

    os.mkfifo(tmp_path / "pipe")
    (writer := threading.Thread(target=write, daemon=True)).start()
    tracemalloc.start()
    with pytest.raises(InputError, match="pipe is larger than the limit of 8 MiB"):
        read_text(tmp_path / "pipe", 2**23)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    writer.join(10)
    assert peak < 2 * 2**23 and not writer.is_alive()
