"""In a pool that is larger than memory, the experts that a device holds leave the page cache."""

import ctypes
import mmap
import os

import numpy as np
import pytest

import moejax
from host_ffi import Mapping
from host_ffi.memory import mapping_on_demand
from moejax import Hybrid
from moejax.backends.hybrid.memory import held_stacks
from moejax.store.pool import usable_bytes

SHAPE = {"vocab_size": 256, "hidden_size": 512, "moe_intermediate_size": 512, "num_experts": 8}
SHAPE |= {"num_experts_per_tok": 3, "num_attention_heads": 2, "num_key_value_heads": 1}
IDS, IMPACT = np.arange(32), moejax.Impact(gains=np.ones((2, 8), np.float32), level=0.1)


def cached_pages(path):
    """Whether the page cache has each page of a file. Asking reads none."""
    view = np.memmap(path, np.uint8, "r")
    flags = np.zeros(-(-len(view) // mmap.PAGESIZE), np.uint8)
    pointers = [ctypes.c_void_p(each) for each in (view.ctypes.data, len(view), flags.ctypes.data)]
    assert ctypes.CDLL(None).mincore(*pointers) == 0
    return flags % 2 == 1


def drop_from_cache(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_pages(path).any():
        pytest.skip("the temporary folder is itself in memory")


def cached_shares(model, name):
    """Of each expert's whole pages."""
    pages = cached_pages(model.folder / "experts" / f"{name}.bin")
    size = model.params.pool.stacks[name].layout.nbytes / mmap.PAGESIZE
    starts = size * np.arange(model.params.location.size)
    return np.array([pages[int(np.ceil(start)) : int(start + size)].mean() for start in starts])


def is_held(model):
    return np.array(model.params.pool.held.arrays()["slot"]).ravel() >= 0


def random_store(folder, recipe="default"):
    folder = moejax.synthesize("qwen3-235b", folder, recipe, layers=2, changes=SHAPE).folder
    for path in folder.glob("experts/*.bin"):
        drop_from_cache(path)
    return folder


def load(folder, monkeypatch, share="50%", spare=1000, **settings):
    """With memory for what `plan` says that the host needs, and some bytes to spare."""
    needed = moejax.plan(folder, "desktop", device_memory=share).footprint.memory_bytes + spare
    limit = (needed + 2**29) / 0.9
    assert usable_bytes(limit) == pytest.approx(needed)
    monkeypatch.setattr("moejax.store.split.memory_limit", lambda: limit)
    return moejax.load(folder, Hybrid(device="cpu", device_memory=share, **settings), threads=1)


def assert_held_are_released(model):
    for name in held_stacks(model.params.pool.stacks):
        assert not cached_shares(model, name)[is_held(model)].any()


@pytest.mark.parametrize(
    ("recipe", "gate", "settings"),
    [
        ("default", "top:1", {}),
        ("separate", IMPACT, {}),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("default", IMPACT, {}),
                ("default", "top:1", {"long_prompt": 16}),
                ("unsplit", "all", {}),
                ("separate", "top:1", {"misses": "fetch"}),
            ]
        ),
    ],
)
def test_the_host_does_not_read_what_is_released(tmp_path, monkeypatch, recipe, gate, settings):
    model = load(random_store(tmp_path, recipe), monkeypatch, **settings)
    assert is_held(model).sum() == 8
    assert_held_are_released(model)
    vars(model.executor)["refill_slots"] = lambda: None
    expected = model.logits(IDS, gate)
    for name in held_stacks(model.params.pool.stacks):
        matrices = np.memmap(tmp_path / "experts" / f"{name}.bin", np.uint8, "r+").reshape(16, -1)
        matrices[is_held(model)] = 0xFF  # Scales of NaN.
    np.testing.assert_array_equal(model.logits(IDS, gate), expected)
    matrices[:] = 0xFF
    assert np.isfinite(expected).all() and not np.isfinite(model.logits(IDS, gate)).all()


def test_a_refill_releases_what_arrives_and_reads_again_what_left(tmp_path, monkeypatch):
    monkeypatch.setattr("moejax.backends.hybrid.slots._BATCH_BYTES", 700_000)  # Three experts.
    model = load(random_store(tmp_path), monkeypatch)
    before, expected = is_held(model), model.logits(IDS, "top:1")
    assert (cached_shares(model, "gate_up")[~before] == 1).all()

    releases, release = [], Mapping.release
    monkeypatch.setattr(Mapping, "release", lambda *a: [releases.append(len(a[1])), release(*a)])
    assert model.executor.slots.refill(np.flatnonzero(~before)[None, ::-1]) == 0
    assert (is_held(model) == ~before).all() and releases[:6] == [3, 3, 3, 3, 2, 2]
    assert_held_are_released(model)
    assert (cached_shares(model, "neurons") == 1).all()

    vars(model.executor)["refill_slots"] = lambda: None
    errors = np.abs(model.logits(IDS, "top:1") - expected).max(axis=1)
    assert np.median(errors) < 0.05 * expected.std()


def test_the_pool_takes_what_the_plan_says(tmp_path, monkeypatch):
    load(random_store(tmp_path), monkeypatch, "100%").logits(IDS, "top:1")
    pages = sum(cached_pages(path).sum() for path in tmp_path.glob("experts/*.bin"))
    planned = moejax.plan(tmp_path, "desktop").footprint.memory_bytes
    assert pages * mmap.PAGESIZE == planned


def test_a_pool_that_fits_keeps_everything(tmp_path, monkeypatch):
    model = load(random_store(tmp_path), monkeypatch, spare=10**8)
    assert all(cached_shares(model, name).all() for name in model.params.pool.stacks)


def test_a_paged_file_leaves_room_to_read_others_ahead(tmp_path):
    with (tmp_path / "large").open("wb") as file:  # A hole, as large as memory.
        file.truncate(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE)
    (small := tmp_path / "small").write_bytes(b"x" * 2**16)
    drop_from_cache(small)
    with mapping_on_demand(True):
        large = Mapping(tmp_path / "large", 1, mmap.PAGESIZE)
    Mapping(small, 1, 2**12)
    assert cached_pages(small).all()
    with pytest.raises(ValueError, match="out of range"):
        large.release(np.array([large.nbytes // mmap.PAGESIZE]))
