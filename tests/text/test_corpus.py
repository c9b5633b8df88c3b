import json

import pytest

from moejax import InputError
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
    assert read_corpus(tmp_path / name) == "one\ntwo\n\nthree\né\n\nfour"


def test_plain_text_loses_only_its_mark_and_line_endings(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbf{a}\r\n\r\nb\r")
    assert read_corpus(tmp_path / "a.txt") == "{a}\n\nb\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \r\n", "has no text"),
        (b'{"text": 1}', "has no text"),
        (b'{"text": "a"}\n\n{"text": ', "line 3, is not JSON"),
        (b"[" * 100000, "line 1, is not JSON"),
        ("a".encode("utf-16"), "not UTF-8"),
    ],
    ids=range(5),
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
