"""Downloads and streamed conversions, against a hub on the loopback interface."""

import collections
import hashlib
import json
import re
import shutil
import threading
import warnings
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import damage
import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import tiny
import tiny_families

import moejax
from moejax import InputError
from moejax.files import digest
from moejax.store.arrays import load_arrays
from moejax.store.hub import download_side_files, locate
from moejax.store.hub_hashes import has_hash
from moejax.store.remote import RemoteShards
from moejax.store.verification import verify
from moejax.store.writer import StoreWriter

NAME = "someone/tiny"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, path = self.server, urlparse(self.path).path
        name, status = unquote(path.split("/", 5)[-1]), 200
        if "/tree/" in path:
            body = json.dumps([describe(*file) for file in hub.files.items()]).encode()
        elif path.startswith("/api/"):
            body = json.dumps({"id": NAME, "sha": hub.commit}).encode()
        elif name not in hub.files or (name == hub.broken and not self.headers["Range"]):
            body, status = b"", 404
        else:
            body = hub.files[name]
        tag = content_hash(name, body)
        if span := self.headers["Range"]:
            start, end = span.removeprefix("bytes=").split("-")
            body, status = body[int(start) : int(end or len(body)) + 1], 206
        elif self.command == "GET" and status == 200 and name in hub.files:
            hub.fetched += [name] * name.endswith(".safetensors")
            if hub.flips[name] > 0:  # Of a bit that leaves the file readable.
                hub.flips[name] -= 1
                at = body.index(b"1") if name.endswith(".json") else len(body) - 4
                body = body[:at] + bytes([body[at] ^ 2]) + body[at + 1 :]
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


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    tensors = safetensors.numpy.load_file(checkpoint / "model.safetensors")
    files = repository(checkpoint, tensors, shard)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.fetched, server.commit, server.broken = files, [], "a" * 40, None
        server.flips = collections.Counter()  # How many downloads of each file are damaged.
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


@pytest.mark.parametrize("stream", [False, True])
def test_only_the_text_models_shards_are_fetched(hub, checkpoint, store, tmp_path, stream):
    tensors = safetensors.numpy.load_file(checkpoint / "model.safetensors")
    needed = {"model.safetensors", "layer [1].safetensors"}
    spare = {
        "mtp.fc.weight": "mtp.safetensors",
        "model.visual.merger.weight": "model-vision.safetensors",
        "model.audio_tower.out.weight": "absent.safetensors",
        "model.layers.0.self_attn.q_proj.input_scale": "model-inputscales.safetensors",
    }
    tensors |= dict.fromkeys(spare, np.ones(2, np.float32))
    hub.files = repository(
        checkpoint, tensors, lambda name: spare.get(name) or sorted(needed)[".1." not in name]
    )
    del hub.files["absent.safetensors"]
    copies = "original/model.safetensors", "metal/model.safetensors", "consolidated.safetensors"
    hub.files |= dict.fromkeys(copies, hub.files["model.safetensors"])
    assert experts(moejax.convert(NAME, tmp_path / "s", stream=stream).folder) == experts(store)
    assert sorted(hub.fetched) == sorted(needed)


def test_a_shard_that_the_hub_lacks_is_named(hub):
    del hub.files["model-1.safetensors"]
    with pytest.raises(InputError, match=r"names model-1\.safetensors, which is not beside it"):
        locate(NAME)
    assert not hub.fetched


def test_streaming_integers_and_a_table_whose_scale_is_in_another_shard(hub, tmp_path):
    folder = tiny_families.save(tmp_path / "source", "qwen4_exp")
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "ngram_embedding.shard_" in name]:
        tensors[name] = (tensors[name] * 256).astype(ml_dtypes.float8_e4m3fn)
        tensors[re.sub(r"shard_\d+\.weight", "weight_scale", name)] = np.float32([0.004])
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")

    def scattered(name):
        parts = re.findall(r"visual|layers.\d|weight_scale|layer_multipliers|shard_\d", name)
        return f"model-{parts[-1] if parts else 'rest'}.safetensors"

    hub.files = repository(folder, tensors, scattered)
    streamed = moejax.convert(NAME, tmp_path / "streamed", stream=True)
    local = moejax.convert(folder, tmp_path / "local")
    assert (
        len(hub.fetched) == len(set(hub.fetched)) > 15
        and "model-visual.safetensors" not in hub.fetched
    )
    [ours, theirs] = (
        {
            path.name: data
            for path, data in tiny.snapshot(each.folder).items()
            if path.suffix == ".bin"
        }
        for each in (streamed, local)
    )
    assert ours == theirs and "ngram_table.bin" in ours
    ours, theirs = (load_arrays(each.folder / "dense") for each in (streamed, local))
    np.testing.assert_equal(ours, theirs)
    assert "ngram_multipliers" in ours


