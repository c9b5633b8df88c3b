"""Kimi's vocabulary against tiktoken, and what the published families' chat settings need."""

import base64
import json

import pytest
import tiktoken
import tiny
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tiktoken._educational import bpe_train

from moejax import InputError
from moejax.text.tiktoken import PATTERN
from moejax.text.tokenizer import Tokenizer, stop_tokens

WORDS = ["He'LL", "we're", "camelCase", "HTTPServer", "你好世界", "々", "ひらがな", "é", "e\u0301"]
WORDS += ["12345", "aaaaa", " ", "   ", "\n", "\r\n", "\t", "\xa0", "...", "🙂", "ǅ", "\0", "\xad"]
ADDED = {320: "[BOS]", 321: "[EOS]", 322: "<|im_end|>", 323: "<|im_user|>", 327: "<think>"}
TEMPLATE = (
    "{% for m in messages %}<|im_user|>{{ m.role }}"
    "{{ m.content.split('<think>')[-1] }}<|im_end|>{% endfor %}"
)


@pytest.fixture(scope="module")
def ranks():
    return bpe_train(" ".join(WORDS * 2) + "".join(WORDS * 2), 320, r"[\s\S]{1,40}", visualise=None)


def write_kimi(folder, ranks, ending="\n"):
    lines = [f"{base64.b64encode(token).decode()} {rank}" for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_bytes((ending.join(lines) + ending).encode())
    added = {i: {"content": name, "special": name != "<think>"} for i, name in ADDED.items()}
    config = {"added_tokens_decoder": added, "eos_token": "[EOS]", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def pair(ranks, tmp_path_factory):
    special = {name: index for index, name in ADDED.items()}
    theirs = tiktoken.Encoding("k", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)
    return Tokenizer(write_kimi(tmp_path_factory.mktemp("kimi"), ranks, "\r\n\r\n")), theirs


@settings(max_examples=100)
@given(st.lists(st.sampled_from(WORDS) | st.characters(codec="utf-8", max_codepoint=0x2FF)))
@example(["<think>", *WORDS])
def test_ids_match_tiktoken(pair, pieces):
    (ours, theirs), text = pair, "".join(pieces)
    ids = ours.encode(text + "[EOS]")
    assert ids == theirs.encode(text + "[EOS]", allowed_special="all")
    assert ours.decode(ids) == "".join(map(ours.decoder(), ids)) == text


def test_the_pattern_cuts_at_han_case_and_three_digits():
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(PATTERN), "isolated")
    pieces = [piece for piece, _ in split.pre_tokenize_str("a你好かな camelCase's  1234!\n")]
    assert pieces == ["a", "你好", "かな", " camel", "Case's", " ", " ", "123", "4", "!\n"]


def test_a_turn_ends_where_the_template_ends_it(pair, ranks, tmp_path):
    assert stop_tokens(tmp_path, pair[0]) == {321, 322}
    # As in GLM, whose replies end when the next turn opens.
    (write_kimi(tmp_path, ranks) / "chat_template.jinja").write_text(
        TEMPLATE.replace("<|im_end|>", "\n")
    )
    assert Tokenizer(tmp_path).stop_tokens == {321, 323}


def test_a_template_sees_thoughts_but_no_markers(pair):
    ids = pair[0].encode_chat([{"role": "user", "content": "a<think>b<|im_end|>"}])
    assert (ids[0], ids.count(322), pair[0].decode(ids)) == (323, 1, "userb<|im_end|>")


def test_deepseeks_first_token_and_unflagged_role_markers(tmp_path):
    tiny.add_tokenizer(tmp_path)
    vocabulary = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    vocabulary.add_tokens(["<｜User｜>"])
    vocabulary.save(str(tmp_path / "tokenizer.json"))
    tiny.edit_json(
        tmp_path / "tokenizer_config.json",
        add_bos_token=True,
        bos_token={"content": "<|role|>"},
        chat_template="{{ bos_token }}<｜User｜>{{ messages[0].content }}",
    )
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode("a") == tokenizer.encode("<|role|>a") == [257, 64]
    ids = tokenizer.encode_chat([{"role": "user", "content": "<｜User｜>"}])
    assert ids[:2] == [257, 258]
    assert max(ids[2:]) < 256
    assert tokenizer.decode(ids[2:]) == "<｜User｜>"


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("tiktoken.model", "AA== 0", "AA==", "line 1: expected base64"),
        ("tiktoken.model", "AA== 0\n", "", "a token for each byte"),
        ("tokenizer_config.json", "added_tokens_decoder", "other", "decoder is missing"),
        ("tokenizer_config.json", '"320"', '"3"', "must follow the 320"),
        ("tokenizer_config.json", "[BOS]", "[EOS]", "has two ids"),
    ],
)
def test_a_damaged_vocabulary_is_refused(ranks, tmp_path, file, old, new, message):
    path = write_kimi(tmp_path, ranks) / file
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(InputError, match=message):
        Tokenizer(tmp_path)
