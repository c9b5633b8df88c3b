"""Stores that someone else converted, and uploaded as they are."""

import json
from pathlib import Path

import damage
import huggingface_hub
import numpy as np
import pytest
import tiny
from mock_hub import NAME

import moejax
from moejax import InputError
from moejax.store.array_writer import save_arrays
from moejax.store.arrays import load_arrays
from moejax.store.calibration import read_calibration, write_calibration
from moejax.store.checksums import SEAL, _seal, checksums_of, files_in

RELEASED = Path(__file__).parents[1] / "released/f390609/calibrated"
IDS = tiny.tokens(9)


def upload(hub, folder):
    files = tiny.snapshot(folder).items()
    hub.files = {path.relative_to(folder).as_posix(): data for path, data in files}
    hub.files |= {"README.md": b"A store.", "spare/large.bin": b"0"}


def forge(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest | {SEAL: _seal(manifest)}))


@pytest.fixture
def copy(store, tmp_path):
    return tiny.copy(store, tmp_path)


def test_a_store_loads_by_its_id_and_then_offline(hub, copy, model, tmp_path, monkeypatch, run):
    write_calibration(copy, read_calibration(RELEASED), "the original", 512)
    upload(hub, copy)
    plan, own = moejax.plan(NAME, "desktop"), moejax.plan(copy, "desktop")
    assert plan.footprint == own.footprint and plan.conversion_disk_bytes == own.download_bytes == 0
    assert plan.download_bytes > len(hub.files["experts/neurons.bin"])
    for flags in [], ["--stream"]:
        assert "already a split store" in run("convert", NAME, "-o", "x", *flags, status=2)
    assert not hub.fetched
    hub.flips["experts/down.bin"] = 1
    with pytest.warns(UserWarning, match="down.bin .* fetching it again"):
        assert run("verify", NAME, "--json")["ok"] and "spare/large.bin" not in hub.fetched
    before = tiny.snapshot(tmp_path / "hub")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    shared = moejax.load(NAME, "cpu", threads=2)
    assert (shared.folder / "experts/down.bin").is_symlink()
    np.testing.assert_array_equal(shared.logits(IDS, "all"), model.logits(IDS, "all"))
    np.testing.assert_array_equal(shared.calibration.gains, read_calibration(RELEASED).gains)
    assert moejax.plan(NAME, "desktop").download_bytes == 0
    for command in "calibrate", "distill":
        assert f"hf download {NAME}" in run(command, NAME, "--text", "absent.txt", status=2)
    with pytest.raises(InputError, match="cannot be changed"):
        moejax.distill(shared, "Text.")
    assert tiny.snapshot(tmp_path / "hub") == before


def test_a_released_store_comes_with_its_calibration(hub):
    upload(hub, RELEASED)
    found = moejax.load(NAME, "cpu").calibration.gains
    np.testing.assert_array_equal(found, read_calibration(RELEASED).gains)


def test_the_last_whole_commit_serves_offline(hub, copy, monkeypatch):
    upload(hub, copy)
    first = moejax.load(NAME, "cpu").folder
    damage.flip(copy / (broken := "experts/down.bin"))
    upload(hub, copy)
    hub.commit, hub.broken = "b" * 40, broken
    with pytest.raises(InputError, match="cannot download"):
        moejax.load(NAME, "cpu")
    with monkeypatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        assert moejax.load(NAME, "cpu").folder == first
    hub.broken = None
    with pytest.raises(InputError, match=r"down\.bin does not match its checksum"):
        moejax.load(NAME, "cpu")


def test_verify_fetches_no_checkpoint(hub, run):
    assert "not a split store" in run("verify", NAME, status=2) and not hub.fetched


def listing(name):
    return lambda m: (m["files"].update({name: 0}), m["checksums"].update({name: "0"}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *((listing(name), "files.*not supported") for name in ("../a", "/a", "dense/../../a", "*")),
        (lambda m: m["checksums"].pop("experts/down.bin"), "down.bin has no checksum"),
        (lambda m: m["experts"].update(other=m["experts"]["down"]), "other weights do not match"),
        (lambda m: m["experts"]["neurons"]["columns"].update(rows=1), "neurons weights do not"),
        (lambda m: m["experts"].pop("down"), "down weights do not match"),
        (lambda m: m["dense"].update(qkv=m["dense"]["head"]), "qkv weights do not match"),
        (lambda m: m["dense"]["qkv"]["format"].update(planes=[]), "format of qkv"),
        (lambda m: m["dense"]["qkv"]["format"].update(zero=2**40), "format of qkv"),
    ],
)
def test_a_manifest_is_not_trusted(copy, change, message):
    forge(copy, change)
    with pytest.raises(InputError, match=message):
        moejax.load(copy, "cpu")


def test_an_array_of_another_type_is_refused(copy, run):
    arrays = load_arrays(copy / "dense")
    save_arrays(copy / "dense", arrays | {"router": arrays["router"].astype(np.float16)})
    sums = checksums_of(copy, files_in(copy / "dense"))

    def list_them(manifest):
        kept = {name: size for name, size in manifest["files"].items() if "dense/" not in name}
        manifest["files"] = kept | {name: (copy / name).stat().st_size for name in sums}
        manifest["checksums"] |= sums

    forge(copy, list_them)
    with pytest.raises(InputError, match="router weights do not match"):
        moejax.load(copy, "cpu")
    assert "router weights do not match" in run("verify", copy, status=1)
