"""Reaches a server on loopback without a client library."""

import contextlib
import http.client
import json
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

SHAPES = {"name": "tiny", "sequences": 4, "cache_tokens": 1024, "chunk": 32}
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
HI = [{"role": "user", "content": "Hi"}]
NO_END = {"ignore_eos": True}
SMALLEST = {
    TEXT: {"prompt": "a"},
    CHAT: {"messages": HI},
    MESSAGES: {"messages": HI, "max_tokens": 600},
    RESPONSES: {"input": "Hi"},
}


def send(url, path, body=None, **headers):
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, headers)
    return connection


def call(url, path, body=None, **headers):
    with contextlib.closing(send(url, path, body, **headers)) as connection:
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def metrics(url):
    with contextlib.closing(send(url, "/metrics")) as connection:
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    return {
        ":".join([sample.name.removeprefix("moejax_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


def wait_for(url, **expected):
    for _ in range(3000):
        if (found := metrics(url)).items() >= expected.items():
            return found
        time.sleep(0.01)
    pytest.fail(f"{expected} never came: { ({name: found[name] for name in expected}) }")
