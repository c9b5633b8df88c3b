import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import damage
import numpy as np
import pytest
import tiny

import moejax
from moejax import InputError
from moejax.store.calibration import RECORD, read_calibration, write_calibration
from moejax.store.checksums import Checksum, checksum_of
from moejax.store.manifest import EDITABLE, parse_manifest
from moejax.store.verification import verify

RELEASED = Path(__file__).parents[1] / "released/f390609/calibrated"


@pytest.fixture(scope="module")
def whole(checkpoint, tmp_path_factory):
    """A store with every kind of file."""
    source = tiny.copy(checkpoint, folder := tmp_path_factory.mktemp("whole"))
    (source / "chat_template.jinja").write_text(tiny.TEMPLATE)
    store = moejax.convert(source, folder / "store").folder
    write_calibration(store, read_calibration(RELEASED), "the original", 512)
    return store


@pytest.fixture
def copy(whole, tmp_path):
    return tiny.copy(whole, tmp_path)


def stored(folder):
    names = (path.relative_to(folder).as_posix() for path in damage.files(folder))
    return sorted(set(names) - {"manifest.json", ".moejax-lock"})


def test_a_sound_store_passes(whole, run):
    result, names = run("verify", whole, "--json"), set(stored(whole)) - {RECORD}
    assert result["ok"] and result["checksums"] and result["files"] == len(names)
    assert result["bytes"] == sum((whole / name).stat().st_size for name in names)
    assert not (result["damaged"] or result["edited"] or result["notes"])
    assert "no damage found" in run("verify", whole)
    assert "not a split store" in run("verify", whole.parent, status=2)


@pytest.mark.parametrize("harm", [damage.flip, damage.zero_half, damage.truncate, Path.unlink])
def test_harm_to_any_file_is_found_there(copy, harm):
    for name in stored(copy):
        if name == RECORD and harm is Path.unlink:  # That is how a calibration is removed.
            continue
        before = (copy / name).read_bytes()
        harm(copy / name)
        verdict = verify(copy)
        may_parse = name in EDITABLE and harm in (damage.flip, damage.truncate)
        assert [*verdict.damaged, *verdict.edited * may_parse] == [name]
        (copy / name).write_bytes(before)


def test_every_damaged_file_is_named(copy, run):
    arrays = damage.largest(next(copy.glob("moejax-calibration-*")))
    flipped = [copy / "experts/neurons.bin", damage.largest(copy / "dense"), arrays]
    for path in flipped:
        damage.flip(path)
    (copy / "experts/down.bin").unlink()
    for flags in ([], ["--json"]):
        errors = run("verify", copy, *flags, status=1)
        assert all(path.name in errors for path in flipped) and "down.bin is missing" in errors


@pytest.mark.parametrize("name", ["manifest.json", RECORD])
def test_no_flipped_bit_of_a_record_passes(copy, name):
    before = (copy / name).read_bytes()
    for at in np.linspace(0, 0.999, 60):
        damage.flip(copy / name, at)
        if name == RECORD:
            assert list(verify(copy).damaged) == [RECORD]
        else:
            with pytest.raises(InputError, match=name):
                verify(copy)
        (copy / name).write_bytes(before)


def test_edits_are_not_damage_until_they_do_not_parse(copy, run):
    tiny.edit_json(copy / "generation_config.json", temperature=0.5)
    (template := copy / "chat_template.jinja").write_text("{% generation %}A{%- endgeneration %}")
    result = run("verify", copy, "--json")
    assert result["ok"] and set(result["edited"]) == {"generation_config.json", template.name}
    assert "edited: generation_config.json" in run("verify", copy)
    assert moejax.load(copy).tokenizer.render([]) == "A"
    template.write_text("{% if messages %}")
    (copy / "config.json").write_text("{")
    assert set(verify(copy).damaged) == {"config.json", template.name}


