"""A server on two real processes."""

import contextlib
import json
import os
import re
import signal
import subprocess
import urllib.request
from pathlib import Path

import numpy as np
import openai
import pytest
import tiny
from test_processes import COMMAND, is_running, on_the_host  # noqa: F401

import moejax
from moejax.engine.gate_keys import gate_key
from moejax.engine.requests import Request
from moejax.engine.scheduler import Scheduler
from moejax.store.saved_gates import gate_as_json, gate_from_json


@contextlib.contextmanager
def serving(store):
    options = "--processes 2 --port 0 --sequences 1 --policy waterfill --gate top:2 --name m"
    command = [*COMMAND, "serve", store, *options.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as parent:
        try:
            log = ""
            while not (found := re.search(r"at (http\S+)/v1", log)):
                log += (line := parent.stderr.readline())
                assert line, log
            children = Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split()
            yield parent, children, found[1]
            parent.wait(60)
            assert not any(map(is_running, children))
        finally:
            parent.kill()


def test_it_answers_as_one_process_and_tells_clients_of_a_death(store, model):
    with serving(store) as (parent, children, url):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        ids, asked = tiny.tokens(40).tolist(), {"model": "m", "temperature": 0, "max_tokens": 6}
        [first] = client.completions.create(prompt=ids, **asked).choices
        assert first.text == model.stream(ids, gate="top:2", max_tokens=6).finish().text
        others = {"extra_body": {"gate": "all", "logit_bias": {"70": 100}}, "n": 3}
        reply = client.completions.create(prompt="Hi", **asked, **others)
        assert [each.text for each in reply.choices] == [model.tokenizer.decode([70] * 6)] * 3
        again = client.completions.create(prompt=ids, **asked)
        assert again.usage.prompt_tokens_details.cached_tokens == 39
        schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": [1, 2]}}}
        messages = [{"role": "user", "content": "Hi"}]
        chat = client.chat.completions.create(messages=messages, response_format=schema, **asked)
        assert json.loads(chat.choices[0].message.content) in (1, 2)
        endless = {
            "model": "m",
            "prompt": "Hi",
            "max_tokens": 4000,
            "extra_body": {"ignore_eos": True},
        }
        with client.completions.create(**endless, stream=True) as abandoned:
            next(abandoned)
        metrics = urllib.request.urlopen(f"{url}/metrics").read().decode()
        assert 0.5 <= float(re.search(r"^moejax_balance (.*)", metrics, re.M)[1]) <= 1
        assert len(re.findall(r"^moejax_device_tokens_total.* [1-9]", metrics, re.M)) == 2

        stream = client.completions.create(**endless, n=64, stream=True)
        next(stream)
        os.kill(int(children[1]), signal.SIGKILL)
        with pytest.raises(openai.APIError, match="because process 1 has died"):
            list(stream)
    assert parent.returncode == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("ending", ["a signal", "a death while idle"])
def test_no_process_is_left(store, ending):
    with serving(store) as (parent, children, _):
        parent.terminate() if ending == "a signal" else os.kill(int(children[1]), signal.SIGKILL)
    assert parent.returncode == (ending != "a signal")


@pytest.mark.parametrize("name", ["all", "none", "top:2", "skip:1", "neurons:1", "latency:20"])
def test_a_gate_reaches_the_other_processes_as_it_was(model, name):
    gate = model.gate(name)
    assert gate_key(model.gate(gate_from_json(gate_as_json(gate)))) == gate_key(gate)


def test_a_prompt_goes_to_the_device_that_has_its_start(store):
    divided = moejax.load(store, mesh=moejax.distributed.init(), threads=1, policy="vanilla")
    scheduler, gate = Scheduler(divided.executor, sequences=1), divided.gate("all")

    def cached(*prompts):
        requests, found = [Request(prompt, gate, 1) for prompt in prompts], {}
        for request in requests:
            scheduler.add(request)
        while not scheduler.is_idle:
            found |= {update.request: update.cached for update in scheduler.step()}
        return [found[request] for request in requests]

    first, second = tiny.tokens(20), tiny.tokens(20)[::-1]
    assert cached(first, second) == [0, 0]
    assert cached(second) == [19] and cached(second, first) == [19, 19]

    scheduler = Scheduler(divided.executor, sequences=4, cache_tokens=384)
    cached(long := tiny.tokens(300))
    for last in range(2):  # Its device has pages for only one of them.
        scheduler.add(Request(np.append(long, last), gate, 9))
    scheduler.step()
    assert sorted(each.partition for each in scheduler.running.values()) == [0, 1]
