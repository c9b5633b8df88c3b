"""Real servers on loopback, and the clients that people have."""

import concurrent.futures
import contextlib
import functools
import gc
import json
import re
import sys
import time
from pathlib import Path

import jax
import numpy as np
import openai
import pytest
import tiny
from http_calls import (
    CHAT,
    HI,
    MESSAGES,
    NO_END,
    RESPONSES,
    SHAPES,
    SMALLEST,
    TEXT,
    call,
    metrics,
    send,
    wait_for,
)
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model

import moejax
from moejax.cli.gates import gate_option
from moejax.engine.drafting import Costs
from moejax.evaluation.harness import MoejaxLM
from moejax.serving.server import running

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's word on completions.


@pytest.fixture(scope="module")
def url(model):
    with running(model, **SHAPES, max_tokens=600) as url:
        yield url


@pytest.fixture(scope="module")
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_a_request_can_name_a_saved_gate_and_no_file(model, tmp_path, monkeypatch):
    own = moejax.Model(tiny.copy(model.folder, tmp_path), model.identity, model.executor)
    vars(own)["neuron_levels"] = model.neuron_levels
    own.save_gate("mine", "top:1")
    monkeypatch.chdir(own.folder)
    Path("good.py").write_text("import moejax\ngate = moejax.Top(2)")
    Path("evil.py").write_text("open('ran', 'w')")
    with running(own, **SHAPES, gate=gate_option("good.py:gate")) as url:

        def ask(**fields):
            return call(url, TEXT, {"prompt": "a", "seed": 1, **fields} | NO_END)

        def text(**fields):
            return ask(**fields)[1]["choices"][0]["text"]

        assert text(gate="mine") == text(model="tiny@mine") == text(gate="top:1")
        assert text() == text(gate="top:2")
        for name in "evil.py:gate", "./evil.py:gate", "good.py:gate", "evil.py", "../copy/evil":
            for status, body in ask(gate=name), ask(model=f"tiny@{name}"):
                assert status == 400 and "unknown gate" in body["error"]["message"]
    assert not Path("ran").exists()