def test_version_1_has_only_sizes(tmp_path, run):
    copy = shutil.copytree(RELEASED, tmp_path / "copy")
    assert "has no checksums" in run("verify", copy)
    assert not run("verify", copy, "--json")["checksums"]
    damage.truncate(copy / "experts/down.bin")
    shutil.rmtree(arrays := next(copy.glob("moejax-calibration-*")))
    assert set(verify(copy).damaged) == {"experts/down.bin", arrays.name}


@pytest.mark.parametrize("harm", [damage.flip, damage.zero_half])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_loading_checks_what_it_reads(copy, harm, backend):
    for path in [*copy.glob("experts/*"), damage.largest(copy / "dense"), copy / "tokenizer.json"]:
        before = path.read_bytes()
        harm(path)
        with pytest.raises(InputError, match=f"{path.name} does not match its checksum"):
            moejax.load(copy, backend)
        path.write_bytes(before)


def test_a_calibration_is_checked_when_it_is_read(copy):
    np.testing.assert_array_equal(read_calibration(copy).gains, read_calibration(RELEASED).gains)
    assert json.loads((copy / RECORD).read_text())["version"] == 2
    damage.flip(path := damage.largest(next(copy.glob("moejax-calibration-*"))))
    with pytest.raises(InputError, match=f"moejax calibrate.*{path.name} does not match"):
        read_calibration(copy)


def test_a_paged_pool_is_not_read(copy, monkeypatch):
    damage.flip(copy / "experts/neurons.bin")
    monkeypatch.setattr("moejax.store.split.memory_limit", lambda: 2**29)
    with pytest.warns(UserWarning, match="read from disk as it is needed"):
        moejax.load(copy)


@pytest.mark.parametrize("size", [0, 1, 2**24, 2**25 + 5])
def test_every_way_of_hashing_agrees_and_takes_little_memory(tmp_path, size):
    (path := tmp_path / "file").write_bytes(data := np.random.default_rng(0).bytes(size))
    running = Checksum()
    for start in range(0, size, 3_000_001):
        running.update(memoryview(data[start : start + 3_000_001]))
    tracemalloc.start()
    try:
        assert checksum_of(path) == checksum_of(path, in_pool=True) == running.value
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()
    if size:
        damage.flip(path, 1 - 0.5 / size)
        assert checksum_of(path) != running.value


def test_the_checksum_of_a_file_never_changes(tmp_path):
    (path := tmp_path / "file").write_bytes(bytes(range(256)) * (2**16 + 1))
    assert checksum_of(path) == "4d71e3d200890c56"


CACHED_SHARES = """
import ctypes, mmap, pathlib, sys
import numpy as np, moejax
model = moejax.load(sys.argv[1], "cpu")
for path in pathlib.Path(sys.argv[1]).glob("experts/*"):
    view = np.memmap(path, np.uint8, "r")
    flags = np.zeros(-(-len(view) // mmap.PAGESIZE), np.uint8)
    pointers = map(ctypes.c_void_p, (view.ctypes.data, len(view), flags.ctypes.data))
    ctypes.CDLL(None).mincore(*pointers)
    print((flags % 2).mean())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has nodes")
def test_a_pool_that_nodes_copied_leaves_the_page_cache(checkpoint, tmp_path):
    changes = {"num_local_experts": 256, "intermediate_size": 256}
    store = moejax.synthesize(checkpoint, tmp_path, changes=changes).folder
    assert max(parse_manifest(store).files.values()) > 2**24
    if subprocess.check_output(["stat", "-fc", "%T", store]).strip() == b"tmpfs":
        pytest.skip("the temporary folder is itself in memory")
    cpu = min(os.sched_getaffinity(0))
    environment = os.environ | {"MOEJAX_NODES": f"{cpu}:{cpu}", "JAX_PLATFORMS": "cpu"}
    shares = subprocess.check_output([sys.executable, "-c", CACHED_SHARES, store], env=environment)
    assert list(map(float, shares.split())) == [0, 0, 0]
