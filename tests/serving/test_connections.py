"""Keys, queues, clients that wait, leave or do not read, and stopping."""

import concurrent.futures
import contextlib
import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest
from http_calls import (
    CHAT,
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

import moejax
from moejax.serving.server import running


@pytest.fixture
def steps(model, monkeypatch):
    """While this is clear, the engine waits before its next step."""
    allowed, run = threading.Event(), model.executor.run
    monkeypatch.setattr(model.executor, "run", lambda *a: allowed.wait() and run(*a))
    allowed.set()
    yield allowed
    allowed.set()


def test_the_api_key(model):
    with running(model, **SHAPES, api_key="sécret") as url:
        assert url.startswith("http://127.0.0.1:") and call(url, "/health")[0] == 200
        for given, status in [("Bearer sécret", 200), ("Bearer sé", 401), ("Basic sécret", 401)]:
            assert call(url, "/v1/models", Authorization=given.encode())[0] == status
        for given, status in [("sécret", 200), ("sé", 401), ("", 401)]:
            assert call(url, "/v1/models", **{"x-api-key": given.encode()})[0] == status
        assert call(url, MESSAGES, {})[1]["error"]["type"] == "authentication_error"
        assert call(url, "/metrics")[0] == call(url, TEXT, {"prompt": "a"})[0] == 401
    with pytest.raises(moejax.InputError, match="empty"), running(model, api_key=""):
        pass


def test_a_full_queue_refuses_and_a_disconnect_makes_room(model, steps):
    body = {"prompt": "a", "max_tokens": 200} | NO_END
    with running(model, **SHAPES, max_queue=1, gate="all") as url:
        try:
            steps.clear()
            leaving = [send(url, TEXT, body | {"n": 4, "stream": True})]
            leaving[0].getresponse()
            leaving.append(send(url, TEXT, body))
            while (found := metrics(url))["queue_length"] + found["requests_running"] < 5:
                time.sleep(0.01)
            status, reply = call(url, TEXT, body)
            assert (status, reply["error"]["type"]) == (429, "rate_limit_error")
            for connection in leaving:
                connection.close()
            wait_for(url, **{"replies_total:abandoned": 5})
            staying = send(url, TEXT, body | {"max_tokens": 1, "stream": True})
            response = staying.getresponse()
        finally:
            steps.set()
        assert response.status == 200 and response.read().endswith(b"data: [DONE]\n\n")
        found = wait_for(url, cache_pages_held=0, requests_running=0)
        assert found["computed_tokens_total:decode"] == 0
        assert found["experts_refined_total:prefill"] == 4 * found["computed_tokens_total:prefill"]
        assert found["time_to_first_token_seconds_count"] == found["generated_tokens_total"] == 1


def test_waiting_streams_are_kept_alive_and_told_of_a_shutdown(model, steps, monkeypatch):
    monkeypatch.setattr("moejax.serving.exchange.KEEP_ALIVE_SECONDS", 0.01)
    signs = {MESSAGES: b"event: ping\n", RESPONSES: b"event: response.in_progress\n"}
    with running(model, **SHAPES, grace=0) as url, contextlib.ExitStack() as stack:
        stack.callback(steps.set)
        steps.clear()
        streams = {
            path: send(url, path, body | {"stream": True}).getresponse()
            for path, body in SMALLEST.items()
        }
        wholes = {path: send(url, path, body) for path, body in SMALLEST.items()}
        unsent = send(url, CHAT, b"{", **{"Content-Length": "9"})
        for path, stream in streams.items():
            lines = [stream.readline() for _ in range(12)]
            assert lines.count(signs.get(path, b": keep-alive\n")) >= 3
        reader = concurrent.futures.ThreadPoolExecutor(1)
        endings = reader.submit(lambda: {path: each.read() for path, each in streams.items()})
        endings.add_done_callback(lambda _: steps.set())
        stack.pop_all()
    for path, ending in endings.result().items():
        response = wholes[path].getresponse()
        refusal = json.loads(response.read())
        assert response.status == 503 and "shutting down" in refusal["error"]["message"]
        assert refusal.get("type") == ("error" if path == MESSAGES else None)
        last = json.loads(re.findall(rb"data: (\{.*)", ending)[-1])
        if path == RESPONSES:
            assert (last["type"], last["response"]["status"]) == ("response.failed", "failed")
        else:
            assert last == refusal
    assert unsent.getresponse().status == 503


@pytest.mark.parametrize("patience", ["UNREAD_SECONDS", "PARTING_SECONDS"])
def test_a_stream_that_nobody_reads_is_dropped(model, monkeypatch, patience):
    """Otherwise the server would wait out its grace, which is longer than a test may take."""
    monkeypatch.setattr(f"moejax.serving.connections.{patience}", 0.2)
    body = {"prompt": "a", "n": 99, "max_tokens": 450, "stream": True, "logprobs": 20} | NO_END
    with socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        with running(model, **SHAPES, grace=3600) as url:
            deaf.connect(("127.0.0.1", int(url.rpartition(":")[2])))
            text = json.dumps(body)
            heading = f"POST {TEXT} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(text)}\r\n\r\n"
            deaf.sendall((heading + text).encode())
            assert b"200" in deaf.recv(16) and call(url, "/health")[0] == 200
            if patience == "UNREAD_SECONDS":
                found = wait_for(url, requests_running=0, queue_length=0)
                assert found["replies_total:abandoned"] > 50
        assert b"[DONE]" not in deaf.makefile("rb").read()


def test_bodies_are_limited_together(model, steps, monkeypatch):
    monkeypatch.setattr("moejax.serving.guard.MAX_HELD_BYTES", 0)
    body = {"prompt": "a", "max_tokens": 1, "user": "a" * 900}
    with running(model, **SHAPES, max_body_bytes=1000) as url:
        try:
            steps.clear()
            held = [send(url, TEXT, body | {"stream": True}).getresponse() for _ in range(3)]
            assert call(url, TEXT, body)[0] == call(url, TEXT, iter([b"{}"]))[0] == 429
            assert call(url, "/tokenize", {"prompt": "a"})[0] == 200
        finally:
            steps.set()
        assert all(each.read().endswith(b"[DONE]\n\n") for each in held)
        for chunks in [[json.dumps(body).encode()], [b'{"prompt":', b'"a"}']] * 5:
            assert call(url, TEXT, iter(chunks))[0] == 200


def test_sigterm_lets_requests_finish(checkpoint, monkeypatch, run):
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    options = ["--backend", "reference", "--port", "0", "--sequences", "1", "--cache-tokens", "128"]
    command = [sys.executable, "-m", "moejax", "serve", checkpoint, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stderr if line.startswith("Serving"))
            url, port = re.search(r"http://127.0.0.1:(\d+)", line).group(0, 1)
            assert "cannot listen" in run("serve", checkpoint, "--port", port, status=2)
            assert "needs split" in str(call(url, TEXT, {"prompt": "a", "gate": "top:1"}))
            body = {"prompt": "a", "n": 2, "max_tokens": 100, "stream": True} | NO_END
            response = send(url, TEXT, body).getresponse()
            server.send_signal(signal.SIGTERM)
            events = response.read().decode()
            assert events.count('"finish_reason":"length"') == 2 and events.endswith("[DONE]\n\n")
            assert server.wait(60) == 0 and server.stderr.read() == ""
        finally:
            server.kill()