def test_chat_whole_and_streamed(client, model):
    assert [card.id for card in client.models.list()] == [client.models.retrieve("tiny").id]
    expected = model.stream(HI, gate="top:1", max_tokens=9, temperature=1, seed=3).finish()
    parts = [{"type": "text", "text": letter} for letter in "Hi"]
    ask = {"messages": [{"role": "user", "content": parts}], "seed": 3, "max_completion_tokens": 9}
    whole = client.chat.completions.create(model="tiny@top:1", **ask, presence_penalty=0, user="a")
    [choice] = whole.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert (choice.finish_reason, choice.mean_refined) == ("length", 1)

    *chunks, last = client.chat.completions.create(
        model="tiny",
        **ask,
        stream=True,
        stream_options={"include_usage": True},
        logprobs=True,
        top_logprobs=2,
        extra_body={"gate": "top:1"},
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(each.delta.content for each in choices) == expected.text
    assert [each.finish_reason for each in choices] == [None] * 8 + ["length"]
    entries = [entry for each in choices for entry in each.logprobs.content]
    assert [bytes(entry.bytes) for entry in entries] == [
        model.tokenizer.token_bytes(token) for token in expected.token_ids
    ]
    assert all(
        e.top_logprobs[0].logprob >= max(e.logprob, e.top_logprobs[1].logprob) for e in entries
    )
    length = len(model.encode(HI))
    assert (last.choices, last.usage.prompt_tokens, last.usage.total_tokens) == (
        [],
        length,
        length + 9,
    )
    assert last.usage.prompt_tokens_details.cached_tokens == length - 1


def test_a_seeded_request_is_the_same_alone_and_among_eight_others(client, model, compilations):
    def ask(seed):
        extra = NO_END | {"return_token_ids": True, "gate": f"top:{seed % 2}", "top_k": 50 * seed}
        prompt = tiny.tokens(3 + 40 * seed, seed).tolist()
        reply = client.completions.create(
            model="tiny", prompt=prompt, max_tokens=20, top_p=0.9, seed=seed, extra_body=extra
        )
        return reply.choices[0].token_ids

    with concurrent.futures.ThreadPoolExecutor(9) as threads:
        together = list(threads.map(ask, range(9)))
    assert together == list(map(ask, range(9))) and compilations == []
    options = {
        "gate": "none",
        "max_tokens": 20,
        "temperature": 1,
        "top_p": 0.9,
        "ignore_stop": True,
    }
    assert together[0] == model.generate(tiny.tokens(3), **options)


def test_a_server_drafts_without_compiling_and_counts_that(url, model, compilations, monkeypatch):
    monkeypatch.setattr(Costs, "observe_check", lambda *_: None)
    coin = {"logit_bias": {70: 99, 71: 100}, "temperature": 0.5, "max_tokens": 90, "seed": 1}
    with running(model, draft="ngram", **SHAPES) as drafting:
        compilations.clear()
        assert tokens_of(drafting, **coin, n=2) == tokens_of(url, **coin, n=2)
        found = metrics(drafting)
    assert found["drafted_tokens_total"] > found["accepted_tokens_total"] > 0 and not compilations
    with (
        pytest.raises(moejax.InputError, match="draft must be"),
        running(model, draft="x", **SHAPES),
    ):
        pass


def test_how_replies_end(client, model):
    def ask(stream=False, **fields):
        options = {"model": "tiny", "prompt": "Hi", "seed": 1, "max_tokens": 600}
        reply = client.completions.create(**options | fields, stream=stream)
        return [chunk.choices[0] for chunk in reply] if stream else reply

    whole = ask()
    assert whole.choices[0].finish_reason == "stop" and whole.usage.completion_tokens < 600
    longer = whole.usage.completion_tokens + 2
    assert ask(max_tokens=longer, extra_body=NO_END).usage.completion_tokens == longer
    assert ask(stop="<|end|>", extra_body=NO_END).choices[0].text == whole.choices[0].text

    text = whole.choices[0].text
    stop = re.search("[!-~]{2}", text[2:])[0]  # Two tokens.
    chunks = ask(True, stop=["never", stop])
    assert "".join(each.text for each in chunks) == text.partition(stop)[0]
    assert chunks[-1].finish_reason == "stop"
    assert (
        ask(max_tokens=12, stop=text[:1] + "never").choices[0].text
        == ask(max_tokens=12).choices[0].text
    )

    several = ask(prompt=["Ho", "Hi"], n=2, max_tokens=12)
    assert [each.index for each in several.choices] == [
        0,
        1,
        2,
        3,
    ] and several.usage.prompt_tokens == 4
    assert several.choices[3].text != several.choices[2].text == ask(max_tokens=12).choices[0].text


def test_echo_with_logprobs(client, model):
    prompt = "é<|end|>ab"
    ids = model.tokenize(prompt)
    for given, more in [(prompt, 0), (ids, 1)]:
        [choice] = client.completions.create(
            model="tiny", prompt=given, echo=True, logprobs=20, max_tokens=more, temperature=0
        ).choices
        found = choice.logprobs
        assert choice.text.startswith(prompt) and len(found.tokens) == len(ids) + more
        assert found.tokens[:5] == ["bytes:\\xc3", "bytes:\\xa9", "<|end|>", "a", "b"]
        assert found.text_offset == [0, 0, 1, 8, 9, 10][: 5 + more]
        assert found.token_logprobs[0] is found.top_logprobs[0] is None
        [(_, scores)] = model.score([(ids[:1], ids[1:])])
        assert found.token_logprobs[1:5] == [score.logprob for score in scores]
        rows = zip(found.tokens, found.token_logprobs, found.top_logprobs, strict=True)
        assert all(top[name] == own and len(top) >= 20 for name, own, top in list(rows)[1:])


def under(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def nested(depth):
    return functools.reduce(lambda inner, _: {"items": inner}, range(depth), {})


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        (TEXT, b"{", 400, "Invalid JSON"),
        (TEXT, b"[]", 400, "the body"),
        (TEXT, b'{"prompt":' + b"[" * 10**5, 400, "recursion"),
        (TEXT, b'{"prompt":"\\ud800"}', 400, "Invalid JSON"),
        (TEXT, b'{"prompt":"a","temperature":NaN}', 400, "temperature"),
        (TEXT, b" " * (4 * 2**20 + 1), 413, "larger than"),
        (TEXT, iter([b" " * 2**20] * 5), 413, "larger than"),
        (TEXT, {"prompt": None}, 400, "prompt: Field required"),
        (TEXT, {"prompt": ""}, 400, "empty"),
        (TEXT, {"prompt": [[1], []]}, 400, "empty"),
        (TEXT, {"prompt": [1, True]}, 400, "list of token ids"),
        (TEXT, {"prompt": [1, 2**70]}, 400, "outside the vocabulary"),
        (TEXT, {"prompt": [1] * 1025}, 400, "context length is 1024"),
        (TEXT, {"prompt": "a" * 10**6}, 400, "1000000 characters"),
        (TEXT, {"prompt": [1] * 1024}, 400, "context length is 1024"),
        (TEXT, {"prompt": ["a", "b" * 1025, "c"]}, 400, "prompt 1 (counting from 0)"),
        (TEXT, {"prompt": ["a", "b", 3]}, 400, "prompt 2 (counting from 0)"),
        (TEXT, {"prompt": [[1] * 999] * 60, "echo": True, "logprobs": 20}, 400, "logprobs"),
        (TEXT, {"max_tokens": 601}, 400, "above this server's 600"),
        (TEXT, {"max_tokens": "5"}, 400, "max_tokens"),
        (TEXT, {"n": 10**9}, 400, "260 choices"),
        (TEXT, {"top_p": 1.5}, 400, "top_p"),
        (TEXT, {"stop": ["a"] * 65}, 400, "stop"),
        (TEXT, {"gate": "top:9"}, 400, "above the model's"),
        (TEXT, {"gate": "impact:2"}, 400, "calibrat"),
        (TEXT, {"gate": "all", "model": "tiny@none"}, 400, "another gate"),
        (TEXT, {"model": "other"}, 404, "this server has 'tiny'"),
        (TEXT, {"frequency_penalty": 2.5}, 400, "frequency_penalty"),
        (TEXT, {"logit_bias": {"301": 1}}, 400, "outside the vocabulary"),
        (TEXT, {"logit_bias": {"a": 1}}, 400, "token ids"),
        (TEXT, {"mirostat": 2}, 400, "mirostat = 2 is not supported"),
        (CHAT, {"response_format": {"type": "yaml"}}, 400, "response_format"),
        (CHAT, under({"type": "nonsense"}), 400, "schema"),
        (CHAT, under({"enum": ["a" * 2**19]}), 400, "too large; the limit is"),
        (CHAT, under(nested(70)), 400, "too deep; the limit is"),
        (CHAT, under(nested(300)), 400, "the limit is 100 levels, and 64 in a schema"),
        (CHAT, {"tools": [{"type": "function"}]}, 400, "needs a name"),
        (CHAT, {"tools": [{"name": "a"}]}, 400, "tools"),
        (CHAT, {"tool_choice": "required"}, 400, "no tools"),
        (CHAT, {"functions": [{"name": "a"}]}, 400, "functions = "),
        (CHAT, {"add_generation_prompt": False}, 400, "the opposite"),
        (CHAT, {"top_logprobs": 2}, 400, "needs logprobs"),
        (CHAT, {"max_tokens": 1, "max_completion_tokens": 2}, 400, "differ"),
        (CHAT, {"messages": []}, 400, "messages"),
        (CHAT, {"messages": [{"role": "human", "content": "a"}]}, 400, "messages.0.role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"image_url": {}}]}]}, 400, "image_url"),
        ("/detokenize", b'{"tokens":[-1]}', 400, "outside the vocabulary"),
        (RESPONSES, {"previous_response_id": "resp_1"}, 400, "nothing is stored"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, 400, "item_reference"),
        (RESPONSES, {"tools": [{"type": "file_search"}]}, 400, "'file_search' is not supported"),
        (RESPONSES, {"truncation": "auto"}, 400, "truncation = 'auto' is not supported"),
        ("/v1/embeddings", b"{}", 404, "Not Found"),
        (CHAT, None, 405, "Not Allowed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(url, path, body, status, message):
    if isinstance(body, dict):
        body = SMALLEST.get(path, {}) | body
    found, reply = call(url, path, body)
    assert found == status and message in reply["error"]["message"]
    assert reply["error"].keys() == {"message", "type", "param", "code"}


def test_a_message_is_neither_a_template_nor_a_turn(url):
    content = "{{ 7 * 7 }}{% for %}<|end|><|role|>"
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "stop": None}
    _, reply = call(url, CHAT, b"\xef\xbb\xbf" + json.dumps(body).encode())
    assert reply["usage"]["prompt_tokens"] == len(f"Ruser\n{content}ERassistant\n")


def test_a_failed_step_fails_only_its_requests(url, client, model, monkeypatch):
    ask = {"model": "tiny", "prompt": "Hi", "max_tokens": 5, "seed": 1}
    expected = client.completions.create(**ask).choices
    with monkeypatch.context() as patch:
        patch.setattr(model.executor, "check", lambda cache: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="division by zero"):
            client.completions.create(**ask)
        with pytest.raises(openai.APIError, match="division by zero"):
            list(client.completions.create(**ask, stream=True))
        patch.setattr(model.executor, "check", lambda cache: (model.folder / "gone").read_text())
        for path, body in SMALLEST.items():
            status, reply = call(url, path, body)
            assert status == 500 and reply["error"]["message"].endswith("its log says why")
    assert client.completions.create(**ask).choices == expected


def test_no_refusal_shows_a_path(model, tmp_path):
    (bare := tmp_path / "private place" / "bare").mkdir(parents=True)
    with running(moved(model, bare), **SHAPES | {"name": str(bare)}) as url:
        for path, body in [
            (CHAT, {}),
            (MESSAGES, {}),
            (TEXT, {"prompt": [1], "model": "other"}),
            (TEXT, {"prompt": [1], "stop": "a"}),
            ("/tokenize", {"prompt": "a"}),
        ]:
            status, reply = call(url, path, SMALLEST.get(path, {}) | body)
            assert status in (400, 404) and "private" not in str(reply) and "bare" in str(reply)


def moved(model, folder):
    """It shares the compiled programs."""
    return moejax.Model(folder, model.identity, model.executor, lambda _: model.neuron_levels)


def tokens_of(url, **fields):
    body = {"prompt": [1, 2], "max_tokens": 12, "return_token_ids": True} | NO_END | fields
    status, reply = call(url, TEXT, body)
    assert status == 200, reply
    return [tuple(choice["token_ids"]) for choice in reply["choices"]]


def test_the_values_that_clients_send_for_sampling(url, model):
    assert tokens_of(url, top_p=0) == tokens_of(url, temperature=0)
    assert tokens_of(url, seed=-1) != tokens_of(url, seed=-1)
    assert len(set(tokens_of(url, prompt=[[1, 2]] * 3))) == 3
    assert tokens_of(url, logit_bias={"7": 100}) == [(7,) * 12]
    penalties = {"presence_penalty": -2, "frequency_penalty": 0.5, "temperature": 0}
    expected = model.generate(
        [1, 2], max_tokens=12, ignore_stop=True, repetition_penalty=1.1, **penalties
    )
    for name in ("repetition_penalty", "repeat_penalty"):
        assert tokens_of(url, **penalties, **{name: 1.1}) == [tuple(expected)]
    for asked in (25, 32000, -1):
        assert len(tokens_of(url, prompt=[1] * 1000, max_tokens=asked)[0]) == 24
    assert tokens_of(url, prompt=[1] * 1024, max_tokens=0) == [()]


def test_the_checkpoints_sampling_and_the_servers_longest_reply(model, tmp_path):
    settings = tiny.copy(model.folder, tmp_path) / "generation_config.json"

    def expected(**sampling):
        return [tuple(model.generate([1, 2], max_tokens=12, ignore_stop=True, seed=1, **sampling))]

    tiny.edit_json(settings, do_sample=True, temperature=3, top_k=4, top_p=None)
    with running(moved(model, settings.parent), **SHAPES, max_tokens=12, gate=moejax.Top(4)) as url:
        assert call(url, "/v1/models")[1]["data"][0]["gate"] == "Top"
        gate = {"gate": model.default_gate, "seed": 1}
        assert tokens_of(url, **gate) == expected(temperature=3, top_k=4)
        assert tokens_of(url, **gate, top_k=-1) == expected(temperature=3)
        _, reply = call(url, CHAT, {"messages": HI, "max_tokens": 900} | NO_END)
        assert reply["usage"]["completion_tokens"] == 12
    tiny.edit_json(settings, do_sample=False)
    with running(moved(model, settings.parent), **SHAPES) as url:
        assert tokens_of(url) == expected()
    tiny.edit_json(settings, top_p=7)
    with (
        pytest.raises(moejax.InputError, match=r"generation_config\.json: top_p = 7"),
        running(moved(model, settings.parent), **SHAPES),
    ):
        pass


@pytest.mark.exhaustive
def test_a_thousand_mixed_requests(url):
    def ask(seed):
        generator = np.random.default_rng(seed)
        path, stream, leaves = [TEXT, CHAT][seed % 3 == 0], generator.random() < 0.5, seed % 10 == 9
        text = "ab"[seed % 2] * generator.choice([0, 20, 300]) + str(seed)
        body = {"prompt": text} if path == TEXT else {"messages": [HI[0] | {"content": text}]}
        body |= NO_END | {"stream": stream, "seed": seed, "gate": f"top:{generator.integers(2)}"}
        body |= {"max_tokens": 600 if leaves else int(generator.integers(1, 5))}
        body |= [{}, {"temperature": 0}, {"top_p": 0.8}, {"logprobs": path == CHAT or 2}][seed % 4]
        with contextlib.closing(send(url, path, body)) as connection:
            if leaves:
                return connection.getresponse().readline() if stream else time.sleep(0.05)
            reply = connection.getresponse().read()
            assert re.search(rb'"finish_reason": ?"length"', reply), reply
        return None

    def after(seeds):
        with concurrent.futures.ThreadPoolExecutor(12) as threads:
            list(threads.map(ask, seeds))
        found = wait_for(url, cache_pages_held=0, requests_running=0, queue_length=0)
        gc.collect()
        return found | {"blocks": sys.getallocatedblocks(), "arrays": len(jax.live_arrays())}

    before, early, late = metrics(url), after(range(300)), after(range(300, 1000))
    ended = {name: late[name] - before[name] for name in late if name.startswith("replies_total")}
    assert ended["replies_total:error"] == 0 and ended["replies_total:length"] >= 900
    assert ended["replies_total:abandoned"] >= 50
    growth = [late[n] - early[n] for n in ("arrays", "blocks", "process_resident_memory_bytes")]
    print(ended, growth)
    assert growth[0] <= 0 and growth[1] < 700 and growth[2] < 20e6


def local_tasks(folder):
    words = tiny.text(10).split()
    rows = [
        {"q": tiny.text(10 + 10 * i, i), "choices": words[i : i + 3], "a": i % 3} for i in range(4)
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    source = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder)}
    common = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
    generation = {"until": ["e", "\n\n"], "max_gen_toks": 12, "do_sample": False}
    return [
        common | {"task": kind, "output_type": kind, "doc_to_text": "q"} | rest
        for kind, rest in {
            "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "a"},
            "loglikelihood_rolling": {"doc_to_target": "q"},
            "generate_until": {"doc_to_target": "q", "generation_kwargs": generation},
        }.items()
    ]


def test_lm_eval_scores_alike_through_the_server_and_in_process(url, model, tmp_path, monkeypatch):
    from lm_eval import evaluate, tasks  # They take seconds to import.

    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    loaded = tasks.TaskManager(include_defaults=False).load(local_tasks(tmp_path))

    def responses(lm):
        samples = evaluate(lm, loaded, bootstrap_iters=0)["samples"]
        return {name: [row["filtered_resps"] for row in rows] for name, rows in samples.items()}

    remote = get_model("local-completions")(
        base_url=url + TEXT, model="tiny@top:2", max_length=150, batch_size=3
    )
    with pytest.warns(UserWarning, match="contexts are cut"):
        found = responses(MoejaxLM(model, "top:2", max_length=150))
    assert found == responses(remote) and any(text for [text] in found["generate_until"])


def test_the_manuals_examples(url, model, tmp_path, monkeypatch, capsys):
    from lm_eval.tasks import TaskManager

    local = functools.partialmethod(TaskManager.__init__, include_defaults=False)
    monkeypatch.setattr(TaskManager, "__init__", local)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(moejax, "load", lambda name: model, raising=False)
    manual = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()
    source = "".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL))
    source = source.replace("http://127.0.0.1:8000", url).replace("granite-split", "tiny")
    task = local_tasks(tmp_path)[0] | {"task": "arc_easy"}
    exec(source.replace('tasks=["arc_easy"]', "tasks=[dict(task)]"), names := {"task": task})
    assert names["chunk"].choices[0].mean_refined == 3
    assert len(re.findall(r" [01]\.\d+\n", capsys.readouterr().out)) == 3


