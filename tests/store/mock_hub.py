"""A hub on the loopback interface, with one repository."""

import collections
import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import huggingface_hub
import safetensors.numpy

NAME = "someone/tiny"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, path = self.server, urlparse(self.path).path
        parts = [*map(unquote, path.split("/", 6 if path.startswith("/api/") else 5))]
        revision, name = (parts[-1], None) if parts[1] == "api" else parts[4:]
        commits = {"main": (hub.commit, hub.files)} | hub.tags
        commits |= {commit: (commit, files) for commit, files in commits.values()}
        if (limit := hub.limit(f"{self.command} {path}")) is not None:
            return self.reply(429, b"", limit)
        if NAME not in path or revision not in commits:
            missing = "Revision" if NAME in path else "Repo"
            return self.reply(404, b"", {"X-Error-Code": f"{missing}NotFound"})
        commit, files = commits[revision]
        if name is None:
            rows = [describe(*file) for file in files.items()]
            body = rows if "/tree/" in path else {"id": NAME, "sha": commit}
            return self.reply(200, json.dumps(body).encode(), {})
        if name not in files or (name == hub.broken and not self.headers["Range"]):
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"ETag": content_hash(name, body := files[name]), "X-Repo-Commit": commit}
        if span := self.headers["Range"]:
            start, end = span.removeprefix("bytes=").split("-")
            return self.reply(206, body[int(start) : int(end or len(body)) + 1], headers)
        if self.command == "GET":
            hub.fetched += [name] * name.endswith((".safetensors", ".bin"))
            if hub.flips[name] > 0:  # Of a bit that leaves the file readable.
                hub.flips[name] -= 1
                at = body.index(b"1") if name.endswith(".json") else len(body) - 4
                body = body[:at] + bytes([body[at] ^ 2]) + body[at + 1 :]
        return self.reply(200, body, headers)

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def git_hash(data):
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()


def content_hash(name, data):
    return hashlib.sha256(data).hexdigest() if name.endswith(".safetensors") else git_hash(data)


def describe(name, data):
    """Git holds only a pointer to a large file."""
    entry = {"type": "file", "path": name, "size": len(data), "oid": content_hash(name, data)}
    if not name.endswith(".safetensors"):
        return entry
    large = {"oid": entry["oid"], "size": len(data), "pointerSize": 64}
    return entry | {"oid": git_hash(entry["oid"].encode()), "lfs": large}


def shard(name):
    """One for each layer, and one for the rest."""
    return f"model-{name.split('.')[2] if '.layers.' in name else 'rest'}.safetensors"


def repository(folder, tensors, shard):
    files = {path.name: path.read_bytes() for path in folder.glob("*.json")}
    index = {"weight_map": {name: shard(name) for name in tensors}}
    files["model.safetensors.index.json"] = json.dumps(index).encode()
    for file in set(map(shard, tensors)):
        files[file] = safetensors.numpy.save({n: t for n, t in tensors.items() if shard(n) == file})
    return files


@contextlib.contextmanager
def serving(files, cache, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.fetched, server.commit, server.broken = files, [], "a" * 40, None
        server.flips = collections.Counter()  # How many downloads of each file are damaged.
        server.tags = {}  # The commit and the files of each other revision.
        server.limit = lambda request: None  # Or the headers of a 429.
        address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
