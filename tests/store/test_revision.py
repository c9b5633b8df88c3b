import shutil
import tracemalloc
from pathlib import Path

import damage
import numpy as np
import pytest
import tiny

import moejax
from moejax import InputError
from moejax.progress import quietly
from moejax.store import manifest, split
from moejax.store.arrays import load_arrays
from moejax.store.revision import revise
from moejax.store.split import SplitStore
from moejax.store.writer import claim

IDS = tiny.tokens(9)


def unchanged(stack, index, entry):
    return entry


def silence_down(stack, index, entry):
    if stack == "down":
        entry[:] = 0
    return entry


def change(folder, experts=silence_down, **dense):
    with claim(folder, quietly):
        revise(opened := SplitStore(folder), dense, experts)
    return opened


def assert_only_listed_files(folder):
    listed = {folder / name for name in SplitStore(folder).manifest.files}
    assert set(damage.files(folder)) == listed | {folder / "manifest.json", folder / ".moejax-lock"}
    assert len(list(folder.glob("*/"))) == 2


@pytest.fixture
def copy(store, tmp_path):
    return tiny.copy(store, tmp_path)


def test_only_what_is_named_changes_and_a_running_model_goes_on(copy, store, model, monkeypatch):
    monkeypatch.setattr("moejax.store.array_writer._CHUNK_BYTES", 4096)
    running, arrays = moejax.load(copy, "cpu"), load_arrays(store / "dense")
    arrays["final_norm"] *= 2
    revised = change(copy, final_norm=arrays["final_norm"])
    np.testing.assert_equal(load_arrays(copy / revised.manifest.dense_folder), arrays)
    for stack in revised.manifest.experts:
        expected = SplitStore(store).expert_bytes(stack) * (stack != "down")
        np.testing.assert_array_equal(revised.expert_bytes(stack), expected)
    assert_only_listed_files(copy)
    np.testing.assert_array_equal(running.logits(IDS, "top:1"), model.logits(IDS, "top:1"))
    loaded = moejax.load(copy, "cpu")
    assert not np.allclose(loaded.logits(IDS, "top:1"), model.logits(IDS, "top:1"))
    revise(revised, {}, unchanged)
    assert len({running.identity, loaded.identity, moejax.load(copy, "cpu").identity}) == 3


def test_a_kill_at_any_point_leaves_a_store_and_a_rerun_nothing_else(copy, tmp_path, monkeypatch):
    with damage.copies_at_each_change(copy, tmp_path, monkeypatch) as killed:
        change(copy)
    states = {tuple(sorted(p.name[:18] for p in each.iterdir())): each for each in killed}
    revisions = set()
    for folder in states.values():
        moejax.load(folder, "cpu")
        revisions.add((opened := SplitStore(folder)).manifest.revision)
        assert opened.expert_bytes("down").any() == (opened.manifest.revision == 0)
        change(folder)
        assert_only_listed_files(folder)
    assert revisions == {0, 1} and len(states) >= 5


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (manifest, "size_problem"),
        (split, "require_intact"),
        (split, "load_arrays"),
        (split, "stacks_to_preload"),
    ],
)
def test_a_load_that_races_with_the_switch_gets_the_new_weights(copy, monkeypatch, owner, name):
    def switch_first(*arguments, **keywords):
        monkeypatch.undo()
        change(copy)
        return getattr(owner, name)(*arguments, **keywords)

    monkeypatch.setattr(owner, name, switch_first)
    assert moejax.load(copy, "cpu").identity == moejax.load(copy, "cpu").identity
    assert SplitStore(copy).manifest.revision == 1


@pytest.mark.parametrize("part", ["dense", "experts"])
def test_damage_gets_no_fresh_checksum(copy, part):
    damage.flip(file := damage.largest(copy / part))
    before = tiny.snapshot(copy)
    with pytest.raises(InputError, match=f"{file.name} does not match its checksum"):
        change(copy)
    assert tiny.snapshot(copy) == before


def test_what_is_refused_changes_nothing(copy, tmp_path, monkeypatch):
    stale, before = SplitStore(copy), tiny.snapshot(copy)
    with pytest.raises(ValueError, match="no dense array norm"):
        change(copy, norm=np.ones(3))
    with pytest.raises(ValueError, match="final_norm must be float32"):
        change(copy, final_norm=np.ones(3))
    with pytest.raises(ValueError, match=r"gate_up\[0\] must be uint8"):
        change(copy, lambda stack, index, entry: entry[1:])
    with monkeypatch.context() as patch, pytest.raises(InputError, match="not enough disk space"):
        usage = shutil.disk_usage(copy)._replace(free=stale.summary()["bytes"] // 2)
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        change(copy)
    assert tiny.snapshot(copy) == before
    change(copy)
    with pytest.raises(InputError, match="were replaced since it was opened"):
        revise(stale, {}, unchanged)
    released = shutil.copytree(Path(__file__).parents[1] / "released/f390609/plain", tmp_path / "1")
    with pytest.raises(InputError, match=r"version 1.*convert the model again"):
        change(released)


def test_revising_holds_only_a_few_experts(checkpoint, tmp_path):
    changes = {"num_local_experts": 256, "intermediate_size": 128, "vocab_size": 2**17}
    opened = moejax.synthesize(checkpoint, tmp_path, changes=changes)
    tracemalloc.start()
    try:
        change(tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < min(opened.manifest.files["experts/gate_up.bin"], 2**17 * 96) / 4