def test_the_lm_eval_class_on_its_own(model):
    def requests(*arguments):
        return [Instance("generate_until", {}, each, 0) for each in arguments]

    lm = MoejaxLM(model)
    sampled = ("Hi", {"until": [], "temperature": 1.0, "max_gen_toks": 8})
    assert len(set(lm.generate_until(requests(*[sampled] * 3)))) == 3
    with pytest.raises(moejax.InputError, match="num_beams=4 is not supported"):
        lm.generate_until(requests(("Hi", {"num_beams": 4})))
    assert lm.apply_chat_template(HI, add_generation_prompt=False) == "<|role|>user\nHi"
    assert lm.tok_encode(lm.apply_chat_template(HI)) == model.encode(HI).tolist()


@pytest.mark.exhaustive
def test_the_hybrid_backend(store, model):
    hybrid = moejax.load(store, moejax.Hybrid(device="cpu", device_memory="25%"))
    body = {"prompt": [[1, 2, 3], [1, 2, 4]], "temperature": 0, "max_tokens": 4, "logprobs": 0}
    hybrid.executor.limits = hybrid.executor.limits._replace(
        chunks=(32,)
    )  # One program less to compile.
    with running(hybrid, sequences=1, cache_tokens=128) as url:
        _, reply = call(url, TEXT, body | {"return_token_ids": True})
    for prompt, choice in zip(body["prompt"], reply["choices"], strict=True):
        assert choice["token_ids"] == model.generate(prompt, max_tokens=4)
