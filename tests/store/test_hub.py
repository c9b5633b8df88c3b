"""Downloads and streamed conversions, against a hub on the loopback interface."""

import collections
import hashlib
import json
import re
import shutil
import warnings
from pathlib import Path
from unittest import mock

import damage
import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import tiny
import tiny_families
from mock_hub import NAME, describe, git_hash, repository, shard

import moejax
from moejax import InputError
from moejax.files import digest
from moejax.store.arrays import load_arrays
from moejax.store.checkpoint import Checkpoint
from moejax.store.hashes import has_hash
from moejax.store.hub import locate, open_snapshot
from moejax.store.manifest import MANIFEST
from moejax.store.verification import verify
from moejax.store.writer import StoreWriter

RELEASED = Path(__file__).parents[1] / "released/f390609"
HELLO = [{"role": "user", "content": "Hi"}]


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
    needed = {"model.safetensors", "parts/layer [1] #%20?.safetensors"}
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
        "moejax.store.snapshot.has_hash",
        lambda path, *a: hashed.append(path.name) or has_hash(path, *a),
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
    snapshot = open_snapshot(NAME)
    assert Checkpoint(snapshot.folder, snapshot).fingerprint == digest(files)


def test_an_unknown_model_and_an_unreachable_hub(hub):
    with pytest.raises(InputError, match="none on the hub"):
        moejax.load("nobody/nothing")
    hub.shutdown()
    hub.server_close()
    with pytest.raises(InputError, match="cannot be reached"):
        moejax.load(NAME)


def test_each_revision_keeps_its_store_and_its_template(hub, checkpoint, tmp_path, run):
    tensors = safetensors.numpy.load_file(checkpoint / "model.safetensors")
    tensors["model.norm.weight"] *= 2
    hub.tags["refs/pr/1"] = "b" * 40, hub.files | {"chat_template.jinja": b"Old"}
    hub.tags["tuned"] = "c" * 40, hub.files | repository(checkpoint, tensors, shard)
    main, old, tuned = (moejax.load(NAME, "cpu", revision=each) for each in (None, *hub.tags))
    assert main.identity == old.identity != tuned.identity
    assert (old.folder / "experts/down.bin").samefile(main.folder / "experts/down.bin")
    assert old.tokenizer.render(HELLO) == "Old" != main.tokenizer.render(HELLO)
    assert moejax.load(NAME, revision="c" * 40).folder.name == "c" * 40
    run("convert", NAME, "--revision", "refs/pr/1", "-o", tmp_path / "old")
    assert (tmp_path / "old/chat_template.jinja").read_text() == "Old"
    for command in ["plan"], ["verify"], ["chat"], ["synthesize", "-o", tmp_path / "random"]:
        assert f"revision as {NAME}@v9" in run(*command, NAME, "--revision", "v9", status=2)
        assert "is for a hub id" in run(*command, checkpoint, "--revision", "v9", status=2)


@pytest.mark.parametrize("stream", [False, True])
def test_a_commit_that_leaves_the_weights_converts_nothing(hub, tmp_path, monkeypatch, stream):
    def stores():
        converted = moejax.convert(NAME, tmp_path / "store", stream=stream).folder
        return [converted] + [moejax.load(NAME, "cpu").folder for _ in range(not stream)]

    before = stores()
    hub.commit, hub.fetched = "b" * 40, []
    hub.files |= {"README.md": b"Mended.", "chat_template.jinja": b"New"}
    monkeypatch.delattr(StoreWriter, "write")
    assert stores() == before and not hub.fetched
    assert [moejax.load(each).tokenizer.render(HELLO) for each in before] == ["New"] * len(before)


def test_a_released_store_outlasts_a_new_commit(hub, own_cache):
    source, folder = RELEASED / "checkpoint", own_cache / "stores/tiny-0/0"
    hub.files = {path.name: path.read_bytes() for path in source.iterdir()}
    snapshot = locate(NAME)
    manifest = json.loads((shutil.copytree(RELEASED / "plain", folder) / MANIFEST).read_text())
    manifest["origin"] |= {"source": NAME, "fingerprint": Checkpoint(snapshot).fingerprint}
    (folder / MANIFEST).write_text(json.dumps(manifest))
    hub.commit, hub.files["chat_template.jinja"] = "b" * 40, b"New"
    with pytest.warns(UserWarning, match="has version 1"):
        model = moejax.load(NAME, "cpu")
    assert model.folder == folder and model.tokenizer.render(HELLO) == "New"
    assert not verify(folder).damaged


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr("moejax.store.hub_requests.time", clock := mock.Mock(time=lambda: 0.0))
    return lambda: [call.args[0] for call in clock.sleep.call_args_list]


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, [7, 7]),
        ({"Retry-After": "Thu, 01 Jan 1970 00:00:09 GMT"}, [9, 9]),
        ({"RateLimit": '"api";r=0;t=55'}, [55, 55]),
        ({"Retry-After": "soon"}, [1, 2]),
    ],
)
def test_a_429_is_waited_out_for_the_time_that_it_names(hub, waits, headers, seconds):
    answers = iter([headers] * 2)
    hub.limit = lambda request: next(answers, None)
    with pytest.warns(UserWarning, match=r"429\); waiting \d+ s"):
        moejax.plan(NAME, "desktop")
    assert waits() == seconds


@pytest.mark.filterwarnings("ignore:.*waiting")
def test_every_kind_of_request_is_waited_out(hub, store, tmp_path, waits):
    seen = set()
    hub.limit = lambda request: None if request in seen else seen.add(request) or {}
    assert experts(moejax.convert(NAME, tmp_path / "s", stream=True).folder) == experts(store)
    assert len(waits()) > 4 and set(waits()) == {1}


@pytest.mark.filterwarnings("ignore:.*waiting")
@pytest.mark.parametrize(("named", "count"), [(86400, 0), (400, 2), (1, 6)])
def test_waiting_has_a_bound_and_a_whole_download_needs_none(hub, waits, named, count):
    hub.limit = lambda request: {"Retry-After": str(named)} if "model-1" in request else None
    with pytest.raises(InputError, match=f"limiting requests.*run again in {named} s"):
        locate(NAME)
    assert len(waits()) == count
    hub.limit = lambda request: None
    folder = locate(NAME)
    hub.limit = lambda request: {"Retry-After": "60"}
    with pytest.warns(UserWarning, match="using the commit that is in the cache"):
        assert locate(NAME) == folder and len(waits()) == count


def test_an_adapter_on_the_hub_is_named(hub):
    hub.files["adapter_config.json"] = b"{}"
    with pytest.warns(UserWarning, match="adapter .* is not applied"):
        moejax.load(NAME)
    hub.commit, hub.files = "b" * 40, {"adapter_config.json": b"{}"}
    with pytest.raises(InputError, match="holds only an adapter"):
        moejax.load(NAME)
