"""Downloads and streamed conversions, against a hub on the loopback interface."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import tiny

import moejax
from moejax import InputError
from moejax.store.writer import StoreWriter

NAME = "someone/tiny"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, path = self.server, urlparse(self.path).path
        name, status = path.rpartition("/")[2], 200
        if "/tree/" in path:
            files = hub.files.items()
            listing = [{"type": "file", "path": n, "size": len(d), "oid": sha(d)} for n, d in files]
            body = json.dumps(listing).encode()
        elif path.startswith("/api/"):
            body = json.dumps({"id": NAME, "sha": hub.commit}).encode()
        elif name not in hub.files or (name == hub.broken and not self.headers["Range"]):
            body, status = b"", 404
        else:
            body = hub.files[name]
        tag = sha(body)
        if span := self.headers["Range"]:
            start, end = span.removeprefix("bytes=").split("-")
            body, status = body[int(start) : int(end or len(body)) + 1], 206
        elif self.command == "GET" and status == 200 and name.endswith(".safetensors"):
            hub.fetched.append(name)
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", tag)
        self.send_header("X-Repo-Commit", hub.commit)
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def sha(data):
    return hashlib.sha1(data).hexdigest()


def shard(name):
    """One for each layer, and one for the rest."""
    return f"model-{name.split('.')[2] if '.layers.' in name else 'rest'}.safetensors"


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in checkpoint.glob("*.json")}
    tensors = safetensors.numpy.load_file(checkpoint / "model.safetensors")
    index = {"weight_map": {name: shard(name) for name in tensors}}
    files["model.safetensors.index.json"] = json.dumps(index).encode()
    for file in set(map(shard, tensors)):
        files[file] = safetensors.numpy.save({n: t for n, t in tensors.items() if shard(n) == file})
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.fetched, server.commit, server.broken = files, [], "a" * 40, None
        address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def experts(folder):
    return sorted(tiny.snapshot(folder / "experts").values())


def test_streaming_keeps_two_layers_shards_and_all_of_the_users(hub, store, tmp_path, monkeypatch):
    mine = huggingface_hub.hf_hub_download(NAME, "model-1.safetensors")
    present, write = [], StoreWriter.write

    def note(writer, *arguments):
        present.append({path.name for path in writer.work_folder.glob("*.safetensors")})
        write(writer, *arguments)

    monkeypatch.setattr(StoreWriter, "write", note)
    streamed = moejax.convert(NAME, tmp_path / "store", stream=True)
    assert experts(streamed.folder) == experts(store)
    assert sorted(hub.fetched) == sorted(name for name in hub.files if name.endswith("tensors"))
    assert max(map(len, present)) <= 2 and present[-1] == {"model-rest.safetensors"}
    assert list(map(str, tmp_path.rglob("model-*"))) == [mine]


def test_streaming_resumes_after_a_failed_download_and_a_new_commit(hub, model, tmp_path, run):
    command, hub.broken = ("convert", NAME, "--stream", "-o", tmp_path / "s"), "model-2.safetensors"
    assert f"cannot download {NAME}" in run(*command, status=2)
    hub.broken, hub.commit, hub.files["README.md"], hub.fetched = None, "b" * 40, b"New.", []
    run(*command)
    assert set(hub.fetched) == {"model-2.safetensors", "model-rest.safetensors"}
    ids = tiny.tokens(9)
    np.testing.assert_array_equal(moejax.load(tmp_path / "s").logits(ids), model.logits(ids))


def test_what_cannot_work_is_refused_before_any_shard(hub, store, tmp_path, monkeypatch, run):
    assert moejax.plan(NAME, "desktop").footprint == moejax.plan(store, "desktop").footprint
    source = sum(len(data) for data in hub.files.values())
    with monkeypatch.context() as patch:
        usage = shutil.disk_usage(tmp_path)._replace(free=source)
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        assert "its store needs" in (refusal := run("generate", NAME, "Hi", status=2))
        assert f"moejax convert {NAME} --stream" in refusal
        usage = usage._replace(free=moejax.plan(NAME).conversion_disk_bytes + 1000)
        with pytest.raises(InputError, match="not enough disk space"):
            moejax.convert(NAME, tmp_path / "store", stream=True)
        patch.setattr("moejax.store.pool.memory_limit", lambda: 2**29)
        with pytest.raises(InputError, match="the original weights take"):
            moejax.load(NAME)
    config = json.loads(hub.files["config.json"]) | {"intermediate_size": 34}
    hub.files["config.json"], hub.commit = json.dumps(config).encode(), "c" * 40
    with pytest.raises(InputError, match="has shape"):
        moejax.convert(NAME, tmp_path / "store", stream=True)
    assert not hub.fetched


def test_a_download_that_fits_goes_ahead_and_a_folder_is_not_streamed(hub, checkpoint, tmp_path):
    assert len(list(moejax.load(NAME).folder.glob("*.safetensors"))) == 4
    with pytest.raises(InputError, match="only a hub model"):
        moejax.convert(checkpoint, tmp_path / "store", stream=True)