SHARD = "model-1.safetensors"


@pytest.mark.parametrize("stream", [False, True])
def test_bad_downloads_are_named_and_fetched_again(hub, store, tmp_path, stream):
    hub.flips.update(
        bad := [SHARD, "config.json", "tokenizer.json", "model.safetensors.index.json"]
    )
    with pytest.warns(UserWarning, match="does not match the hub's hash") as caught:
        folder = moejax.convert(NAME, tmp_path / "store", stream=stream).folder
    assert {str(each.message).split()[0] for each in caught} >= set(bad)
    assert experts(folder) == experts(store) and hub.fetched.count(SHARD) == 2
    assert (folder / "tokenizer.json").read_bytes() == hub.files["tokenizer.json"]
    assert not verify(folder).damaged


@pytest.mark.filterwarnings("ignore:.*fetching it again")
@pytest.mark.parametrize("flags", [[], ["--stream"]])
@pytest.mark.parametrize("names", [[SHARD], ["config.json", "generation_config.json"]])
def test_a_download_that_stays_bad_is_refused(hub, store, tmp_path, run, names, flags):
    command = "convert", NAME, "-o", (folder := tmp_path / "store"), *flags
    hub.flips.update(dict.fromkeys(names, 100))
    for _ in range(2):
        assert f"{names[0]} of {NAME} does not match the hub's hash" in run(*command, status=2)
    assert not (folder / "manifest.json").exists()
    hub.flips.clear()
    run(*command)
    assert experts(folder) == experts(store)
    assert all((folder / n).read_bytes() == hub.files[n] for n in names if n != SHARD)


def test_an_earlier_download_is_hashed_once_and_needs_no_network(hub, monkeypatch):
    huggingface_hub.snapshot_download(NAME)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hashed = []
    monkeypatch.setattr(
        "moejax.store.hub.has_hash", lambda path, *a: hashed.append(path.name) or has_hash(path, *a)
    )
    assert locate(NAME) == locate(NAME)
    assert sorted(hashed) == sorted(hub.files)


@pytest.mark.parametrize("stream", [False, True])
def test_a_shard_that_was_damaged_in_the_cache_is_not_converted(hub, store, tmp_path, stream):
    damage.zero_half(locate(NAME) / SHARD)
    with pytest.warns(UserWarning, match=f"{SHARD} .* fetching it again"):
        assert experts(moejax.convert(NAME, tmp_path / "s", stream=stream).folder) == experts(store)


def test_settings_that_were_edited_in_the_cache_are_kept_and_named_once(hub):
    tiny.edit_json(path := locate(NAME) / "generation_config.json", temperature=0.5)
    with pytest.warns(UserWarning, match=r"generation_config\.json differs"):
        locate(NAME)
    with warnings.catch_warnings(action="error", category=UserWarning):
        locate(NAME)
    assert json.loads(path.read_text())["temperature"] == 0.5


def test_a_small_files_hash_may_lack_gits_header(tmp_path):
    (path := tmp_path / "file").write_bytes(b"a")
    assert has_hash(path, git_hash(b"a")) and has_hash(path, hashlib.sha1(b"a").hexdigest())
    assert not has_hash(path, git_hash(b"b"))


def test_a_streamed_stores_fingerprint_is_the_released_one(hub, tmp_path):
    released = collections.namedtuple("HubFile", "size blob")
    files = [(n, released(len(d), describe(n, d)["oid"])) for n, d in sorted(hub.files.items())]
    assert RemoteShards(NAME, download_side_files(NAME)).fingerprint == digest(files)
