"""The options of replies, files of prompts, and text through pipes."""

import json
import sys

import numpy as np
import pytest

from moejax.cli import main, terminal
from moejax.engine.context import Context
from moejax.engine.requests import Update
from moejax.model import Model


@pytest.fixture(autouse=True)
def loaded_once(monkeypatch, model):
    monkeypatch.setattr("moejax.load", lambda *_, **__: model)


def test_seeds(run, store, model, tmp_path):
    (path := tmp_path / "prompts.txt").write_text("Hi\n" * 3)

    def replies(*seed):
        options = "--prompts", path, "--temperature", 2, "--max-tokens", 8, "--json"
        return [tuple(r["token_ids"]) for r in run("generate", store, *options, *seed)["replies"]]

    apart = replies()
    assert len(set(apart)) == 3 and replies() == apart
    assert replies("--seed", 0) == apart[:1] * 3
    assert len({*replies("--seed", -1), *replies("--seed", -1), *apart}) == 9


@pytest.mark.parametrize("command", [["generate", "Hi"], ["chat"]])
def test_flags_reach_the_python_api(run, store, monkeypatch, tmp_path, command):
    stream, seen = Model.stream, {}
    monkeypatch.setattr(Model, "stream", lambda *a, **k: seen.update(k) or stream(*a, **k))
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": [1, "é"]}}}
    (tmp_path / "schema.json").write_text(json.dumps(schema), encoding="utf-8-sig")
    flags = "--presence-penalty=1 --frequency-penalty=0.5 --repetition-penalty=1.25"
    flags += " --reasoning-effort=Low --template-option=terse=false --template-option=role=[1]"
    options = *flags.split(), "--json-schema", tmp_path / "schema.json"
    with pytest.warns(UserWarning, match="template does not read") as said:
        output = run(command[0], store, *command[1:], *options, stdin=b"Hi\n")
    assert [str(each.message).split()[-1] for each in said] == ["terse", "reasoning_effort"]
    assert json.loads(output) == [1, "é"]
    penalties = [seen[f"{name}_penalty"] for name in ("presence", "frequency", "repetition")]
    assert (penalties, seen["reasoning_effort"]) == ([1, 0.5, 1.25], "low")
    assert seen["chat_template_kwargs"] == {"terse": False, "role": [1]}


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--json-schema={", "--json-schema is not valid JSON"),
        ("--json-schema=nowhere.json", "cannot read nowhere.json"),
        ("--template-option=enable_thinking=False", "takes a key and JSON"),
        ("--presence-penalty=3", "from -2 to 2"),
        ("--seed=-2", "or -1"),
    ],
)
def test_bad_options_are_refused_before_a_model_is_loaded(run, monkeypatch, option, message):
    monkeypatch.setattr("moejax.load", None)
    assert message in run("chat", "nowhere", option, status=2)


def test_reasoning_is_shown_apart_from_the_answer(run, store, model, monkeypatch, capsys):
    written = "<think>\nSmall sums.\n</think>\n\nFour."
    tokens = [*model.tokenize(written), *model.stop_tokens]

    def scripted(_, requests):
        for token in tokens[: requests[0].max_tokens]:
            yield 0, Update(requests[0], False, token, np.zeros(3))

    monkeypatch.setattr(Context, "run", scripted)
    result = run("generate", store, "2+2?", "--json")
    assert [result[k] for k in ("text", "reasoning", "answer")] == [written, "Small sums.", "Four."]
    assert run("chat", store, stdin=b"2+2?\nSure?\n") == "Four.\nFour.\n"
    for most, answer, aside in [(99, "Four.\n", "Small sums.\n\n"), (13, "\n", "Small\n(it rea")]:
        monkeypatch.setattr(sys, "argv", ["", "generate", "model", "?", f"--max-tokens={most}"])
        with pytest.raises(SystemExit):
            main()
        output = capsys.readouterr()
        assert output.out == answer and output.err.startswith(f"Reasoning: {aside}")


def test_a_rows_system_message_and_roles_reach_the_model(run, store, model, tmp_path):
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    rows = [{"system": "Be brief", "prompt": "Hi"}, {"prompt": messages}]
    (path := tmp_path / "a.json").write_text(json.dumps(rows, indent=2))
    replies = run("generate", store, "--prompts", path, "--max-tokens", 6, "--json")["replies"]
    assert [each["text"] for each in replies] == [model.generate(messages, max_tokens=6)] * 2
    odd = [{"role": "SYSTEM", "content": "Be brief"}, {"role": "human", "content": "Hi"}]
    assert np.array_equal(model.encode(odd), model.encode(messages))


def test_a_prompt_that_is_too_long_is_named_by_its_index_and_line(run, store, tmp_path):
    (path := tmp_path / "a.txt").write_text(f"a\n\n\n{'x' * 2000}\nb\n")
    error = run("generate", store, "--prompts", path, status=2)
    assert "a.txt, line 4: prompt 1 " in error and "context" in error


@pytest.mark.parametrize("command", [["generate", "-"], ["chat"]])
def test_standard_input_is_read_only_up_to_the_limit(run, store, monkeypatch, command):
    monkeypatch.setattr(terminal, "MAX_PROMPT_BYTES", 2**20)
    error = run(command[0], store, *command[1:], stdin=b"x" * 2**23, status=2)
    assert "the limit of 1 MiB" in error and sys.stdin.buffer.tell() <= 2**21
