import json
from typing import Literal

import numpy as np
import pydantic
import pytest
import tiny
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from moejax.errors import InputError
from moejax.text.grammar import MAX_DIGITS, Grammar, Vocabulary, json_rule
from moejax.text.tokenizer import Tokenizer

SIZE = 400  # Beyond either tokenizer's.


class Tree(pydantic.BaseModel, extra="forbid", strict=True):
    kind: Literal["é😀", "a b"]
    name: str = pydantic.Field(min_length=1, max_length=3)
    size: int = pydantic.Field(ge=-5, le=120)
    child: "Tree | None"


def add_sentencepiece(folder):
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", '▁{"', "▁b", '":', "é"]
    model = tokenizers.models.BPE({p: n for n, p in enumerate(pieces)}, [], byte_fallback=True)
    tokenizer, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(["<unk>", "<|end|>", "<|role|>"])
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module", params=[tiny.add_tokenizer, add_sentencepiece])
def pair(request, tmp_path_factory):
    request.param(folder := tmp_path_factory.mktemp("grammar"))
    tokenizer = Tokenizer(folder)
    return tokenizer, Vocabulary(tokenizer, SIZE, {tokenizer.control_token("<|end|>"), SIZE - 1})


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    tiny.add_tokenizer(folder := tmp_path_factory.mktemp("bytes"))
    return Tokenizer(folder)


@pytest.fixture(scope="module")
def vocabulary(tokenizer):
    return Vocabulary(tokenizer, SIZE, [tiny.END])


def accepts(grammar, ids):
    matcher = grammar.matcher()
    for token in ids:
        if not matcher.allowed[token]:
            return False
        matcher.advance(token)
    return matcher.allowed[tiny.END]


@given(st.integers(0, 2**32))
def test_any_walk_through_the_masks_validates(pair, seed):
    tokenizer, vocabulary = pair
    matcher = Grammar.json(vocabulary, Tree.model_json_schema()).matcher()
    generator, ids = np.random.default_rng(seed), []
    while (allowed := set(np.flatnonzero(matcher.allowed).tolist())) != vocabulary.stops:
        assert not allowed & {*vocabulary.stops, tokenizer.control_token("<|role|>"), SIZE - 2}
        ids.append(int(generator.choice(sorted(allowed))))
        matcher.advance(ids[-1])
    Tree.model_validate_json(tokenizer.decode(ids))


def test_json_mode_takes_any_object_with_bounded_whitespace(tokenizer, vocabulary):
    grammar, value = Grammar.json(vocabulary), {"a": [1, {"b": "<|end|> ü"}], "c": None}
    for text, expected in [
        (json.dumps(value, ensure_ascii=False), True),
        (json.dumps(value, ensure_ascii=False, indent=4), True),
        (json.dumps({"é": "ü😀"}), True),
        ('{"a": "\\ud83d"}', False),
        ("[1]", False),
        ('{"a":\n\n1}', False),
        ('{"a":  1}', False),
    ]:
        ids = [token for letter in text for token in tokenizer.encode(letter)]
        assert accepts(grammar, ids) == expected


@pytest.mark.parametrize(
    ("schema", "before", "after", "may_go_on"),
    [
        ({"type": "integer"}, "-", "", False),
        ({"type": "array", "items": {"type": "number"}}, "[1, 0.", "]", False),
        (None, '{"a": ', "}", False),
        ({"type": "string"}, '"', '"', True),
        ({"type": "string", "pattern": "^[0-9a-f]{40,}$"}, '"', '"', True),
        ({"type": "string", "pattern": "^([0-9]{40}|[0-9]{64})$"}, '"', '"', True),
    ],
)
def test_a_number_ends_and_digits_in_a_string_need_not(
    tokenizer, vocabulary, schema, before, after, may_go_on
):
    grammar = Grammar.json(vocabulary, schema)
    texts = (before + "1" * count + after for count in (MAX_DIGITS, 64))
    assert [accepts(grammar, tokenizer.encode(text)) for text in texts] == [True, may_go_on]


def test_lark_text_can_name_special_tokens(tokenizer, vocabulary):
    rule = json_rule({"type": "integer", "not": {"const": 3}}, strict=False)
    grammar = Grammar(vocabulary, f"start: /.*/ <[257]> value\nvalue: {rule}")
    assert accepts(grammar, tokenizer.encode("Hm<|role|>12"))
    assert not accepts(grammar, tokenizer.encode("Hm<|role|>a"))


def chain(count, link):
    parts = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(count)}
    return {"$ref": "#/$defs/0", "$defs": parts | {str(count): {"type": "null"}}}


def test_the_longest_chain_of_references_does_not_overflow_the_stack(tokenizer, vocabulary):
    grammar = Grammar.json(vocabulary, chain(2000, lambda next: {"items": next}))
    assert accepts(grammar, tokenizer.encode("[[]]"))


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ([], "must be an object"),
        ({"type": "word"}, "Invalid type: word$"),
        ({"const": float("nan")}, "not valid JSON"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
        ({"$ref": "#"}, "cannot be met"),
        (
            {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]},
            "cannot be met",
        ),
        ({"$ref": "other.json"}, "none is fetched"),
        ({"$ref": "#/$defs/lost"}, "lost"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"const": "a" * 2**18}, "limit is 262144 characters"),
        (json.loads('{"items":' * 64 + "{}" + "}" * 64), "limit is 64 levels"),
        (chain(3000, lambda next: next), "limit is 8192"),
    ],
)
def test_a_bad_schema_is_refused_with_its_cause(vocabulary, schema, message):
    with pytest.raises(InputError, match=message):
        Grammar.json(vocabulary, schema)
